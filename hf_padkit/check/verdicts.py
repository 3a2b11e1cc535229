"""Turns a measurement into a case of the report, with the module in which the batch parts from the single run."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace

import torch
from torch import nn

from hf_padkit.check.batches import PlacedBatch, Span
from hf_padkit.check.causes import Finding, diagnose, disturbance, fault_of_the_forward
from hf_padkit.check.comparison import Comparison, Gap, ModelComparison, rounding_differently, tolerance_for
from hf_padkit.check.report import Case, Profile
from hf_padkit.check.results import Result, largest_difference, size_of
from hf_padkit.check.subjects import FunctionSubject, ModelSubject, Subject

Call = tuple[str, int]
"""A module's name, and how often it has run before in this pass."""
_Starts = dict[tuple[int, int], int]
_ABOUT_POSITIONS = ("wrong_position_ids", "length_dependent")


def skipped(name: str, reason: str) -> Case:
    return Case(name, "skipped", reason=reason)


def tried(comparison: ModelComparison, batch: PlacedBatch) -> Gap:
    """The difference from the single runs. Where that is within the tolerance, a smaller leak is looked for too."""
    gap = comparison.measure(batch)
    return leak if gap.ok and not (leak := disturbance(comparison, batch)).ok else gap


def judged(comparison: ModelComparison, name: str, batch: PlacedBatch, gap: Gap) -> Case:
    if not gap.ok and (finding := fault_of_the_forward(comparison, batch)):
        return replace(case_of(comparison, name, gap, finding), first_module=None)
    return case_of(comparison, name, gap, None if gap.ok else diagnose(comparison, batch, gap), batch)


def blamed(
    comparison: ModelComparison, name: str, gap: Gap, batch: PlacedBatch, otherwise: Finding, *, follow: bool
) -> Case:
    """For what went wrong on top of a forward pass: the fault of `batch` if that is wrong already, or else `otherwise`.

    `follow` looks for the first differing module in either event.
    """
    if not (forward := comparison.measure(batch)).ok:
        return case_of(comparison, name, gap, diagnose(comparison, batch, forward), batch)
    finding = replace(otherwise, cause="non_finite") if math.isnan(gap.value) else otherwise
    return case_of(comparison, name, gap, finding, batch if follow else None)


def refused(comparison: ModelComparison, name: str, gap: Gap) -> Case:
    """Return the case of a call that padkit has refused for this model. The gap's remark is padkit's message."""
    rules = comparison.subject.rules
    finding = Finding(rules.equal.cause or rules.right.cause or "unknown", gap.remark, rules.advice("right"))
    return replace(case_of(comparison, name, replace(gap, remark=""), finding), status="unsupported")


def case_of(
    comparison: Comparison[Subject],
    name: str,
    gap: Gap,
    finding: Finding | None = None,
    batch: PlacedBatch | None = None,
) -> Case:
    """Return a pass where there is no finding. With a batch, the worst example is followed through the model."""
    subject, first = comparison.subject, None
    case = Case(name, "pass", gap.value, gap.tolerance, first_difference=gap.first_difference)
    if (member := gap.worst_member) is not None:
        case = replace(case, worst_example=subject.examples[member].number)
    if not isinstance(subject, FunctionSubject):  # which hides where an example lies in its batch
        if batch is not None:
            first, layers = (
                _follow(comparison, gap, batch, finding) if finding or comparison.with_layers else (None, {})
            )
            token, text = _worst_token(subject, gap)
            case = replace(case, worst_token=token, worst_token_text=text, profile=_profile(gap, layers))
        # Where no module differs, the fault lies in the code around them.
        first = first or type(subject.model).__name__
    if finding is not None:
        case = replace(case, status="fail", first_module=first, **asdict(finding))
    return replace(case, reason=f"{case.reason or ''} {gap.remark}".strip() or None)


