"""Each example alone, how far rounding can move it, and the measurement of a batch against both."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, Self, TypeVar, cast

import torch
from torch import nn

from hf_padkit.check.batches import PlacedBatch, Setting
from hf_padkit.check.results import FLOAT32_UNIT, Result, WrongCountError, as_result, size_of
from hf_padkit.check.subjects import ModelSubject, Subject
from hf_padkit.errors import PadkitError, describe, ran_out_of_memory
from hf_padkit.models.introspection import device_of
from hf_padkit.models.precision import in_float32

_Subject = TypeVar("_Subject", bound=Subject, covariant=True)
_Made = TypeVar("_Made")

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
    raised: Literal["refusal", "miscount", "error"] | None = None
    """A refusal is a PadkitError, and a miscount an output without one row for each example."""

    @property
    def ok(self) -> bool:
        return self.value <= self.tolerance

    @property
    def worst_member(self) -> int | None:
        sizes = {member: float(gaps.max().nan_to_num(torch.inf)) for member, gaps in self.by_member.items()}
        return max(sizes, key=lambda member: sizes[member], default=None)

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.ok, math.inf if math.isnan(self.value) else self.value

    def remarked(self, remark: str) -> Self:
        return replace(self, remark=f"{self.remark} {remark}".strip())

    @classmethod
    def among(cls, by_member: dict[int, torch.Tensor], tolerance: float, remark: str = "") -> Self:
        """The largest of the examples' differences."""
        return cls(float(torch.cat(list(by_member.values())).max()), tolerance, by_member, remark)


Route = Callable[["Baseline"], Gap]
"""A function that runs the examples together, in the baseline's precision, and compares them with it."""


@contextmanager
def rounding_differently(model: nn.Module, seed: int = 0) -> Iterator[set[float]]:
    """Move every innermost module's output by up to one rounding unit. Yields the units that it met."""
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


def worst_of(gaps: Iterable[Gap]) -> Gap:
    return max(gaps, key=lambda gap: gap.severity)


