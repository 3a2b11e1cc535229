"""Any module with a collator and a `forward` of its own. Alone means in a batch of one, which has no padding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from hf_padkit.check.diagnosis.causes import ROWS_LEAK, Finding, as_non_finite
from hf_padkit.check.diagnosis.single_runs import Comparison, Gap, largest_difference, piece_of
from hf_padkit.check.diagnosis.verdicts import case_of
from hf_padkit.check.inputs.subject import CustomSubject, PlacedBatch, Span
from hf_padkit.check.report import Case
from hf_padkit.compat.torch_internals import tree_leaves
from hf_padkit.errors import PadkitError, describe

_EQUAL_LENGTHS = "Without changing the model, batch only examples of equal length."


def check_custom(comparison: Comparison[CustomSubject]) -> Case:
    batch = custom_batch(comparison.subject, comparison.members)
    gap = comparison.measure(batch)
    if math.isinf(gap.value):
        _require_batch_first(comparison, batch)
    return case_of(comparison, "collator", gap, None if gap.ok else _diagnose(comparison, batch, gap), batch)


def custom_batch(subject: CustomSubject, members: Sequence[int]) -> PlacedBatch:
    try:
        inputs = subject.collate(members)
    except Exception as error:
        raise PadkitError(f"The collator fails on {len(members)} rows with {describe(error)}.") from error
    if (found := _sequences(subject, members, inputs)) is None:
        return PlacedBatch(inputs, [Span(member, row, 0, 1) for row, member in enumerate(members)], (len(members), 1))
    together, singles = _leaves(inputs)[found[0]], found[1]
    spans = []
    for row, (member, single) in enumerate(zip(members, singles, strict=True)):
        start = together.shape[1] - len(single)
        head, tail = together[row, : len(single)], together[row, start:]
        on_the_left = torch.equal(tail, single) and not torch.equal(head, single)
        spans.append(Span(member, row, start if on_the_left else 0, len(single)))
    return PlacedBatch(inputs, spans, (len(members), together.shape[1]))


def _leaves(inputs: object) -> list[Any]:
    return tree_leaves(dict(inputs) if isinstance(inputs, Mapping) else inputs)


def _sequences(subject: CustomSubject, members: Sequence[int], inputs: object) -> tuple[int, list[torch.Tensor]] | None:
    """The batch's first tensor that is wider than in some batch of one, and what it holds for each example alone."""
    singles = [_leaves(subject.single(member)) for member in members]
    for index, (together, *alone) in enumerate(zip(_leaves(inputs), *singles, strict=False)):
        if not all(isinstance(one, torch.Tensor) and one.ndim > 1 for one in (together, *alone)):
            continue
        widths = [one.shape[1] for one in alone]
        if len(together) == len(members) and min(widths) < together.shape[1] >= max(widths):
            return index, [one[0] for one in alone]
    return None


def _require_batch_first(comparison: Comparison[CustomSubject], batch: PlacedBatch) -> None:
    try:
        shape = comparison.subject.run(batch.inputs).shape
    except Exception:
        return
    if shape[:1] != (len(batch.spans),):
        raise PadkitError(
            f"For {len(batch.spans)} examples, forward returned the shape {list(shape)}. "
            "Have it return a tensor with one row for each example."
        )


def _diagnose(comparison: Comparison[CustomSubject], batch: PlacedBatch, gap: Gap) -> Finding:
    if math.isfinite(gap.value) and (order := _order_found(comparison, batch)):
        reason = f"The results come in the order {order[0]}."
        fix = "Undo any sorting by length, in the collator and in the model, or pack with enforce_sorted=False."
        return Finding("wrong_order", reason, fix, order[1])
    finding = _fault_of_the_module(comparison, batch, gap)
    return as_non_finite(finding) if math.isnan(gap.value) else finding


def _order_found(comparison: Comparison[CustomSubject], batch: PlacedBatch) -> tuple[list[int], float] | None:
    """The example that each row of the output belongs to, if every one is right but for its place."""
    baseline, order, worst = comparison.finest, [], 0.0
    with baseline.precision():
        output = comparison.subject.run(batch.inputs)
    for row in range(len(batch.spans)):
        gaps = {
            span.member: largest_difference([piece_of(output, span._replace(row=row), batch, alone)], [alone])
            for span, alone in zip(batch.spans, baseline.alone, strict=True)
            if span.member not in order
        }
        order.append(min(gaps, key=lambda member: gaps[member]))
        if not (worst := max(gaps[order[-1]], worst)) <= baseline.tolerance:
            return None
    return (order, worst) if order != batch.members else None


def _fault_of_the_module(comparison: Comparison[CustomSubject], batch: PlacedBatch, gap: Gap) -> Finding:
    subject, by_length = comparison.subject, batch.by_length
    groups = [[span.member for span in spans] for _, spans in groupby(by_length, lambda span: span.length)]
    reruns = [comparison.finest.measure(custom_batch(subject, members * 2)) for members in groups]
    # The longest example has no padding, so only its neighbours can have changed it.
    longest = gap.by_member.get(by_length[-1].member)
    moved = longest is not None and by_length[-1].length == batch.shape[1] and float(longest.max()) > gap.tolerance
    some_right = math.isfinite(gap.value) and any(float(one.max()) <= gap.tolerance for one in gap.by_member.values())
    if batch.shape[1] == 1 and some_right:
        return Finding("padding_leaks", "Examples change when they are padded.", _EQUAL_LENGTHS)
    if moved or not all(rerun.ok for rerun in reruns):
        return ROWS_LEAK
    after = max(rerun.value for rerun in reruns)
    if math.isinf(gap.value):
        return Finding("padding_leaks", "The module cannot take padding.", _EQUAL_LENGTHS, after)
    if _reads_the_filler(comparison, batch):
        fix = "Stop at each row's length, as run_rnn and pool do."
        return Finding("padding_leaks", "The module reads what the padding holds.", f"{fix} {_EQUAL_LENGTHS}", after)
    reason = "What the padding holds does not matter, but how much there is does, as in a mean over the padded width."
    return Finding("padding_leaks", reason, f"Divide by each row's length, as pool does. {_EQUAL_LENGTHS}", after)


def _reads_the_filler(comparison: Comparison[CustomSubject], batch: PlacedBatch) -> bool:
    """Whether the results move when the padding holds the longest example's steps instead."""
    inputs = comparison.subject.collate(batch.members)
    if (found := _sequences(comparison.subject, batch.members, inputs)) is None:
        return True
    sequences, padding = _leaves(inputs)[found[0]], ~batch.real
    longest = sequences[max(batch.spans, key=lambda span: span.length).row].clone()
    sequences[padding] = longest.expand_as(sequences)[padding]
    before = comparison.finest.pieces(batch)
    try:
        return (
            largest_difference(comparison.finest.pieces(replace(batch, inputs=inputs)), before)
            > comparison.finest.tolerance
        )
    except Exception:
        return True
