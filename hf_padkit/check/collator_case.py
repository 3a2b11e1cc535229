"""The user's own collator: where it puts the examples, what they get there, and its labels."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hf_padkit.check.batches import Batch, Span, by_hand, placed
from hf_padkit.check.bench import Bench, Gap
from hf_padkit.check.diagnosis import Finding
from hf_padkit.check.label_faults import LabelFault, label_fault
from hf_padkit.check.locating import find_rows, tensors_of, trust_the_mask
from hf_padkit.check.loss_case import loss_of
from hf_padkit.check.noise import differences
from hf_padkit.check.report import Case
from hf_padkit.check.subject import Subject
from hf_padkit.check.verdicts import case_of, judged, skipped, tried
from hf_padkit.errors import PadkitError, describe
from hf_padkit.rows.fields import IGNORED

_KEEP_ORDER = "Keep every row, in the order given. Group by length in the sampler, not in the collator."


@dataclass(frozen=True)
class Collated:
    batch: Batch | None
    """None where some example is not in it."""
    given_labels: bool


def check_collator(bench: Bench[Subject]) -> Case:
    subject = bench.subject
    if subject.collator is None:
        return skipped("collator", "No collator was given.")
    collated = collate(subject, bench.members)
    if (batch := collated.batch) is None:
        finding = Finding("wrong_order", "The batch does not hold each of the rows once.", _KEEP_ORDER)
        return case_of(bench, "collator", Gap(math.inf, bench.native.tolerance), finding)
    if (changed := as_collated(subject, batch)) is not subject:
        bench = Bench(changed, with_layers=bench.with_layers)
    unlabelled = batch.without_labels()
    gap = tried(bench, unlabelled)
    if not batch.in_order:
        return _reordered(bench, unlabelled, gap)
    fault = label_fault(bench.subject, batch, given=collated.given_labels)
    # A decoder's input is made from its targets, so their faults come first.
    if fault is not None and (gap.ok or subject.task == "seq2seq"):
        return _mislabelled(bench, batch, fault)
    mask = batch.inputs.get("attention_mask")
    if gap.ok and not batch.real.all() and (mask is None or mask.all()):
        gap = replace(gap, remark=f"Nothing masks the padding, which does no harm to this model here. {gap.remark}")
    return judged(bench, "collator", unlabelled, gap)


def collate(subject: Subject, members: Sequence[int]) -> Collated:
    """Calls the collator, with labels where it needs them or would pad them, and finds the examples in its batch."""
    assert subject.collator is not None
    examples, name = [subject.examples[member] for member in members], subject.rules.input_name
    labels_first = examples[0].own_labels or subject.task in ("seq2seq", "token_classification", "ctc")
    errors = []
    for labelled in (labels_first, not labels_first):
        rows = [example.row(labelled=labelled) for example in examples]
        for row in rows:
            row.pop("decoder_input_ids", None)
            if subject.reads_text:
                row.setdefault("attention_mask", np.ones_like(row["input_ids"]).tolist())
        try:
            returned = subject.collator(rows)
            break
        except Exception as error:
            errors.append(error)
    else:
        raise PadkitError(
            f"The collator fails with {describe(errors[0])}. It is called with a list of tokenized rows."
        ) from errors[0]
    inputs = tensors_of(returned) if isinstance(returned, Mapping) else {}
    if not isinstance(inputs.get(name), torch.Tensor) or inputs[name].ndim < 2:
        raise PadkitError(
            f"The collator must return a mapping whose `{name}` has a row for each example, but it returned "
            f"{returned!r:.80}. For another kind of batch, pass forward= as well."
        )
    batch = _located(subject, members, inputs)
    if batch is not None and "decoder_input_ids" in examples[0].inputs and "decoder_input_ids" not in inputs:
        in_rows = [span.member for span in sorted(batch.spans, key=lambda span: span.row)]
        batch = batch.changed(decoder_input_ids=by_hand(subject, in_rows, "right").inputs["decoder_input_ids"])
    return Collated(batch, labelled)


def as_collated(subject: Subject, batch: Batch) -> Subject:
    """The subject with the examples as the collator has masked or cut them. The same object where it has not."""
    examples, name = list(subject.examples), subject.rules.input_name
    for span in batch.spans if batch.inputs[name].ndim == 2 else ():
        example, sequence = examples[span.member], batch.inputs[name][span.row, span.columns].numpy()
        if not np.array_equal(sequence, example.inputs[name]):
            inputs = example.inputs | {name: sequence}
            if "attention_mask" in inputs:
                inputs["attention_mask"] = np.ones(span.length, dtype=np.int64)
            if "token_type_ids" in inputs:
                inputs["token_type_ids"] = np.resize(inputs["token_type_ids"], span.length)
            examples[span.member] = replace(example, inputs=inputs, length=span.length)
    unchanged = all(new is old for new, old in zip(examples, subject.examples, strict=True))
    return subject if unchanged else replace(subject, examples=examples)


def _located(subject: Subject, members: Sequence[int], inputs: dict[str, Any]) -> Batch | None:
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
    spans = spans or trust_the_mask(shape, mask, {member: subject.examples[member].length for member in members})
    return None if spans is None else Batch(inputs, spans, shape)


def _reordered(bench: Bench[Subject], batch: Batch, matched: Gap) -> Case:
    """Measures what someone gets who takes the results in the order of the rows that they passed."""
    found = sorted(batch.spans, key=lambda span: (span.row, span.start))
    gap = matched
    with suppress(Exception):
        pieces = dict(zip(batch.members, bench.native.pieces(batch), strict=True))
        pairs = [(pieces[span.member], bench.native.alone[member]) for member, span in enumerate(found)]
        gaps = {
            member: differences(ours[: len(alone)], alone[: len(ours)]) for member, (ours, alone) in enumerate(pairs)
        }
        gap = Gap(float(torch.cat(list(gaps.values())).max()), bench.native.tolerance, gaps)
    reason = f"The batch holds the rows in the order {[span.member for span in found]}."
    return case_of(
        bench, "collator", gap, Finding("wrong_order", reason, _KEEP_ORDER, matched.value if matched.ok else None)
    )


def _mislabelled(bench: Bench[Subject], batch: Batch, fault: LabelFault) -> Case:
    subject, finding = bench.subject, fault.finding
    gap = Gap(math.inf, 0.0)
    with suppress(Exception):
        if subject.task == "seq2seq":
            batch = batch.changed(decoder_input_ids=None)
        wrong, right = (float(loss_of(subject, one.inputs)) for one in (batch, batch.changed(labels=fault.mended)))
        # The logits of the two passes are the same, so rounding allows no difference at all.
        gap = Gap(abs(wrong - right), 0.0, remark=f"The loss is {wrong:.5g}, and {right:.5g} with the fix.")
    case = case_of(bench, "collator", gap, finding)
    row, *column = (fault.mended != batch.inputs["labels"]).nonzero()[0].tolist()
    in_row = [span for span in batch.spans if span.row == row]
    span = next((span for span in reversed(in_row) if column and span.start <= column[0]), in_row[0])
    inside = column and subject.task != "seq2seq" and 0 <= column[0] - span.start < span.length
    token = column[0] - span.start if inside else None
    return replace(case, worst_example=subject.examples[span.member].number, worst_token=token)
