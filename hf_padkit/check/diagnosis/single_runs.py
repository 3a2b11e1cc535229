"""Each example alone, how far rounding can move it, and the measurement of a batch against both."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar, cast

import torch
from torch import nn

from hf_padkit.check.inputs.subject import CustomSubject, PlacedBatch, Setting, Span, Subject
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.introspection import device_of
from hf_padkit.models.precision import in_float32

_Subject = TypeVar("_Subject", bound=Subject | CustomSubject, covariant=True)
_Made = TypeVar("_Made")

FLOAT32_UNIT = torch.finfo(torch.float32).eps

# With fewer outputs than this, one trial is too small a sample of the noise.
_ENOUGH_OUTPUTS = 20_000
_NEVER_JITTERED = (nn.Dropout, nn.Identity, torch.jit.ScriptModule)


@dataclass(frozen=True)
class Gap:
    """How far a result is from the single runs. Infinite where there is no result, and NaN where it holds NaN."""

    value: float
    tolerance: float
    by_member: dict[int, torch.Tensor] = field(default_factory=dict)
    remark: str = ""
    first_difference: dict[str, float] | None = None
    raised: bool = False
    refused: bool = False
    """It was padkit that raised, on purpose."""

    @property
    def ok(self) -> bool:
        return self.value <= self.tolerance

    @property
    def worst_member(self) -> int | None:
        sizes = {member: float(gaps.max().nan_to_num(torch.inf)) for member, gaps in self.by_member.items()}
        return max(sizes, key=lambda member: sizes[member], default=None)

    @classmethod
    def among(cls, by_member: dict[int, torch.Tensor], tolerance: float, remark: str = "") -> Self:
        """The largest of the examples' differences."""
        return cls(float(torch.cat(list(by_member.values())).max()), tolerance, by_member, remark)


Route = Callable[["Baseline"], Gap]
"""Runs the examples together in some way, in the baseline's precision, and compares them with it."""


@contextmanager
def rounding_differently(model: nn.Module, seed: int = 0) -> Iterator[set[float]]:
    """Moves every innermost module's output by up to one rounding unit. Yields the units that it met."""
    generator, units = torch.Generator().manual_seed(seed), set()

    def jitter(module: nn.Module, inputs: object, output: object) -> object:
        if type(output) is tuple and output:
            return (jitter(module, inputs, output[0]), *output[1:])
        if not isinstance(output, torch.Tensor) or not output.is_floating_point() or output.element_size() < 2:
            return output
        # Even a float64 model computes its norms, rotations and loss in float32.
        units.add(unit := max(torch.finfo(output.dtype).eps, FLOAT32_UNIT))
        if torch.is_autocast_enabled(output.device.type):
            units.add(torch.finfo(torch.get_autocast_dtype(output.device.type)).eps)
        # One draw for each feature is as good as one for each element, and costs next to nothing.
        steps = torch.randint(-1, 2, output.shape[-1:], generator=generator, device="cpu")
        return output * (1 + unit * steps.to(output))

    with ExitStack() as stack:
        for module in model.modules():
            if not list(module.children()) and not isinstance(module, _NEVER_JITTERED):
                stack.callback(module.register_forward_hook(jitter).remove)
        yield units


def tolerance_for(noise: float, unit: float) -> float:
    """Kernels add up in float32, so there the order of a long sum matters more than any single rounding."""
    return noise * (4 if unit > FLOAT32_UNIT else 20)


