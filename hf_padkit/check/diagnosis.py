"""Turns a measurement into a case of the report: the cause, a fix that was rerun, and the first module that differs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import combinations

import torch
from torch import nn

from hf_padkit.check.batches import Fields, PlacedBatch, Span
from hf_padkit.check.comparison import Comparison, Gap, ModelComparison, rounding_differently, tolerance_for
from hf_padkit.check.report import Case, Profile
from hf_padkit.check.results import Result, differences, largest_difference, size_of
from hf_padkit.check.subjects import FunctionSubject, ModelSubject, Subject, at_its_best, placed
from hf_padkit.collator.unified import UnifiedCollator
from hf_padkit.engine.comparison import perturbed as perturbed_embeddings
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.introspection import config_of, image_tokens_of
from hf_padkit.models.patching import patch

ONE_AT_A_TIME = "Run one example at a time."
EQUAL_LENGTHS = "Batch only examples of equal length, as padkit's predict, generate and PadkitTrainer do."
_SEE_EACH_OTHER = "The examples of the flat row see each other."
_AGREE = "The model's outputs agree with the single runs, but your forward function"
Call = tuple[str, int]
"""A module's name, and how often it has run before in this pass."""
_Starts = dict[tuple[int, int], int]
_ABOUT_POSITIONS = ("wrong_position_ids", "length_dependent")


@dataclass(frozen=True)
class Finding:
    cause: str
    reason: str
    fix: str
    diff_after_fix: float | None = None


Remedy = tuple[Finding, PlacedBatch]
"""A fault, and the batch with just that fault put right."""


def diagnose(comparison: ModelComparison, batch: PlacedBatch, gap: Gap, *, thorough: bool = True) -> Finding:
    """`gap` is the measurement that failed. If `thorough`, a rerun must also pass the test for small leaks."""
    baseline = comparison.finest if math.isfinite(gap.value) else comparison.native
    remedies = _flat_remedies if batch.kind == "flat" else _padded_remedies
    for finding, changed in remedies(comparison, batch):
        if (rerun := baseline.measure(changed)).ok and (not thorough or disturbance(comparison, changed).ok):
            finding = replace(finding, diff_after_fix=rerun.value)
            break
    else:
        finding = _fault_of_the_model(comparison, batch, gap)
    if math.isnan(gap.value):
        return as_non_finite(finding)
    layout = Layout.of(batch.kind, batch.lengths, width=batch.shape[1])
    fault = next((fault for fault in comparison.subject.rules.length_faults if fault.affects(layout)), None)
    if fault is not None and finding.cause in ("padding_leaks", "wrong_padding_side", "length_dependent"):
        return replace(finding, cause="length_dependent", reason=sentence(fault.reason))
    return finding


def as_non_finite(finding: Finding) -> Finding:
    reason = f"The batch gives NaN or infinity; the single runs do not. {finding.reason}"
    return replace(finding, cause="non_finite", reason=reason)


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def _padded_remedies(comparison: ModelComparison, batch: PlacedBatch) -> Iterator[Remedy]:
    subject, rules, inputs, real = comparison.subject, comparison.subject.rules, batch.inputs, batch.real
    sequences = inputs[rules.input_name]
    flat_ids = subject.reads_text and sequences.ndim == 2
    mask_is_wrong = rules.takes_mask and not _equal(inputs.get("attention_mask"), real) and not real.all()
    mask_is_wrong &= flat_ids or not subject.reads_text
    reason = "The mask does not tell the real tokens from the padding."
    reason = reason if "attention_mask" in inputs else "The batch has padding but no attention_mask."
    fix = "Pass an attention_mask that is 1 on every real token and 0 on the padding"
    if mask_is_wrong:
        yield Finding("missing_attention_mask", reason, f"{fix}."), batch.changed(attention_mask=real.long())
    if flat_ids:
        yield from _pad_id_remedies(subject, batch)
        yield from _position_remedies(subject, batch)
        if mask_is_wrong:
            both = batch.changed(attention_mask=real.long(), position_ids=batch.positions(rules.first_position))
            yield Finding("missing_attention_mask", reason, f"{fix}, and position_ids that skip the padding."), both
    reason = "No single change mends the batch, but one that is padded afresh on the same side is right."
    fresh = Finding("unknown", reason, "Use UnifiedCollator(tokenizer, model=model).")
    yield fresh, at_its_best(subject, batch.members, batch.kind)
    other: Kind = "right" if batch.kind == "left" else "left"
    reason = f"This model cannot be padded on the {batch.kind}, whatever the mask and the positions."
    side = Finding("wrong_padding_side", reason, f'Pad on the {other} (padding_side="{other}").')
    yield side, at_its_best(subject, batch.members, other)


