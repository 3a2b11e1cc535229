"""What the sparse head and shared beginnings gain in training, beside the fastest stock set-ups."""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.attention import small_llama
from benchmarks.harness import Seconds, Settings, now, peak_bytes, print_figure, print_ratios, quiet_arguments, race
from hf_padkit import PadkitTrainer, encode

GPT2 = "distilbert/distilgpt2"
Rows = list[dict[str, list[int]]]


class StepClock(TrainerCallback):
    """Leaves out what is done once for a run, such as padkit's measuring."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self.start


def run(settings: Settings) -> None:
    for part in (dolly, shared_beginning, chats, memory):
        part(settings)


def dolly(settings: Settings) -> None:
    tokenizer, rows = encoded(settings, GPT2, "dolly_5k.jsonl", 8, 256)
    _compare(settings, "distilgpt2 on Dolly", settings.model(AutoModelForCausalLM, GPT2), tokenizer, rows, 1.25)


def shared_beginning(settings: Settings) -> None:
    tokenizer, rows = encoded(settings, GPT2, "dolly_5k.jsonl", 6, 100)
    stem = tokenizer(" ".join(settings.texts("dolly_5k.jsonl")[:60]), truncation=True, max_length=200)["input_ids"]
    rows = [{"input_ids": stem + row["input_ids"], "labels": [-100] * len(stem) + row["labels"]} for row in rows]
    model = settings.model(AutoModelForCausalLM, GPT2, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    _compare(settings, "distilgpt2 without dropout, after the same 200 tokens", model, tokenizer, rows, 2.5)


def chats(settings: Settings) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, rows = encoded(settings, name, "mathdial_chat.jsonl", 2, 400)
    _compare(settings, "SmolLM2-135M on MathDial", settings.model(AutoModelForCausalLM, name), tokenizer, rows, 1.1)


def memory(settings: Settings) -> None:
    sparse = small_llama(settings)
    sparse.resize_token_embeddings(150_000, mean_resizing=False)
    dense = deepcopy(sparse)
    dense.register_forward_hook(lambda *_: None)  # a hook is shown all logits
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 150_000, (16, 256)).tolist()]
    ours, with_all_logits = (
        peak_bytes(steps_of(settings, model, rows, PadkitTrainer, None, 16, 1, max_batch_tokens=4096))
        for model in (sparse, dense)
    )
    print("\nA pass of 4,096 tokens through the small Llama, with a vocabulary of 150,000")
    print_figure("peak memory over that with all logits", ours / with_all_logits, at_most=1 / 3)


def encoded(settings: Settings, name: str, file: str, count: int, limit: int) -> tuple[Any, Rows]:
    """Return the first rows that still have labels once they are cut at `limit`."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = encode(settings.rows(file)[: 4 * count], tokenizer)
    cut = [{field: list(row[field][:limit]) for field in ("input_ids", "labels")} for row in rows]
    return tokenizer, [row for row in cut if max(row["labels"]) >= 0][:count]


class FusedHeadTrainer(Trainer):
    """The stock Trainer with torch's own fused head, on the positions that have a label."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.pop("labels")[:, 1:]
        states = model.base_model(**inputs, use_cache=False)[0][:, :-1][labels != -100]
        options = {"reduction": "sum", "options": torch.nn.LinearCrossEntropyOptions()}
        options |= {} if len(states) >= states.shape[1] else {"options": None}  # as torch advises
        loss = torch.nn.functional.linear_cross_entropy(states, model.lm_head.weight, labels[labels != -100], **options)
        return loss / num_items_in_batch


def _compare(settings: Settings, title: str, model: Any, tokenizer: Any, rows: Rows, target: float) -> None:
    from trl import SFTConfig, SFTTrainer

    sft, size = partial(SFTConfig, gradient_checkpointing=False), len(rows)
    step, padding = partial(steps_of, settings, model, rows), DataCollatorForSeq2Seq(tokenizer)
    contenders = {
        "padkit": step(PadkitTrainer, None, size, 1),
        "batch size 1": step(Trainer, padding, 1, size),
        "SFTTrainer, batch size 1": step(SFTTrainer, None, 1, size, arguments=sft, processing_class=tokenizer),
        "linear_cross_entropy, flattened": step(FusedHeadTrainer, DataCollatorWithFlattening(), 2, size // 2),
    }
    first = contenders["padkit"]()
    seconds = race(contenders, settings.repeats, warm=True)
    fastest, tokens = min(list(seconds)[1:], key=seconds.__getitem__), sum(len(row["input_ids"]) for row in rows)
    print_ratios(f"A step of {title}: {size} rows, {tokens} tokens", seconds, {fastest: target})
    print_figure("padkit's first step over a later one", first / seconds["padkit"], at_most=2)


def steps_of(
    settings: Settings,
    model: Any,
    rows: Rows,
    kind: type,
    collator: Any,
    batch_size: int,
    accumulation: int,
    arguments: Callable[..., TrainingArguments] = TrainingArguments,
    **options: Any,
) -> Callable[[], Seconds]:
    """Return a call that trains a copy of the model for one more epoch, and gives the time of its steps alone."""
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    folder, clock, is_encoded = tempfile.TemporaryDirectory(), StepClock(), "input_ids" in rows[0]
    args = quiet_arguments(settings, folder.name, arguments, remove_unused_columns=is_encoded, **sizes)
    data = Dataset.from_list(rows) if is_encoded else rows
    trainer = kind(deepcopy(model), args, collator, data, callbacks=[clock], **options)
    trainer.remove_callback(PrinterCallback)

    def train(_kept_until_the_end: object = folder) -> Seconds:
        trainer.train()
        return Seconds([clock.seconds])

    return train
