"""The user's own collator: where it puts the examples, what they get there, its labels, and a metric's score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction

from hf_padkit.check.batches import Array, Fields, PlacedBatch, Span, find_rows, mask_of, padded, piece_of
from hf_padkit.check.cases.own_code import check_own_code
from hf_padkit.check.comparison import Comparison, Gap, ModelComparison
from hf_padkit.check.diagnosis import Finding, case_of, judged, skipped, tried
from hf_padkit.check.report import Case
from hf_padkit.check.results import differences
from hf_padkit.check.subjects import CheckedExample, CodeSubject, ModelSubject, by_hand, placed
from hf_padkit.errors import PadkitError
from hf_padkit.inference.prediction import predict
from hf_padkit.rows.fields import IGNORED
from hf_padkit.training.metrics import make_compute_metrics

_KEEP_ORDER = "Keep every row, in the order given. Group by length in the sampler, not in the collator."
_BY_POSITION = "Set labels to -100 by position (where the attention mask is 0), never by comparing ids with the pad id."
_Mending = tuple[Finding, torch.Tensor]
"""A fault, and the batch's labels with just that fault put right."""
_ROWS_AT_A_TIME = 16


def check_collator(comparison: Comparison[Any], name: str) -> Case:
    if isinstance(comparison.subject, CodeSubject):
        return check_own_code(comparison, name)
    if comparison.subject.collator is None:
        return skipped(name, "No collator was given.")
    batch, given_labels = collate(comparison.subject, comparison.members)
    if batch is None:
        finding = Finding("wrong_order", "The batch does not hold each of the rows once.", _KEEP_ORDER)
        return case_of(comparison, name, comparison.native.no_result(), finding)
    comparison, unlabelled = as_collated(comparison, batch), batch.without_labels()
    gap = tried(comparison, unlabelled)
    if not batch.in_order:
        return _reordered(comparison, unlabelled, gap)
    for finding, mended in label_remedies(comparison.subject, batch, given_labels):
        # A decoder's input is made from its targets, so their faults come first.
        if not torch.equal(mended, batch.inputs["labels"]) and (gap.ok or comparison.subject.task.feeds_a_decoder):
            return mislabelled(comparison, batch, finding, mended)
    mask = batch.inputs.get("attention_mask")
    if gap.ok and not batch.real.all() and (mask is None or mask.all()):
        gap = gap.remarked("Nothing masks the padding, which does no harm to this model here.")
    return judged(comparison, name, unlabelled, gap)


def collate(subject: ModelSubject, members: Sequence[int]) -> tuple[PlacedBatch | None, bool]:
    """The collator's batch, or None where some example is not in it, and whether the collator was handed labels."""
    first, name = subject.examples[members[0]], subject.rules.input_name
    returned, labelled = subject.collated(members)
    if first.raw is not None:  # a causal row's labels are then the collator's own, faults included
        labelled = first.own_labels and not subject.task.is_causal
    inputs = _tensors_of(returned) if isinstance(returned, Mapping) else {}
    if not isinstance(inputs.get(name), torch.Tensor) or inputs[name].ndim < 2:
        raise PadkitError(
            f"The collator must return a mapping whose `{name}` has a row for each example, but it returned "
            f"{returned!r:.80}. For another kind of batch, pass forward= as well."
        )
    batch = _located(subject, members, inputs)
    if batch is not None and "decoder_input_ids" in first.inputs and "decoder_input_ids" not in inputs:
        in_rows = [span.member for span in sorted(batch.spans, key=lambda span: span.row)]
        batch = batch.changed(decoder_input_ids=by_hand(subject, in_rows, "right").inputs["decoder_input_ids"])
    return batch, labelled


def as_collated(comparison: ModelComparison, batch: PlacedBatch) -> ModelComparison:
    """The single runs of the examples as the collator has masked or cut them."""
    examples, name = list(comparison.subject.examples), comparison.subject.rules.input_name
    for span in batch.spans if batch.inputs[name].ndim == 2 else ():
        example, sequence = examples[span.member], batch.inputs[name][span.row, span.columns].numpy()
        if not np.array_equal(sequence, example.inputs[name]):
            inputs = example.inputs | {name: sequence}
            if "attention_mask" in inputs:
                inputs["attention_mask"] = np.ones(span.length, dtype=np.int64)
            for other, cell in example.inputs.items():
                if other not in (name, "attention_mask", "decoder_input_ids") and cell.shape[:1] == (example.length,):
                    inputs[other] = np.resize(cell, (span.length, *cell.shape[1:]))
            examples[span.member] = replace(example, inputs=inputs, length=span.length)
    if all(new is old for new, old in zip(examples, comparison.subject.examples, strict=True)):
        return comparison
    return Comparison(replace(comparison.subject, examples=examples), with_layers=comparison.with_layers)


def _tensors_of(batch: Fields) -> Fields:
    """The batch with tensors for its arrays and lists of numbers."""
    converted = dict(batch)
    for name, value in batch.items():
        if isinstance(value, np.ndarray | list | torch.Tensor):
            with suppress(TypeError, ValueError, RuntimeError):
                converted[name] = torch.as_tensor(value).cpu()
    return converted