class Baseline:
    """The single runs in one precision, and how far rounding moves each part of their outputs."""

    def __init__(self, subject: Subject, precision: Setting) -> None:
        self.subject, self.precision = subject, precision
        self.alone = [self.run_alone(member) for member in subject.members]
        parts = [part for output in self.alone for part in as_result(output).numbers.items()]
        self._sizes = {path: size_of([numbers for at, numbers in parts if at == path]) for path in dict(parts)}
        self.unit = max(as_result(output).unit for output in self.alone)
        self._moved, self._near_ties = dict.fromkeys(self._sizes, 0.0), set[int]()
        is_large = sum(numbers.numel() for _, numbers in parts) > _ENOUGH_OUTPUTS
        for seed in range(1 if is_large else 3) if runs_modules(subject) else ():
            self._sample_the_noise(seed)
        noises = {path: max(self._moved[path], self.unit * size) for path, size in self._sizes.items()}
        self._tolerances = {path: tolerance_for(noise, self.unit) for path, noise in noises.items()}
        self.size, self.noise = max(self._sizes.values(), default=0.0), max(noises.values(), default=0.0)
        self.tolerance = tolerance_for(self.noise, self.unit)
        self._latest: tuple[PlacedBatch, list[Any]] | None = None

    def _sample_the_noise(self, seed: int) -> None:
        with rounding_differently(self.subject.model, seed) as units:
            for member, alone in enumerate(map(as_result, self.alone)):
                jittered = as_result(self.run_alone(member))
                if jittered.how_it_differs_from(alone):
                    self._near_ties.add(member)
                    continue
                for path, gaps in jittered.gaps_to(alone).items():
                    self._moved[path] = max(self._moved[path], float(gaps.max().nan_to_num(0, 0)))
        self.unit = max([self.unit, *units])

    @property
    def is_half(self) -> bool:
        return self.unit > FLOAT32_UNIT

    def run_alone(self, member: int) -> Any:
        with self.precision():
            return self.subject.alone(member)

    def repeated(self) -> Gap:
        """Run each example alone again. The noise would hold any randomness, so only the number format counts."""
        bounds = {path: size * self.unit * (8 if self.is_half else 1000) for path, size in self._sizes.items()}
        members = self.subject.members
        return _joined([self.between(self.run_alone(at), self.alone[at], at, bounds) for at in members])

    def pieces(self, batch: PlacedBatch) -> list[Any]:
        """Return what each example of the batch gets."""
        if self._latest is None or self._latest[0] is not batch:
            with batch.setting(), self.precision():
                output = self.subject.run(batch.inputs)
            pieces = [self.subject.piece(output, span, batch, self.alone[span.member]) for span in batch.spans]
            self._latest = batch, pieces
        return self._latest[1]

    def between(self, ours: Any, theirs: Any, member: int, tolerances: Mapping[str, float] | None = None) -> Gap:
        """Compare two outputs of one example. A text, label or shape that a function changes counts as 1."""
        if isinstance(ours, torch.Tensor) and ours.shape != theirs.shape:
            shapes = f"{list(ours.shape)}, but {list(theirs.shape)} alone"
            return self.no_result(f"An example's output has the shape {shapes}.")
        ours, theirs, tolerances = as_result(ours), as_result(theirs), tolerances or self._tolerances
        gaps = [Gap.among({member: gaps}, tolerances.get(path, 0.0)) for path, gaps in ours.gaps_to(theirs).items()]
        gap = worst_of(gaps or [Gap.among({member: torch.zeros(1)}, 0.0)])
        if change := ours.how_it_differs_from(theirs):
            gap = Gap.among({member: torch.ones(1)}, 0.0) if gap.ok else gap
            return gap.remarked(f"Input {self.subject.examples[member].number} differs: {change}.")
        return gap

    def gap(self, piece: Any, member: int) -> Gap:
        gap = self.between(piece, self.alone[member], member)
        has_the_same_parts = isinstance(piece, Result) and piece.shapes.keys() == self.alone[member].shapes.keys()
        if gap.remark and has_the_same_parts and member in self._near_ties:
            return replace(gap, value=0.0).remarked("That is a near tie, which rounding alone can turn.")
        return gap

    def compare(self, members: Sequence[int], pieces: Sequence[Any]) -> Gap:
        return _joined([self.gap(piece, member) for member, piece in zip(members, pieces, strict=True)])

    def measure(self, route: PlacedBatch | Route) -> Gap:
        """A batch that raises is infinitely far off."""
        try:
            return self.compare(route.members, self.pieces(route)) if isinstance(route, PlacedBatch) else route(self)
        except WrongCountError as error:
            return replace(self.no_result(str(error)), raised="miscount")
        except PadkitError as error:
            return replace(self.no_result(str(error)), raised="refusal")
        except Exception as error:
            if ran_out_of_memory(error):
                raise PadkitError("The check ran out of memory. Lower max_examples or max_length.") from error
            return replace(self.no_result(f"The batch fails with {describe(error)}."), raised="error")

    def no_result(self, remark: str = "") -> Gap:
        return Gap(math.inf, self.tolerance, remark=remark)


def runs_modules(subject: Subject) -> bool:
    """A function may run no torch module at all."""
    return not isinstance(subject.model, nn.ModuleList) or len(subject.model) > 0


def _joined(gaps: Sequence[Gap]) -> Gap:
    """Return the worst gap, with the differences of all the examples."""
    worst, by_member = worst_of(gaps), dict[int, torch.Tensor]()
    for member, values in (item for gap in gaps for item in gap.by_member.items()):
        by_member[member] = torch.maximum(values, by_member.get(member, values))
    remark = worst.remark or next((gap.remark for gap in gaps if gap.remark), "")
    return replace(worst, by_member=by_member, remark=remark) if worst.by_member else worst


class Comparison(Generic[_Subject]):
    """Half precision can hide a fault in its noise, or blow noise up to look like one, so float32 has the last word."""

    def __init__(self, subject: _Subject, *, with_layers: bool = False) -> None:
        self.subject, self.with_layers = subject, with_layers
        self.members, self._made = subject.members, dict[object, object]()
        try:
            self.native = self.finest = Baseline(subject, nullcontext)
        except Exception as error:
            raise PadkitError(
                f"The model cannot run a single example ({describe(error)}), so there is nothing to compare a batch "
                "with. Pass inputs that it takes, and for a module of your own collator= and forward=."
            ) from error
        if self.native.is_half or device_of(subject.model).type == "cuda":
            with suppress(Exception):  # flash attention and quantised layers have no float32 kernels
                finest = Baseline(subject, lambda: in_float32(subject.model))
                self.finest = self.native if finest.is_half else finest
        self.repeat = self.native.repeated()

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
        return finest.remarked(remark)


ModelComparison = Comparison[ModelSubject]
