"""Compares a function's results in several batches with those of each input alone, and finds what they depend on."""

import math
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from torch import nn

from hf_padkit.check.diagnosis.causes import Finding
from hf_padkit.check.diagnosis.single_runs import Gap
from hf_padkit.check.functions.runs import Function, FunctionBaseline, Run, severity
from hf_padkit.check.report import ROUNDING_CHANGES_RESULTS, Case
from hf_padkit.models.precision import in_float32

_NAME = "function"
_PADDING = Finding(
    "padding_leaks",
    "A result depends on the amount of padding: it changes only beside a longer input.",
    "Pass the attention_mask, and with left padding the position_ids too. Read and pool real tokens only, as pool "
    "does, and cut the padding off what you return. hf_padkit.unpad mends the model's own part.",
)
_NEIGHBOURS = Finding(
    "examples_leak",
    "A result depends on the content of a neighbour in the batch, even where that adds no padding.",
    "Look for a sum, a mean, a softmax or a normalisation over the batch's axis, and for inputs that share one row.",
)
_BATCH_SIZE = replace(
    _NEIGHBOURS, reason="A result depends on how many neighbours it has, even if all are equal to it."
)
_PLACE = Finding(
    "wrong_order",
    "A result depends on its place in the batch: copies of one input get different results.",
    "Look for an index or a slice on the batch's axis, for state that passes from row to row, and for one random "
    "generator that all rows draw from.",
)


def check_function(function: Function) -> tuple[Case, FunctionBaseline]:
    native = FunctionBaseline(function)
    if not (repeat := native.repeated()).ok:
        return _case(function, repeat, _without_a_batch(function, repeat), "on another run alone"), native
    runs = [native.run(members) for members in _batches(function)]
    judge, worst = native, _worst_of(runs)
    if native.is_half and math.isfinite(worst.worst[1].value):
        with suppress(Exception):  # flash attention and quantised layers have no float32 kernels
            finest = FunctionBaseline(function, lambda: in_float32(function.model))
            judge = native if finest.is_half or not finest.run([0]).ok else finest
    decisive = _worst_of([judge.run(run.members) for run in runs])
    if not decisive.ok:
        return _case(function, decisive if worst.ok else worst, _diagnosed(judge, decisive)), native
    if changed := next((gap.remark for run in runs for gap in run.gaps if gap.remark), None):
        note = f"A result differs in a batch by rounding alone: {changed}."
        note = f"{note} {ROUNDING_CHANGES_RESULTS}" if native.is_half else note
        return replace(_case(function, decisive, None), reason=note), native
    return _case(function, worst if worst.ok else decisive, None), native


def _batches(function: Function) -> Iterator[list[int]]:
    """Yields all inputs in three orders, and then each beside one other."""
    members, by_length = function.members, sorted(function.members, key=function.lengths.__getitem__)
    yield from (members, members[::-1], random.Random(0).sample(members, len(members)))
    yield from map(list, zip(by_length[: (len(members) + 1) // 2], reversed(by_length), strict=False))


def _worst_of(runs: list[Run]) -> Run:
    return max(runs, key=lambda run: severity(run.worst[1]))


def _case(function: Function, run: Run, finding: Finding | None, where: str = "in a batch") -> Case:
    member, gap = run.worst
    case = Case(_NAME, "pass", gap.value, gap.tolerance, worst_example=function.numbers[member])
    if finding is None:
        return case
    said = gap.remark if gap.raised else gap.remark and f"Input {case.worst_example} differs {where}: {gap.remark}."
    return replace(case, status="fail", cause=finding.cause, reason=f"{finding.reason} {said}".strip(), fix=finding.fix)


def _without_a_batch(function: Function, repeat: Run) -> Finding:
    if math.isnan(repeat.worst[1].value):
        reason = "The single run gives NaN too, so batching is not the cause."
        return Finding("non_finite", reason, "Look at this input, and run the model in float32.")
    return _by_chance(function, "The results depend on chance: the same input gives another one each time, even alone.")


def _by_chance(function: Function, reason: str) -> Finding:
    drops = any(isinstance(part, nn.Dropout) and part.training and part.p for part in function.model.modules())
    fix = "Turn off sampling, as with do_sample=False, and whatever keeps state from one call to the next."
    return Finding("nondeterministic", reason, "Call model.eval(): its dropout is on." if drops else fix)


def _diagnosed(baseline: FunctionBaseline, run: Run) -> Finding:
    function, (member, gap) = baseline.function, run.worst
    if gap.raised:
        if gap.remark.startswith("For "):
            return Finding("wrong_order", "Results are lost.", "Return one result for each input, in their order.")
        if baseline.run([member] * 2).ok:
            reason = "Copies of one input go together, but the function cannot take inputs that need padding."
            return replace(_PADDING, reason=reason, fix="Pad the inputs, which needs a pad token and a mask.")
        return Finding("unknown", "Each input works alone.", "Look at what the function does with several inputs.")
    again = baseline.run(run.members, again=True).results
    if not math.isnan(gap.value) and not all(
        baseline.gap_between(*pair).ok for pair in zip(again, run.results, strict=False)
    ):
        return _by_chance(function, "The results depend on chance: the same batch gives other ones each time.")
    if order := _order_of(baseline, run):
        reason = f"A result depends on its place in the batch: each is right, but they come in the order {order}."
        return Finding("wrong_order", reason, "Undo any sorting before you return the results.")
    copies = baseline.run([member] * len(run.members))
    if not copies.ok:
        are_alike = all(baseline.gap_between(one, copies.results[0]).ok for one in copies.results)
        return _BATCH_SIZE if are_alike else _PLACE
    finding = _PADDING if _follows_the_padding(baseline, member) else _NEIGHBOURS
    return replace(finding, cause="non_finite") if math.isnan(gap.value) else finding


def _order_of(baseline: FunctionBaseline, run: Run) -> list[int] | None:
    """Gives the input that each result belongs to, if all are right but for their places."""
    left, order = list(run.members), []
    for result in run.results:
        if (own := next((member for member in left if baseline.gap(result, member).ok), None)) is None:
            return None
        left.remove(own)
        order.append(baseline.function.numbers[own])
    return order


def _follows_the_padding(baseline: FunctionBaseline, member: int) -> bool:
    """Runs pairs. Padding changes only the shorter one of a pair, and alike beside any neighbour of one length."""
    function, lengths = baseline.function, baseline.function.lengths
    longest = max(function.members, key=lengths.__getitem__)
    pairs = {(one, other) for one in (member, longest) for other in function.members if other != one}
    runs = [baseline.run(order) for pair in sorted(pairs) for order in (pair, pair[::-1])]
    wrong = [(run.members[at], run.members[1 - at]) for run in runs for at in (0, 1) if not run.gaps[at].ok]
    if not wrong or any(lengths[one] >= lengths[other] for one, other in wrong):
        return False
    beside = {other: baseline.run([member, other]) for other in function.members if lengths[other] > lengths[member]}
    for one, other in combinations(beside, 2):
        if lengths[one] == lengths[other] and beside[one].results and beside[other].results:
            gap: Gap = baseline.gap_between(beside[one].results[0], beside[other].results[0])
            if not gap.ok and not math.isnan(gap.value):
                return False
    return True
