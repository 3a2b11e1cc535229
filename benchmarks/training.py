"""Whole Trainer runs: PadkitTrainer beside the stock Trainer's ways of batching."""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    PrinterCallback,
    Trainer,
)

from benchmarks.attention import small_llama
from benchmarks.harness import Settings, peak_bytes, print_figure, print_ratios, quiet_arguments, race
from hf_padkit import PadkitTrainer

TARGETS = {"default": 3, "batch_rebalance": 1.3, "flattening on SDPA": 1.4, "group_by_length": 1}
STOCK_COLLATOR = "time with DataCollatorForSeq2Seq"


def run(settings: Settings) -> None:
    rows = settings.rows("dolly_5k.jsonl")
    texts = [row["text"] if "text" in row else f"{row['prompt']}\n{row['completion']}" for row in rows]
    gpt2 = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    if settings.on_gpu:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        tokenizer, model = AutoTokenizer.from_pretrained(name), settings.model(AutoModelForCausalLM, name)
        _language_model(settings, "SmolLM2-135M", model, tokenizer, _encode(tokenizer, texts[:1024], 1024), 32, 4)
    else:  # `savings` trains the pretrained models
        ids = [[token % 4095 + 1 for token in row] for row in _encode(gpt2, texts[:96], 1024)]
        _language_model(settings, "Llama, 2 layers of width 256", small_llama(settings), gpt2, ids, 8, 4)
    _classifier(settings)


def _encode(tokenizer: Any, texts: list[str], limit: int) -> list[list[int]]:
    return tokenizer(texts, truncation=True, max_length=limit)["input_ids"]


def _train(settings: Settings, kind: type, model: Any, collator: Any, data: Dataset, **changes: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(deepcopy(model), quiet_arguments(settings, folder, **changes), collator, data)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def _contenders(train: Callable[..., None], padding: Any) -> dict[str, Callable[[], None]]:
    contenders = {"padkit": partial(train, PadkitTrainer, collator=None)}
    for name, strategy in {"default": "random", "batch_rebalance": None, "group_by_length": None}.items():
        contenders[name] = partial(train, Trainer, collator=padding, train_sampling_strategy=strategy or name)
    return contenders


def _language_model(
    settings: Settings,
    title: str,
    model: Any,
    tokenizer: Any,
    ids: list[list[int]],
    batch_size: int,
    accumulation: int,
) -> None:
    tokenizer = deepcopy(tokenizer)
    tokenizer.pad_token_id = model.config.pad_token_id
    train = partial(
        _train,
        settings,
        model=model,
        data=Dataset.from_dict({"input_ids": ids, "labels": ids}),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
    )
    contenders = _contenders(train, DataCollatorForSeq2Seq(tokenizer))
    contenders["flattening on SDPA"] = partial(train, Trainer, collator=DataCollatorWithFlattening())
    contenders[STOCK_COLLATOR] = partial(train, PadkitTrainer, collator=DataCollatorForSeq2Seq(tokenizer))
    peaks = {name: peak_bytes(contenders[name]) for name in ("padkit", "default")}
    seconds = race(contenders, settings.repeats, warm=True)
    with_stock_collator = seconds.pop(STOCK_COLLATOR)
    print_ratios(f"Training {title}: {len(ids)} rows, batch {batch_size} x {accumulation}", seconds, TARGETS)
    print_figure(STOCK_COLLATOR, with_stock_collator / seconds["padkit"], at_most=1.1)
    print_figure("real tokens per second", sum(map(len, ids)) / seconds["padkit"])
    print_figure("peak memory over the default's", peaks["padkit"] / peaks["default"], at_most=1)


def _classifier(settings: Settings) -> None:
    rows = settings.rows("medquad_qtype.jsonl")
    if not isinstance(rows[0].get("label"), int):
        print("\nTraining a classifier: skipped, since the rows have no integer `label`")
        return
    name, batch_size = "sentence-transformers/all-MiniLM-L6-v2", 64 if settings.on_gpu else 8
    rows = rows if settings.on_gpu else rows[:: max(1, len(rows) // 32)][:32]
    labels = [row["label"] for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = settings.model(AutoModelForSequenceClassification, name, num_labels=max(labels) + 1)
    data = Dataset.from_dict(
        {
            "input_ids": _encode(tokenizer, [row["text"] for row in rows], 512 if settings.on_gpu else 256),
            "labels": labels,
        }
    )
    train = partial(
        _train, settings, model=model, data=data, per_device_train_batch_size=batch_size, gradient_accumulation_steps=4
    )
    contenders = _contenders(train, DataCollatorWithPadding(tokenizer))
    contenders["default"](data=data.select(range(2)))
    seconds = race(contenders, settings.repeats, warm=True)
    print_ratios(f"Training a MiniLM classifier: {len(rows)} rows, batch {batch_size} x 4", seconds, {})
