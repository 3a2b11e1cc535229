"""Steps of the stock Trainer, with `unpad` and without."""

import random
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from benchmarks.harness import Settings, print_figure, print_ratios, race
from hf_padkit import unpad

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
QUIET = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}


def run(settings: Settings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = QUIET | {"output_dir": folder, "use_cpu": not settings.on_gpu, "bf16": settings.on_gpu}
        _stock_trainer(settings, options, SMOL, target=1.8)
        _stock_trainer(settings, options, GPT2, target=1.35)
    _without_padding(settings)


def _stock_trainer(settings: Settings, options: dict[str, Any], name: str, target: float) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [row.get("text") or f"{row['prompt']}\n{row['completion']}" for row in settings.rows("dolly_5k.jsonl")]
    random.Random(0).shuffle(texts)
    limit = 1024 if settings.on_gpu else 256
    ids = tokenizer(texts[:800], truncation=True, max_length=limit)["input_ids"]
    batches = [ids[first : first + 8] for first in range(0, len(ids), 8)]
    # One batch stands for all, from those whose share of padding is nearest to theirs. A CPU takes the smallest.
    share = sum(map(len, ids)) / sum(map(_positions, batches))
    batches.sort(key=lambda batch: abs(sum(map(len, batch)) / _positions(batch) - share))
    typical = batches[0] if settings.on_gpu else min(batches[: 1 + len(batches) // 7], key=_positions)

    def trainer() -> Trainer:
        data = Dataset.from_dict({"input_ids": typical, "labels": typical})
        model = settings.model(AutoModelForCausalLM, name)
        return Trainer(model, TrainingArguments(**options), DataCollatorForSeq2Seq(tokenizer), data)

    title = f"A Trainer step of {name.split('/')[1]} on Dolly, cut at {limit:,}, {1 - share:.0%} padding"
    _race_steps(settings, title, trainer, target)


def _positions(batch: list[list[int]]) -> int:
    return len(batch) * max(map(len, batch))


def _race_steps(settings: Settings, title: str, build: Callable[[], Trainer], target: float) -> None:
    """Times the forward and backward passes and the update, on one batch of all the trainer's rows."""
    steps = {}
    for name in ("padkit", "padded"):
        trainer = build()
        if name == "padkit":
            unpad(trainer)
        batch = trainer.data_collator(list(trainer.train_dataset))
        trainer.create_optimizer()
        trainer.current_gradient_accumulation_steps = 1
        _step(trainer, {key: values[:, :4] for key, values in batch.items()})  # makes the optimizer's state
        steps[name] = partial(_step, trainer, batch)
    mask = batch["attention_mask"]
    sizes = f"{len(mask)} rows of {mask.shape[1]} positions, {int(mask.sum())} tokens"
    print_ratios(
        f"{title}\n  timed on one batch: {sizes}",
        race(steps, settings.repeats, warm=True),
        {"padded": target},
    )


def _step(trainer: Trainer, batch: dict[str, torch.Tensor]) -> None:
    with trainer.accelerator.autocast():
        trainer.training_step(trainer.model, dict(batch))
    trainer.optimizer.step()
    trainer.model.zero_grad()


def _without_padding(settings: Settings) -> None:
    padded = settings.model(AutoModelForCausalLM, GPT2, half=settings.on_gpu)
    unpad(ours := deepcopy(padded))
    shape = (32, 256) if settings.on_gpu else (4, 32)
    ids = torch.randint(padded.config.vocab_size, shape, device=settings.device)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    with torch.no_grad():
        seconds = race({"padkit": partial(ours, **batch), "stock": partial(padded, **batch)}, 3 * settings.repeats)
    print(f"\nA forward pass of distilgpt2 on {shape[0]} rows of {shape[1]} tokens, without padding")
    print_figure("time over the stock model's", seconds["padkit"] / seconds["stock"], at_most=1.03)