def _located(subject: ModelSubject, members: Sequence[int], inputs: Fields) -> PlacedBatch | None:
    """None where the batch's rows do not match up with the examples."""
    examples, shape = [subject.examples[member] for member in members], placed(subject, members, "right", inputs).shape
    if subject.reads_text and inputs["input_ids"].ndim == 2:
        rows = {member: example.inputs["input_ids"] for member, example in zip(members, examples, strict=True)}
        if spans := find_rows(rows, inputs):
            return PlacedBatch(inputs, spans, shape)
    if shape[0] != len(members):
        return None
    # The collator has changed the examples, as by cutting them, so its mask is trusted.
    spans, mask = [], mask_of(inputs, shape)
    for row, (member, example) in enumerate(zip(members, examples, strict=True)):
        ends = [0, min(example.length, shape[1]) - 1]
        real = np.flatnonzero(mask[row]) if mask is not None and mask[row].any() else ends
        spans.append(Span(member, row, int(real[0]), int(real[-1] - real[0]) + 1))
    return PlacedBatch(inputs, spans, shape)


def _reordered(comparison: ModelComparison, batch: PlacedBatch, matched: Gap) -> Case:
    """Measure what someone gets who takes the results in the order of the rows that they passed."""
    found, gap = batch.by_place, matched
    with suppress(Exception):
        pieces = dict(zip(batch.members, comparison.native.pieces(batch), strict=True))
        pairs = [(pieces[span.member], comparison.native.alone[member]) for member, span in enumerate(found)]
        gaps = [differences(ours[: len(alone)], alone[: len(ours)]) for ours, alone in pairs]
        gap = Gap.among(dict(enumerate(gaps)), comparison.native.tolerance)
    reason = f"The batch holds the rows in the order {[span.member for span in found]}."
    finding = Finding("wrong_order", reason, _KEEP_ORDER, matched.value if matched.ok else None)
    return case_of(comparison, "collator", gap, finding)


def mislabelled(
    comparison: ModelComparison, batch: PlacedBatch, finding: Finding, mended: torch.Tensor, name: str = "collator"
) -> Case:
    subject, gap = comparison.subject, Gap(math.inf, 0.0)
    with suppress(Exception):
        if subject.task.feeds_a_decoder:
            batch = batch.changed(decoder_input_ids=None)
        wrong, right = (float(subject.loss(variant.inputs)) for variant in (batch, batch.changed(labels=mended)))
        # The logits of the two passes are the same, so rounding allows no difference at all.
        gap = Gap(abs(wrong - right), 0.0, remark=f"The loss is {wrong:.5g}, and {right:.5g} with the fix.")
    case = case_of(comparison, name, gap, finding)
    row, *column = (mended != batch.inputs["labels"]).nonzero()[0].tolist()
    in_row = [span for span in batch.spans if span.row == row]
    span = next((span for span in reversed(in_row) if column and span.start <= column[0]), in_row[0])
    inside = column and not subject.task.feeds_a_decoder and 0 <= column[0] - span.start < span.length
    token = column[0] - span.start if inside else None
    case = replace(case, first_module=None) if name != "collator" else case
    return replace(case, worst_example=subject.examples[span.member].number, worst_token=token)


def label_remedies(subject: ModelSubject, batch: PlacedBatch, given: bool) -> Iterator[_Mending]:
    """Each fault that labels can have. `given` says whether the collator was handed the examples' labels."""
    if not isinstance(labels := batch.inputs.get("labels"), torch.Tensor):
        return
    if subject.task.labels_each_token and labels.shape == batch.shape:
        yield from _per_token(subject, batch, labels, given)
    elif given and "labels" in subject.examples[0].labels and len(labels) == len(batch.spans):
        yield from _per_row(subject, batch, labels)


def _per_token(subject: ModelSubject, batch: PlacedBatch, labels: torch.Tensor, given: bool) -> Iterator[_Mending]:
    real, ids = batch.real, batch.inputs["input_ids"]
    reason = f"{int((labels[~real] != IGNORED).sum())} labels lie on padding, so the loss counts it."
    yield Finding("labels_on_padding", reason, _BY_POSITION), labels.masked_fill(~real, IGNORED)
    wanted = ids.masked_fill(~real, IGNORED)
    for span in batch.spans if given else ():
        if len(tags := subject.examples[span.member].labels["labels"]) == span.length:
            wanted[span.row, span.columns] = torch.tensor(tags)
    if subject.task.is_causal:
        # An EOS within a hidden prompt is hidden on purpose. One that ends the example or its scored text is not.
        ends = (labels.roll(1, 1) != IGNORED) & (labels == IGNORED) & (wanted == subject.end_token)
        for span in batch.spans:
            ends[span.row, span.start] = False
        reason = f"{int(ends.sum())} real EOS tokens have the label -100, so the model never learns to stop."
        yield Finding("eos_label_masked", reason, _BY_POSITION), torch.where(ends, wanted, labels)
    if subject.task.is_causal and subject.rules.shifts_labels:
        hidden = labels.clone()
        for span in (span for span in batch.spans if span.start):
            hidden[span.row, span.start] = IGNORED
        flat = batch.kind == "flat"
        cause, before = ("examples_leak", "the example before") if flat else ("labels_on_padding", "a pad")
        reason = f"An example's first token has a label, so {before} is made to predict it."
        yield Finding(cause, reason, "Set each example's first label to -100."), hidden
        reason = "The labels are not the examples' tokens. The model shifts them itself."
        fix = "Give each token itself as its label, unshifted."
        yield Finding("unknown", reason, fix), torch.where(labels == IGNORED, labels, wanted)
    elif given and subject.task.scores == "classes":
        reason = "The labels do not lie on their tokens."
        yield Finding("wrong_padding_side", reason, "Pad the labels on the same side as the ids."), wanted


