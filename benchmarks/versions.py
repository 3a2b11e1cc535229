"""Times warm calls of this checkout and of another in turns: `python -m benchmarks.versions DATA OTHER [NAME ...]`.

A peer takes as long beside either, so its ratio changes by the other checkout's time over this one's.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from benchmarks.harness import Settings, import_padkit_from, now, use_threads

_worker: dict[str, Any] = {}


def _start(checkout: Path, threads: int) -> None:
    import_padkit_from(checkout)
    use_threads(threads)
    transformers.logging.disable_progress_bar()


def _workloads() -> dict[str, Any]:
    """Import them only now, once the process has its `hf_padkit`."""
    return import_module("benchmarks.workloads").WORKLOADS


def _names() -> list[str]:
    return list(_workloads())


def _prepare(name: str, settings: Settings, folder: str) -> None:
    _worker["call"] = _workloads()[name](settings, folder)
    _worker["call"]()


def _seconds(clock: Callable[[], float]) -> float:
    start = clock()
    _worker["call"]()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versions", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of reference sets, or your own JSON Lines file")
    parser.add_argument("other", type=Path, help="a checkout of the commit to compare with")
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the workloads whose names hold one of these")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="tiny models, as a trial run")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a machine that is busy")
    arguments = parser.parse_args()
    settings = Settings(arguments.data, arguments.repeats, arguments.device, small=arguments.small)
    seconds = partial(_seconds, time.process_time if arguments.cpu_time else now)
    other, this = (
        ProcessPoolExecutor(1, get_context("spawn"), _start, (checkout, arguments.threads))
        for checkout in (arguments.other, Path(__file__).parents[1])
    )
    with other, this, TemporaryDirectory() as folder:
        names = [name for name in this.submit(_names).result() if any(map(name.__contains__, arguments.names or [""]))]
        if not names:
            parser.error(f"no workload's name holds {' or '.join(arguments.names)}")
        print(f"{'Median seconds':<48}{'other':>9}{'this':>9}   other over this (lowest to highest turn)")
        for name in names:
            for preparing in [process.submit(_prepare, name, settings, folder) for process in (other, this)]:
                preparing.result()
            turns = [[process.submit(seconds).result() for process in (other, this)] for _ in range(settings.repeats)]
            theirs, ours = map(statistics.median, zip(*turns, strict=True))
            ratios = [before / after for before, after in turns]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name:<48}{theirs:>9.3f}{ours:>9.3f}   {theirs / ours:.2f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
