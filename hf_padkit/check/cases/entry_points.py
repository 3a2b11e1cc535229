"""The calls that choose a layout themselves: `predict`, `score`, `unpad` and `bitwise=True`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from hf_padkit.check.batches import PlacedBatch
from hf_padkit.check.cases.forward import SingleLosses, loss_gap, why_no_loss, wrong_loss
from hf_padkit.check.cases.generation import DOES_NOT_GENERATE, padkit_generate, prompts_of, stock_generate
from hf_padkit.check.comparison import Baseline, Comparison, Gap, ModelComparison
from hf_padkit.check.diagnosis import ONE_AT_A_TIME, Finding, blamed, case_of, refused, skipped
from hf_padkit.check.report import Case
from hf_padkit.check.results import differences, size_of
from hf_padkit.check.subjects import ModelSubject, at_its_best, by_hand
from hf_padkit.errors import PadkitError
from hf_padkit.inference.prediction import predict
from hf_padkit.inference.scoring import score
from hf_padkit.layout.record import KIND_NAMES, Kind
from hf_padkit.models.isolation import caught_warnings
from hf_padkit.rows.fields import IGNORED
from hf_padkit.unpadding.installing import unpad

_SIDES: tuple[Kind, ...] = ("right", "left")
_ALIKE = "The rows were variants of one example that begin alike."
_Call = Callable[[Sequence[int]], list[torch.Tensor]]


def check_predict(comparison: ModelComparison, name: str) -> Case:
    gap = comparison.measure(partial(predicted, comparison.subject, comparison.members), confirm=False)
    if gap.raised == "refusal":
        return refused(comparison, name, gap)
    finding = Finding("unknown", "predict gives an example another result than it gets alone.", ONE_AT_A_TIME)
    return case_of(comparison, name, gap, None if gap.ok else finding)


def predicted(
    subject: ModelSubject, members: list[int], baseline: Baseline, accelerator: Accelerator | None = None
) -> Gap:
    with baseline.precision():
        results = predict(subject.model, subject.tokenizer, subject.rows(members), accelerator=accelerator)
    return baseline.compare(members, results)


def check_score(comparison: ModelComparison, name: str) -> Case:
    subject = comparison.subject
    if not subject.task.generates:
        return skipped(name, DOES_NOT_GENERATE)
    if not subject.reads_text or not _scored_tokens(subject):
        return skipped(name, "No example has a token to score after a text.")
    gaps = []
    for variant in comparison.once(_variants):
        if not (gap := variant.measure(partial(_score_gap, variant.subject))).ok:
            reason = "A forward pass over a padded batch is right, but score gives other log-probabilities."
            batch = at_its_best(variant.subject, variant.members, subject.rules.padded_kind())
            gap = gap if variant is comparison else gap.remarked(_ALIKE)
            case = blamed(variant, name, gap, batch, Finding("unknown", reason, ONE_AT_A_TIME), follow=False)
            return replace(case, worst_token=None, worst_token_text=None)
        gaps.append((variant, gap))
    return _passed(name, gaps)


def _scored_tokens(subject: ModelSubject) -> dict[int, torch.Tensor]:
    """For each example that has any, the token that each position's logits score."""
    wanted = {}
    for member, example in enumerate(subject.examples):
        tokens = example.labels.get("labels", np.zeros(0)) if _by_labels(subject) else example.inputs["input_ids"]
        tokens = tokens[int(not subject.rules.encoder_decoder) :]
        wanted[member] = torch.tensor(tokens, dtype=torch.int64)
    return {member: tokens for member, tokens in wanted.items() if (tokens != IGNORED).any()}


def _by_labels(subject: ModelSubject) -> bool:
    return subject.rules.encoder_decoder or subject.sees_images


def _score_gap(subject: ModelSubject, baseline: Baseline) -> Gap:
    wanted = _scored_tokens(subject)
    with baseline.precision():
        scores = score(subject.model, subject.image_processor, subject.rows(wanted, labelled=_by_labels(subject)))
    gaps, size = {}, 0.0
    for (member, tokens), ours in zip(wanted.items(), scores, strict=True):
        places = (tokens != IGNORED).nonzero()[:, 0]
        if ours.token_ids != tokens[places].tolist():
            return baseline.no_result(
                f"score reads other tokens than those of example {subject.examples[member].number}."
            )
        logits = _logits_alone(subject, baseline, member)
        if not subject.rules.encoder_decoder:  # as in the model's own loss, virtual tokens come before the real ones
            logits = logits[-subject.examples[member].length :]
        alone = logits.log_softmax(-1)[places, tokens[places]]
        gaps[member], size = differences(ours.token_logprobs[:, None], alone[:, None]), max(size, size_of([alone]))
    # A log-probability is a logit less a soft maximum of all. Both move, and the result is rounded to float32.
    return Gap.among(gaps, 2 * baseline.tolerance + 8 * torch.finfo(torch.float32).eps * size)


