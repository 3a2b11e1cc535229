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
from benchmarks.harness import Settings, now, peak_bytes, print_figure, print_ratios, quiet_arguments
from hf_padkit import PadkitTrainer, encode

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
    name = "distilbert/distilgpt2"
    tokenizer, rows = _encoded(settings, name, "dolly_5k.jsonl", 24)
    _compare(settings, "distilgpt2 on Dolly", settings.model(AutoModelForCausalLM, name), tokenizer, rows, 8, 1.25)


def shared_beginning(settings: Settings) -> None:
    name = "distilbert/distilgpt2"
    tokenizer, rows = _encoded(settings, name, "dolly_5k.jsonl", 16)
    stem = tokenizer(" ".join(settings.texts("dolly_5k.jsonl")[:60]), truncation=True, max_length=300)["input_ids"]
    rows = [{"input_ids": stem + row["input_ids"], "labels": [-100] * len(stem) + row["labels"]} for row in rows]
    model = settings.model(AutoModelForCausalLM, name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    _compare(settings, "distilgpt2 without dropout, after the same 300 tokens", model, tokenizer, rows, 8, 2.5)


def chats(settings: Settings) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, rows = _encoded(settings, name, "mathdial_chat.jsonl", 4)
    _compare(settings, "SmolLM2-135M on MathDial", settings.model(AutoModelForCausalLM, name), tokenizer, rows, 2, 1.1)


def memory(settings: Settings) -> None:
    sparse = small_llama(settings)
    sparse.resize_token_embeddings(150_000, mean_resizing=False)
    dense = deepcopy(sparse)
    dense.register_forward_hook(lambda *_: None)  # a hook is shown all logits
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 150_000, (16, 256)).tolist()]
    ours, with_all_logits = (
        peak_bytes(partial(training_seconds, settings, model, rows, PadkitTrainer, None, 16, 1, max_batch_tokens=4096))
        for model in (sparse, dense)
    )
    print("\nA pass of 4,096 tokens through the small Llama, with a vocabulary of 150,000")
    print_figure("peak memory over that with all logits", ours / with_all_logits, at_most=1 / 3)


def _encoded(settings: Settings, name: str, file: str, count: int) -> tuple[Any, Rows]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = encode(settings.rows(file)[:count], tokenizer)
    return tokenizer, [{field: list(row[field][:700]) for field in ("input_ids", "labels")} for row in rows]


def _compare(settings: Settings, title: str, model: Any, tokenizer: Any, rows: Rows, step: int, target: float) -> None:
    from trl import SFTConfig, SFTTrainer

    sft = partial(SFTConfig, gradient_checkpointing=False)
    timed, padding = partial(training_seconds, settings, model, rows), DataCollatorForSeq2Seq(tokenizer)
    model(torch.tensor([rows[0]["input_ids"][:32]], device=model.device)).logits.sum().backward()  # a warm-up
    model.zero_grad()
    seconds = {
        "padkit": timed(PadkitTrainer, None, step, 1, warm_up=True),
        "batch size 1": timed(Trainer, padding, 1, step),
        "flattening on SDPA": timed(Trainer, DataCollatorWithFlattening(), 2, step // 2),
        "batch_rebalance": timed(Trainer, padding, 2, step // 2, strategy="batch_rebalance"),
        "SFTTrainer, batch size 1": timed(SFTTrainer, None, 1, step, arguments=sft, processing_class=tokenizer),
    }
    fastest = min(list(seconds)[1:], key=seconds.__getitem__)
    tokens = sum(len(row["input_ids"]) for row in rows)
    print_ratios(f"Training {title}: {len(rows)} rows, {tokens} tokens, steps of {step}", seconds, {fastest: target})


def training_seconds(
    settings: Settings,
    model: Any,
    rows: Rows,
    kind: type,
    collator: Any,
    batch_size: int,
    accumulation: int,
    strategy: str = "random",
    arguments: Callable[..., TrainingArguments] = TrainingArguments,
    warm_up: bool = False,
    **options: Any,
) -> float:
    """With `warm_up`, it times a second epoch on the same model, since the first holds padkit's first audit."""
    with tempfile.TemporaryDirectory() as folder:
        args = quiet_arguments(
            settings,
            folder,
            arguments,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
            train_sampling_strategy=strategy,
            remove_unused_columns="input_ids" in rows[0],
        )
        clock = StepClock()
        data = Dataset.from_list(rows) if "input_ids" in rows[0] else rows
        trainer = kind(deepcopy(model), args, collator, data, callbacks=[clock], **options)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        if warm_up:
            first_epoch = clock.seconds
            trainer.train()
            print(f"\nWarm-up: the first epoch of {kind.__name__} took {first_epoch:.4g} s")
            print_figure("over a later one", first_epoch / clock.seconds, at_most=2)
    return clock.seconds
