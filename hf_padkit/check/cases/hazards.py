"""Common hand-written recipes, tried on this model. Those that turn out wrong are its hazards."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from hf_padkit.check.batches import Fields, PlacedBatch
from hf_padkit.check.cases.generation import prompts_of, stock_generate
from hf_padkit.check.comparison import Baseline, Gap, ModelComparison
from hf_padkit.check.diagnosis import diagnose, profile_of, sentence
from hf_padkit.check.report import Hazard
from hf_padkit.check.results import largest_difference
from hf_padkit.check.subjects import ModelSubject, at_its_best, by_hand
from hf_padkit.generation.left_padding import left_pad
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.tokenizing import text_part

# Beyond this, one pass over a long batch mate would take longer than all the cases.
_LONGEST_MATE = 1024


def find_hazards(comparison: ModelComparison) -> list[Hazard]:
    subject = comparison.subject
    if subject.sees_images:
        right = by_hand(subject, comparison.members, "right")
        recipe, numbered = (
            "position_ids = mask.cumsum(-1) - 1, with images",
            right.changed(position_ids=right.positions(0)),
        )
        works = subject.rules_of(comparison.members).right.safe
        return list(_tried(comparison, "plain_positions_with_images", recipe, numbered)) if works else []
    by_length = sorted(comparison.members, key=lambda member: subject.examples[member].length)
    pair = [by_length[0], by_length[len(by_length) // 2]]
    if subject.examples[pair[0]].length == subject.examples[pair[1]].length:
        pair[1] = by_length[-1]
    recipe = "Right padding with a mask" if "attention_mask" in subject.examples[0].inputs else "Right padding"
    hazards = list(_tried(comparison, "plain_right_padding", recipe, by_hand(subject, pair, "right")))
    if not subject.reads_text or subject.task.has_choices:
        return hazards
    for name, recipe, batch in _recipes(subject, pair, can_pad_right=not hazards):
        hazards += _tried(comparison, name, recipe, batch)
    for find in (_generating, _labels_by_pad_id, _mean_over_the_width, _long_batch_mate):
        with suppress(Exception):  # a recipe that this model cannot run misleads nobody
            hazards += find(comparison, pair)
    return hazards


def _recipes(subject: ModelSubject, pair: list[int], *, can_pad_right: bool) -> Iterator[tuple[str, str, PlacedBatch]]:
    rules, right = subject.rules, by_hand(subject, pair, "right")
    yield "left_without_positions", "Left padding with a mask, but no position_ids", by_hand(subject, pair, "left")
    if subject.task.is_causal and rules.left.safe:
        unmasked = at_its_best(subject, pair, "left").changed(attention_mask=None)
        yield "no_attention_mask", "Left padding without an attention_mask", unmasked
    elif can_pad_right:
        yield "no_attention_mask", "Right padding without an attention_mask", right.changed(attention_mask=None)
    if can_pad_right and rules.first_position:
        from_zero = right.changed(position_ids=right.positions(0))
        yield "positions_from_zero", "position_ids = mask.cumsum(-1) - 1", from_zero
    if can_pad_right and subject.tokenizers_pad not in (None, rules.pad_id):
        theirs = by_hand(subject, pair, "right", pad_id=subject.tokenizers_pad)
        yield "tokenizer_pad_id", "Right padding with the tokenizer's pad id", theirs
    if subject.task.is_causal:
        flat = at_its_best(subject, pair, "flat").changed(use_cache=None)
        yield "plain_flat_row", "One flat row with position_ids, in a plain model(**batch)", flat


def _tried(comparison: ModelComparison, name: str, recipe: str, batch: PlacedBatch) -> Iterator[Hazard]:
    if not (gap := comparison.measure(batch)).ok and not np.isinf(gap.value):
        finding = diagnose(comparison, batch, gap, thorough=False)
        yield Hazard(name, gap.value, finding.cause, finding.fix, recipe, profile_of(comparison, gap, batch, finding))


def _generating(comparison: ModelComparison, pair: list[int]) -> Iterator[Hazard]:
    subject = comparison.subject
    if not subject.task.generates:
        return
    prompts = replace(subject, examples=prompts_of(subject))

    @cache
    def alone(baseline: Baseline) -> list[torch.Tensor]:
        with baseline.precision():
            return stock_generate(subject, prompts.single(pair[0]), steps=2)[0].scores

    def measure(batch: Callable[[], Fields], baseline: Baseline) -> Gap:
        with baseline.precision():
            scores = stock_generate(subject, batch(), steps=2)[0].scores
        # Once a token differs, the two runs read different texts.
        steps = min(len(alone(baseline)), 1 + int(scores[0].argmax() == alone(baseline)[0].argmax()))
        return Gap(largest_difference(scores[:steps], alone(baseline)[:steps]), baseline.tolerance)

    recipes: dict[str, tuple[str, Callable[[], Fields]]] = {
        "right_padded": ("a right-padded batch", lambda: by_hand(prompts, pair, "right").inputs),
        "left_padded": ("a left-padded batch", lambda: by_hand(prompts, pair, "left").inputs),
    }
    if subject.tokenizer is not None:  # it may not tell which model it belongs to
        recipes["without_the_model"] = (
            "left_pad's batch without model=",
            partial(left_pad, subject.tokenizer, prompts.rows(pair)),
        )
    for name, (words, batch) in recipes.items():
        if not (gap := comparison.measure(partial(measure, batch))).ok and not gap.raised:
            fix = "Use hf_padkit.generate, or left_pad with model=."
            yield Hazard(f"generate_{name}", gap.value, "wrong_padding_side", fix, f"model.generate on {words}")


def _labels_by_pad_id(comparison: ModelComparison, pair: list[int]) -> Iterator[Hazard]:
    subject, end = comparison.subject, comparison.subject.end_token
    pad_id = getattr(text_part(subject.tokenizer), "pad_token_id", subject.rules.pad_id)
    if not subject.task.is_causal or end is None or pad_id not in (None, end):
        return
    inputs = subject.single(pair[1], labelled=True)
    masked = inputs | {"labels": inputs["labels"].masked_fill(inputs["labels"] == end, IGNORED)}
    if (gap := abs(float(subject.loss(masked) - subject.loss(inputs)))) > 0:
        recipe = "labels[labels == pad_id] = -100, where the pad is the EOS"
        fix = "Mask labels by position, as UnifiedCollator does."
        yield Hazard("labels_by_pad_id", gap, "eos_label_masked", fix, recipe, measured_in="loss")


def _mean_over_the_width(comparison: ModelComparison, pair: list[int]) -> Iterator[Hazard]:
    subject = comparison.subject
    if subject.task.known or subject.rules.output != "tokens":
        return
    batch = by_hand(subject, pair, "right")
    pooled = (subject.run(batch.inputs) * batch.real[..., None]).mean(1)
    gap = largest_difference([pooled], [torch.stack([comparison.native.alone[member].mean(0) for member in pair])])
    if gap > comparison.native.tolerance:
        recipe, fix = "Pooling by (hidden * mask).mean(1)", 'Use pool(hidden, attention_mask, "mean").'
        yield Hazard("mean_over_the_width", gap, "padding_leaks", fix, recipe)


def _long_batch_mate(comparison: ModelComparison, pair: list[int]) -> Iterator[Hazard]:
    subject, short = comparison.subject, comparison.subject.examples[pair[0]]
    for fault in subject.rules.length_faults:
        length = min(2 * fault.threshold, subject.rules.hard_limit or np.iinfo(int).max)
        if short.length <= fault.threshold <= _LONGEST_MATE and length > fault.threshold:
            longer = short.keeping(np.arange(length) % short.length).inputs
            inputs = longer | {name: cell for name, cell in short.inputs.items() if name == "decoder_input_ids"}
            mates = replace(subject, examples=[*subject.examples, replace(short, inputs=inputs, length=length)])
            batch = at_its_best(mates, [pair[0], len(subject.examples)], fault.kinds[0])
            if not (gap := comparison.measure(replace(batch, spans=batch.spans[:1]))).ok and np.isfinite(gap.value):
                fix = f"{sentence(fault.reason)} Keep such rows apart, as predict, generate and PadkitTrainer do."
                yield Hazard("long_batch_mate", gap.value, "length_dependent", fix, f"A batch mate of {length} tokens")
                return
