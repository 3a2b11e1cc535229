"""Counts the tokens of a stream of examples, and keeps nothing else."""

import sys
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from hf_padkit.cli.reading.examples import Example, Examples
from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints

_CHUNK_ROWS = 2000
_CHUNK_CHARACTERS = 500_000


def measure_lengths(first: Example, rest: Examples, tokenizer: Any) -> Ints:
    """Lengths as `[n, 1]`, or `[n, 2]` for sources and targets."""
    if tokenizer is None and "input_ids" not in first:
        raise PadkitError("Counting the tokens of a text needs a tokenizer. Name one with --tokenizer.")
    lengths = array("q")
    rows = 0
    with _progress_bar() as progress:
        task = progress.add_task("", total=None if rest.source.fraction_read() is None else 1, rows=0)
        for chunk in _chunks(chain([first], rest)):
            lengths.extend(_count(chunk, tokenizer))
            rows += len(chunk)
            progress.update(task, completed=rest.source.fraction_read(), rows=rows)
    if not any(lengths):
        raise rest.source.error("the tokenizer finds no token in any row. Check --tokenizer and --column.")
    return np.frombuffer(lengths, dtype=np.int64).reshape(rows, -1)


def _count(chunk, tokenizer):
    if "input_ids" in chunk[0]:
        return [len(e["input_ids"]) for e in chunk]
    return map(len, tokenizer([e["text"] for e in chunk], verbose=False)["input_ids"])


def _chunks(examples: Iterator[Example]) -> Iterator[list[Example]]:
    chunk: list[Example] = []
    size = 0
    for example in examples:
        chunk.append(example)
        size += sum(map(len, example.values()))
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _progress_bar() -> Progress:
    return Progress(
        TextColumn("Counting tokens"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[rows]:,} rows"),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=False,
    )
