"""Collating batches of 32 encoded rows, with every check on, beside the stock collators and TRL's."""

import json
import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, DataCollatorWithFlattening

from benchmarks.harness import Settings, print_ratios, race, use_threads
from hf_padkit import UnifiedCollator, encode
from hf_padkit.errors import PadkitWarning

BATCH_SIZE = 32
MOST_ROWS = 5000
MAX_LENGTH = 1024


def run(settings: Settings) -> None:
    use_threads(1)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    batches = _batches(settings, tokenizer)
    padded = {"padkit": UnifiedCollator(tokenizer), "DataCollatorForSeq2Seq": DataCollatorForSeq2Seq(tokenizer)}
    flat = {
        "padkit": UnifiedCollator(tokenizer, padding_free=True),
        "DataCollatorWithFlattening": DataCollatorWithFlattening(return_flash_attn_kwargs=True),
    }
    try:
        from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
    except ImportError:
        print("TRL is not installed, so its collator is skipped.")
    else:
        padded["TRL"] = DataCollatorForLanguageModeling(pad_token_id=tokenizer.pad_token_id)
        flat["TRL"] = DataCollatorForLanguageModeling(pad_token_id=tokenizer.pad_token_id, padding_free=True)
    what = f"{len(batches)} batches of {BATCH_SIZE}"
    _compare(f"Padding {what}", padded, batches, settings, {"DataCollatorForSeq2Seq": 25, "TRL": 4})
    _compare(f"Flattening {what}", flat, batches, settings, {})


def _batches(settings: Settings, tokenizer: Any) -> list[list[dict[str, Any]]]:
    with warnings.catch_warnings(action="ignore", category=PadkitWarning):
        encoded = encode(
            settings.rows("dolly_5k.jsonl")[:MOST_ROWS], tokenizer, task="causal_lm", max_length=MAX_LENGTH
        )
    rows = [{name: row[name] for name in ("input_ids", "attention_mask", "labels")} for row in encoded]
    random.Random(0).shuffle(rows)
    # Rows from a Dataset are fresh lists, whose ids and labels share no integers.
    rows = json.loads(json.dumps(rows))
    return [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]


def _compare(
    title: str, collators: dict[str, Any], batches: list[Any], settings: Settings, targets: dict[str, float]
) -> None:
    ours = collators["padkit"](batches[0])
    for name, collator in collators.items():
        theirs = collator(batches[0])
        if not all(torch.equal(ours[field], theirs[field]) for field in ("input_ids", "labels")):
            raise AssertionError(f"{name} makes another batch, so the times cannot be compared.")
    contenders = {name: partial(_collate_all, collator, batches) for name, collator in collators.items()}
    print_ratios(title, race(contenders, settings.repeats), targets)


def _collate_all(collator: Callable[[Any], object], batches: list[Any]) -> None:
    for batch in batches:
        collator(batch)
