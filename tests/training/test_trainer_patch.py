"""The stock Trainer with a bare UnifiedCollator, held to the rows alone. As a script, it runs on two processes."""

import pickle
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer
from transformers.trainer_utils import RemoveColumnsCollator

from hf_padkit import PadkitError, PadkitTrainer, UnifiedCollator, encode
from tests.support.processes import run_on_processes
from tests.support.training import (
    NO_DROPOUT,
    arguments,
    assert_exact_steps,
    class_weighted,
    completions,
    gradient_of,
    in_steps,
    loss_of_one_batch,
    numeral_tokenizer,
    problem,
    record_batches,
    relative_error,
    steps_of,
)
from tests.support.zoo import redrawn, tiny_model, token_rows

EVERY_TASK = ["llama", "gpt2", "mamba", "masked_lm", "seq2seq", "classes", "regression", "multi_label", "tags"]
EVERY_TASK += ["answers", "choices"]


def stock(model, rows, folder, collator=None, kind=Trainer, options=None, **settings):
    collator = collator or UnifiedCollator(numeral_tokenizer())
    return kind(model, arguments(folder, **settings), collator, rows, rows, **options or {})


def assert_exact_evaluation(trainer, rows, smoothing=0.0):
    expected = loss_of_one_batch(trainer.model.eval(), rows, smoothing).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:Every label")
@pytest.mark.parametrize("name", EVERY_TASK)
def test_steps_and_the_evaluation_loss_are_those_of_the_rows_alone(tmp_path, name):
    model, rows = problem(name)
    trainer = stock(model, rows, tmp_path, per_device_eval_batch_size=3)
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert_exact_evaluation(trainer, rows)


@pytest.mark.filterwarnings("ignore:Every label")
@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"label_smoothing_factor": 0.2},
        {"dataloader_num_workers": 1},
        {"remove_unused_columns": False},
        {"gradient_checkpointing": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings(tmp_path, settings):
    model, rows = problem("gpt2", count=7)
    smoothing = settings.get("label_smoothing_factor", 0.0)
    assert_exact_steps(trainer := stock(model, rows, tmp_path, **settings), in_steps(rows, 4), smoothing)
    assert_exact_evaluation(trainer, rows, smoothing)


def test_bfloat16(tmp_path):
    model, rows = problem("tags", count=4)
    assert_exact_steps(stock(model, rows, tmp_path, bf16=True), [rows], bound=0.05)


@pytest.mark.pretend_cuda
def test_on_cuda(tmp_path):
    model, rows = problem("answers", count=4)
    assert_exact_steps(trainer := stock(model, rows, tmp_path, use_cpu=False), [rows])
    assert_exact_evaluation(trainer, rows)


@pytest.mark.parametrize(
    "config",
    [LoraConfig(task_type="CAUSAL_LM", r=2), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)],
    ids=["lora", "prompt tuning"],
)
def test_adapters(tmp_path, config):
    model, rows = problem("llama", count=4)
    assert_exact_steps(stock(redrawn(get_peft_model(model, config)), rows, tmp_path), [rows])


@pytest.mark.parametrize("model_type", ["bart", "rwkv", "bert"])
def test_a_tokenizer_that_pads_left_gets_a_safe_side(tmp_path, model_type):
    head = {"bart": "seq2seq", "rwkv": "causal_lm", "bert": "seq_cls"}[model_type]
    model = tiny_model(model_type, head, **NO_DROPOUT.get(model_type, {}))
    rows = [{"input_ids": ids, "labels": 1 if head == "seq_cls" else ids} for ids in token_rows([3, 20, 9, 5])]
    assert_exact_steps(stock(model, rows, tmp_path, UnifiedCollator(numeral_tokenizer(padding_side="left"))), [rows])


def test_a_decoder_that_classifies_gets_its_own_pad_id(tmp_path):
    tokenizer = numeral_tokenizer()
    tokenizer.pad_token = None
    rows = [{"input_ids": ids, "labels": at % 2} for at, ids in enumerate(token_rows([3, 20, 9, 5]))]
    assert_exact_steps(
        stock(tiny_model("llama", "seq_cls", pad_token_id=0), rows, tmp_path, UnifiedCollator(tokenizer)), [rows]
    )


@pytest.mark.parametrize(("name", "options"), [("leaky_classes", {}), ("mamba", {"padding_free": True})])
def test_an_unsafe_layout_is_refused(tmp_path, name, options):
    with pytest.raises(PadkitError, match="does not give each example its own result"):
        stock(*problem(name), tmp_path, UnifiedCollator(numeral_tokenizer(), **options)).train()


