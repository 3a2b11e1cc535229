"""Processes exchange their results in short rounds, so that one that is early never waits until it times out."""

import time
from collections.abc import Iterator
from typing import TypeVar

from accelerate import Accelerator

from hf_padkit.engine.processes import from_all_processes

Result = TypeVar("Result")

_SECONDS_A_ROUND = 10


def gathered_in_rounds(results: Iterator[Result | None], accelerator: Accelerator | None) -> Iterator[Result]:
    """Yields the results of all processes. A None among `results` is a moment at which a round may end."""
    if accelerator is None or accelerator.num_processes == 1:
        yield from (result for result in results if result is not None)
        return
    goes_on = True
    while goes_on:
        goes_on = False
        for result in from_all_processes(_one_round(results), accelerator):
            if result is None:
                goes_on = True
            else:
                yield result


def _one_round(results: Iterator[Result | None]) -> Iterator[Result | None]:
    """It ends with None if this process has more to do."""
    deadline = time.monotonic() + _SECONDS_A_ROUND
    for result in results:
        if result is not None:
            yield result
        if time.monotonic() > deadline:
            yield None
            return
