"""What every benchmark shares: its data, interleaved timing, and ratios beside their targets."""

import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


@dataclass(frozen=True)
class Settings:
    data: Path
    """A folder that holds the reference sets, or one JSON Lines file that stands in for each of them."""
    repeats: int = 3
    device: str = "cpu"
    random_weights: bool = False
    """Builds each model from its config alone, for machines that cannot download weights."""
    small: bool = False
    """Shrinks the models of `first_calls`, `hybrids` and `versions`, to show only that they still run."""

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def model(self, auto_class: Any, name: str, *, half: bool = False, **changes: Any) -> Any:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if half else torch.float32
        changes |= {"num_hidden_layers": 1, "hidden_size": 48} if self.small else {}
        if not (self.random_weights or self.small):
            return auto_class.from_pretrained(name, dtype=dtype, **changes).to(self.device)
        from transformers import AutoConfig

        return auto_class.from_config(AutoConfig.from_pretrained(name, **changes), dtype=dtype).to(self.device).eval()

    def texts(self, name: str) -> list[str]:
        """The prompts or texts of a reference set, or of the user's file, in a fixed random order."""
        texts = [row.get("prompt") or row["text"] for row in self.rows(name)]
        random.Random(0).shuffle(texts)
        return texts

    def path(self, name: str) -> Path:
        return self.data / name if self.data.is_dir() else self.data

    def rows(self, name: str) -> list[dict[str, Any]]:
        with self.path(name).open(encoding="utf-8-sig") as lines:
            return [json.loads(line) for line in lines if line.strip()]


def padded_batch(rows: list[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
    """Pad on the right with id 0, as a stock collator would."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def quiet_arguments(settings: Settings, folder: str, kind: Callable[..., Any] | None = None, **changes: Any) -> Any:
    """Return training arguments for one epoch on the chosen device, which saves and reports nothing."""
    from transformers import TrainingArguments

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    usual = {"num_train_epochs": 1, "use_cpu": not settings.on_gpu, "bf16": settings.on_gpu}
    return (kind or TrainingArguments)(folder, **quiet | usual | changes)


class Seconds(float):
    """The median of some runs, which it also holds."""

    def __new__(cls, runs: list[float]) -> "Seconds":
        median = super().__new__(cls, statistics.median(runs))
        median.runs = runs
        return median


def race(contenders: Mapping[str, Callable[[], object]], repeats: int, *, warm: bool = False) -> dict[str, Seconds]:
    """Time the contenders in turns, so that drift in the machine hits all alike. One may return its own `Seconds`.

    Each first runs once untimed, unless the caller has made them `warm` on a small input.
    """
    for run in () if warm else contenders.values():
        run()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start, result = now(), run()
            seconds[name].append(result if isinstance(result, Seconds) else now() - start)
    return {name: Seconds(times) for name, times in seconds.items()}


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that torch had allocated at once."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def print_ratios(
    title: str, seconds: Mapping[str, Seconds], targets: Mapping[str, float], ours: str = "padkit"
) -> None:
    """Print how many times as fast as each peer `ours` was: the median over the turns, and their range."""
    print(f"\n{title}\n  {ours:<38}{seconds[ours]:>10.4g} s")
    for name, theirs in seconds.items():
        if name != ours:
            ratios = [peer / own for peer, own in zip(theirs.runs, seconds[ours].runs, strict=True)]
            ratio, spread = statistics.median(ratios), f"({min(ratios):.2f} to {max(ratios):.2f})"
            verdict = f"  target {targets[name]:g}: {_verdict(ratio >= targets[name])}" if name in targets else ""
            print(f"  {name:<38}{theirs:>10.4g} s {ratio:>8.2f} {spread}{verdict}", flush=True)


def print_figure(name: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    verdict = ""
    if at_least is not None:
        verdict = f"  at least {at_least:g}: {_verdict(value >= at_least)}"
    if at_most is not None:
        verdict = f"  at most {at_most:g}: {_verdict(value <= at_most)}"
    print(f"  {name:<38}{value:>10.5g}{verdict}", flush=True)


def import_padkit_from(checkout: Path) -> None:
    """Make `hf_padkit` that of another checkout, while the benchmarks stay these."""
    sys.path.insert(0, str(checkout.resolve()))
    found = Path(import_module("hf_padkit").__file__).parents[1]
    del sys.path[0]
    if found != checkout.resolve():
        raise SystemExit(f"{checkout} holds no hf_padkit, or that of {found} was imported before.")


def use_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
