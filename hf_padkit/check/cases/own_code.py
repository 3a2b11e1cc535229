"""A function, or a module with its collator: finds what its results depend on by choosing the batch mates."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from typing import Any

from hf_padkit.check.batches import PlacedBatch, Span
from hf_padkit.check.comparison import Baseline, Comparison, Gap
from hf_padkit.check.diagnosis import Finding, as_non_finite, by_chance, case_of
from hf_padkit.check.report import ROUNDING_CHANGES_RESULTS, Case
from hf_padkit.check.subjects import CodeSubject, ModuleSubject
from hf_padkit.errors import PadkitError

_PADDING = Finding(
    "padding_leaks",
    "A result depends on the amount of padding: it changes only beside a longer input.",
    "Pass the attention_mask, and with left padding the position_ids too. Read and pool real tokens only, as pool "
    "does, and cut the padding off what you return. hf_padkit.unpad mends a Transformers model's own part, and "
    "run_rnn a recurrent one's.",
)
_NEIGHBOURS = Finding(
    "examples_leak",
    "A result depends on the content of a neighbour in the batch, even where that adds no padding.",
    "Look for a sum, a mean, a softmax or a normalisation over the batch's axis, and for inputs that share one row.",
)
_PLACE = Finding(
    "wrong_order",
    "A result depends on its place in the batch: copies of one input get different results.",
    "Look for an index or a slice on the batch's axis, for state that passes from row to row, and for one random "
    "generator that all rows draw from.",
)


@dataclass(frozen=True)
class _Run:
    batch: PlacedBatch
    gap: Gap
    pieces: list[Any]
    """Empty where the batch raised."""


class _Runs:
    """The user's batches in one precision. Each is run once."""

    def __init__(self, comparison: Comparison[CodeSubject], baseline: Baseline) -> None:
        self.subject, self.baseline, self.of = comparison.subject, baseline, cache(self.again)

    def again(self, *members: int) -> _Run:
        gap = self.baseline.measure(batch := self.subject.batch(members))
        return _Run(batch, gap, [] if gap.raised else self.baseline.pieces(batch))

    def is_wrong(self, run: _Run, place: int) -> bool:
        return not run.pieces or not self.baseline.gap(run.pieces[place], run.batch.members[place]).ok


def check_own_code(comparison: Comparison[CodeSubject], name: str) -> Case:
    native, finest = (comparison.once(_Runs, baseline) for baseline in (comparison.native, comparison.finest))
    measured = []
    for members in _batches(comparison.subject):
        run = native.of(*members)
        if run.gap.raised == "miscount" and isinstance(comparison.subject, ModuleSubject):
            raise PadkitError(f"{run.gap.remark} Have it return a tensor with one row for each example.")
        gap = comparison.measure(partial(_gap_of, comparison, members))
        if not gap.ok:
            is_finite = math.isfinite(gap.value) and math.isfinite(finest.of(*members).gap.value)
            finding = _diagnosed(finest if is_finite else native, members)
            return case_of(
                comparison, name, gap, as_non_finite(finding) if math.isnan(gap.value) else finding, run.batch
            )
        measured.append((gap, run))
    gap, run = max(measured, key=lambda pair: pair[0].severity)
    if change := next((run.gap.remark for _, run in measured if run.gap.remark), None):
        gap = replace(gap, remark=f"A result differs in a batch by rounding alone. {change}")
        gap = gap.remarked(ROUNDING_CHANGES_RESULTS) if comparison.native.is_half else gap
    return case_of(comparison, name, gap, None, run.batch)


def _gap_of(comparison: Comparison[CodeSubject], members: Sequence[int], baseline: Baseline) -> Gap:
    return comparison.once(_Runs, baseline).of(*members).gap


