"""LengthGroupedBatchSampler and sequence_lengths beside Transformers' LengthGroupedSampler."""

import json
import multiprocessing
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, WeightedRandomSampler

from benchmarks.harness import Settings, print_figure, print_ratios, race
from hf_padkit import LengthGroupedBatchSampler, sequence_lengths

BATCH_SIZE = 16
SCANNED_ROWS = 100_000
MILLION = 1_000_000
MODES: dict[str, dict[str, Any]] = {
    "batch size": {"batch_size": BATCH_SIZE},
    "batch size, drop_last": {"batch_size": BATCH_SIZE, "drop_last": True},
    "token cap": {"max_batch_tokens": 16_384},
    "both": {"batch_size": 32, "max_batch_tokens": 16_384},
    "padding-free": {"max_batch_tokens": 16_384, "padding_free": True},
    "weighted draws": {"batch_size": BATCH_SIZE, "sampler": WeightedRandomSampler},
}


def run(settings: Settings) -> None:
    names = ["dolly_5k.jsonl", "medquad_qtype.jsonl"] if settings.data.is_dir() else [settings.data.name]
    lengths = {name: token_counts(settings.rows(name)) for name in names}
    for name, counts in lengths.items():
        compare_padding(name, counts)
    if settings.data.is_dir():
        measure_balance(np.array(json.loads(settings.path("openchat_lengths.json").read_text())))
    else:
        print("\nBalance over 8 ranks: skipped, as it needs openchat_lengths.json")
    compare_reading(lengths[names[0]], settings.repeats)
    compare_planning(lengths[names[0]], settings.repeats)
    measure_scaling(lengths[names[0]], settings.repeats)


def token_counts(rows: list[dict[str, Any]]) -> np.ndarray:
    from transformers import AutoTokenizer

    def text_of(row: dict[str, Any]) -> str:
        known = [row[key] for key in ("text", "prompt", "completion") if isinstance(row.get(key), str)]
        return "".join(known or [value for value in row.values() if isinstance(value, str)]) or json.dumps(row)

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    return np.array([len(ids) for ids in tokenizer([text_of(row) for row in rows], verbose=False)["input_ids"]])


def stock_batches(lengths: list[int], seed: int = 0) -> Iterable[list[int]]:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    grouped = LengthGroupedSampler(BATCH_SIZE, lengths=lengths, generator=torch.Generator().manual_seed(seed))
    return BatchSampler(grouped, BATCH_SIZE, drop_last=False)


def compare_padding(name: str, lengths: np.ndarray) -> None:
    def real_share(batches: Iterable[list[int]]) -> float:
        return 100 * lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)

    sampler = LengthGroupedBatchSampler(lengths, batch_size=BATCH_SIZE)
    first = list(sampler)
    sampler.set_epoch(1)
    repeated = set(map(frozenset, first)) & set(map(frozenset, sampler))
    shuffled = np.random.default_rng(0).permutation(len(lengths)).tolist()
    print(f"\nReal tokens on {name} at batch size {BATCH_SIZE}, %")
    print_figure("padkit", real_share(first), at_least=95)
    print_figure("LengthGroupedSampler", real_share(stock_batches(lengths.tolist())))
    print_figure("random batches", real_share(BatchSampler(shuffled, BATCH_SIZE, drop_last=False)))
    print_figure("padkit batches same in two epochs", 100 * len(repeated) / len(first), at_most=10)


def measure_balance(lengths: np.ndarray) -> None:
    batches = list(LengthGroupedBatchSampler(lengths, max_batch_tokens=32_768, padding_free=True, num_replicas=8))
    tokens, squares = (np.reshape([(lengths[batch] ** power).sum() for batch in batches], (-1, 8)) for power in (1, 2))
    print("\nopenchat_lengths on 8 ranks of 32,768 tokens (multipack publishes 37 steps, 99.70% and 438)")
    print_figure("steps", len(tokens), at_most=37)
    print_figure("examples", len({row for batch in batches for row in batch}), at_least=len(lengths))
    print_figure("utilisation, %", 100 * tokens.sum() / (8 * tokens.max(axis=1).sum()), at_least=99.9)
    print_figure("L² lag", np.sqrt(np.ptp(squares, axis=1).mean()), at_most=100)


def compare_reading(lengths: np.ndarray, repeats: int) -> None:
    import pyarrow as pa
    from datasets import Dataset
    from transformers.trainer_pt_utils import LengthGroupedSampler

    offsets = np.concatenate([[0], np.cumsum(np.random.default_rng(0).choice(lengths, SCANNED_ROWS))])
    ids = pa.ListArray.from_arrays(offsets.astype(np.int32), np.ones(offsets[-1], dtype=np.int32))
    dataset = Dataset(pa.table({"input_ids": ids}), fingerprint="lengths")
    contenders = {
        "padkit": lambda: sequence_lengths(dataset),
        "LengthGroupedSampler": lambda: LengthGroupedSampler(BATCH_SIZE, dataset=dataset),
    }
    print_ratios(f"Lengths of {SCANNED_ROWS:,} rows", race(contenders, repeats), {"LengthGroupedSampler": 100})


def compare_planning(lengths: np.ndarray, repeats: int) -> None:
    array = np.random.default_rng(0).choice(lengths, MILLION)
    as_list = array.tolist()  # each gets the lengths in the form that its own reading leaves them in
    contenders = {
        "padkit": lambda: deque(LengthGroupedBatchSampler(array, batch_size=BATCH_SIZE), maxlen=0),
        "LengthGroupedSampler": lambda: deque(stock_batches(as_list), maxlen=0),
    }
    title = f"One epoch of {MILLION:,} rows, planned and yielded"
    print_ratios(title, race(contenders, repeats), {"LengthGroupedSampler": 3})


def measure_scaling(lengths: np.ndarray, repeats: int) -> None:
    print(f"\nOne rank of 1,024: {10 * MILLION:,} rows against {MILLION:,}")
    for name, options in MODES.items():
        # A fresh process for each mode, so that the peak is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            small, large, peak = process.submit(time_both_sizes, lengths, options, repeats, MILLION).result()
        print_figure(f"{name}: seconds", large)
        print_figure(f"{name}: times as long", large / small, at_most=15)
        if peak is not None:
            print_figure(f"{name}: peak GB", peak, at_most=1.5)


def time_both_sizes(
    lengths: np.ndarray, options: dict[str, Any], repeats: int, small: int
) -> tuple[float, float, float | None]:
    drawn = np.random.default_rng(0).choice(lengths.clip(max=16_384), 10 * small)

    def epoch_of(count: int) -> None:
        draws = {"sampler": options["sampler"](drawn[:count] ** -0.5, count)} if "sampler" in options else {}
        deque(LengthGroupedBatchSampler(drawn[:count], **options | draws, num_replicas=1024, rank=0), maxlen=0)

    seconds = race({"small": lambda: epoch_of(small), "large": lambda: epoch_of(10 * small)}, repeats)
    return float(seconds["small"]), float(seconds["large"]), peak_gigabytes()


def peak_gigabytes() -> float | None:
    """Of the whole process, torch included. getrusage would report the peak of the parent that started it."""
    status = Path("/proc/self/status")
    if not status.exists():
        print("  peak memory: skipped, as it is read from Linux's /proc")
        return None
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
