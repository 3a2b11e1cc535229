"""The loss of a batch against the weighted losses of its examples alone."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hf_padkit.check.batches import Batch, by_hand
from hf_padkit.check.bench import Baseline, Bench, Gap
from hf_padkit.check.diagnosis import Finding, diagnose
from hf_padkit.check.layout_cases import padkit_batch
from hf_padkit.check.noise import FLOAT32_UNIT, rounding_differently, tolerance_for
from hf_padkit.check.report import Case, Status
from hf_padkit.check.subject import Array, Subject
from hf_padkit.check.verdicts import case_of, skipped
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.anatomy import setting_of
from hf_padkit.rows.fields import IGNORED
from hf_padkit.training.weighting import loss_on_real_tokens

_TIGHT_ENOUGH = 0.005


def check_loss(bench: Bench[Subject]) -> Case:
    subject = bench.subject
    if reason := why_no_loss(subject):
        return skipped("loss", reason)
    status: Status = "fail"
    try:
        batch = padkit_batch(subject, bench.members, subject.rules.padded_kind())
    except PadkitError:
        batch, status = by_hand(subject, bench.members, "right", labelled=True), "unsupported"
    gap = bench.settle(lambda baseline: _measure(subject, batch, baseline))
    if gap.ok:
        return case_of(bench, "loss", gap)
    unlabelled = batch.without_labels()
    if not (logits := bench.measure(unlabelled)).ok:
        return case_of(bench, "loss", gap, diagnose(bench, unlabelled, logits), unlabelled, status)
    reason = "The logits are right, but the batch's loss is no weighted mean or sum of the single losses."
    fix = "Compute the loss over the labels that are not -100, and divide it by their number."
    cause = "non_finite" if math.isnan(gap.value) else "wrong_loss_scale"
    return case_of(bench, "loss", gap, Finding(cause, reason, fix), status=status)


def why_no_loss(subject: Subject) -> str | None:
    weights = next(iter(weightings(subject).values())) if subject.examples[0].labels else np.zeros(1)
    if not weights.any():
        return "The model has no head that computes a loss." if subject.task is None else "No example has a label."
    try:
        loss_of(subject, subject.single(int(np.flatnonzero(weights)[0]), labelled=True))
    except Exception as error:
        return f"The model gives no loss for a single example ({describe(error)})."
    return None


def loss_of(subject: Subject, inputs: Mapping[str, Any]) -> torch.Tensor:
    with subject.fresh():
        outputs = subject.model(**subject.on_device(inputs))
    loss: torch.Tensor = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
    return loss.reshape(())


class SingleLosses:
    """Each example's loss alone, and what they add up to under each way in which a batch may weigh them."""

    def __init__(self, subject: Subject, baseline: Baseline) -> None:
        self.subject, self.baseline = subject, baseline
        self.values = self._run()
        # Cross-entropy moves no further than the logits do. Where that is loose, the loss's own noise is measured.
        self._bound = baseline.tolerance
        if self._bound > _TIGHT_ENOUGH:
            with rounding_differently(subject.model):
                noise = float(np.abs(self._run() - self.values).max())
            self._bound = min(self._bound, tolerance_for(noise, baseline.unit))

    def gap(self, loss: float, weights: Array) -> Gap:
        expected, unit = float(self.values @ weights), self.baseline.unit
        # A squared error or a long sum moves with its own size.
        own = abs(expected) * unit * (100 if unit <= FLOAT32_UNIT else 2)
        return Gap(abs(loss - expected), max(self._bound * float(weights.sum()), own))

    def of_batch(self, batch: Batch) -> float:
        with self.baseline.precision(), loss_on_real_tokens(self.subject.model, self.subject.rules, batch.inputs):
            return float(loss_of(self.subject, batch.inputs))

    def _run(self) -> Array:
        """0 for an example without a label, whose own loss would be NaN."""
        losses = np.zeros(len(self.subject.examples))
        with self.baseline.precision():
            for member in np.flatnonzero(_label_counts(self.subject)).tolist():
                losses[member] = float(loss_of(self.subject, self.subject.single(member, labelled=True)))
        return losses


def weightings(subject: Subject) -> dict[str, Array]:
    """The ways in which a batch's loss may weigh the single losses. The usual one for this head comes first."""
    counts = _label_counts(subject)
    scored = (counts > 0).astype(np.float64)
    ways = {"mean over labels": counts / max(counts.sum(), 1), "mean over rows": scored / max(scored.sum(), 1)}
    ways["sum"] = scored
    if subject.task == "ctc":
        usual = "sum" if setting_of(subject.model, "ctc_loss_reduction") == "sum" else "mean over rows"
        return {usual: ways[usual]}
    return ways


def weighting_of(bench: Bench[Subject]) -> Array:
    """The weights that give the model's own loss on a batch, or else the usual ones."""
    subject, ways = bench.subject, list(weightings(bench.subject).values())
    with suppress(Exception):
        singles = SingleLosses(subject, bench.finest)
        together = singles.of_batch(padkit_batch(subject, bench.members, subject.rules.padded_kind()))
        return next(way for way in ways if singles.gap(together, way).ok)
    return ways[0]


def _label_counts(subject: Subject) -> Array:
    labels = [np.atleast_1d(example.labels.get("labels", 0)) for example in subject.examples]
    return np.array([np.sum(own[int(subject.rules.shifts_labels) :] != IGNORED) for own in labels])


def _measure(subject: Subject, batch: Batch, baseline: Baseline) -> Gap:
    try:
        singles = SingleLosses(subject, baseline)
        together = singles.of_batch(batch)
    except Exception as error:
        return baseline.failed(error)
    ways = weightings(subject)
    usual = next(iter(ways))
    for way, weights in ways.items():
        if (gap := singles.gap(together, weights)).ok:
            return gap if way == usual else replace(gap, remark=f"The loss is a {way}.")
    remark = f"The batch gives {together:.5g}, and the single losses {singles.values @ ways[usual]:.5g}."
    return replace(singles.gap(together, ways[usual]), remark=remark)