def _batches(subject: CodeSubject) -> Iterator[Sequence[int]]:
    """Yield all inputs in three orders, and then each beside one other."""
    members, by_length = subject.members, sorted(subject.members, key=lambda at: subject.examples[at].length)
    yield from (members, members[::-1], random.Random(0).sample(members, len(members)))
    yield from zip(by_length[: (len(members) + 1) // 2], reversed(by_length), strict=False)


def _diagnosed(runs: _Runs, members: Sequence[int]) -> Finding:
    run, baseline = runs.of(*members), runs.baseline
    member = next((member for place, member in enumerate(members) if runs.is_wrong(run, place)), members[0])
    if run.gap.raised == "miscount":
        return Finding("wrong_order", "Results are lost.", "Return one result for each input, in their order.")
    copies = runs.of(*[member] * len(members))
    if run.gap.raised:
        reason = "Copies of one input go together, but inputs that need padding do not."
        padding = Finding("padding_leaks", reason, "Pad the inputs, which needs a pad token and a mask.")
        unknown = Finding("unknown", "Each input works alone.", "Look at what is done with several inputs.")
        return padding if copies.gap.ok else unknown
    if math.isfinite(run.gap.value) and not _agree(baseline, runs.again(*members).pieces, run):
        return by_chance(runs.subject, "the same batch gives other ones each time")
    if (order := _order_of(runs, run)) is not None:
        return order
    if not copies.gap.ok:
        if not _agree(baseline, copies.pieces[:1] * len(members), copies):
            return _PLACE
        return replace(
            _NEIGHBOURS, reason="A result depends on how many neighbours it has, even if all are equal to it."
        )
    if not _follows_the_padding(runs, member):
        return _NEIGHBOURS
    finding = replace(_PADDING, diff_after_fix=copies.gap.value)
    if (refilled := runs.subject.with_other_filler(run.batch)) is None:
        return finding
    with suppress(Exception):
        if _agree(baseline, baseline.pieces(refilled), run):
            detail = "What the padding holds does not matter, as in a mean over the padded width."
            return replace(finding, reason=f"{finding.reason} {detail}")
    return replace(finding, reason=f"{finding.reason} The module reads what the padding holds.")


def _agree(baseline: Baseline, pieces: Sequence[Any], run: _Run) -> bool:
    return all(baseline.between(*both).ok for both in zip(pieces, run.pieces, run.batch.members, strict=False))


def _order_of(runs: _Runs, run: _Run) -> Finding | None:
    """Return the input that each result belongs to, if all are right but for their places."""
    subject, baseline, batch = runs.subject, runs.baseline, run.batch
    with baseline.precision():
        output = subject.run(batch.inputs)

    def gap_in(row: int, span: Span) -> Gap:
        piece = subject.piece(output, span._replace(row=row), batch, baseline.alone[span.member])
        return baseline.gap(piece, span.member)

    left, order, gaps = list(batch.spans), [], []
    for row in range(len(batch.spans)):
        if (span := next((span for span in left if gap_in(row, span).ok), None)) is None:
            return None
        left.remove(span)
        order.append(subject.examples[span.member].number)
        gaps.append(gap_in(row, span).value)
    reason = f"A result depends on its place in the batch: each is right, but they come in the order {order}."
    fix = "Undo any sorting by length before the results are returned, or pack with enforce_sorted=False."
    return Finding("wrong_order", reason, fix, max(gaps))


def _follows_the_padding(runs: _Runs, member: int) -> bool:
    """Run pairs. Padding changes only the shorter one of a pair, and alike beside any neighbour of one length."""
    members, lengths = runs.subject.members, [example.length for example in runs.subject.examples]
    longest = max(members, key=lengths.__getitem__)
    pairs = {(first, second) for first in (member, longest) for second in members if second != first}
    orders = sorted(order for pair in pairs for order in (pair, pair[::-1]))
    wrong = [(order[at], order[1 - at]) for order in orders for at in (0, 1) if runs.is_wrong(runs.of(*order), at)]
    if not wrong or any(lengths[changed] >= lengths[neighbour] for changed, neighbour in wrong):
        return False
    beside = {other: runs.of(member, other).pieces for other in members if lengths[other] > lengths[member]}
    for first, second in combinations(beside, 2):
        if lengths[first] == lengths[second] and beside[first] and beside[second]:
            gap = runs.baseline.between(beside[first][0], beside[second][0], member)
            if not gap.ok and not math.isnan(gap.value):
                return False
    return True
