import random
from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from hf_padkit import PadkitError, PadkitTrainer, assert_consistent, check_consistency, unpad
from tests.support.collating import decoder_tokenizer, encoder_tokenizer
from tests.support.zoo import tiny_model, token_rows

EOS = 2
IDS = [[*row, EOS] for row in token_rows([3, 19, 6, 12, 4, 25, 9, 2])]
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]
SETTINGS = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2, "use_cpu": True}
SETTINGS |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "bf16": False}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def tokenizer(pad="<|user|>", **options):
    return decoder_tokenizer(pad_token=pad, **options)


def trainer_of(
    folder,
    dtype=torch.float32,
    *,
    name="llama",
    head="causal_lm",
    kind=Trainer,
    rows=ROWS,
    collator=None,
    settings=(),
    **more,
):
    model, args = tiny_model(name, head).to(dtype), TrainingArguments(folder, **SETTINGS | dict(settings))
    return kind(
        model, args, collator or DataCollatorForSeq2Seq(tokenizer()), rows, processing_class=tokenizer(), **more
    )


def sft(folder, dtype=torch.float32, *, name="llama", adapter=False, **settings):
    from trl import SFTConfig, SFTTrainer

    args = SFTConfig(folder, **SETTINGS | {"max_length": 40, "per_device_train_batch_size": 2} | settings)
    model = tiny_model(name).to(dtype)
    model = (
        get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1))
        if adapter
        else model
    )
    return SFTTrainer(model, args, train_dataset=Dataset.from_dict({"input_ids": IDS}), processing_class=tokenizer())


def with_loss(loss_of):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits.float()
            return loss_of(logits[:, :-1].transpose(1, 2), inputs, num_items_in_batch or 1)

    return Own


def summed(logits, inputs, count, targets="labels", **options):
    return cross_entropy(logits, inputs[targets][:, 1:], reduction="sum", **options) / count


def without_a_mask(rows):
    batch = DataCollatorForSeq2Seq(tokenizer(padding_side="left"))(rows)
    batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
    return {name: batch[name] for name in ("input_ids", "labels")}


UNLABELLED = [{"input_ids": ids} for ids in IDS]
CLASSES = [{"input_ids": ids, "label": at % 2} for at, ids in enumerate(IDS)]
TRANSLATION = {"name": "t5", "head": "seq2seq", "rows": [{"input_ids": ids, "labels": ids[-3:]} for ids in IDS]}


def classifier(folder, dtype, accepts_loss_kwargs=False):
    collator = DataCollatorWithPadding(encoder_tokenizer())
    trainer = trainer_of(folder, dtype, name="bert", head="seq_cls", rows=CLASSES, collator=collator)
    trainer.model_accepts_loss_kwargs = accepts_loss_kwargs
    return trainer


RIGHT = {
    "stock": trainer_of,
    "one row in a batch": partial(trainer_of, settings={"per_device_train_batch_size": 1}),
    "a loss of its own": partial(trainer_of, kind=with_loss(summed)),
    "a flat row": partial(trainer_of, collator=DataCollatorWithFlattening()),
    "an encoder-decoder": partial(trainer_of, **TRANSLATION, kind=PadkitTrainer),
    "a classifier": classifier,
    "SFT": sft,
    "SFT with packing and an adapter": partial(sft, packing=True, adapter=True),
    "PadkitTrainer": partial(trainer_of, kind=PadkitTrainer, name="gpt2", collator=DataCollatorWithFlattening()),
}


def outcomes(report):
    return {case.name: case.cause or case.status for case in report.cases}


@each_dtype
@pytest.mark.parametrize("name", RIGHT)
def test_a_correct_trainer_passes(tmp_path, name, dtype):
    report = assert_consistent(RIGHT[name](tmp_path, dtype))
    labels = "skipped" if name == "a classifier" else "pass"
    assert outcomes(report) == {"examples": "pass", "labels": labels, "accumulation": "pass"}, report


