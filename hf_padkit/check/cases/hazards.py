"""Common hand-written recipes, tried on this model. Those that turn out wrong are its hazards."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from hf_padkit.check.cases.generate_case import prompts_of, stock_generate
from hf_padkit.check.diagnosis.causes import diagnose, sentence
from hf_padkit.check.diagnosis.single_runs import Baseline, Comparison, Gap, largest_difference
from hf_padkit.check.diagnosis.verdicts import profile_of
from hf_padkit.check.inputs.subject import PlacedBatch, Subject, at_its_best, by_hand
from hf_padkit.check.report import Hazard
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.tokenizing import text_part

# Beyond this, one pass over a long batch mate would take longer than all the cases.
_LONGEST_MATE = 1024


def find_hazards(comparison: Comparison[Subject]) -> list[Hazard]:
    subject = comparison.subject
    if not subject.reads_text or subject.task.has_choices or not subject.rules.equal.safe:
        return []
    if subject.sees_images:
        batch = by_hand(subject, comparison.members, "right")
        words = "position_ids = mask.cumsum(-1) - 1, with images"
        batch = batch.changed(position_ids=batch.positions(0))
        works = subject.rules_of(comparison.members).right.safe
        return list(filter(None, [_tried(comparison, "plain_positions_with_images", words, batch) if works else None]))
    by_length = sorted(comparison.members, key=lambda member: subject.examples[member].length)
    pair = [by_length[0], by_length[len(by_length) // 2]]
    if subject.examples[pair[0]].length == subject.examples[pair[1]].length:
        pair[1] = by_length[-1]
    found = [_tried(comparison, *recipe) for recipe in _recipes(subject, pair)]
    for recipe in (_generate_right_padded, _labels_by_pad_id, _mean_over_the_width, _long_batch_mate):
        with suppress(Exception):  # a recipe that this model cannot run misleads nobody
            found.append(recipe(comparison, pair))
    return [hazard for hazard in found if hazard is not None]


def _recipes(subject: Subject, pair: list[int]) -> Iterator[tuple[str, str, PlacedBatch]]:
    rules, left, right = subject.rules, by_hand(subject, pair, "left"), by_hand(subject, pair, "right")
    if not (rules.right.safe or rules.left.safe):
        return
    yield "left_without_positions", "Left padding with a mask, but no position_ids", left
    unmasked = at_its_best(subject, pair, "left") if subject.task.is_causal and rules.left.safe else right
    recipe = f"{unmasked.kind.capitalize()} padding without an attention_mask"
    yield "no_attention_mask", recipe, unmasked.changed(attention_mask=None)
    if rules.first_position:
        from_zero = right.changed(position_ids=right.positions(0))
        yield "positions_from_zero", "position_ids = mask.cumsum(-1) - 1", from_zero
    pad_id = getattr(text_part(subject.tokenizer), "pad_token_id", None)
    if pad_id not in (None, rules.pad_id) and pad_id < (rules.vocab_size or 0):
        theirs = right.changed(input_ids=right.inputs["input_ids"].masked_fill(~right.real, pad_id))
        yield "tokenizer_pad_id", "Right padding with the tokenizer's pad id", theirs
    if subject.task.is_causal:
        flat = at_its_best(subject, pair, "flat").changed(use_cache=None)
        yield "plain_flat_row", "One flat row with position_ids, in a plain model(**batch)", flat


def _tried(comparison: Comparison[Subject], name: str, recipe: str, batch: PlacedBatch) -> Hazard | None:
    if (gap := comparison.measure(batch)).ok or np.isinf(gap.value):
        return None
    finding = diagnose(comparison, batch, gap, thorough=False)
    return Hazard(name, gap.value, finding.cause, finding.fix, recipe, profile_of(comparison, gap, batch, finding))


def _generate_right_padded(comparison: Comparison[Subject], pair: list[int]) -> Hazard | None:
    subject = comparison.subject
    if not subject.task.is_causal:
        return None
    prompts = replace(subject, examples=prompts_of(subject))
    batches = by_hand(prompts, pair, "right").inputs, prompts.single(pair[0])

    def measure(baseline: Baseline) -> Gap:
        with baseline.precision():
            runs = [stock_generate(subject, inputs, steps=1)[0] for inputs in batches]
        return Gap(largest_difference(runs[0].scores, runs[1].scores), baseline.tolerance)

    if (gap := comparison.measure(measure)).ok or gap.raised:
        return None
    recipe, fix = "model.generate on a right-padded batch", "Use hf_padkit.generate, or left_pad with model=."
    return Hazard("generate_right_padded", gap.value, "wrong_padding_side", fix, recipe)


def _labels_by_pad_id(comparison: Comparison[Subject], pair: list[int]) -> Hazard | None:
    subject, end = comparison.subject, comparison.subject.end_token
    pad_id = getattr(text_part(subject.tokenizer), "pad_token_id", subject.rules.pad_id)
    if not subject.task.is_causal or end is None or pad_id not in (None, end):
        return None
    inputs = subject.single(pair[1], labelled=True)
    masked = inputs | {"labels": inputs["labels"].masked_fill(inputs["labels"] == end, IGNORED)}
    if not (gap := abs(float(subject.loss(masked) - subject.loss(inputs)))) > 0:
        return None
    recipe = "labels[labels == pad_id] = -100, where the pad token is the EOS"
    fix = "Mask labels by position, as UnifiedCollator does."
    return Hazard("labels_by_pad_id", gap, "eos_label_masked", fix, recipe)


def _mean_over_the_width(comparison: Comparison[Subject], pair: list[int]) -> Hazard | None:
    subject = comparison.subject
    if subject.task.known or subject.rules.output != "tokens":
        return None
    batch = by_hand(subject, pair, "right")
    pooled = (subject.run(batch.inputs) * batch.real[..., None]).mean(1)
    gap = largest_difference([pooled], [torch.stack([comparison.native.alone[member].mean(0) for member in pair])])
    recipe, fix = "(hidden * mask).mean(1)", 'Use pool(hidden, attention_mask, "mean").'
    return (
        Hazard("mean_over_the_width", gap, "padding_leaks", fix, recipe) if gap > comparison.native.tolerance else None
    )


def _long_batch_mate(comparison: Comparison[Subject], pair: list[int]) -> Hazard | None:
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
                return Hazard("long_batch_mate", gap.value, "length_dependent", fix, f"A batch mate of {length} tokens")
    return None
