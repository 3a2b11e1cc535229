"""The user's own collator: where it puts the examples, what they get there, and its labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hf_padkit.check.cases.custom_case import check_custom
from hf_padkit.check.diagnosis.causes import Finding
from hf_padkit.check.diagnosis.single_runs import Comparison, Gap, differences
from hf_padkit.check.diagnosis.verdicts import case_of, judged, skipped, tried
from hf_padkit.check.inputs.subject import (
    Array,
    CustomSubject,
    Fields,
    PlacedBatch,
    Span,
    Subject,
    by_hand,
    padded,
    placed,
)
from hf_padkit.check.report import Case
from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import IGNORED

_KEEP_ORDER = "Keep every row, in the order given. Group by length in the sampler, not in the collator."
_BY_POSITION = "Set labels to -100 by position (where the attention mask is 0), never by comparing ids with the pad id."

_Mending = tuple[Finding, torch.Tensor]
"""A fault, and the batch's labels with just that fault put right."""


def check_collator(comparison: Comparison[Any]) -> Case:
    if isinstance(comparison.subject, CustomSubject):
        return check_custom(comparison)
    if comparison.subject.collator is None:
        return skipped("collator", "No collator was given.")
    batch, given_labels = collate(comparison.subject, comparison.members)
    if batch is None:
        finding = Finding("wrong_order", "The batch does not hold each of the rows once.", _KEEP_ORDER)
        return case_of(comparison, "collator", comparison.native.no_result(), finding)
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
        gap = replace(gap, remark=f"Nothing masks the padding, which does no harm to this model here. {gap.remark}")
    return judged(comparison, "collator", unlabelled, gap)


def collate(subject: Subject, members: Sequence[int]) -> tuple[PlacedBatch | None, bool]:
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


def as_collated(comparison: Comparison[Subject], batch: PlacedBatch) -> Comparison[Subject]:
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
    unchanged = all(new is old for new, old in zip(examples, comparison.subject.examples, strict=True))
    return (
        comparison
        if unchanged
        else Comparison(replace(comparison.subject, examples=examples), with_layers=comparison.with_layers)
    )


def _tensors_of(batch: Fields) -> Fields:
    """The batch with tensors for its arrays and lists of numbers."""
    converted = dict(batch)
    for name, value in batch.items():
        if isinstance(value, np.ndarray | list | torch.Tensor):
            with suppress(TypeError, ValueError, RuntimeError):
                converted[name] = torch.as_tensor(value).cpu()
    return converted


def _located(subject: Subject, members: Sequence[int], inputs: Fields) -> PlacedBatch | None:
    name = subject.rules.input_name
    sequences, shape = inputs[name], placed(subject, members, "right", inputs).shape
    mask, labels = inputs.get("attention_mask"), inputs.get("labels")
    mask = mask.numpy() if isinstance(mask, torch.Tensor) and mask.shape == shape else None
    spans: list[Span] | None = None
    if subject.reads_text and sequences.ndim == 2:
        rows = {member: subject.examples[member].inputs[name] for member in members}
        spans = find_rows(sequences.numpy(), mask, rows)
        if spans is None and isinstance(labels, torch.Tensor) and labels.shape == shape:
            spans = find_rows(torch.where(labels == IGNORED, sequences, labels).numpy(), mask, rows)
    spans = spans or _trust_the_mask(shape, mask, {member: subject.examples[member].length for member in members})
    return None if spans is None else PlacedBatch(inputs, spans, shape)


