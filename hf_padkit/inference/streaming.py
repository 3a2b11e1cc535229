"""Reads inputs ahead, skips those that are done, shares them between processes and reports those that fail."""

import traceback
from collections.abc import Container, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, Literal, Protocol, TypeVar, get_args

import numpy as np
from accelerate import Accelerator
from torch import nn

from hf_padkit.engine.processes import own_share, progress_bar, shared_inputs
from hf_padkit.errors import PadkitError
from hf_padkit.inference.gathering import gathered_in_rounds
from hf_padkit.models.running_pass import reading_the_model_once
from hf_padkit.rows.tables import holds_columns, listed_rows, refuse_batches

Ready = TypeVar("Ready")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
Value = TypeVar("Value")
Errors = Literal["raise", "yield"]

# This many inputs are read ahead, and so can share a batch or a beginning. The smaller number is for images and
# sound, and for each of several processes.
_INPUTS_AT_A_TIME, _INPUTS_FOR_EACH_PROCESS = 4096, 256
# After so many, the cause is hardly in the inputs.
_MOST_FAILURES_IN_A_ROW = 64


class Work(Protocol[Ready, Result_co]):
    """This is what `predict`, `score`, `choose` and `generate` each do with some numbered inputs."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def reads_media(self) -> bool: ...

    def begin(self, total: int | None) -> None:
        """Raises for what is wrong with the model or the arguments, so that no input is blamed for it."""

    def ready(self, rows: dict[int, object]) -> dict[int, Ready]:
        """Reads and checks the inputs."""

    def size_of(self, ready: Ready) -> int:
        """Gives the positions that an input costs."""

    def results(self, ready: dict[int, Ready], *, streams: bool) -> Iterator[tuple[int, Result_co | Exception] | None]:
        """It also yields None after each pass. Unless it `streams`, it may replace a result by yielding another."""

    def failure_message(self, number: int, cause: str) -> str: ...


def all_results(
    work: Work[Any, Result], inputs: Iterable[object], accelerator: Accelerator | None = None, *, quiet: bool = False
) -> list[Result]:
    """Gives a result for each input, in order. All are read before any work starts, and a failure ends the call."""
    rows, results = shared_inputs(inputs, accelerator), dict[int, Result]()
    if not rows:
        return []
    run = _Run(work, accelerator, streams=False)
    with reading_the_model_once(), progress_bar(len(rows), accelerator, quiet=quiet) as bar:
        work.begin(len(rows))
        for number, result in run.results(work.ready(dict(enumerate(rows)))):
            if isinstance(result, _Failure):
                raise run.error_for({number: result})
            bar.update(number not in results)
            results[number] = result
    return [results[number] for number in range(len(rows))]


def streamed_results(
    work: Work[Any, Result],
    inputs: Iterable[object],
    accelerator: Accelerator | None,
    skip: Iterable[int],
    errors: Errors,
) -> Iterator[tuple[int, Result | PadkitError]]:
    """It is no generator itself, so that wrong arguments are refused at the call."""
    if errors not in get_args(Errors):
        raise PadkitError(f'errors is {errors!r:.60}. Use "raise", or "yield" to get an error in a result\'s place.')
    skipped = _indices(skip)
    refuse_batches(inputs)
    if isinstance(inputs, str) or holds_columns(inputs):
        inputs = listed_rows(inputs)
    total = len(inputs) if isinstance(inputs, Sized) else None
    work.begin(total)
    left = ((number, row) for number, row in enumerate(inputs) if number not in skipped)
    total = total and sum(number not in skipped for number in range(total))
    return _Run(work, accelerator, streams=True, yields_errors=errors == "yield").stream(left, total)


@dataclass(frozen=True)
class _Failure:
    """It holds a text, since not every exception can be sent to the other processes."""

    cause: str


@dataclass
class _Run(Generic[Ready, Result]):
    work: Work[Ready, Result]
    accelerator: Accelerator | None
    streams: bool
    yields_errors: bool = False
    _originals: dict[int, Exception] = field(default_factory=dict)

    @property
    def _processes(self) -> int:
        return self.accelerator.num_processes if self.accelerator else 1

    def stream(
        self, left: Iterator[tuple[int, object]], total: int | None
    ) -> Iterator[tuple[int, Result | PadkitError]]:
        failures, in_a_row = dict[int, _Failure](), 0
        with progress_bar(total, self.accelerator) as bar:
            for number, result in self._of_each_chunk(left):
                bar.update()
                if not isinstance(result, _Failure):
                    in_a_row = 0
                    yield number, result
                elif self.yields_errors:
                    yield number, self.error_for({number: result})
                else:
                    failures[number], in_a_row = result, in_a_row + 1
                    if in_a_row >= _MOST_FAILURES_IN_A_ROW:
                        break
        if failures:
            raise self.error_for(failures)

    def results(self, ready: dict[int, Ready]) -> Iterator[tuple[int, Result | _Failure]]:
        """Runs this process's share, and yields the results of all processes."""
        if self._processes > 1:
            sizes, numbers = np.array([self.work.size_of(one) for one in ready.values()]), list(ready)
            ready = {numbers[at]: ready[numbers[at]] for at in own_share(self.work.model, sizes, self.accelerator)}
        return gathered_in_rounds(self._own_results(ready), self.accelerator)

    def error_for(self, failures: dict[int, _Failure]) -> PadkitError:
        (number, first), *others = failures.items()
        message = self.work.failure_message(number, first.cause)
        if others:
            message += f" ({len(others)} more failed, such as {sorted(dict(others))[:10]}.)"
        return _caused_by(self._originals.pop(number, None), message)

    def _of_each_chunk(
        self, left: Iterator[tuple[int, object]]
    ) -> Iterator[tuple[int, Result | _Failure | PadkitError]]:
        is_small = self._processes == 1 and not self.work.reads_media
        size = _INPUTS_AT_A_TIME if is_small else _INPUTS_FOR_EACH_PROCESS * self._processes
        while True:
            chunk: dict[int, object] = {}
            try:
                chunk.update(islice(left, size))
            except Exception:  # the source has failed, and what it gave before is not lost
                yield from self._of_one_chunk(chunk)
                raise
            yield from self._of_one_chunk(chunk)
            if not chunk:
                return

    def _of_one_chunk(self, chunk: dict[int, object]) -> Iterator[tuple[int, Result | _Failure | PadkitError]]:
        if not shared_inputs(list(chunk.values()), self.accelerator, list(chunk)):
            return
        refused: dict[int, PadkitError] = {}
        groups = self._readable(chunk, refused)
        if len(groups) > 1:
            with suppress(Exception):  # inputs that are each fine may still not go together
                groups = [self.work.ready({at: row for at, row in chunk.items() if at not in refused})]
        yield from refused.items()
        for ready in groups:
            yield from self.results(ready)

    def _readable(self, rows: dict[int, object], refused: dict[int, PadkitError]) -> list[dict[int, Ready]]:
        """Halves the rows until those that cannot be read stand alone."""
        try:
            return [self.work.ready(rows)]
        except Exception as error:
            if not self.yields_errors:
                raise
            if len(rows) == 1:
                [number] = rows
                traceback.clear_frames(error.__traceback__)
                message = self.work.failure_message(number, _text_of(error))
                refused[number] = error if isinstance(error, PadkitError) else _caused_by(error, message)
                return []
        return [group for half in _halves(rows) for group in self._readable(half, refused)]

    def _own_results(self, ready: dict[int, Ready]) -> Iterator[tuple[int, Result | _Failure] | None]:
        """Where a pass of a stream fails, the unfinished inputs run again in halves, until the bad ones stand alone."""
        left = dict(ready)
        try:
            for outcome in self.work.results(ready, streams=self.streams) if ready else ():
                if outcome is None:
                    yield None
                    continue
                number, result = outcome
                left.pop(number, None)
                yield number, self._failure(number, result) if isinstance(result, Exception) else result
        except Exception as error:
            if not self.streams or not left:
                raise
            if len(ready) == 1:
                number, _ = left.popitem()
                yield number, self._failure(number, error)
        for half in _halves(left):
            yield from self._own_results(half)

    def _failure(self, number: int, error: Exception) -> _Failure:
        traceback.clear_frames(error.__traceback__)  # they hold the tensors of the pass
        if self.yields_errors or len(self._originals) < _MOST_FAILURES_IN_A_ROW:
            self._originals[number] = error
        return _Failure(_text_of(error))


