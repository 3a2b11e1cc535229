"""PadkitTrainer regroups the examples of another collator's batches. The oracle is the stock Trainer."""

from copy import deepcopy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Trainer,
)

from hf_padkit import PadkitTrainer, PadkitWarning
from tests.support.training import (
    arguments,
    assert_exact_steps,
    in_steps,
    numeral_tokenizer,
    problem,
    relative_error,
    steps_of,
)

TOKENIZER = numeral_tokenizer(mask_token="3")
ONE_BATCH_A_STEP = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
COLLATORS = {
    "llama": lambda _: DataCollatorForSeq2Seq(TOKENIZER, pad_to_multiple_of=8),
    "masked_lm": lambda _: DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.4, seed=5),
    "seq2seq": lambda model: DataCollatorForSeq2Seq(TOKENIZER, model),
    "classes": lambda _: DataCollatorWithPadding(TOKENIZER),
    "tags": lambda _: DataCollatorForTokenClassification(TOKENIZER),
}
# Older stock Trainers count a label that no token predicts.
AS_STOCK = pytest.mark.newest


def last_log(trainer):
    return trainer.state.log_history[-1]


@pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[AS_STOCK] * (name == "llama")) for name in COLLATORS])
def test_the_update_stays_and_the_padding_goes(name, tmp_path):
    model, rows = problem(name)
    rows = [{"input_ids": row["input_ids"]} for row in rows] if name == "masked_lm" else rows
    stock, ours = (
        kind(deepcopy(model), arguments(tmp_path, **ONE_BATCH_A_STEP), COLLATORS[name](model), rows)
        for kind in (Trainer, PadkitTrainer)
    )
    assert relative_error(steps_of(ours), steps_of(stock)) < 1e-4
    assert last_log(ours)["positions_saved"] > 0.3 and last_log(ours)["padding_fraction"] < 0.05


@pytest.mark.parametrize(
    ("name", "collator"),
    [("gpt2", DataCollatorForLanguageModeling(TOKENIZER, mlm=False)), ("mamba", DataCollatorWithFlattening())],
)
def test_where_the_stock_trainer_miscounts_or_leaks_the_step_is_that_of_the_rows_alone(name, collator, tmp_path):
    model, rows = problem(name)
    rows = [dict.fromkeys(("input_ids", "labels"), row["input_ids"]) for row in rows]
    trainer = PadkitTrainer(model, arguments(tmp_path), collator, [{"input_ids": row["input_ids"]} for row in rows])
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert last_log(trainer)["padding_fraction"] < 0.05


def test_a_stream_with_workers_an_adapter_and_checkpointing(tmp_path):
    model, rows = problem("llama")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    args = arguments(tmp_path, max_steps=3, dataloader_num_workers=1, gradient_checkpointing=True)
    stream = Dataset.from_list(rows).to_iterable_dataset()
    assert_exact_steps(trainer := PadkitTrainer(model, args, COLLATORS["llama"](model), stream), in_steps(rows, 4))
    assert last_log(trainer)["padding_fraction"] == 0


def labelling_the_padding(rows):
    batch = TOKENIZER.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].clone()}


def with_a_field_of_its_own(rows):
    return {**DataCollatorForSeq2Seq(TOKENIZER)(rows), "weights": torch.ones(len(rows))}


@AS_STOCK
@pytest.mark.parametrize(
    ("collator", "cause"), [(labelling_the_padding, "labels on the padding"), (with_a_field_of_its_own, "`weights`")]
)
def test_batches_that_cannot_be_taken_apart_run_as_they_are(collator, cause, tmp_path):
    model, rows = problem("llama")
    stock, ours = (
        kind(deepcopy(model), arguments(tmp_path, **ONE_BATCH_A_STEP), collator, rows)
        for kind in (Trainer, PadkitTrainer)
    )
    with pytest.warns(PadkitWarning, match=f"{collator.__name__} run as they are.*{cause}") as caught:
        assert relative_error(steps_of(ours), steps_of(stock)) < 1e-4
    assert sum(one.category is PadkitWarning for one in caught) == 1


@AS_STOCK
def test_a_later_batch_that_cannot_be_taken_apart(tmp_path):
    model, rows = problem("llama", count=12)
    rows[8] = {"input_ids": [5, 6], "labels": [5, 6]}

    def collator(rows):
        is_odd = any(row["input_ids"] == [5, 6] for row in rows)
        return labelling_the_padding(rows) if is_odd else DataCollatorForSeq2Seq(TOKENIZER)(rows)

    args = arguments(tmp_path, max_steps=2, **ONE_BATCH_A_STEP)
    stock, ours = (kind(deepcopy(model), args, collator, rows) for kind in (Trainer, PadkitTrainer))
    with pytest.warns(PadkitWarning, match="run as they are, since it has labels on the padding"):
        assert relative_error(steps_of(ours), steps_of(stock)) < 1e-4