def _pad_id_remedies(subject: ModelSubject, batch: PlacedBatch) -> Iterator[Remedy]:
    ids, real, pad_id = batch.inputs["input_ids"], batch.real, subject.rules.pad_id
    used = ids[~real].unique().tolist() or [subject.end_token or 0]
    config = config_of(subject.model)
    if pad_id is not None and used != [pad_id]:
        reason = f"The model finds the padding by its own pad id, {pad_id}, but the batch is padded with {used[0]}."
        fix = f"Pad with id {pad_id}, or call ensure_pad_token(tokenizer, model) to make the two agree."
        yield Finding("pad_id_mismatch", reason, fix), batch.changed(input_ids=ids.masked_fill(~real, pad_id))
    elif pad_id is None and subject.rules.equal.cause == "pad_id_mismatch":
        reason = "The model's config has no pad id, so it cannot find a row's last token."
        fix = "Call ensure_pad_token(tokenizer, model), which gives the config a pad id."
        told = replace(batch, setting=lambda: patch(config.get_text_config(), pad_token_id=used[0]))
        yield Finding("pad_id_mismatch", reason, fix), told


def _position_remedies(subject: ModelSubject, batch: PlacedBatch) -> Iterator[Remedy]:
    first, given = subject.rules.first_position, batch.inputs.get("position_ids")
    if given is None:
        reason = "Without position_ids, the model counts the padding as positions."
    else:
        reason = f"The position_ids are not those that the model gives an example alone, which start at {first}."
    if not _equal(given, batch.positions(first)):
        fix = "Pass position_ids=position_ids_from_mask(attention_mask, model), or use left_pad with model=."
        yield Finding("wrong_position_ids", reason, fix), batch.changed(position_ids=batch.positions(first))
    if given is not None:
        if subject.sees_images:
            reason = "The position_ids are not those that the model gives the tokens of an image alone."
        yield Finding("wrong_position_ids", reason, "Leave out position_ids."), batch.changed(position_ids=None)


def _flat_remedies(comparison: ModelComparison, batch: PlacedBatch) -> Iterator[Remedy]:
    subject, rules = comparison.subject, comparison.subject.rules
    cause, reason = "examples_leak", _SEE_EACH_OTHER
    if disturbance(comparison, batch).ok and rules.output == "tokens":
        cause = "wrong_position_ids"
        reason = "The examples of the flat row do not get the positions that they get alone."
    positions = batch.positions(rules.first_position)
    changes: dict[str, Fields] = {}
    if not _equal(batch.inputs.get("position_ids"), positions):
        restart = f"pass position_ids that start again at {rules.first_position} in each example"
        changes[restart] = {"position_ids": positions}
    if "attention_mask" in batch.inputs:
        changes["leave out the attention_mask"] = {"attention_mask": None}
    if batch.inputs.get("use_cache") is not False and rules.takes_use_cache:
        changes["pass use_cache=False"] = {"use_cache": False}
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            fields = {name: value for change in chosen for name, value in changes[change].items()}
            yield Finding(cause, reason, sentence(", and ".join(chosen))), batch.changed(**fields)
    if rules.flat_on_padkit.safe:
        fix = 'Load the model with attn_implementation="padkit", and use UnifiedCollator with padding_free=True.'
        with suppress(PadkitError):
            with padkit_attention(subject.model):
                collator = UnifiedCollator(subject.tokenizer, model=subject.model, padding_free=True)
            inputs = collator(subject.rows(batch.members, labelled=True))  # without labels, it might mask tokens
            apart = placed(subject, batch.members, "flat", inputs).without_labels()
            yield Finding(cause, reason, fix), replace(apart, setting=lambda: padkit_attention(subject.model))
    side = rules.padded_kind()
    fix = f"Pad on the {side} instead of joining the examples into one row."
    yield Finding(cause, reason, fix), at_its_best(subject, batch.members, side)