def _logits_alone(subject: ModelSubject, baseline: Baseline, member: int) -> Any:
    if not (subject.rules.encoder_decoder and subject.rules.takes_use_cache):
        return baseline.alone[member]
    with baseline.precision():  # with its cache on, FSMT's decoder sees the targets that come later
        return subject.run({**subject.single(member), "use_cache": False})[0]


def check_unpad(comparison: ModelComparison, name: str) -> Case:
    """Run batches that are padded as a tokenizer pads, on either side, with a mask and no positions."""
    subject, gaps = comparison.subject, []
    if not subject.reads_text:
        return skipped(name, "unpad takes models that read token ids.")
    # Every single run is made before `unpad` is on.
    variants, has_a_loss = comparison.once(_variants), not comparison.once(why_no_loss)
    for baseline in (comparison.native, comparison.finest) if has_a_loss else ():
        comparison.once(SingleLosses, baseline)
    try:
        handle = unpad(subject.model)
    except PadkitError as refusal:
        return refused(comparison, name, comparison.native.no_result(str(refusal)))
    with handle:
        for side in _SIDES:
            for variant in variants if side == "left" else variants[:1]:
                if not (gap := variant.measure(_padded(variant, side))).ok:
                    return _unpad_fails(variant, gap if variant is comparison else gap.remarked(_ALIKE), side)
                gaps.append((variant, gap))
            # The left is the harder side, but a span's labels count from column 0.
            if not has_a_loss or (side == "left") == (subject.task.labels == "span"):
                continue
            if not (
                gap := comparison.measure(partial(loss_gap, comparison, _padded(comparison, side, labelled=True)))
            ).ok:
                return case_of(
                    comparison, name, gap.remarked(f"That is with {KIND_NAMES[side]} under unpad."), wrong_loss(subject)
                )
    return _passed(name, gaps)


def _padded(comparison: ModelComparison, side: Kind, *, labelled: bool = False) -> PlacedBatch:
    subject = comparison.subject
    batch = by_hand(subject, comparison.members, side, labelled=labelled, pad_id=subject.tokenizers_pad)
    return batch if "attention_mask" in batch.inputs else batch.changed(attention_mask=batch.real.long())


def _unpad_fails(comparison: ModelComparison, gap: Gap, side: Kind) -> Case:
    if gap.raised == "refusal":
        return refused(comparison, "unpad", gap)
    reason = f"Under unpad, a batch with {KIND_NAMES[side]} gives other results than its rows alone."
    fix = "Leave unpad off, and make the batches with UnifiedCollator."
    return case_of(comparison, "unpad", gap, Finding("non_finite" if math.isnan(gap.value) else "unknown", reason, fix))


def _variants(comparison: ModelComparison) -> list[ModelComparison]:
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


def _passed(name: str, gaps: list[tuple[ModelComparison, Gap]]) -> Case:
    comparison, gap = max(gaps, key=lambda measured: measured[1].value)
    return case_of(comparison, name, gap)


def check_bitwise(comparison: ModelComparison, name: str) -> Case:
    """Compare every result of a batch with the same call on that input alone, with no tolerance."""
    calls = dict(_calls(comparison.subject))

    def measure(baseline: Baseline) -> Gap:
        for label, call in calls.items():
            alone = [call([member])[0] for member in comparison.members]
            for members in (comparison.members, comparison.members[:0:-1]):
                gaps = {at: differences(ours, alone[at]) for at, ours in zip(members, call(members), strict=True)}
                if not (gap := Gap.among(gaps, 0.0, f"It shows in {label}.")).ok:
                    return gap
        return Gap(0.0, 0.0, remark=f"Equal to the bit: {', '.join(calls)}.")

    with caught_warnings() as messages:
        gap = comparison.native.measure(measure)
    slower = dict.fromkeys(message for message in messages if "bitwise=True" in message)
    finding = Finding("unknown", "With bitwise=True, a result still depends on its batch.", ONE_AT_A_TIME)
    return case_of(comparison, name, gap.remarked(" ".join(slower)), None if gap.ok else finding)


def _calls(subject: ModelSubject) -> Iterator[tuple[str, _Call]]:
    model, processor = subject.model, subject.image_processor
    yield "predict", lambda members: predict(model, subject.tokenizer, subject.rows(members), bitwise=True)
    if not (subject.task.generates and subject.reads_text):
        return
    prompts = prompts_of(subject)

    def scored(members: Sequence[int]) -> list[torch.Tensor]:
        scores = score(model, processor, subject.rows(members, labelled=True), bitwise=True)
        return [torch.tensor([result.logprob, *result.token_logprobs.tolist()]) for result in scores]

    def generated(members: Sequence[int]) -> list[torch.Tensor]:
        results = padkit_generate(subject, [prompts[member] for member in members], bitwise=True, logprobs=True)
        return [torch.tensor([*result.token_ids, *(result.logprobs or ())]) for result in results]

    yield "score", scored
    with suppress(Exception):  # the `generate` case tells of a model that cannot generate at all
        stock_generate(subject, prompts[0].single(), steps=1)
        yield "generate", generated
