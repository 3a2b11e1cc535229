"""`score` and `unpad`, which skip padding, shared beginnings and unread logits, against the single runs."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hf_padkit.check.cases.forward_cases import SingleLosses, why_no_loss
from hf_padkit.check.diagnosis.causes import ONE_AT_A_TIME, Finding
from hf_padkit.check.diagnosis.single_runs import Baseline, Comparison, Gap, differences, size_of
from hf_padkit.check.diagnosis.verdicts import blamed, case_of, skipped
from hf_padkit.check.inputs.subject import PlacedBatch, Subject, at_its_best, by_hand
from hf_padkit.check.report import Case
from hf_padkit.errors import PadkitError
from hf_padkit.inference.scoring import score
from hf_padkit.layout.record import KIND_NAMES, Kind
from hf_padkit.rows.fields import IGNORED
from hf_padkit.unpadding.installing import unpad

_SIDES: tuple[Kind, ...] = ("right", "left")
_ALIKE = "The rows were variants of one example that begin alike."


def check_score(comparison: Comparison[Subject]) -> Case:
    subject = comparison.subject
    if not subject.task.generates or not subject.reads_text:
        return skipped("score", "Only a model that generates text from text can be scored.")
    if not _scored_tokens(subject):
        return skipped("score", "No example has a token to score.")
    gaps = []
    for one in comparison.once(_comparisons):
        if not (gap := one.measure(partial(_score_gap, one.subject))).ok:
            reason = "A forward pass over a padded batch is right, but score gives other log-probabilities."
            finding = Finding("unknown", reason, ONE_AT_A_TIME)
            batch = at_its_best(one.subject, one.members, subject.rules.padded_kind())
            case = blamed(
                one, "score", gap if one is comparison else _remarked(gap, _ALIKE), batch, finding, follow=False
            )
            return replace(case, worst_token=None, worst_token_text=None)
        gaps.append((one, gap))
    return _passed("score", gaps)


def _scored_tokens(subject: Subject) -> dict[int, torch.Tensor]:
    """For each example that has any, the token that each position's logits score."""
    wanted = {}
    for member, example in enumerate(subject.examples):
        tokens = example.labels.get("labels", np.zeros(0)) if _by_labels(subject) else example.inputs["input_ids"]
        tokens = tokens[int(not subject.rules.encoder_decoder) :]
        wanted[member] = torch.tensor(tokens, dtype=torch.int64)
    return {member: tokens for member, tokens in wanted.items() if (tokens != IGNORED).any()}


def _by_labels(subject: Subject) -> bool:
    return subject.rules.encoder_decoder or subject.sees_images


def _score_gap(subject: Subject, baseline: Baseline) -> Gap:
    wanted = _scored_tokens(subject)
    with baseline.precision():
        scores = score(subject.model, subject.image_processor, subject.rows(wanted, labelled=_by_labels(subject)))
    gaps, size = {}, 0.0
    for (member, tokens), ours in zip(wanted.items(), scores, strict=True):
        places = (tokens != IGNORED).nonzero()[:, 0]
        if ours.token_ids != tokens[places].tolist():
            return baseline.no_result(f"score reads other tokens than those of example {subject.numbers[member]}.")
        logits = _logits_alone(subject, baseline, member)
        if not subject.rules.encoder_decoder:  # as in the model's own loss, virtual tokens come before the real ones
            logits = logits[-subject.examples[member].length :]
        alone = logits.log_softmax(-1)[places, tokens[places]]
        gaps[member], size = differences(ours.token_logprobs[:, None], alone[:, None]), max(size, size_of([alone]))
    # A log-probability is a logit less a soft maximum of all. Both move, and the result is rounded to float32.
    return Gap.among(gaps, 2 * baseline.tolerance + 8 * torch.finfo(torch.float32).eps * size)


def _logits_alone(subject: Subject, baseline: Baseline, member: int) -> torch.Tensor:
    if not (subject.rules.encoder_decoder and subject.rules.takes_use_cache):
        return baseline.alone[member]
    with baseline.precision():  # with its cache on, FSMT's decoder sees the targets that come later
        return subject.run({**subject.single(member), "use_cache": False})[0]