def _fault_of_the_model(comparison: ModelComparison, batch: PlacedBatch, gap: Gap) -> Finding:
    """No layout with padding works. What is left is to find out whether any batch does."""
    subject, by_length = comparison.subject, batch.by_length
    if not (unpadded := comparison.finest.measure(beside_its_like(subject, by_length[-1].member))).ok:
        return Finding("examples_leak", "Rows of a batch change each other even without padding.", ONE_AT_A_TIME)
    finding = partial(Finding, fix=EQUAL_LENGTHS, diff_after_fix=unpadded.value)
    if batch.kind == "flat":
        return finding("examples_leak", _SEE_EACH_OTHER)
    if math.isinf(gap.value):
        return finding("padding_leaks", "The model cannot take padding.")
    if not disturbance(comparison, batch, neighbours=False).ok:
        return finding("padding_leaks", "What the padding holds reaches the real tokens.")
    longer = next((span for span in by_length if span.length > by_length[0].length), by_length[-1])
    short = at_its_best(subject, [by_length[0].member, longer.member], batch.kind)
    if by_length[0].length < longer.length < batch.shape[1] and comparison.finest.measure(short).ok:
        reason = f"A batch {longer.length} wide is right, but in one {batch.shape[1]} wide the short examples change."
        return finding("length_dependent", reason)
    return finding("padding_leaks", "The outputs depend on how wide the batch is.")


def beside_its_like(subject: ModelSubject, member: int) -> PlacedBatch:
    """The example in a batch with one of the same length and other content."""
    batch, name = at_its_best(subject, [member, member], "right"), subject.rules.input_name
    sequences = batch.inputs[name].clone()
    if not subject.examples[member].images:
        sequences[1, ..., :-1] = sequences[1, ..., :-1].flip(-1)
    return replace(batch.changed(**{name: sequences}), spans=batch.spans[:1])


def _equal(given: torch.Tensor | None, expected: torch.Tensor) -> bool:
    return given is not None and given.shape == expected.shape and bool((given == expected).all())