@pytest.mark.filterwarnings("ignore:.*right on a padding-free row but slow")
def test_a_padding_free_stream(tmp_path):
    model, rows = problem("llama", count=8)
    collator = UnifiedCollator(numeral_tokenizer(), padding_free=True)
    trainer = stock(model, Dataset.from_list(rows).to_iterable_dataset(), tmp_path, collator, max_steps=2)
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert_exact_evaluation(trainer, rows)


# Columns

IDS = [11, 12, 13, 14, 15, 16]
CONTAINERS = pytest.mark.parametrize("container", [list, Dataset.from_list], ids=["list", "Dataset"])


@CONTAINERS
@pytest.mark.parametrize(
    ("model_type", "columns", "alone"),
    [
        ("llama", {}, [(IDS, IDS)]),
        ("llama", {"completion_mask": [0, 0, 0, 0, 1, 1]}, [(IDS, [-100] * 4 + [15, 16])]),
        ("llama", {"loss_mask": [0, 0, 0, 0, 1, 1]}, [(IDS, [-100] * 4 + [15, 16])]),
        ("llama", {"seq_lengths": [3, 3]}, [(IDS[:3], IDS[:3]), (IDS[3:], IDS[3:])]),
        ("mamba", {"position_ids": [0, 1, 2, 0, 1, 2]}, [(IDS[:3], IDS[:3]), (IDS[3:], IDS[3:])]),
    ],
    ids=["ids alone", "completion_mask", "loss_mask", "seq_lengths", "position_ids"],
)
def test_the_collator_gets_the_columns_that_it_reads(tmp_path, container, model_type, columns, alone):
    model, rows = tiny_model(model_type), container([{"input_ids": IDS, "reward": 0.5, **columns}] * 3)
    alone, seen = [{"input_ids": ids, "labels": labels} for ids, labels in alone] * 3, record_batches(model)
    assert_exact_steps(trainer := stock(model, rows, tmp_path), [alone])
    assert not seen[0].keys() & {"reward", *columns}
    assert_exact_evaluation(trainer, alone)
    assert len(trainer.predict(rows).predictions) == len(alone)


@CONTAINERS
def test_raw_rows_train(tmp_path, container):
    model, rows = tiny_model("llama"), [row | {"score": 0.5} for row in completions()]
    seen = record_batches(model)
    assert_exact_steps(stock(model, container(rows), tmp_path), in_steps(encode(completions(), numeral_tokenizer()), 4))
    assert "score" not in seen[0]


# Which Trainers and collators


def test_one_collator_serves_two_models(tmp_path):
    problems = [problem(name, count=4) for name in ("llama", "classes")]
    collator = UnifiedCollator(numeral_tokenizer(), model=problems[0][0])
    before = pickle.dumps(collator)
    for trainer in [stock(model, rows, tmp_path, collator) for model, rows in problems]:
        assert_exact_steps(trainer, [trainer.train_dataset])
        assert trainer.data_collator is collator
    assert pickle.dumps(collator) == before


def test_a_collator_that_is_wrapped_and_set_later_with_model_init(tmp_path):
    rows = [{"input_ids": ids} for ids in token_rows([3, 20, 9, 5])]
    trainer = Trainer(None, arguments(tmp_path), train_dataset=rows, model_init=lambda: tiny_model("llama"))
    trainer.data_collator = RemoveColumnsCollator(UnifiedCollator(numeral_tokenizer()), ["input_ids"])
    assert_exact_steps(trainer, [[row | {"labels": row["input_ids"]} for row in rows]])


class Counting(UnifiedCollator):
    calls = 0

    def __call__(self, rows):
        self.calls += 1
        return super().__call__(rows)


def test_a_subclass_of_the_collator_keeps_its_state(tmp_path):
    model, rows = problem("answers", count=4)
    assert_exact_steps(stock(model, rows, tmp_path, collator := Counting(numeral_tokenizer())), [rows])
    assert collator.calls == 2


def test_the_loaders_collator_pickles_for_spawned_workers(tmp_path):
    rows = [{"input_ids": IDS, "completion_mask": [0, 0, 0, 0, 1, 1]}]
    collate = pickle.loads(pickle.dumps(stock(tiny_model("llama"), rows, tmp_path).get_train_dataloader().collate_fn))
    assert collate(rows)["labels"].tolist() == [[-100] * 4 + [15, 16]]


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        assert self.data_collator.tokenizer is not None
        return DataLoader(self.train_dataset, batch_size=2, collate_fn=self.data_collator)

    def training_step(self, *arguments, **options):
        return super().training_step(*arguments, **options)


