"""Turns measurements and findings into the cases of a report."""

import math
from typing import Any

from hf_padkit.check.batches import Batch, Span
from hf_padkit.check.bench import Bench, Gap
from hf_padkit.check.diagnosis import Finding, diagnose
from hf_padkit.check.layers import Divergence, follow
from hf_padkit.check.leaks import disturbance
from hf_padkit.check.report import Case, Profile, Status
from hf_padkit.check.subject import Subject


def skipped(name: str, reason: str) -> Case:
    return Case(name, "skipped", reason=reason)


def tried(bench: Bench[Subject], batch: Batch) -> Gap:
    """The difference from the single runs. Where that is within the tolerance, a smaller leak is looked for too."""
    gap = bench.measure(batch)
    return leak if gap.ok and not (leak := disturbance(bench, batch)).ok else gap


def judged(bench: Bench[Subject], name: str, batch: Batch, gap: Gap) -> Case:
    return case_of(bench, name, gap, None if gap.ok else diagnose(bench, batch, gap), batch)


def case_of(
    bench: Bench[Any],
    name: str,
    gap: Gap,
    finding: Finding | None = None,
    batch: Batch | None = None,
    status: Status = "fail",
) -> Case:
    """A pass where there is no finding."""
    member = gap.worst_member
    token, text = _worst_token(bench, gap) if batch is not None else (None, None)
    divergence = divergence_of(bench, gap, batch, finding) if finding or bench.with_layers else Divergence(None, {})
    return Case(
        name,
        status if finding else "pass",
        max_abs_diff=gap.value,
        tolerance=gap.tolerance,
        cause=finding.cause if finding else None,
        fix=finding.fix if finding else None,
        # Where no module differs, the fault lies in the code around them.
        first_module=(divergence.first_module or type(bench.subject.model).__name__) if finding else None,
        reason=f"{finding.reason if finding else ''} {gap.remark}".strip() or None,
        diff_after_fix=finding.diff_after_fix if finding else None,
        worst_example=None if member is None else number_of(bench, member),
        worst_token=token,
        worst_token_text=text,
        first_difference=gap.first_difference,
        profile=profile_of(gap, divergence) if batch is not None else None,
    )


def divergence_of(bench: Bench[Any], gap: Gap, batch: Batch | None, finding: Finding | None) -> Divergence:
    if batch is None:
        return Divergence(None, {})
    member = gap.worst_member if gap.worst_member in batch.members else None
    member = min(batch.spans, key=lambda span: span.length).member if member is None else member
    baseline = bench.finest if finding and math.isfinite(gap.value) else bench.native
    return follow(baseline, batch, member, finding.cause if finding else None)


def profile_of(gap: Gap, divergence: Divergence) -> Profile:
    if (member := gap.worst_member) is not None and any(len(gaps) > 1 for gaps in gap.by_member.values()):
        return Profile(gap.by_member[member].tolist(), "token", divergence.layers)
    return Profile([float(gaps[0]) for gaps in gap.by_member.values()], "example", divergence.layers)


def fault_without_a_batch(bench: Bench[Any]) -> tuple[Gap, Finding, Batch] | None:
    """What is wrong with the single runs themselves, which then leaves no batch a chance."""
    native = bench.native
    broken = next((member for member in bench.members if not _is_usable(native.alone[member])), None)
    member = broken or 0
    batch = Batch(bench.subject.single(member), [Span(member, 0, 0, 1)], (1, 1))
    if broken is not None:
        reason = "The single run gives NaN or infinity too, so batching is not the cause."
        mended = bench.finest is not native and all(map(_is_usable, bench.finest.alone))
        fix = "Load the model in float32, where it is finite." if mended else "Look at the weights and at this input."
        gaps = {member: native.alone[member].new_tensor([math.nan])}
        return Gap(math.nan, native.tolerance, gaps), Finding("non_finite", reason, fix), batch
    if not bench.repeat.ok:
        reason = "The same example gives another result each time, even alone and in eval mode."
        fix = "Turn off what is random in eval mode (F.dropout needs training=self.training), or keeps state."
        return bench.repeat, Finding("nondeterministic", reason, fix), batch
    return None


def number_of(bench: Bench[Any], member: int) -> int:
    subject = bench.subject
    return int(subject.examples[member].number if isinstance(subject, Subject) else subject.numbers[member])


def _is_usable(output: Any) -> bool:
    """Minus infinity is how some heads rule a token out."""
    return bool(output.max().isfinite())


def _worst_token(bench: Bench[Any], gap: Gap) -> tuple[int | None, str | None]:
    if (member := gap.worst_member) is None or len(gaps := gap.by_member[member]) < 2:
        return None, None
    token = int(gaps.nan_to_num(math.inf).argmax())
    if not isinstance(bench.subject, Subject):
        return token, None
    inputs = bench.subject.examples[member].inputs
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    return token, bench.subject.token_text(int(ids[token])) if ids is not None and ids.shape == gaps.shape else None
