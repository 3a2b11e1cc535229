"""What can be wrong with the labels that a user's collator returns."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hf_padkit.check.batches import Batch, padded
from hf_padkit.check.diagnosis import Finding
from hf_padkit.check.subject import Subject
from hf_padkit.rows.fields import IGNORED

_BY_POSITION = "Set labels to -100 by position (where the attention mask is 0), never by comparing ids with the pad id."


@dataclass(frozen=True)
class LabelFault:
    finding: Finding
    mended: torch.Tensor
    """The batch's labels with just this fault put right."""


def label_fault(subject: Subject, batch: Batch, *, given: bool) -> LabelFault | None:
    """`given` says whether the collator was handed the examples' labels."""
    labels = batch.inputs.get("labels")
    if not isinstance(labels, torch.Tensor):
        return None
    if subject.task in ("causal_lm", "masked_lm", "token_classification") and labels.shape == batch.shape:
        candidates = _per_token(subject, batch, labels, given)
    elif given and "labels" in subject.examples[0].labels and len(labels) == len(batch.spans):
        candidates = _per_row(subject, batch, labels)
    else:
        return None
    return next((fault for fault in candidates if not torch.equal(fault.mended, labels)), None)


def _per_token(subject: Subject, batch: Batch, labels: torch.Tensor, given: bool) -> Iterator[LabelFault]:
    real, ids = batch.real, batch.inputs["input_ids"]
    reason = f"{int((labels[~real] != IGNORED).sum())} labels lie on padding, so the loss counts it."
    yield LabelFault(Finding("labels_on_padding", reason, _BY_POSITION), labels.masked_fill(~real, IGNORED))
    wanted = ids.masked_fill(~real, IGNORED)
    for span in batch.spans if given else ():
        if len(own := subject.examples[span.member].labels["labels"]) == span.length:
            wanted[span.row, span.columns] = torch.tensor(own)
    if subject.task == "causal_lm":
        # An EOS within a hidden prompt is hidden on purpose. One that ends the example or its scored text is not.
        ends = (labels.roll(1, 1) != IGNORED) & (labels == IGNORED) & (wanted == subject.end_token)
        for span in batch.spans:
            ends[span.row, span.start] = False
        reason = f"{int(ends.sum())} real EOS tokens have the label -100, so the model never learns to stop."
        yield LabelFault(Finding("eos_label_masked", reason, _BY_POSITION), torch.where(ends, wanted, labels))
    if subject.task == "causal_lm" and subject.rules.shifts_labels:
        hidden = labels.clone()
        for span in (span for span in batch.spans if span.start):
            hidden[span.row, span.start] = IGNORED
        cause, before = (
            ("examples_leak", "the example before") if batch.kind == "flat" else ("labels_on_padding", "a pad")
        )
        reason = f"An example's first token has a label, so {before} is made to predict it."
        yield LabelFault(Finding(cause, reason, "Set each example's first label to -100."), hidden)
        reason = "The labels are not the examples' tokens. The model shifts them itself."
        fix = "Give each token itself as its label, unshifted."
        yield LabelFault(Finding("unknown", reason, fix), torch.where(labels == IGNORED, labels, wanted))
    elif given and subject.task == "token_classification":
        reason = "The labels do not lie on their tokens."
        yield LabelFault(Finding("wrong_padding_side", reason, "Pad the labels on the same side as the ids."), wanted)


def _per_row(subject: Subject, batch: Batch, labels: torch.Tensor) -> Iterator[LabelFault]:
    own = [subject.examples[span.member].labels["labels"] for span in batch.spans]
    wanted = padded(own, IGNORED).to(labels.dtype)
    if subject.task not in ("seq2seq", "ctc"):
        if wanted.numel() == labels.numel():
            if (labels == IGNORED).any():
                finding = Finding("pad_id_mismatch", "A class was taken for the pad id and set to -100.", _BY_POSITION)
            else:
                finding = Finding("wrong_order", "The labels are not those of their rows.", "Keep the labels' order.")
            yield LabelFault(finding, wanted.reshape(labels.shape))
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
    elif all(
        row[len(row) - len(target) :].tolist() == target.tolist() for row, target in zip(labels, own, strict=True)
    ):
        finding = Finding("wrong_padding_side", "The targets are padded on the left.", "Pad the targets on the right.")
    else:
        finding = Finding("wrong_order", "The targets are not those of their rows.", "Keep the targets' order.")
    yield LabelFault(finding, wanted)
