"""Which rows a step holds, how large its passes are, and what a run leaves behind."""

import json

import pytest
import torch
from datasets import Dataset
from torch.utils.data import BatchSampler, RandomSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from hf_padkit import (
    LengthGroupedBatchSampler,
    LengthGroupedStream,
    PadkitError,
    PadkitTrainer,
    PadkitTrainerMixin,
    UnifiedCollator,
)
from tests.support.training import arguments, assert_exact_steps, in_steps, problem, record_batches, relative_error
from tests.support.zoo import tiny_model

LEARNING = {"learning_rate": 0.05, "train_sampling_strategy": "random", "num_train_epochs": 3}


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def rows_in(batch):
    if "cu_seq_lens_q" in batch:
        return [ids.tolist() for ids in batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())]
    return [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


@pytest.mark.newest  # the oldest stock Trainer divides by the accumulation twice
@pytest.mark.parametrize("changes", [{}, {"data_seed": 5, "dataloader_num_workers": 1}, {"dataloader_drop_last": True}])
def test_final_weights_equal_the_stock_trainers(tmp_path, changes):
    moves = []
    for kind in (Trainer, PadkitTrainer):
        model, rows = problem("llama", count=14)
        rows = [{"input_ids": row["input_ids"], "labels": [-100, *row["input_ids"][1:]]} for row in rows[:13]]
        before = weights(model)
        args = arguments(tmp_path, **LEARNING | changes)
        trainer = kind(model, args, UnifiedCollator(None, model=model), Dataset.from_list(rows))
        trainer.train()
        moves.append((weights(model) - before, trainer.state.global_step, trainer.state.epoch))
    assert relative_error(moves[1][0], moves[0][0]) < 1e-4
    assert moves[1][1:] == moves[0][1:]


@pytest.mark.parametrize(("name", "flat"), [("llama", True), ("tags", True), ("mamba", False), ("classes", False)])
def test_passes_are_flat_where_that_is_safe_and_keep_the_cap(tmp_path, name, flat):
    model, rows = problem(name, count=16)
    seen = record_batches(model)
    args = arguments(tmp_path, per_device_train_batch_size=8)
    trainer = PadkitTrainer(model, args, train_dataset=rows, max_batch_tokens=50)
    metrics = trainer.train().metrics
    assert all(("attention_mask" not in batch) == flat and batch["input_ids"].numel() <= 50 for batch in seen)
    real, positions = sum(len(ids) for b in seen for ids in rows_in(b)), sum(b["input_ids"].numel() for b in seen)
    assert real < positions or flat
    assert metrics["padding_fraction"] == 0  # what does not run flat runs compact
    assert trainer.state.log_history[0]["real_tokens_per_second"] > 0


def test_no_pass_is_larger_than_a_stock_batch(tmp_path):
    model, rows = problem("llama", count=16)
    seen = record_batches(model)
    PadkitTrainer(model, arguments(tmp_path, gradient_accumulation_steps=8), train_dataset=rows).train()
    assert max(batch["input_ids"].numel() for batch in seen) <= 2 * max(len(row["input_ids"]) for row in rows)


def ordering(name, rows):
    """Trainer options and argument changes for each way to order the rows."""
    dataset = Dataset.from_list(rows)
    return {
        "random": ({"train_dataset": dataset}, {}),
        "grouped": ({"train_dataset": dataset}, {"train_sampling_strategy": "group_by_length"}),
        "budget": ({"train_dataset": rows, "batch_sampler": LengthGroupedBatchSampler(rows, max_batch_tokens=60)}, {}),
        "own_generator": (
            {
                "train_dataset": rows,
                "batch_sampler": BatchSampler(RandomSampler(rows, generator=torch.Generator()), 2, drop_last=False),
            },
            {},
        ),
        "stream": ({"train_dataset": dataset.to_iterable_dataset().shuffle(0, buffer_size=5)}, {"max_steps": 9}),
        "grouped_stream": ({"train_dataset": LengthGroupedStream(rows, batch_size=2, buffer_size=8)}, {"max_steps": 9}),
    }[name]


@pytest.mark.parametrize("name", ["random", "grouped", "budget", "own_generator", "stream", "grouped_stream"])
def test_each_epoch_covers_every_row_and_a_resumed_run_ends_with_the_same_weights(tmp_path, name):
    def run(checkpoint=None):
        model, rows = problem("gpt2", count=12, resid_pdrop=0.1)
        del rows[2]
        options, changes = ordering(name, rows)
        seen = record_batches(model)
        args = arguments(tmp_path, **LEARNING | changes, save_strategy="steps", save_steps=1, optim="adamw_torch")
        PadkitTrainer(model, args, **options).train(checkpoint)
        return weights(model), [ids for batch in seen for ids in rows_in(batch)], [row["input_ids"] for row in rows]

    final, seen, rows = run()
    epochs = in_steps(seen, len(rows))
    assert [sorted(epoch) for epoch in epochs] == [sorted(rows)] * 3
    assert epochs[0] != epochs[1]
    hookless = "stream" in name and not hasattr(Trainer, "get_resumed_dataloader")
    for step in (1,) if hookless else (1, 3, 4):
        assert torch.equal(run(str(tmp_path / f"checkpoint-{step}"))[0], final)
    assert "padkit" not in (tmp_path / "checkpoint-1" / "config.json").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1").config._attn_implementation == "sdpa"


def test_a_stream_gets_exact_steps(tmp_path):
    model, rows = problem("seq2seq")
    stream = Dataset.from_list(rows).to_iterable_dataset()
    trainer = PadkitTrainer(model, arguments(tmp_path, max_steps=4), train_dataset=stream)
    assert_exact_steps(trainer, [*in_steps(rows, 4), rows[:4]])


def test_a_sampler_whose_length_changes_loses_no_row(tmp_path):
    model, rows = problem("classes")

    class Changing:
        size = 4

        def set_epoch(self, epoch):
            self.size = (4, 1, 6)[epoch]

        def __iter__(self):
            return iter(in_steps(list(range(len(rows))), self.size))

    seen = record_batches(model)
    PadkitTrainer(model, arguments(tmp_path, num_train_epochs=3), train_dataset=rows, batch_sampler=Changing()).train()
    assert sorted(ids for batch in seen for ids in rows_in(batch)) == sorted(row["input_ids"] for row in rows * 3)


def test_mask_columns_reach_the_collator_and_others_never_reach_the_model(tmp_path):
    model, rows = problem("llama")
    rows = [row for row in rows if set(row["labels"]) != {-100}]
    masks = [[int(label != -100) for label in row["labels"]] for row in rows]
    raw = [{"input_ids": row["input_ids"], "completion_mask": mask} for row, mask in zip(rows, masks, strict=True)]
    dataset = Dataset.from_list([row | {"score": 0.5, "note": "text", "parts": [1]} for row in raw])
    seen, collator = record_batches(model), UnifiedCollator(None)
    trainer = PadkitTrainer(model, arguments(tmp_path), collator, dataset)
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert not {"score", "note", "parts", "completion_mask"} & set(seen[0])
    assert "labels" in trainer.data_collator(raw)
    assert "labels" not in collator([{"input_ids": [11, 12]}])


def test_rows_that_come_padded_lose_their_padding(tmp_path):
    model, rows = problem("llama")
    fills = {"input_ids": 0, "labels": -100, "attention_mask": 0}
    masked = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
    padded = [{name: [*ids, *[fills[name]] * (40 - len(ids))] for name, ids in row.items()} for row in masked]
    trainer = PadkitTrainer(model, arguments(tmp_path), train_dataset=padded)
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert trainer.state.log_history[-1]["padding_fraction"] == 0


def test_what_cannot_work_is_refused(tmp_path):
    model, rows = problem("mamba")
    with pytest.raises(PadkitError, match="examples_leak"):
        PadkitTrainer(model, arguments(tmp_path), train_dataset=rows, padding_free=True).train()
    with pytest.raises(PadkitError, match=r"Row 7.*vocabulary"):
        PadkitTrainer(
            model, arguments(tmp_path), train_dataset=[*rows[:7], {"input_ids": [5, 999], "labels": [5, 6]}]
        ).train()

    class TensorParallel(PadkitTrainer):
        def get_tp_size(self):
            return 2

    with pytest.raises(PadkitError, match="tensor parallelism"):
        TensorParallel(model, arguments(tmp_path), train_dataset=rows)


@pytest.mark.pretrained
def test_raw_text_is_masked_alike_however_the_step_is_split(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    texts = Dataset.from_dict({"text": ["the baker opened the door " * count for count in (1, 7, 2, 5)]})
    losses = []
    for cap in (20, 500):
        model = problem("masked_lm", vocab_size=len(tokenizer))[0]
        trainer = PadkitTrainer(
            model, arguments(tmp_path), None, texts, processing_class=tokenizer, max_batch_tokens=cap
        )
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert losses[0] > 1


@pytest.mark.newest
@pytest.mark.pretrained
@pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")
@pytest.mark.parametrize("unified", [False, True])
def test_trls_trainer_takes_the_mixin(tmp_path, unified):
    from trl import SFTConfig, SFTTrainer

    class Ours(PadkitTrainerMixin, SFTTrainer):
        pass

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [{"prompt": "Count: " + "one " * size, "completion": " two" * (9 - size)} for size in range(1, 7)]
    moves = []
    for kind in (SFTTrainer, Ours):
        model = tiny_model("llama", vocab_size=len(tokenizer))
        before, collator = weights(model), UnifiedCollator(tokenizer) if unified and kind is Ours else None
        args = arguments(tmp_path, SFTConfig, learning_rate=0.05, bf16=False)
        trainer = kind(model, args, collator, Dataset.from_list(rows), processing_class=tokenizer)
        trainer.train()
        moves.append(weights(model) - before)
    assert relative_error(moves[1], moves[0]) < 1e-4
    assert "mean_token_accuracy" in json.dumps(trainer.state.log_history)