def find_rows(ids: Array, mask: Array | None, rows: Mapping[int, Array]) -> list[Span] | None:
    """Where each row's tokens lie, in the order of `rows`, without trusting the mask. None unless all are there."""
    taken, spans = np.zeros(ids.shape, dtype=np.bool_), {}
    flat = len(ids) < len(rows)
    offsets = dict(zip(rows, np.cumsum([0, *map(len, rows.values())]).tolist(), strict=False))
    # Longest first, since a short row may also occur inside a long one.
    for place, member in sorted(enumerate(rows), key=lambda pair: -len(rows[pair[1]])):
        length = len(rows[member])
        if length > ids.shape[1]:
            return None
        matches = (sliding_window_view(ids, length, axis=1) == rows[member]).all(-1)
        matches &= ~sliding_window_view(taken, length, axis=1).any(-1)
        if not (found := [Span(member, row, start, length) for row, start in np.argwhere(matches).tolist()]):
            return None
        row, start = (0, offsets[member]) if flat else (place, 0)
        # The likeliest match is in its own row, under the mask, and where one side's padding would put it.
        masked = [mask is not None and not mask[span.row, span.columns].all() for span in found]
        doubts = [
            (span.row != row, hidden, span.start != start, span.columns.stop != ids.shape[1])
            for span, hidden in zip(found, masked, strict=True)
        ]
        span = spans[member] = found[doubts.index(min(doubts))]
        taken[span.row, span.columns if flat else slice(None)] = True
    return [spans[member] for member in rows]


def _trust_the_mask(shape: Sequence[int], mask: Array | None, lengths: Mapping[int, int]) -> list[Span] | None:
    """For a collator that changes the examples, as by cutting them. None where the rows do not match up."""
    if shape[0] != len(lengths):
        return None
    spans = []
    for row, (member, length) in enumerate(lengths.items()):
        real = np.flatnonzero(mask[row]) if mask is not None and mask[row].any() else [0, min(length, shape[1]) - 1]
        spans.append(Span(member, row, int(real[0]), int(real[-1] - real[0]) + 1))
    return spans


def _reordered(comparison: Comparison[Subject], batch: PlacedBatch, matched: Gap) -> Case:
    """Measures what someone gets who takes the results in the order of the rows that they passed."""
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
    comparison: Comparison[Subject], batch: PlacedBatch, finding: Finding, mended: torch.Tensor, name: str = "collator"
) -> Case:
    subject, gap = comparison.subject, Gap(math.inf, 0.0)
    with suppress(Exception):
        if subject.task.feeds_a_decoder:
            batch = batch.changed(decoder_input_ids=None)
        wrong, right = (float(subject.loss(one.inputs)) for one in (batch, batch.changed(labels=mended)))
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


def label_remedies(subject: Subject, batch: PlacedBatch, given: bool) -> Iterator[_Mending]:
    """Each fault that labels can have. `given` says whether the collator was handed the examples' labels."""
    if not isinstance(labels := batch.inputs.get("labels"), torch.Tensor):
        return
    if subject.task.labels_each_token and labels.shape == batch.shape:
        yield from _per_token(subject, batch, labels, given)
    elif given and "labels" in subject.examples[0].labels and len(labels) == len(batch.spans):
        yield from _per_row(subject, batch, labels)


def _per_token(subject: Subject, batch: PlacedBatch, labels: torch.Tensor, given: bool) -> Iterator[_Mending]:
    real, ids = batch.real, batch.inputs["input_ids"]
    reason = f"{int((labels[~real] != IGNORED).sum())} labels lie on padding, so the loss counts it."
    yield Finding("labels_on_padding", reason, _BY_POSITION), labels.masked_fill(~real, IGNORED)
    wanted = ids.masked_fill(~real, IGNORED)
    for span in batch.spans if given else ():
        if len(own := subject.examples[span.member].labels["labels"]) == span.length:
            wanted[span.row, span.columns] = torch.tensor(own)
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


def _per_row(subject: Subject, batch: PlacedBatch, labels: torch.Tensor) -> Iterator[_Mending]:
    own = [subject.examples[span.member].labels["labels"] for span in batch.spans]
    wanted = padded(own, IGNORED).to(labels.dtype)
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
    elif all(row[len(row) - len(ids) :].tolist() == ids.tolist() for row, ids in zip(labels, own, strict=True)):
        finding = Finding("wrong_padding_side", "The targets are padded on the left.", "Pad the targets on the right.")
    else:
        finding = Finding("wrong_order", "The targets are not those of their rows.", "Keep the targets' order.")
    yield finding, wanted