def test_a_subclass_with_its_own_loader(tmp_path):
    model, rows = problem("classes", count=7)
    collator = UnifiedCollator(numeral_tokenizer(padding_side="left"))
    assert_exact_steps(stock(model, rows, tmp_path, collator, OwnLoader), in_steps(rows, 4))


def test_seq2seq_trainer(tmp_path):
    model, rows = problem("seq2seq", count=7)
    args = arguments(tmp_path, Seq2SeqTrainingArguments, predict_with_generate=True, per_device_eval_batch_size=3)
    args.generation_max_length = 3
    trainer = Seq2SeqTrainer(
        model, args, UnifiedCollator(numeral_tokenizer()), rows, rows, compute_metrics=lambda _: {}
    )
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert_exact_evaluation(trainer, rows)


@pytest.mark.newest
@pytest.mark.parametrize("completion_only", [True, False])
def test_sft_trainer(tmp_path, completion_only):
    trl = pytest.importorskip("trl")
    args = arguments(tmp_path, trl.SFTConfig, bf16=False, completion_only_loss=completion_only)
    args.per_device_eval_batch_size, tokenizer, dataset = 3, numeral_tokenizer(), Dataset.from_list(completions())
    trainer = trl.SFTTrainer(tiny_model("llama"), args, UnifiedCollator(tokenizer), dataset, dataset, tokenizer)
    rows = trainer.train_dataset.select_columns(["input_ids", "labels"]).to_list()
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert_exact_evaluation(trainer, rows)


def test_padkit_trainer_is_not_weighted_twice(tmp_path, caplog):
    model, rows = problem("tags", count=7)
    assert_exact_steps(trainer := stock(model, rows, tmp_path, kind=PadkitTrainer), in_steps(rows, 4))
    assert_exact_evaluation(trainer, rows)
    assert "in this PadkitTrainer" not in caplog.text


def test_batches_order_and_dropout_are_those_of_the_stock_trainer(tmp_path, caplog):
    runs = []
    for wrap in (lambda collator: collator, partial):  # the patch does not know a partial
        model, rows = problem("classes", hidden_dropout_prob=0.3)
        collator = wrap(UnifiedCollator(numeral_tokenizer()))
        settings = {"train_sampling_strategy": "random", "gradient_accumulation_steps": 1, "num_train_epochs": 2}
        attributes = [set(vars(module)) for module in model.modules()]
        gradients = steps_of(trainer := stock(model, rows, tmp_path, collator, **settings))
        trainer.evaluate()
        runs.append(
            (
                gradients,
                [vars(module).keys() - before for module, before in zip(model.modules(), attributes, strict=True)],
            )
        )
    assert torch.equal(runs[0][0], runs[1][0]) and runs[0][1] == runs[1][1]
    assert caplog.text.count("padkit: in this Trainer") == 1


def test_another_trainer_gives_the_same_bits(tmp_path, monkeypatch):
    def run():
        model, rows = problem("classes", hidden_dropout_prob=0.3)
        trainer = stock(model, rows, tmp_path, DataCollatorWithPadding(numeral_tokenizer()), learning_rate=0.1)
        return steps_of(trainer), trainer.evaluate()["eval_loss"], trainer.predict(rows).predictions, set(vars(trainer))

    UnifiedCollator(numeral_tokenizer())
    patched = run()
    methods = {name: method for name, method in vars(Trainer).items() if hasattr(method, "__code__")}
    ours = [name for name, method in methods.items() if method.__code__.co_filename.endswith("trainer_patch.py")]
    assert "training_step" in ours
    for name in ours:
        monkeypatch.setattr(Trainer, name, methods[name].__wrapped__)
    for theirs, with_the_patch in zip(run(), patched, strict=True):
        assert np.array_equal(theirs, with_the_patch)