def profile_of(comparison: Comparison[Subject], gap: Gap, batch: PlacedBatch, finding: Finding) -> Profile:
    return _profile(gap, _follow(comparison, gap, batch, finding)[1] if comparison.with_layers else {})


def fault_without_a_batch(comparison: Comparison[Subject]) -> tuple[Gap, Finding, PlacedBatch] | None:
    """Return what is wrong with the single runs themselves, which then leaves no batch a chance."""
    native, subject = comparison.native, comparison.subject
    broken = next((member for member in comparison.members if not _is_usable(native.alone[member])), None)
    if broken is None and comparison.repeat.ok:
        return None
    member = (comparison.repeat.worst_member if broken is None else broken) or 0
    batch = PlacedBatch(subject.single(member), [Span(member, 0, 0, 1)], (1, 1))
    if broken is None:
        return comparison.repeat, by_chance(subject, "the same example gives another one each time, even alone"), batch
    reason = "The single run gives NaN or infinity too, so batching is not the cause."
    mended = comparison.finest is not native and all(map(_is_usable, comparison.finest.alone))
    fix = "Load the model in float32, where it is finite." if mended else "Look at the weights and at this input."
    return Gap.among({member: torch.tensor([math.nan])}, native.tolerance), Finding("non_finite", reason, fix), batch


def by_chance(subject: Subject, evidence: str) -> Finding:
    fix = (
        "Turn off what is random in eval mode (F.dropout needs training=self.training, and generate do_sample=False), "
        "and whatever keeps state from one call to the next."
    )
    if any(isinstance(part, nn.Dropout) and part.training and part.p for part in subject.model.modules()):
        fix = "Call model.eval(): its dropout is on."
    return Finding("nondeterministic", f"The results depend on chance: {evidence}.", fix)


def _is_usable(output: torch.Tensor | Result) -> bool:
    """Minus infinity is how some heads rule a token out. A function may mean any infinity."""
    if isinstance(output, Result):
        return not any(numbers.isnan().any() for numbers in output.numbers.values())
    return bool(output.max().isfinite())


def _profile(gap: Gap, layers: dict[str, float]) -> Profile:
    if (member := gap.worst_member) is not None and any(len(gaps) > 1 for gaps in gap.by_member.values()):
        return Profile(gap.by_member[member].tolist(), "token", layers)
    return Profile([float(gaps[0]) for gaps in gap.by_member.values()], "example", layers)


def _worst_token(subject: Subject, gap: Gap) -> tuple[int | None, str | None]:
    if (member := gap.worst_member) is None or len(gaps := gap.by_member[member]) < 2:
        return None, None
    token = int(gaps.nan_to_num(math.inf).argmax())
    if not isinstance(subject, ModelSubject):
        return token, None
    inputs = subject.examples[member].inputs
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    return token, subject.token_text(int(ids[token])) if ids is not None and ids.shape == gaps.shape else None