def _text_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _halves(values: dict[int, Value]) -> list[dict[int, Value]]:
    items, middle = list(values.items()), len(values) // 2
    return [dict(half) for half in (items[:middle], items[middle:]) if half]


def _caused_by(original: Exception | None, message: str) -> PadkitError:
    kind: Any = PadkitError
    if original and not isinstance(original, PadkitError | StopIteration) and type(original) is not ValueError:
        with suppress(TypeError):  # so that a handler for the user's own exception still catches it
            plain = {"__init__": ValueError.__init__, "__str__": ValueError.__str__}
            plain["__reduce__"] = lambda error: (PadkitError, error.args)
            kind = type("PadkitError", (PadkitError, type(original)), plain)
    error: PadkitError = kind(message)
    error.__cause__ = original
    return error


def _indices(skip: Iterable[int]) -> Container[int]:
    try:
        return skip if isinstance(skip, range) else set(map(_index, skip))
    except (TypeError, AttributeError):
        raise PadkitError(
            f"skip is {skip!r:.60}. Give it the indices of inputs, such as range(100), or np.flatnonzero(mask)."
        ) from None


def _index(number: Any) -> int:
    if isinstance(number, bool) or "bool" in str(getattr(number, "dtype", "")):
        raise TypeError
    return int(number.__index__())