@pytest.mark.processes
@pytest.mark.parametrize("trainer_first", [True, False])
def test_the_patch_comes_with_the_first_collator(trainer_first):
    script = f"""
import pickle, sys
from hf_padkit import UnifiedCollator
is_patched = lambda: hasattr(__import__("transformers").Trainer.training_step, "__wrapped__")
if {trainer_first}:
    assert not is_patched()
    pickle.loads({pickle.dumps(UnifiedCollator(None))!r})
else:
    UnifiedCollator(None)
    assert "transformers.trainer" not in sys.modules
    from hf_padkit import PadkitTrainer
assert is_patched()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


# Losses of the user's own


def mean_loss(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs["logits"].flatten(0, -2), labels.flatten())


def counted_loss(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs["logits"].flatten(0, -2), labels.flatten(), reduction="sum") / num_items_in_batch


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        return (mean_loss(outputs, labels), outputs) if return_outputs else mean_loss(outputs, labels)


@pytest.mark.parametrize("own", [mean_loss, counted_loss, OwnLoss])
def test_an_own_mean_is_exact(tmp_path, own):
    model, rows = problem("tags", count=7)
    how = {"kind": own} if own is OwnLoss else {"options": {"compute_loss_func": own}}
    assert_exact_steps(trainer := stock(model, rows, tmp_path, per_device_eval_batch_size=2, **how), in_steps(rows, 4))
    assert_exact_evaluation(trainer, rows)


def summed_loss(outputs, labels, num_items_in_batch=None):
    return counted_loss(outputs, labels, 1)


def loss_with_a_batch_term(outputs, labels, num_items_in_batch=None):
    return counted_loss(outputs, labels, num_items_in_batch) + outputs["logits"].logsumexp(0).sum()


def loss_for_batches_of_two(outputs, labels, num_items_in_batch=None):
    return counted_loss(outputs, labels.view(2), num_items_in_batch)


@pytest.mark.newest
@pytest.mark.parametrize("loss", [summed_loss, loss_with_a_batch_term, loss_for_batches_of_two])
def test_a_loss_that_is_no_mean_or_cannot_be_measured_is_weighted_as_by_stock(tmp_path, loss):
    collator, options = UnifiedCollator(numeral_tokenizer()), {"compute_loss_func": loss}
    trainers = [
        stock(*problem("classes", count=8), tmp_path, each, options=options) for each in (collator, partial(collator))
    ]
    assert relative_error(*map(steps_of, trainers)) < 1e-6


class ScaledByHand(OwnLoss):
    loss_is_scaled_for_ga = True

    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options) / 2


@pytest.mark.newest
def test_a_loss_that_says_it_is_scaled_is_not_scaled_again(tmp_path):
    model, rows = problem("classes", count=4)
    assert_exact_steps(stock(model, rows, tmp_path, kind=ScaledByHand), [rows])


def test_class_weights_give_the_mean_over_the_batches(tmp_path):
    model, rows = problem("classes", count=4)
    ours = steps_of(stock(model, rows, tmp_path, options={"compute_loss_func": class_weighted}))
    for pair in in_steps(rows, 2):
        logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in pair])
        (class_weighted({"logits": logits}, torch.tensor([row["labels"] for row in pair])) / 2).backward()
    assert relative_error(ours, gradient_of(model)) < 1e-4


# Several processes


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes(tmp_path):
    assert run_on_processes(2, __file__, tmp_path).stdout.count("finished in a world of 2") == 2


class CountsProcesses(Trainer):
    """It is exact under the stock Trainer."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return counted_loss(model(**inputs), labels, num_items_in_batch) * self.accelerator.num_processes


def main(folder):
    warnings.simplefilter("ignore")
    settings = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "per_device_eval_batch_size": 3}
    for name, kind in [("gpt2", Trainer), ("seq2seq", Trainer), ("answers", Trainer), ("tags", OwnLoss)]:
        model, rows = problem(name, count=16)
        trainer = stock(model, rows, folder, kind=kind, **settings)
        assert_exact_evaluation(trainer, rows)  # the second process's last batch repeats two rows
        assert_exact_steps(trainer, in_steps(rows, 8))
        trainer.eval_dataset = rows[:7]  # and now all of its rows
        assert_exact_evaluation(trainer, rows[:7])
    model, rows = problem("tags", count=8)
    assert_exact_steps(stock(model, rows, folder, kind=CountsProcesses, **settings), [rows])
    model, rows = problem("tags", count=9)
    stream, collator = (
        Dataset.from_list(rows).to_iterable_dataset(),
        UnifiedCollator(None, padding="max_length", max_length=40),
    )
    assert_exact_evaluation(stock(model, stream, folder, collator, max_steps=1, **settings), rows)
    documents = [{"input_ids": ids, "labels": ids} for ids in token_rows([3, 9, 4, 6, 12, 5, 7, 3, 8, 4])]
    lists = [[document["input_ids"] for document in pair] for pair in in_steps(documents, 2)]
    packed = [{"input_ids": first + second, "seq_lengths": [len(first), len(second)]} for first, second in lists]
    assert_exact_evaluation(trainer := stock(tiny_model("llama"), packed, folder, **settings), documents)
    with pytest.raises(PadkitError, match="a prediction for each document"):
        trainer.predict(packed)
    print(f"finished in a world of {torch.distributed.get_world_size()}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
