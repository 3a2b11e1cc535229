"""Calls a user's function on some of its inputs, and measures the results against those of each input alone."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from hf_padkit.check.diagnosis.single_runs import FLOAT32_UNIT, Gap, rounding_differently, size_of, tolerance_for
from hf_padkit.check.functions.results import Result, WrongCountError, results_in
from hf_padkit.check.inputs.preparing import length_of
from hf_padkit.check.inputs.subject import Setting
from hf_padkit.compat.torch_internals import tree_leaves
from hf_padkit.errors import PadkitError, describe, ran_out_of_memory
from hf_padkit.models.running_pass import running_pass

_JITTERED_RUNS = 2


@dataclass
class Function:
    """It finds out by watching which modules the function runs, and how long each input is to them."""

    function: Callable[[list[Any]], object]
    inputs: list[object]
    numbers: list[int]

    def __post_init__(self) -> None:
        self.members, modules, widths = list(range(len(self.inputs))), dict[nn.Module, None](), dict[int, int]()

        def note(module: nn.Module, arguments: tuple[object, ...]) -> None:
            modules[module] = None
            tensors = (one for one in tree_leaves(arguments) if isinstance(one, torch.Tensor) and one.ndim > 1)
            if member not in widths and not running_pass().is_a_check and (first := next(tensors, None)) is not None:
                widths[member] = first.numel()

        self.first_results = []
        with register_module_forward_pre_hook(note):
            for member in self.members:
                self.first_results.append(self._alone_for_the_first_time(member))
        inner = {child for module in modules for child in module.modules() if child is not module}
        self.model = nn.ModuleList(module for module in modules if module not in inner)
        are_telling = len(widths) == len(self.inputs) and len(set(widths.values())) > 1
        self.lengths = list(widths.values()) if are_telling else list(map(length_of, self.inputs))

    def __call__(self, members: Sequence[int]) -> list[Result]:
        return results_in(self.function([deepcopy(self.inputs[member]) for member in members]), len(members))

    def _alone_for_the_first_time(self, member: int) -> Result:
        try:
            return self([member])[0]
        except Exception as error:
            raise PadkitError(
                f"The function fails on a list of just input {self.numbers[member]} ({describe(error)}), so there is "
                "nothing to compare a batch with. Pass a function from a list of inputs to one result for each."
            ) from error


@dataclass(frozen=True)
class Run:
    """It is one call of the function."""

    members: tuple[int, ...]
    results: list[Result]
    gaps: list[Gap]
    """There is one for each place in the call."""

    @property
    def ok(self) -> bool:
        return all(gap.ok for gap in self.gaps)

    @property
    def worst(self) -> tuple[int, Gap]:
        return max(zip(self.members, self.gaps, strict=True), key=lambda pair: severity(pair[1]))


def severity(gap: Gap) -> tuple[bool, float]:
    return not gap.ok, math.inf if math.isnan(gap.value) else gap.value


class FunctionBaseline:
    """It holds the single runs in one precision, and how far rounding moves each of their parts."""

    def __init__(self, function: Function, precision: Setting = nullcontext) -> None:
        self.function, self.precision, self._runs = function, precision, dict[tuple[int, ...], Run]()
        self.alone, jittered, units = self._each_alone(), list[list[Result]](), set[float]()
        for seed in range(_JITTERED_RUNS if len(function.model) else 0):
            with rounding_differently(function.model, seed) as met:
                jittered.append(self._each_alone())
            units |= met
        self.unit = max(*units, FLOAT32_UNIT, *(one.unit for one in self.alone))
        self._sizes, self._noises = dict[str, float](), dict[str, float]()
        for member, alone in enumerate(self.alone):
            moved = [run[member].gaps_to(alone) for run in jittered if not run[member].how_it_differs_from(alone)]
            for path, numbers in alone.numbers.items():
                self._sizes[path] = max(self._sizes.get(path, 0), size_of([numbers]))
                own = filter(math.isfinite, (gaps.get(path, 0) for gaps in moved))
                self._noises[path] = max(self._noises.get(path, 0), self.unit * self._sizes[path], *own)
        self._near_ties = {
            member
            for member, alone in enumerate(self.alone)
            if any(run[member].how_it_differs_from(alone) for run in jittered)
        }

    @property
    def is_half(self) -> bool:
        return self.unit > FLOAT32_UNIT

    @property
    def noise(self) -> float:
        return max(self._noises.values(), default=0.0)

    def repeated(self) -> Run:
        """Compares two single runs of each input. The noise would hold any randomness, so only the format counts."""
        bounds = {path: size * self.unit * (8 if self.is_half else 1000) for path, size in self._sizes.items()}
        first = self.function.first_results
        gaps = [_gap(*pair, bounds) for pair in zip(first, self.alone, strict=True)]
        return Run(tuple(self.function.members), first, gaps)

    def gap(self, result: Result, member: int) -> Gap:
        gap = self.gap_between(result, self.alone[member])
        if gap.remark and member in self._near_ties and result.shapes.keys() == self.alone[member].shapes.keys():
            return replace(gap, value=0.0, remark=f"{gap.remark}, a near tie that rounding alone can turn")
        return gap

    def gap_between(self, ours: Result, theirs: Result) -> Gap:
        return _gap(ours, theirs, {path: tolerance_for(noise, self.unit) for path, noise in self._noises.items()})

    def run(self, members: Sequence[int], *, again: bool = False) -> Run:
        if again or (key := tuple(members)) not in self._runs:
            key = tuple(members)
            try:
                with self.precision():
                    results = self.function(members)
                gaps = [self.gap(result, member) for result, member in zip(results, members, strict=True)]
            except Exception as error:
                if ran_out_of_memory(error):
                    raise PadkitError("The check ran out of memory. Lower max_examples.") from error
                remark = (
                    str(error) if isinstance(error, WrongCountError) else f"The batch fails with {describe(error)}."
                )
                results, gaps = [], [Gap(math.inf, 0.0, remark=remark, raised=True)] * len(members)
            self._runs[key] = Run(key, results, gaps)
        return self._runs[key]

    def _each_alone(self) -> list[Result]:
        with self.precision():
            return [self.function([member])[0] for member in self.function.members]


def _gap(ours: Result, theirs: Result, tolerances: dict[str, float]) -> Gap:
    """Where texts, labels or shapes differ, the difference counts as 1, and the remark says what they are."""
    gaps = [Gap(value, tolerances.get(path, 0.0)) for path, value in ours.gaps_to(theirs).items()]
    worst = max(gaps, key=severity, default=Gap(0.0, 0.0))
    if remark := ours.how_it_differs_from(theirs):
        return replace(Gap(1.0, 0.0) if worst.ok else worst, remark=remark)
    return worst