def disturbance(comparison: ModelComparison, batch: PlacedBatch, *, neighbours: bool = True) -> Gap:
    """How far examples move when the padding, or the other examples, hold something else. 0 where it cannot be run.

    The shapes stay as they are, so rounding cannot explain it.
    """
    baseline, kept = comparison.finest, list(range(len(batch.spans)))
    if neighbours and batch.kind == "flat":
        kept = [len(kept) // 2]
    elif neighbours and len(kept) > 1:
        kept.remove(max(kept, key=lambda index: batch.spans[index].length))
    # Even at a fixed shape, a mixture of experts rounds differently when other tokens are routed elsewhere.
    tolerance = baseline.noise * (2 if baseline.is_half else 4)
    with suppress(Exception):
        before = baseline.pieces(batch)
        others = batch.real & ~replace(batch, spans=[batch.spans[index] for index in kept]).real
        after = baseline.pieces(_disturbed(comparison.subject, batch, others | ~batch.real))
        gaps = {batch.spans[index].member: differences(after[index], before[index]) for index in kept}
        gap = Gap.among(gaps, tolerance, "Measured between two batches that differ only outside the example.")
        if math.isfinite(gap.value):
            return gap
    return Gap(0.0, tolerance)


def _disturbed(subject: ModelSubject, batch: PlacedBatch, where: torch.Tensor) -> PlacedBatch:
    rules, probe_inputs = subject.rules, ProbeInputs(subject.model)
    values = batch.inputs[rules.input_name]
    if not subject.reads_text:
        time_is_last = values.shape[:2] != where.shape
        where = where[:, None] if time_is_last else where.reshape(*where.shape, *[1] * (values.ndim - 2))
        return batch.changed(**{rules.input_name: torch.where(where, 1 - values, values)})
    if rules.right.needs_pad_id or rules.left.needs_pad_id or rules.equal.cause == "pad_id_mismatch":
        targets = batch.inputs.get("decoder_input_ids")
        if targets is not None and targets.shape == where.shape:  # the noise would reach the decoder's tokens too
            return batch

        @contextmanager
        def perturbed() -> Iterator[None]:
            with batch.setting(), perturbed_embeddings(subject.model, 1.0, where.numpy()):
                yield

        return replace(batch, setting=perturbed)
    others = torch.tensor(probe_inputs.tokens(values.numel())).reshape(values.shape)
    others = torch.where(torch.isin(values, torch.tensor(image_tokens_of(subject.model))), values, others)
    return batch.changed(input_ids=torch.where(where if values.ndim == 2 else where[:, None], others, values))


def fault_of_the_forward(comparison: ModelComparison, batch: PlacedBatch) -> Finding | None:
    """Return the fault of the user's `forward=`. None where there is no such function, or the model is at fault."""
    if comparison.subject.forward is None:
        return None
    try:
        plain = comparison.once(_of_the_model_itself)
    except PadkitError:
        return None
    as_called = replace(batch, inputs=_passed_to_the_model(comparison.subject, batch) or batch.inputs)
    if (gap := plain.measure(as_called)).ok:
        return _misreading(comparison, batch)
    if not plain.measure(batch).ok:
        return None
    finding = diagnose(plain, as_called, gap)
    reason = "The batch is right, but your forward function does not pass it to the model as it is."
    return replace(finding, reason=f"{reason} {finding.reason}")


def _of_the_model_itself(comparison: ModelComparison) -> ModelComparison:
    return Comparison(replace(comparison.subject, forward=None))


def _passed_to_the_model(subject: ModelSubject, batch: PlacedBatch) -> Fields | None:
    calls: list[Fields] = []
    name = subject.rules.input_name

    def record(_: object, arguments: tuple[object, ...], options: dict[str, object]) -> None:
        given = dict(zip((name, "attention_mask"), arguments, strict=False)) | options
        calls.append({key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in given.items()})

    with suppress(Exception), subject.model.register_forward_pre_hook(record, with_kwargs=True), batch.setting():
        subject.run(batch.inputs)
    return calls[0] if calls and getattr(calls[0].get(name), "shape", None) == batch.inputs[name].shape else None


def _misreading(comparison: ModelComparison, batch: PlacedBatch) -> Finding:
    subject, baseline = comparison.subject, comparison.finest
    if not baseline.measure(beside_its_like(subject, batch.by_length[-1].member)).ok:
        reason = f"{_AGREE} lets the rows of a batch change each other, even without padding."
        return Finding("examples_leak", reason, "Look for a sum, a mean or an index over the batch's axis.")
    if batch.kind == "flat":
        reason = f"{_AGREE} takes a row that holds several examples for one."
        return Finding("examples_leak", reason, "Split the row at the examples' boundaries, or pad the batch.")
    other: Kind = "left" if batch.kind == "right" else "right"
    if baseline.measure(at_its_best(subject, batch.members, other)).ok:
        mode = "last" if batch.kind == "right" else "first"
        column = "the last column" if mode == "last" else "a column counted from the first"
        reason = f"{_AGREE} reads {column}, which holds a pad in the shorter rows."
        fix = f'Read each row at its {mode} token with pool(outputs, attention_mask, "{mode}"), or pad on the {other}.'
        return Finding("wrong_padding_side", reason, fix)
    reason = f"{_AGREE} averages the padding into its result, or pools over it in some other way."
    return Finding("padding_leaks", reason, 'Use pool(hidden_states, attention_mask, "mean"), which leaves it out.')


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
