"""Whatever loss really runs, a step is that of the stock Trainer with the whole step in one batch."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import BertForSequenceClassification, Trainer, TrainerCallback

from hf_padkit import PadkitError, PadkitTrainer, PadkitTrainerMixin, PadkitWarning, UnifiedCollator
from tests.support.training import (
    arguments,
    class_weighted,
    completions,
    numeral_tokenizer,
    problem,
    record_batches,
    relative_error,
    steps_of,
)
from tests.support.zoo import token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")
ONE_BATCH = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1, "max_steps": 1}


def focal(outputs, labels, num_items_in_batch=None):
    losses = cross_entropy(outputs["logits"], labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def summed(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs["logits"], labels, reduction="sum")


def in_batch_negatives(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs["logits"] @ outputs["logits"].T, torch.arange(len(labels)))


def dice(outputs, labels, num_items_in_batch=None):
    chances = outputs["logits"].softmax(-1)[:, 1]
    return 1 - (2 * (chances * (labels == 1)).sum() + 1) / (chances.sum() + (labels == 1).sum() + 1)


def classifier(loss, place, kind, args, classes=3, rows_as=list, foreign=False):
    """Only the shortest row has the last class."""
    model, rows = problem("classes", count=12, num_labels=classes)
    shortest = min(rows, key=lambda row: len(row["input_ids"]))
    rows = [row | {"labels": classes - 1 if row is shortest else 0} for row in rows]

    def compute_loss(model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        return (loss(outputs, labels), outputs) if return_outputs else loss(outputs, labels)

    class Inside(BertForSequenceClassification):
        def forward(self, input_ids, attention_mask=None, labels=None):
            outputs = super().forward(input_ids, attention_mask)
            return outputs if labels is None else {"loss": loss(outputs, labels), "logits": outputs.logits}

    if place == "forward":
        model.__class__ = Inside
    if place == "subclass":
        kind = type("Own", (kind,), {"compute_loss": staticmethod(compute_loss)})
    collator = UnifiedCollator(None, model=model)
    options = {"compute_loss_func": loss} if place == "function" else {}
    trainer = kind(model, args, collator.__call__ if foreign else collator, rows_as(rows), rows, **options)
    if place == "instance":
        trainer.compute_loss = compute_loss
    return trainer


def streamed(rows):
    return Dataset.from_list(rows).to_iterable_dataset()


@pytest.mark.parametrize(
    ("loss", "place", "options"),
    [
        *((class_weighted, place, {}) for place in ("function", "subclass", "instance", "forward")),
        (class_weighted, "forward", {"classes": 40}),
        (class_weighted, "function", {"rows_as": streamed}),
        (class_weighted, "subclass", {"foreign": True}),
        (in_batch_negatives, "function", {}),
        (dice, "subclass", {}),
    ],
)
def test_a_loss_that_does_not_add_up_gets_whole_batches(tmp_path, loss, place, options):
    stock, ours = (
        classifier(loss, place, kind, arguments(tmp_path, **ONE_BATCH), **options) for kind in (Trainer, PadkitTrainer)
    )
    ours.max_batch_tokens = 45
    with pytest.warns(PadkitWarning, match="no weighted mean.*slower") as caught:
        assert relative_error(steps_of(ours), steps_of(stock)) < 1e-4
        losses = [trainer.evaluate(trainer.eval_dataset[:8])["eval_loss"] for trainer in (ours, stock)]
    assert sum(one.category is PadkitWarning for one in caught) == 1
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_whole_batches_are_averaged(tmp_path):
    def step(kind, **changes):
        return steps_of(
            classifier(class_weighted, "function", kind, arguments(tmp_path, per_device_train_batch_size=5, **changes))
        )

    with pytest.warns(PadkitWarning, match="Each stock batch runs whole"):
        ours = step(PadkitTrainer, gradient_accumulation_steps=3)
    assert relative_error(ours, step(Trainer, gradient_accumulation_steps=1).view(3, -1).mean(0)) < 1e-4


@pytest.mark.parametrize(
    ("loss", "place", "options"),
    [(focal, "instance", {}), (focal, "function", {"foreign": True}), (summed, "forward", {"rows_as": streamed})],
)
def test_a_loss_that_adds_up_is_split_in_silence(tmp_path, loss, place, options):
    stock = steps_of(classifier(loss, place, Trainer, arguments(tmp_path, **ONE_BATCH), **options))
    args = arguments(tmp_path, per_device_train_batch_size=5, gradient_accumulation_steps=3, max_steps=1)
    assert relative_error(steps_of(classifier(loss, place, PadkitTrainer, args, **options)), stock) < 1e-4


def test_a_term_that_is_phased_in_is_found_and_the_probe_leaves_no_record(tmp_path):
    class Counting(PadkitTrainer):
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.calls += 1
            self.seen["rows"].append(len(inputs["labels"]))
            outputs = model(**inputs)
            self.log({"plain": float(outputs.loss)})
            return outputs.loss + model.training * min(1, self.state.global_step / 9) * dice(outputs, inputs["labels"])

    model, rows = problem("classes")
    trainer = Counting(model, arguments(tmp_path), train_dataset=rows)
    trainer.seen = {"rows": []}
    with pytest.warns(PadkitWarning, match="no weighted mean"):
        trainer.get_train_dataloader()
    assert (trainer.calls, trainer.seen, trainer.state.log_history) == (0, {"rows": []}, [])


def test_weights_of_tags(tmp_path):
    steps = []
    for kind in (Trainer, PadkitTrainer):
        model, rows = problem("tags")
        trainer = kind(model, arguments(tmp_path, **ONE_BATCH), UnifiedCollator(None, model=model), rows)
        trainer.compute_loss_func = class_weighted
        with warnings.catch_warnings(action="ignore"):
            steps.append(steps_of(trainer))
    assert relative_error(steps[1], steps[0]) < 1e-4


@pytest.mark.parametrize("name", ["llama", "classes"])
@pytest.mark.parametrize("rows_as", [list, streamed])
def test_measuring_a_stock_loss_takes_at_most_12_passes(tmp_path, name, rows_as, monkeypatch):
    monkeypatch.setattr("hf_padkit.engine.audit.Audit.sample", lambda *_, **__: None)
    model, rows = problem(name)
    modes = []
    model.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    PadkitTrainer(model, arguments(tmp_path, max_steps=1), train_dataset=rows_as(rows)).train()
    assert 0 < modes.count(False) <= 12 + 2 * (name == "classes")  # which also has the trial of the compact strategy


class Pooled(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, torch.nn.Linear(body.config.hidden_size, 3)

    def forward(self, input_ids, attention_mask, labels=None):
        states = self.body(input_ids, attention_mask, output_hidden_states=True).hidden_states[-1]
        logits = self.head((states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))
        return {"logits": logits} if labels is None else {"loss": cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("name", ["pooled", "choices"])
def test_a_classifier_around_a_language_model_and_unequal_choices(tmp_path, name):
    steps = []
    for kind in (Trainer, PadkitTrainer):
        model, rows = Pooled(problem("llama")[0]), problem("classes")[1]
        if name == "choices":
            model = problem(name)[0]
            rows = [{"input_ids": token_rows([3 + at * 3, 9], seed=at), "labels": at % 2} for at in range(8)]
        collator = UnifiedCollator(None, model=model) if kind is Trainer else None
        steps.append(steps_of(kind(model, arguments(tmp_path, **ONE_BATCH), collator, rows)))
    assert relative_error(steps[1], steps[0]) < 1e-4


@pytest.mark.parametrize("name", ["llama", "classes"])
def test_neftune_is_as_strong_as_in_each_rows_stock_batch(tmp_path, name):
    strengths = []
    for kind in (Trainer, PadkitTrainer):
        model, rows = problem(name, count=4)
        # Each row repeats a token of its own, which tells its noise apart.
        for token, (row, size) in enumerate(zip(rows, (8, 10, 12, 60), strict=True), 20):
            row |= {"input_ids": [token] * size} | ({"labels": [token] * size} if name == "llama" else {})
        embedding, largest = model.get_input_embeddings(), dict.fromkeys(range(20, 24), 0.0)

        def measure(module, inputs, output, largest=largest):
            for token in largest if module.training else ():
                noise = (output - module.weight[inputs[0]]).detach()[inputs[0] == token]
                largest[token] = max([largest[token], *noise.abs().flatten().tolist()])

        args = arguments(tmp_path, neftune_noise_alpha=5.0)
        trainer = kind(model, args, UnifiedCollator(None, model=model), rows)
        begin = type(
            "Late",
            (TrainerCallback,),
            {"on_train_begin": lambda *_, e=embedding, m=measure, **__: e.register_forward_hook(m) and None},
        )
        trainer.add_callback(begin)
        trainer.train()
        strengths.append(list(largest.values()))
    assert strengths[1] == pytest.approx(strengths[0], rel=0.05)


def chats():
    turns = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        for row in completions()
    ]
    return [{"messages": messages} for messages in turns]


@pytest.mark.newest
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {}),
        ({"completion_only_loss": False}, {}),
        ({"completion_only_loss": False}, {"data_collator": UnifiedCollator(None)}),
        ({"assistant_only_loss": True}, {}),
        ({"loss_type": "dft"}, {}),
        ({"padding_free": True}, {}),
        ({}, {"padding_free": True}),
        ({}, {"padding_free": False}),
        ({"packing": True, "max_length": 32}, {}),
        ({"packing": True, "max_length": 32}, {"padding_free": True}),
    ],
)
def test_sft_learns_the_tokens_that_trl_would(tmp_path, config, options):
    from trl import SFTConfig, SFTTrainer

    steps, rows = [], Dataset.from_list(chats() if "assistant_only_loss" in config else completions())
    for kind, given in ((SFTTrainer, {}), (type("Ours", (PadkitTrainerMixin, SFTTrainer), {}), options)):
        seen = record_batches((model := problem("llama")[0]).model)
        args = arguments(tmp_path, SFTConfig, bf16=False, **config)
        steps.append(steps_of(kind(model, args, train_dataset=rows, processing_class=numeral_tokenizer(), **given)))
    assert relative_error(steps[1], steps[0]) < 1e-4
    pads = options.get("padding_free") is False
    assert pads or all(len(batch["input_ids"]) == 1 and batch["input_ids"].all() for batch in seen)
    assert ("attention_mask" in seen[0]) == (options.get("padding_free") is False)


@pytest.mark.newest
def test_sfts_accuracy_and_entropy_are_means_over_labels(tmp_path):
    from trl import SFTConfig, SFTTrainer

    logs, rows = [], Dataset.from_list(completions())
    for kind, given in (
        (SFTTrainer, {}),
        (type("Ours", (PadkitTrainerMixin, SFTTrainer), {}), {"max_batch_tokens": 20}),
    ):
        sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "gradient_accumulation_steps": 1}
        args, tokenizer = arguments(tmp_path, SFTConfig, bf16=False, **sizes), numeral_tokenizer()
        trainer = kind(problem("llama")[0], args, None, rows, rows, tokenizer, **given)
        trainer.train()
        trainer.evaluate()
        logs.append(
            [v for one in trainer.state.log_history for k, v in sorted(one.items()) if "entropy" in k or "accur" in k]
        )
    assert len(logs[0]) == 4 and logs[1] == pytest.approx(logs[0], rel=1e-5)


@pytest.mark.newest
def test_dpo_keeps_its_collator_and_its_step(tmp_path):
    from trl import DPOConfig, DPOTrainer

    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " 11 12"} for row in completions()]
    steps, options = [], {"train_dataset": Dataset.from_list(pairs), "processing_class": numeral_tokenizer()}
    for kind in (DPOTrainer, type("Ours", (PadkitTrainerMixin, DPOTrainer), {})):
        args = arguments(tmp_path, DPOConfig, bf16=False, **ONE_BATCH)
        trainer = kind(problem("llama")[0], ref_model=problem("llama", seed=1)[0], args=args, **options)
        with nullcontext() if kind is DPOTrainer else pytest.warns(PadkitWarning, match="run as they are.*unpad"):
            steps.append(steps_of(trainer))
    assert relative_error(steps[1], steps[0]) < 1e-4


def test_whole_batches_that_would_change_their_rows_results_are_refused(tmp_path):
    model, rows = problem("leaky_classes")
    trainer = PadkitTrainer(model, arguments(tmp_path), train_dataset=rows, compute_loss_func=class_weighted)
    with pytest.raises(PadkitError, match=r"padding_leaks.*needs each batch whole"), pytest.warns(PadkitWarning):
        trainer.train()


def error_of_an_accumulated_step(trainer_of, kind, folder, size):
    """Against the stock Trainer with the whole step in one batch."""
    exact = steps_of(trainer_of(Trainer, arguments(folder, **ONE_BATCH), foreign=True))
    args = arguments(folder, per_device_train_batch_size=size, gradient_accumulation_steps=3, max_steps=1)
    with warnings.catch_warnings(action="ignore"):
        stock, ours = (steps_of(trainer_of(*how)) for how in ((Trainer, args, True), (kind, args, False)))
    return relative_error(ours, exact), relative_error(stock, exact)


@pytest.mark.newest
@pytest.mark.parametrize("kind", [PadkitTrainer, Trainer])
@pytest.mark.parametrize("place", ["function", "subclass", "forward"])
@pytest.mark.parametrize("loss", [class_weighted, focal, summed, in_batch_negatives, dice])
def test_no_unusual_loss_is_weighted_less_exactly_than_by_stock(tmp_path, loss, place, kind):
    def trainer_of(kind, args, foreign):
        return classifier(loss, place, kind, args, foreign=foreign)

    ours, stock = error_of_an_accumulated_step(trainer_of, kind, tmp_path, size=5)
    assert ours <= stock + 1e-4


def rounded(losses):
    return losses + (losses.bfloat16() - losses).detach()


def noisy(losses):
    return losses + torch.rand(()) * 5


@pytest.mark.newest
@pytest.mark.parametrize("kind", [PadkitTrainer, Trainer])
@pytest.mark.parametrize("blur", [rounded, noisy])
def test_a_loss_that_is_hard_to_measure_and_heeds_the_count_stays_exact(tmp_path, blur, kind):
    def loss_function(logits, labels, num_items_in_batch=None, **_):
        losses = cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")
        return blur(losses / (num_items_in_batch or (labels[:, 1:] != -100).sum()))

    def trainer_of(kind, args, foreign):
        model, collator = problem("llama")[0], UnifiedCollator(None, task="causal_lm")
        model.loss_function = loss_function
        rows = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in token_rows([40, 36, 3, 4, 9, 5])]
        return kind(model, args, collator.__call__ if foreign else collator, rows)

    assert max(error_of_an_accumulated_step(trainer_of, kind, tmp_path, size=2)) < 1e-4