def _follow(
    comparison: Comparison[Subject], gap: Gap, batch: PlacedBatch, finding: Finding | None
) -> tuple[str | None, dict[str, float]]:
    """Follow the worst example through the model, alone and in the batch.

    Return the first module whose output differs by more than its own rounding noise, and each layer's difference.
    """
    baseline = comparison.finest if finding and math.isfinite(gap.value) else comparison.native
    subject, model, cause = comparison.subject, comparison.subject.model, finding and finding.cause
    worst = gap.worst_member
    span = next((span for span in batch.spans if span.member == worst), batch.by_length[0])
    alone: dict[Call, torch.Tensor] = {}
    noise: dict[Call, float] = {}
    gaps: dict[Call, float] = {}
    sizes = _sizes_of(subject, batch, span)

    def note_noise(call: Call, output: torch.Tensor) -> None:
        if call in alone and output.shape == alone[call].shape:
            noise[call] = largest_difference([output], [alone[call]])

    def note_gap(call: Call, output: torch.Tensor) -> None:
        if call in alone and (part := _part_of(output, alone[call].shape, span, batch, sizes)) is not None:
            gaps[call] = largest_difference([part], [alone[call]])

    watch(model, lambda: baseline.run_alone(span.member), alone.__setitem__)
    if cause != "nondeterministic":  # the randomness would pass for noise
        with rounding_differently(model):
            watch(model, lambda: baseline.run_alone(span.member), note_noise)
    with batch.setting(), baseline.precision():
        raised_in = watch(model, lambda: subject.run(batch.inputs), note_gap)

    modules, scales = dict(model.named_modules()), {call: size_of([alone[call]]) for call in gaps}
    diverging = (
        call[0]
        for call, size in gaps.items()
        if not size <= tolerance_for(max(baseline.unit * scales[call], noise.get(call, 0)), baseline.unit)
        # Rotary tables differ harmlessly under any shift.
        and (cause in _ABOUT_POSITIONS or "rotary" not in type(modules[call[0]]).__name__.lower())
    )
    relative = {call[0]: size / (scales[call] or 1) for call, size in gaps.items() if call[0]}
    return raised_in if raised_in is not None else next(diverging, None), _outline(relative, modules)


def watch(model: nn.Module, run: Callable[[], object], note: Callable[[Call, torch.Tensor], None]) -> str | None:
    """Show `note` each module's output as it is returned. Return the name of the module that raised, if any did."""
    calls: Counter[str] = Counter()
    running: list[str] = []

    def returned(name: str, output: object) -> None:
        running.pop()
        calls[name] += 1
        while isinstance(output, tuple | list | Mapping) and len(output):
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
            dtype = torch.float64 if output.element_size() > 4 else torch.float32
            note((name, calls[name]), output.detach().to("cpu", dtype, copy=True))

    with ExitStack() as stack, suppress(Exception):
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.callback(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)).remove)
                hook = module.register_forward_hook(lambda _, __, output, name=name: returned(name, output))
                stack.callback(hook.remove)
        run()
    return running[-1] if running else None


def _sizes_of(subject: Subject, batch: PlacedBatch, span: Span) -> _Starts | None:
    """Where the example starts on an axis, by its size in the batch and alone. None where any size can be time."""
    if not isinstance(subject, ModelSubject) or not subject.reads_text:
        return None
    rows, width = batch.shape
    sizes = {(width, span.length): span.start, (rows * width, span.length): span.row * width + span.start}
    if (targets := batch.inputs.get("decoder_input_ids")) is not None:
        target_length = len(subject.examples[span.member].inputs.get("decoder_input_ids", ()))
        sizes.setdefault((targets.shape[1], target_length), span.target_start)
    return sizes


def _part_of(
    output: torch.Tensor, shape: torch.Size, span: Span, batch: PlacedBatch, sizes: _Starts | None
) -> torch.Tensor | None:
    """The example's real tokens in a module's output. None where they cannot be told, as inside an expert."""
    if output.ndim != len(shape):
        return None
    for axis, (size, length) in enumerate(zip(output.shape, shape, strict=True)):
        if size == length:
            continue
        if (size, length) == (batch.shape[0], 1):
            start = span.row
        elif sizes is None and size > length and axis:
            start = size - length if span.start else 0
        elif sizes is not None and (size, length) in sizes:
            start = sizes[size, length]
        else:
            return None
        output = output.narrow(axis, start, length)
    return output


def _outline(gaps: dict[str, float], modules: Mapping[str, nn.Module]) -> dict[str, float]:
    """The repeated blocks, and the innermost modules outside them."""
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    outermost = tuple(f"{name}." for name in lists if not any(name.startswith(f"{other}.") for other in lists))

    def belongs(name: str) -> bool:
        if name.startswith(outermost):
            return f"{name.rpartition('.')[0]}." in outermost
        return not list(modules[name].children()) and not isinstance(modules[name], nn.Dropout)

    return {name: gap for name, gap in gaps.items() if belongs(name)}