def check_unpad(comparison: Comparison[Subject]) -> Case:
    """Batches that are padded by hand on either side, with a mask and no positions."""
    subject, rules = comparison.subject, comparison.subject.rules
    if not subject.reads_text:
        return skipped("unpad", "unpad takes models that read token ids.")
    # Every single run is made before `unpad` is on.
    comparisons, baselines = (
        comparison.once(_comparisons),
        () if comparison.once(why_no_loss) else {comparison.native, comparison.finest},
    )
    losses = {baseline: comparison.once(SingleLosses, baseline) for baseline in baselines}

    def loss_gap(batch: PlacedBatch, baseline: Baseline) -> Gap:
        return losses[baseline].compare(batch)[0]

    try:
        handle = unpad(subject.model)
    except PadkitError as refusal:
        cause = rules.equal.cause or rules.right.cause or "unknown"
        finding = Finding(cause, str(refusal), rules.advice("right"))
        return replace(case_of(comparison, "unpad", comparison.native.no_result(), finding), status="unsupported")
    gaps = []
    with handle:
        for side in _SIDES:
            for one in comparisons if side == "left" else comparisons[:1]:
                if not (gap := one.measure(_padded(one, side))).ok:
                    return _unpad_fails(one, gap if one is comparison else _remarked(gap, _ALIKE), side)
                gaps.append((one, gap))
            # The left is the harder side, but a span's labels count from column 0.
            if not losses or (side == "left") == (subject.task.labels == "span"):
                continue
            if not (gap := comparison.measure(partial(loss_gap, _padded(comparison, side, labelled=True)))).ok:
                reason = f"With {KIND_NAMES[side]} under unpad the logits are right, but the loss is not."
                fix = "Compute the loss from the logits, over the labels that a real token predicts."
                return case_of(comparison, "unpad", gap, Finding("wrong_loss_scale", reason, fix))
    return _passed("unpad", gaps)


def _padded(comparison: Comparison[Subject], side: Kind, *, labelled: bool = False) -> PlacedBatch:
    batch = by_hand(comparison.subject, comparison.members, side, labelled=labelled)
    return batch if "attention_mask" in batch.inputs else batch.changed(attention_mask=batch.real.long())


def _unpad_fails(comparison: Comparison[Subject], gap: Gap, side: Kind) -> Case:
    if gap.refused:
        finding = Finding("padding_leaks", "unpad refuses such a batch.", ONE_AT_A_TIME)
        return replace(case_of(comparison, "unpad", gap, finding), status="unsupported")
    reason = f"Under unpad, a batch with {KIND_NAMES[side]} gives other results than its rows alone."
    fix = "Leave unpad off, and make the batches with UnifiedCollator."
    return case_of(comparison, "unpad", gap, Finding("non_finite" if math.isnan(gap.value) else "unknown", reason, fix))


def _comparisons(comparison: Comparison[Subject]) -> list[Comparison[Subject]]:
    """The examples seldom begin alike, so variants of the longest that do are checked as well."""
    subject, texts = comparison.subject, (example for example in comparison.subject.examples if not example.images)
    longest = max(texts, key=lambda example: example.length, default=None)
    if subject.rules.encoder_decoder or subject.task.has_choices or longest is None or longest.length < 6:
        return [comparison]
    # They part at two depths, and share more than the half that a GPU asks for.
    length = min(longest.length, 12)
    # Each keeps the last two tokens, of which a head may look for the EOS.
    variants = [longest.keeping(np.r_[:kept, -2, -1]) for kept in (length - 2, length - 3, length - 3 - length // 6)]
    with suppress(PadkitError):  # some models pool more tokens than these have
        return [comparison, Comparison(replace(subject, examples=variants))]
    return [comparison]


def _remarked(gap: Gap, remark: str) -> Gap:
    return replace(gap, remark=f"{gap.remark} {remark}".strip())


def _passed(name: str, gaps: list[tuple[Comparison[Subject], Gap]]) -> Case:
    comparison, gap = max(gaps, key=lambda measured: measured[1].value)
    return case_of(comparison, name, gap)