def _per_row(subject: ModelSubject, batch: PlacedBatch, labels: torch.Tensor) -> Iterator[_Mending]:
    given = [subject.examples[span.member].labels["labels"] for span in batch.spans]
    wanted = padded(given, IGNORED).to(labels.dtype)
    if subject.task.labels != "targets":
        if wanted.numel() == labels.numel():
            if (labels == IGNORED).any():
                finding = Finding("pad_id_mismatch", "A class was taken for the pad id and set to -100.", _BY_POSITION)
            else:
                finding = Finding("wrong_order", "The labels are not those of their rows.", "Keep the labels' order.")
            yield finding, wanted.reshape(labels.shape)
        return
    if labels.ndim != 2 or labels.shape[1] < wanted.shape[1]:  # it has cut the targets
        return
    wanted = torch.nn.functional.pad(wanted, (0, labels.shape[1] - wanted.shape[1]), value=IGNORED)
    scored = wanted != IGNORED
    if torch.equal(labels[scored], wanted[scored]):
        fix = "Pad the targets with -100, not with the pad id."
        finding = Finding("labels_on_padding", "The targets' padding has labels, so the loss counts it.", fix)
    elif (end := subject.end_token) is not None and torch.equal(labels, wanted.masked_fill(wanted == end, IGNORED)):
        reason = "The targets' EOS has the label -100, so the model never learns to stop."
        finding = Finding("eos_label_masked", reason, "Pad the targets with -100, and change none of their tokens.")
    elif all(row[len(row) - len(ids) :].tolist() == ids.tolist() for row, ids in zip(labels, given, strict=True)):
        finding = Finding("wrong_padding_side", "The targets are padded on the left.", "Pad the targets on the right.")
    else:
        finding = Finding("wrong_order", "The targets are not those of their rows.", "Keep the targets' order.")
    yield finding, wanted


def metric_scores(subject: ModelSubject, examples: list[CheckedExample], metric: object) -> dict[str, object]:
    """The batches are the user's collator's if there is one, and otherwise those of `predict`."""
    # A text is its own label under a causal model.
    unlabelled = (example for example in examples if not example.own_labels and not subject.task.is_causal)
    if (example := next(unlabelled, None)) is not None:
        raise PadkitError(
            f"A metric needs labelled data, but input {example.number} has no label that {subject.rules.name} can "
            "score. Give the data a `label` column, with the numbers or the names of the model's classes."
        )
    compute = make_compute_metrics(metric, model=subject.model, tokenizer=subject.tokenizer)
    subject = replace(subject, examples=examples)
    over_a_vocabulary = subject.task.scores == "vocabulary"
    outputs: dict[str, list[Array]] = {"alone": [], "batched": []}
    for first in range(0, len(examples), _ROWS_AT_A_TIME):
        members = list(range(first, min(first + _ROWS_AT_A_TIME, len(examples))))
        alone = [subject.alone(member) for member in members]
        for way, results in (("alone", alone), ("batched", _batched(subject, members, alone))):
            outputs[way] += [(row.argmax(-1) if over_a_vocabulary else row.float()).numpy() for row in results]
    labels = tuple(padded([row.labels[name] for row in examples], IGNORED).numpy() for name in examples[0].labels)
    scores = {}
    for way, arrays in outputs.items():
        joined = padded(arrays, IGNORED, axis=0).numpy()
        prediction = (tuple(joined.transpose(2, 0, 1)), labels) if len(labels) > 1 else (joined, labels[0])
        scores[way] = replace(compute, generated=False)(EvalPrediction(*prediction))
    return {"name": compute.modules[0][0].name, "examples": len(examples), **scores}


def _batched(subject: ModelSubject, members: list[int], alone: list[torch.Tensor]) -> list[torch.Tensor]:
    batch = collate(subject, members)[0] if subject.collator else None
    if batch is None:
        return predict(subject.model, subject.tokenizer, subject.rows(members))
    output = subject.run(batch.without_labels().inputs)
    return [piece_of(output, span, batch, single) for span, single in zip(batch.spans, alone, strict=True)]
