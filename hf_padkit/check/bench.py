"""Each example alone, the noise floor, and the measurement of a batch against both."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch

from hf_padkit.check.batches import Batch, Span
from hf_padkit.check.noise import (
    FLOAT32_UNIT,
    differences,
    largest_difference,
    rounding_differently,
    size_of,
    tolerance_for,
)
from hf_padkit.check.subject import CustomSubject, Subject
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.anatomy import device_of
from hf_padkit.models.precision import in_float32

AnySubject = TypeVar("AnySubject", Subject, CustomSubject)

# With fewer outputs than this, one trial is too small a sample of the noise.
_ENOUGH_OUTPUTS = 20_000


class CannotRunAloneError(PadkitError):
    """There is nothing to compare a batch with."""


@dataclass(frozen=True)
class Gap:
    """How far a result is from the single runs. Infinite where there is no result, and NaN where it holds NaN."""

    value: float
    tolerance: float
    by_member: dict[int, torch.Tensor] = field(default_factory=dict)
    remark: str = ""
    first_difference: dict[str, Any] | None = None
    raised: bool = False

    @property
    def ok(self) -> bool:
        return self.value <= self.tolerance

    @property
    def worst_member(self) -> int | None:
        sizes = {member: float(gaps.max().nan_to_num(torch.inf)) for member, gaps in self.by_member.items()}
        return max(sizes, key=lambda member: sizes[member], default=None)


class Baseline:
    """The single runs in one precision, and how far rounding moves them."""

    def __init__(self, subject: Subject | CustomSubject, precision: Callable[[], AbstractContextManager[Any]]) -> None:
        self.subject, self.precision = subject, precision
        members = range(len(subject.examples))
        self.alone = [self.run_alone(member) for member in members]
        moved = []
        for seed in range(1 if sum(output.numel() for output in self.alone) > _ENOUGH_OUTPUTS else 3):
            with rounding_differently(subject.model, seed) as units:
                moved.append(largest_difference([self.run_alone(member) for member in members], self.alone))
        self.unit, self.size = max(units, default=FLOAT32_UNIT), size_of(self.alone)
        self.noise = max([self.unit * self.size, *filter(math.isfinite, moved)])
        self.tolerance = tolerance_for(self.noise, self.unit)
        self._latest: tuple[Batch, list[torch.Tensor]] | None = None

    def run_alone(self, member: int) -> torch.Tensor:
        with self.precision():
            output = self.subject.run(self.subject.single(member))
        return output[0] if output.shape[:1] == (1,) else output  # a `forward` may squeeze the batch axis away

    def pieces(self, batch: Batch) -> list[torch.Tensor]:
        """What each example of the batch gets."""
        if self._latest is None or self._latest[0] is not batch:
            with batch.setting(), self.precision():
                output = self.subject.run(batch.inputs)
            self._latest = batch, [piece_of(output, span, batch, self.alone[span.member]) for span in batch.spans]
        return self._latest[1]

    def compare(self, members: Sequence[int], pieces: Sequence[torch.Tensor]) -> Gap:
        gaps: dict[int, torch.Tensor] = {}
        for member, piece in zip(members, pieces, strict=True):
            if piece.shape != self.alone[member].shape:
                shapes = f"{list(piece.shape)}, but {list(self.alone[member].shape)} alone"
                return Gap(math.inf, self.tolerance, remark=f"An example's output has the shape {shapes}.")
            gap = differences(piece.to(self.alone[member]), self.alone[member])
            gaps[member] = torch.maximum(gap, gaps.get(member, gap))
        return Gap(float(torch.cat(list(gaps.values())).max()), self.tolerance, gaps)

    def measure(self, batch: Batch) -> Gap:
        try:
            return self.compare(batch.members, self.pieces(batch))
        except Exception as error:
            return self.failed(error)

    def failed(self, error: Exception) -> Gap:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise PadkitError("The check ran out of memory. Lower max_examples or max_length.") from error
        return Gap(math.inf, self.tolerance, remark=f"The batch fails with {describe(error)}.", raised=True)


class Bench(Generic[AnySubject]):
    """Half precision can hide a fault in its noise, or blow noise up to look like one, so float32 has the last word."""

    def __init__(self, subject: AnySubject, *, with_layers: bool = False) -> None:
        self.subject: AnySubject = subject
        self.with_layers = with_layers
        self.members = list(range(len(subject.examples)))
        try:
            self.native = self.finest = Baseline(subject, nullcontext)
        except Exception as error:
            raise CannotRunAloneError(
                f"The model cannot run a single example ({describe(error)}), so there is nothing to compare a batch "
                "with. Pass inputs that it takes, and for a module of your own collator= and forward=."
            ) from error
        if self.native.unit > FLOAT32_UNIT or device_of(subject.model).type == "cuda":
            with suppress(Exception):  # flash attention and quantised layers have no float32 kernels
                self.finest = Baseline(subject, lambda: in_float32(subject.model))
        self.repeat = self.native.compare(self.members[:1], [self.native.run_alone(0)])
        # The noise floor would hold the randomness too, so this bound comes from the number format alone.
        bound = self.native.size * self.native.unit * (8 if self.native.unit > FLOAT32_UNIT else 1000)
        self.repeat = replace(self.repeat, tolerance=bound)

    def settle(self, measure: Callable[[Baseline], Gap], *, confirm: bool = True) -> Gap:
        """The native measurement, unless float32 comes to the other verdict. `confirm` checks a pass as well."""
        native = measure(self.native)
        if self.finest is self.native or not math.isfinite(native.value) or (native.ok and not confirm):
            return native
        finest = measure(self.finest)
        if finest.ok == native.ok or math.isinf(finest.value):
            return native
        verdict = "rounding alone explains" if finest.ok else "rounding hides the fault in"
        remark = f"Measured in float32, since {verdict} the difference of {native.value:.2g} in the model's own dtype."
        return replace(finest, remark=f"{finest.remark} {remark}".strip())

    def measure(self, batch: Batch) -> Gap:
        return self.settle(lambda baseline: baseline.measure(batch))


def piece_of(output: torch.Tensor, span: Span, batch: Batch, alone: torch.Tensor) -> torch.Tensor:
    """One example's part of a batch's output, by the shape that it has alone."""
    row = output[span.row]
    if row.shape == alone.shape or row.ndim != alone.ndim:
        return row
    targets = batch.inputs.get("decoder_input_ids") if isinstance(batch.inputs, dict) else None
    if targets is not None and len(row) == targets.shape[1]:
        return row[span.target_start : span.target_start + len(alone)]
    for axis, (size, own) in enumerate(zip(row.shape, alone.shape, strict=True)):
        if size > own:
            start = span.start if size == batch.shape[1] else size - own if span.start else 0
            row = row.narrow(axis, min(start, size - own), own)
    return row
