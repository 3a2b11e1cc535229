"""One forward pass over a batch of padkit's making: the outputs under each layout, and the loss."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from hf_padkit.check.batches import Array, Fields, PlacedBatch
from hf_padkit.check.comparison import Baseline, Gap, ModelComparison, rounding_differently, tolerance_for
from hf_padkit.check.diagnosis import Finding, blamed, case_of, diagnose, judged, sentence, skipped, tried
from hf_padkit.check.report import LAYOUT_CASES, Case, Status
from hf_padkit.check.subjects import ModelSubject, at_its_best, by_hand, placed
from hf_padkit.collator.unified import UnifiedCollator
from hf_padkit.errors import PadkitError, describe
from hf_padkit.generation.left_padding import left_pad
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.introspection import setting_of
from hf_padkit.rows.fields import IGNORED

KINDS: dict[str, Kind] = dict(zip(LAYOUT_CASES, ("right", "left", "flat"), strict=True))

_TIGHT_ENOUGH = 0.005
_MISWEIGHTED = Finding(
    "wrong_loss_scale",
    "The logits are right, but the batch's loss is no weighted mean or sum of the single losses.",
    "Compute the loss over the labels that are not -100, and divide it by their number.",
)
_SOFTMAX_OVER_PADDING = Finding(
    "padding_leaks",
    "The logits are right, but the model's loss takes its softmax over the padding too.",
    "Train in a Trainer with UnifiedCollator, which leaves the padding out. In a loop of your own, set the logits "
    "of the padding to -inf before the cross-entropy.",
)


def check_layout(comparison: ModelComparison, name: str) -> Case:
    subject, kind = comparison.subject, KINDS[name]
    if kind == "flat" and (not subject.reads_text or subject.task.has_choices or _has_a_field_for_the_row(subject)):
        return skipped(name, "Only plain token ids can be joined into one row.")
    if kind == "left" and subject.fixed_frames:
        return skipped(name, "The model's inputs always have the same number of frames.")
    try:
        batch = padkit_batch(subject, comparison.members, kind).without_labels()
    except PadkitError as refusal:
        return _refused_layout(comparison, name, refusal)
    return judged(comparison, name, batch, tried(comparison, batch))


def _has_a_field_for_the_row(subject: ModelSubject) -> bool:
    cells = ((example.length, name, cell) for example in subject.examples for name, cell in example.inputs.items())
    return any(name != "decoder_input_ids" and cell.shape[:1] != (length,) for length, name, cell in cells)


def padkit_batch(subject: ModelSubject, members: Sequence[int], kind: Kind | None = None) -> PlacedBatch:
    """Return padkit's batch, by default padded on the model's safe side. Raise PadkitError where padkit refuses."""
    model, rules, kind = subject.model, subject.rules, kind or subject.rules.padded_kind()
    if kind == "left" and subject.reads_text and rules.padded_kind() != "left" and subject.task.is_causal:
        return placed(subject, members, kind, left_pad(subject.tokenizer, subject.rows(members), model=model))
    layout: Fields = {"padding_free": True} if kind == "flat" else {"padding_side": kind}
    collator = UnifiedCollator(subject.tokenizer, model=model, task=subject.task.name, **layout)
    return placed(subject, members, kind, collator(subject.rows(members, labelled=True)))


def _refusal_cause(subject: ModelSubject, batch: PlacedBatch) -> Finding | None:
    """Why padkit avoids this batch, as it measured on the model or read from its config."""
    rules = subject.rules_of(batch.members)
    layout = Layout.of(batch.kind, batch.lengths)
    verdicts = [rules.verdict(batch.kind) if batch.kind == "flat" or layout.has_padding else rules.equal]
    for verdict in [*verdicts, rules.padded_targets]:
        if verdict.cause not in (None, "unknown"):
            return Finding(str(verdict.cause), sentence(verdict.reason), rules.advice(batch.kind))
    return None


def _refused_layout(comparison: ModelComparison, name: str, refusal: PadkitError) -> Case:
    """Try the layout all the same, to show what padkit avoids."""
    batch = at_its_best(comparison.subject, comparison.members, KINDS[name])
    gap, known = tried(comparison, batch), _refusal_cause(comparison.subject, batch)
    if gap.ok and known is None:
        remark = f"These examples are right, but padkit takes no chances: {refusal}"
        return case_of(comparison, name, replace(gap, remark=remark), batch=batch)
    finding = known if gap.ok and known else diagnose(comparison, batch, gap)
    if gap.ok:
        gap = replace(gap, remark="These examples and weights hardly show it, but padkit's probe of the model does.")
    elif known is not None and finding.cause in ("wrong_padding_side", "unknown"):
        # That another side works is the fix. The probe can tell why this one does not.
        finding = replace(finding, cause=known.cause, reason=known.reason)
    return replace(case_of(comparison, name, gap, finding, batch), status="unsupported")


def check_loss(comparison: ModelComparison, name: str) -> Case:
    """Compare the model's own loss on the collator's batch with the weighted losses of its examples alone."""
    subject = comparison.subject
    if reason := comparison.once(why_no_loss):
        return skipped(name, reason)
    status: Status = "fail"
    try:
        batch = padkit_batch(subject, comparison.members)
    except PadkitError:
        batch, status = by_hand(subject, comparison.members, "right", labelled=True), "unsupported"
    if (gap := comparison.measure(partial(loss_gap, comparison, batch))).ok:
        return case_of(comparison, name, gap)
    return replace(
        blamed(comparison, name, gap, batch.without_labels(), wrong_loss(subject), follow=False), status=status
    )


def loss_gap(comparison: ModelComparison, batch: PlacedBatch, baseline: Baseline) -> Gap:
    return comparison.once(SingleLosses, baseline).compare(batch)[0]


def wrong_loss(subject: ModelSubject) -> Finding:
    return _SOFTMAX_OVER_PADDING if subject.task.labels == "span" else _MISWEIGHTED


def why_no_loss(comparison: ModelComparison) -> str | None:
    subject = comparison.subject
    weights = next(iter(_weightings(subject).values())) if subject.examples[0].labels else np.zeros(1)
    if not weights.any():
        return "No example has a label." if subject.task.known else "The model has no head that computes a loss."
    try:
        subject.loss(subject.single(int(np.flatnonzero(weights)[0]), labelled=True))
    except Exception as error:
        return f"The model gives no loss for a single example ({describe(error)})."
    return None


class SingleLosses:
    """Each example's loss alone, and what they add up to under each way in which a batch may weigh them."""

    def __init__(self, comparison: ModelComparison, baseline: Baseline) -> None:
        self.subject, self.baseline = comparison.subject, baseline
        self.values = self._run()
        # Cross-entropy moves no further than the logits do. Where that is loose, the loss's own noise is measured.
        self._bound = baseline.tolerance
        if self._bound > _TIGHT_ENOUGH:
            with rounding_differently(baseline.subject.model):
                noise = float(np.abs(self._run() - self.values).max())
            self._bound = min(self._bound, tolerance_for(noise, baseline.unit))

    def gap(self, loss: float, weights: Array) -> Gap:
        expected = float(self.values @ weights)
        # A squared error or a long sum moves with its own size.
        of_its_size = abs(expected) * self.baseline.unit * (2 if self.baseline.is_half else 100)
        return Gap(abs(loss - expected), max(self._bound * float(weights.sum()), of_its_size))

    def compare(self, batch: PlacedBatch) -> tuple[Gap, Array]:
        """The batch's loss under the first weights that explain it, or else under the usual ones."""
        with self.baseline.precision():
            together = float(self.subject.loss(batch.inputs))
        ways = _weightings(self.subject)
        usual = next(iter(ways.values()))
        for way, weights in ways.items():
            if (gap := self.gap(together, weights)).ok:
                return gap if weights is usual else replace(gap, remark=f"The loss is a {way}."), weights
        remark = f"The batch gives {together:.5g}, and the single losses {self.values @ usual:.5g}."
        return replace(self.gap(together, usual), remark=remark), usual

    def _run(self) -> Array:
        """0 for an example without a label, whose own loss would be NaN."""
        losses = np.zeros(len(self.subject.examples))
        with self.baseline.precision():
            for member in np.flatnonzero(_label_counts(self.subject)).tolist():
                losses[member] = float(self.subject.loss(self.subject.single(member, labelled=True)))
        return losses


def _label_counts(subject: ModelSubject) -> Array:
    labels = [np.atleast_1d(example.labels.get("labels", 0)) for example in subject.examples]
    return np.array([np.sum(row[int(subject.rules.shifts_labels) :] != IGNORED) for row in labels])


def _weightings(subject: ModelSubject) -> dict[str, Array]:
    """The ways in which a batch's loss may weigh the single losses. The usual one for this head comes first."""
    counts = _label_counts(subject)
    scored = (counts > 0).astype(np.float64)
    ways = {"mean over labels": counts / max(counts.sum(), 1), "mean over rows": scored / max(scored.sum(), 1)}
    ways["sum"] = scored
    if subject.task.scores == "letters":
        usual = "sum" if setting_of(subject.model, "ctc_loss_reduction") == "sum" else "mean over rows"
        return {usual: ways[usual]}
    return ways


def weighting_of(comparison: ModelComparison) -> Array:
    """Return the weights that give the model's own loss on a batch, or else the usual ones."""
    with suppress(Exception):
        batch = padkit_batch(comparison.subject, comparison.members)
        return comparison.once(SingleLosses, comparison.finest).compare(batch)[1]
    return next(iter(_weightings(comparison.subject).values()))
