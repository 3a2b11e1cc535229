"""Right padding, left padding and a padding-free row, as padkit's collator, `left_pad` and `predict` make them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from hf_padkit.check.batches import Batch, at_its_best, placed
from hf_padkit.check.bench import Baseline, Bench, Gap
from hf_padkit.check.diagnosis import Finding, diagnose, sentence
from hf_padkit.check.examples import has_fixed_frames
from hf_padkit.check.report import Case
from hf_padkit.check.subject import Subject
from hf_padkit.check.verdicts import case_of, judged, skipped, tried
from hf_padkit.collate.collator import UnifiedCollator
from hf_padkit.errors import PadkitError
from hf_padkit.inference.left_padding import left_pad
from hf_padkit.inference.prediction import predict
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.passes.choosing import fastest_kind

KINDS: dict[str, Kind] = {"right_padding": "right", "left_padding": "left", "padding_free": "flat"}

_OWN_ATTENTION = 'It needs attn_implementation="padkit", which predict and PadkitTrainer switch on themselves.'


def check_layout(bench: Bench[Subject], name: str) -> Case:
    subject, rules, kind = bench.subject, bench.subject.rules, KINDS[name]
    if kind == "flat" and (not subject.reads_text or subject.task == "multiple_choice"):
        return skipped(name, "Only plain token ids can be joined into one row.")
    if kind == "left" and has_fixed_frames(subject.model, rules.input_name):
        return skipped(name, "The model's inputs always have the same number of frames.")
    try:
        batch = padkit_batch(subject, bench.members, kind).without_labels()
    except PadkitError as refusal:
        return _refused(bench, name, refusal)
    gap = tried(bench, batch)
    if gap.ok and subject.forward is None and kind == fastest_kind(subject.model, rules):
        planned = bench.settle(lambda baseline: _predicted(bench, baseline), confirm=False)
        if not planned.ok:
            fix = "Make the batches with UnifiedCollator."
            return case_of(bench, name, planned, Finding("unknown", "predict differs.", fix, gap.value))
    if gap.ok and kind == "flat" and not rules.flat.safe:
        gap = replace(gap, remark=f"{_OWN_ATTENTION} {gap.remark}")
    return judged(bench, name, batch, gap)


def padkit_batch(subject: Subject, members: Sequence[int], kind: Kind) -> Batch:
    """Raises PadkitError where padkit refuses the layout. A batch from `left_pad` has no labels."""
    model, tokenizer, rules = subject.model, subject.tokenizer, subject.rules
    if kind == "left" and subject.reads_text and rules.padded_kind() != "left" and not rules.encoder_decoder:
        rows = [subject.examples[member].row(labelled=False) for member in members]
        return placed(subject, members, kind, left_pad(tokenizer, rows, model=model))
    rows = [subject.examples[member].row(labelled=True) for member in members]
    if kind != "flat":
        collator = UnifiedCollator(tokenizer, model=model, task=subject.task, padding_side=kind)
        return placed(subject, members, kind, collator(rows))
    setting = (lambda: padkit_attention(model)) if rules.flat_on_padkit.safe and not rules.flat.safe else nullcontext
    with setting():
        inputs = UnifiedCollator(tokenizer, model=model, task=subject.task, padding_free=True)(rows)
    return replace(placed(subject, members, kind, inputs), setting=setting)


def refusal_cause(subject: Subject, batch: Batch) -> Finding | None:
    """Why padkit avoids this batch, as it measured on the model or read from its config."""
    rules = subject.rules
    layout = Layout.of(batch.kind, [span.length for span in batch.spans])
    verdicts = [rules.verdict(batch.kind) if batch.kind == "flat" or layout.has_padding else rules.equal]
    for verdict in [*verdicts, rules.padded_targets]:
        if verdict.cause not in (None, "unknown"):
            return Finding(str(verdict.cause), sentence(verdict.reason), rules.advice(batch.kind))
    return None


def _refused(bench: Bench[Subject], name: str, refusal: PadkitError) -> Case:
    """Tries the layout all the same, to show what padkit avoids."""
    batch = at_its_best(bench.subject, bench.members, KINDS[name])
    gap, known = tried(bench, batch), refusal_cause(bench.subject, batch)
    if gap.ok and known is None:
        remark = f"These examples are right, but padkit takes no chances: {refusal}"
        return case_of(bench, name, replace(gap, remark=remark), batch=batch)
    if known is not None and gap.ok:
        remark = "These examples and weights hardly show it, but padkit's probe of the model does."
        return case_of(bench, name, replace(gap, remark=remark), known, batch, "unsupported")
    finding = diagnose(bench, batch, gap)
    # That another side works is the fix. The probe can tell why this one does not.
    if known is not None and finding.cause in ("wrong_padding_side", "unknown"):
        finding = replace(finding, cause=known.cause, reason=known.reason)
    return case_of(bench, name, gap, finding, batch, "unsupported")


def _predicted(bench: Bench[Subject], baseline: Baseline) -> Gap:
    subject = bench.subject
    rows = [example.row(labelled=False) for example in subject.examples]
    try:
        with baseline.precision():
            return baseline.compare(bench.members, predict(subject.model, subject.tokenizer, rows))
    except Exception as error:
        return baseline.failed(error)