WRONG = {
    "a head that ignores the count": (
        partial(classifier, accepts_loss_kwargs=True),
        "accumulation",
        "wrong_loss_scale",
    ),
    "padded targets": (
        partial(
            trainer_of,
            **TRANSLATION | {"rows": ROWS},
            collator=DataCollatorForSeq2Seq(tokenizer(), label_pad_token_id=0),
        ),
        "labels",
        "labels_on_padding",
    ),
    "a flat row of a hybrid": (
        partial(trainer_of, name="lfm2", collator=DataCollatorWithFlattening()),
        "examples",
        "examples_leak",
    ),
    "wrapped packing": (partial(sft, packing=True, packing_strategy="wrapped"), "examples", "examples_leak"),
    "left padding": (
        partial(trainer_of, name="gpt2", collator=DataCollatorForSeq2Seq(tokenizer(padding_side="left"))),
        "examples",
        "wrong_position_ids",
    ),
    "no mask": (partial(trainer_of, collator=without_a_mask), "examples", "missing_attention_mask"),
    "the EOS as the pad": (
        partial(trainer_of, rows=UNLABELLED, collator=DataCollatorForLanguageModeling(tokenizer("</s>"), mlm=False)),
        "labels",
        "eos_label_masked",
    ),
    "labels on the padding": (
        partial(trainer_of, collator=DataCollatorForSeq2Seq(tokenizer(), label_pad_token_id=0)),
        "labels",
        "labels_on_padding",
    ),
    "a loss on the ids": (
        partial(trainer_of, kind=with_loss(partial(summed, targets="input_ids"))),
        "labels",
        "labels_on_padding",
    ),
    "a loss that ignores the EOS": (
        partial(trainer_of, kind=with_loss(partial(summed, weight=(torch.arange(128) != EOS).float()))),
        "labels",
        "eos_label_masked",
    ),
    "a mean for each batch": (
        partial(
            trainer_of, kind=with_loss(lambda logits, inputs, _: cross_entropy(logits, inputs["labels"][:, 1:]) / 2)
        ),
        "accumulation",
        "wrong_loss_scale",
    ),
}


@each_dtype
@pytest.mark.parametrize("fault", [pytest.param(one, marks=[pytest.mark.newest] * ("hybrid" in one)) for one in WRONG])
def test_a_fault_is_found_in_its_own_case(tmp_path, fault, dtype):
    build, name, cause = WRONG[fault]
    report = check_consistency(build(tmp_path, dtype))
    assert not report.ok and outcomes(report)[name] == cause, report
    assert name == "examples" or outcomes(report)["examples"] == "pass"


@pytest.mark.newest
def test_the_first_module_that_leaks_is_named_and_the_fix_works(tmp_path):
    trainer = trainer_of(tmp_path, name="lfm2", collator=DataCollatorWithFlattening())
    case = check_consistency(trainer).cases[0]
    assert ".conv" in case.first_module and "unpad(trainer)" in case.fix
    unpad(trainer)
    assert_consistent(trainer)


@pytest.mark.newest
def test_a_hybrid_that_lacks_the_kernels_for_packing_gets_the_cause_and_a_fix_that_works(tmp_path):
    report = check_consistency(trainer := sft(tmp_path, name="lfm2", packing=True))
    assert not report.ok and str(report).count("of the inputs. hf_padkit.unpad(trainer)") == 1
    unpad(trainer)
    assert_consistent(trainer)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.order = random.Random(0)

    def __iter__(self):
        return iter(self.order.sample(UNLABELLED * 2, 16))


TRAINED = {
    "masks from a generator": lambda folder: trainer_of(
        folder,
        name="bert",
        head="masked_lm",
        rows=Stream(),
        collator=DataCollatorForLanguageModeling(encoder_tokenizer(), mlm_probability=0.5, seed=3),
    ),
    "SFT": partial(sft, packing=True, adapter=True, logging_steps=1),
    "PadkitTrainer": partial(trainer_of, kind=PadkitTrainer, name="gpt2"),
}


@pytest.mark.parametrize("build", TRAINED.values(), ids=TRAINED)
def test_training_afterwards_gives_the_same_weights_and_logs(tmp_path, build):
    runs = []
    for is_checked in (False, True):
        trainer = build(tmp_path)
        if is_checked:
            assert check_consistency(trainer).cases[0].status == "pass"
            assert trainer.optimizer is None and all(weight.grad is None for weight in trainer.model.parameters())
        trainer.train()
        logs = [
            {key: value for key, value in one.items() if "loss" in key or key in ("entropy", "num_tokens")}
            for one in trainer.state.log_history
        ]
        runs.append(([weight.tolist() for weight in trainer.model.parameters()], logs))
    assert runs[0] == runs[1]


class Once(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = (row for row in ROWS)

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"collator": list}, "list"),
        (
            {"collator": lambda rows: {"inputs_embeds": torch.ones(2, 3, 32), "labels": torch.ones(2, 3).long()}},
            "token ids",
        ),
        ({"rows": None}, "train_dataset"),
        ({"rows": Once()}, "use up"),
    ],
)
def test_a_trainer_that_cannot_be_read_is_skipped_and_never_called_consistent(tmp_path, options, cause):
    report = check_consistency(trainer := trainer_of(tmp_path, **options))
    assert {case.status for case in report.cases} == {"skipped"} and cause in report.cases[0].reason
    assert not report.ok and "onsistent" not in str(report)
    with pytest.raises(AssertionError, match=cause):
        assert_consistent(trainer)


def test_a_trainer_takes_no_inputs(tmp_path):
    with pytest.raises(PadkitError, match="leave out inputs"):
        check_consistency(trainer_of(tmp_path), inputs=IDS)