class Baseline:
    """The single runs in one precision, and how far rounding moves them."""

    def __init__(self, subject: Subject | CustomSubject, precision: Setting) -> None:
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
        self._latest: tuple[PlacedBatch, list[torch.Tensor]] | None = None

    @property
    def is_half(self) -> bool:
        return self.unit > FLOAT32_UNIT

    def run_alone(self, member: int) -> torch.Tensor:
        with self.precision():
            output = self.subject.run(self.subject.single(member))
        return output[0] if output.shape[:1] == (1,) else output  # a `forward` may squeeze the batch axis away

    def pieces(self, batch: PlacedBatch) -> list[torch.Tensor]:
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
                return self.no_result(f"An example's output has the shape {shapes}.")
            gap = differences(piece.to(self.alone[member]), self.alone[member])
            gaps[member] = torch.maximum(gap, gaps.get(member, gap))
        return Gap.among(gaps, self.tolerance)

    def measure(self, route: PlacedBatch | Route) -> Gap:
        """A batch that raises is infinitely far off."""
        try:
            return self.compare(route.members, self.pieces(route)) if isinstance(route, PlacedBatch) else route(self)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise PadkitError("The check ran out of memory. Lower max_examples or max_length.") from error
        except Exception as error:
            gap = self.no_result(f"The batch fails with {describe(error)}.")
            return replace(gap, raised=True, refused=isinstance(error, PadkitError))

    def no_result(self, remark: str = "") -> Gap:
        return Gap(math.inf, self.tolerance, remark=remark)


class Comparison(Generic[_Subject]):
    """Half precision can hide a fault in its noise, or blow noise up to look like one, so float32 has the last word."""

    def __init__(self, subject: _Subject, *, with_layers: bool = False) -> None:
        self.subject, self.with_layers = subject, with_layers
        self.members, self._made = list(range(len(subject.examples))), dict[object, object]()
        try:
            self.native = self.finest = Baseline(subject, nullcontext)
        except Exception as error:
            raise PadkitError(
                f"The model cannot run a single example ({describe(error)}), so there is nothing to compare a batch "
                "with. Pass inputs that it takes, and for a module of your own collator= and forward=."
            ) from error
        if self.native.is_half or device_of(subject.model).type == "cuda":
            with suppress(Exception):  # flash attention and quantised layers have no float32 kernels
                self.finest = Baseline(subject, lambda: in_float32(subject.model))
        # The noise floor would hold the randomness too, so this bound comes from the number format alone.
        bound = self.native.size * self.native.unit * (8 if self.native.is_half else 1000)
        self.repeat = replace(self.native.compare([0], [self.native.run_alone(0)]), tolerance=bound)

    def once(self, make: Callable[..., _Made], *arguments: object) -> _Made:
        """`make(self, *arguments)`, for single runs that several cases need."""
        if (key := (make, *arguments)) not in self._made:
            self._made[key] = make(self, *arguments)
        return cast(_Made, self._made[key])

    def measure(self, route: PlacedBatch | Route, *, confirm: bool = True) -> Gap:
        """The native measurement, unless float32 comes to the other verdict. `confirm` checks a pass as well."""
        native = self.native.measure(route)
        if self.finest is self.native or not math.isfinite(native.value) or (native.ok and not confirm):
            return native
        finest = self.finest.measure(route)
        if finest.ok == native.ok or math.isinf(finest.value):
            return native
        verdict = "rounding alone explains" if finest.ok else "rounding hides the fault in"
        remark = f"Measured in float32, since {verdict} the difference of {native.value:.2g} in the model's own dtype."
        return replace(finest, remark=f"{finest.remark} {remark}".strip())


def piece_of(output: torch.Tensor, span: Span, batch: PlacedBatch, alone: torch.Tensor) -> torch.Tensor:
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


def differences(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """The largest difference for each entry of the first axis. NaN where either side is, or only one is infinite."""
    if ours.shape != theirs.shape:
        return torch.tensor([torch.inf])
    rows = len(ours) if ours.ndim > 1 else 1
    gaps = (ours - theirs).abs_().reshape(rows, -1).amax(1)
    if gaps.isfinite().all():
        return gaps
    gaps = torch.where(ours == theirs, 0, ours - theirs).abs().reshape(rows, -1).amax(1)
    return gaps.masked_fill(gaps.isinf(), torch.nan)


def largest_difference(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    return float(torch.stack([differences(*pair).max().double() for pair in zip(ours, theirs, strict=True)]).max())


def size_of(outputs: Sequence[torch.Tensor]) -> float:
    """Masked logits hold a huge constant, which says nothing about the size of the others."""
    sizes = (output.abs() for output in outputs if output.numel())
    return max((float(size.masked_fill_(~(size < 1e8), 0).max()) for size in sizes), default=0.0)
