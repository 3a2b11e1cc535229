"""Follows one example through the model, alone and in a batch, to find where the two part."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_padkit.check.batches import Batch, Span
from hf_padkit.check.bench import Baseline
from hf_padkit.check.noise import largest_difference, rounding_differently, size_of, tolerance_for
from hf_padkit.check.subject import Subject

Call = tuple[str, int]
"""A module's name, and how often it has run before in this pass."""


@dataclass(frozen=True)
class Divergence:
    first_module: str | None
    layers: dict[str, float]


def follow(baseline: Baseline, batch: Batch, member: int, cause: str | None) -> Divergence:
    """The first module whose output differs by more than its own rounding noise."""
    # Rotary tables differ harmlessly under any shift.
    rotary = cause in ("wrong_position_ids", "length_dependent")
    subject, model = baseline.subject, baseline.subject.model
    span = next(span for span in batch.spans if span.member == member)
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

    _watch(model, lambda: baseline.run_alone(member), alone.__setitem__)
    if cause != "nondeterministic":  # the randomness would pass for noise
        with rounding_differently(model):
            _watch(model, lambda: baseline.run_alone(member), note_noise)
    with batch.setting(), baseline.precision():
        raised_in = _watch(model, lambda: subject.run(batch.inputs), note_gap)

    modules, scales = dict(model.named_modules()), {call: size_of([alone[call]]) for call in gaps}
    diverging = (
        call[0]
        for call, gap in gaps.items()
        if not gap <= tolerance_for(max(baseline.unit * scales[call], noise.get(call, 0)), baseline.unit)
        and (rotary or "rotary" not in type(modules[call[0]]).__name__.lower())
    )
    first = raised_in if raised_in is not None else next(diverging, None)
    relative = {call[0]: gap / (scales[call] or 1) for call, gap in gaps.items() if call[0]}
    return Divergence(type(model).__name__ if first == "" else first, _outline(relative, modules))


def _watch(model: nn.Module, run: Callable[[], Any], note: Callable[[Call, torch.Tensor], None]) -> str | None:
    """Shows `note` each module's output as it is returned. Gives the name of the module that raised, if any did."""
    calls: Counter[str] = Counter()
    running: list[str] = []

    def returned(name: str, output: Any) -> None:
        running.pop()
        calls[name] += 1
        while isinstance(output, tuple | list | Mapping) and len(output):
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
            note(
                (name, calls[name]),
                output.detach().to("cpu", torch.float64 if output.element_size() > 4 else torch.float32, copy=True),
            )

    with ExitStack() as stack, suppress(Exception):
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.callback(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)).remove)
                hook = module.register_forward_hook(lambda _, __, output, name=name: returned(name, output))
                stack.callback(hook.remove)
        run()
    return running[-1] if running else None


def _sizes_of(subject: Any, batch: Batch, span: Span) -> dict[tuple[int, int], int] | None:
    """Where the example starts on an axis, by its size in the batch and alone. None where any size can be time."""
    if not isinstance(subject, Subject) or not subject.reads_text:
        return None
    rows, width = batch.shape
    sizes = {(width, span.length): span.start, (rows * width, span.length): span.row * width + span.start}
    if (targets := batch.inputs.get("decoder_input_ids")) is not None:
        own = len(subject.examples[span.member].inputs.get("decoder_input_ids", ()))
        sizes.setdefault((targets.shape[1], own), span.target_start)
    return sizes


def _part_of(
    output: torch.Tensor, shape: torch.Size, span: Span, batch: Batch, sizes: dict[tuple[int, int], int] | None
) -> torch.Tensor | None:
    """The example's real tokens in a module's output. None where they cannot be told, as inside an expert."""
    if output.ndim != len(shape):
        return None
    for axis, (size, own) in enumerate(zip(output.shape, shape, strict=True)):
        if size == own:
            continue
        if (size, own) == (batch.shape[0], 1):
            start = span.row
        elif sizes is None and size > own and axis:
            start = size - own if span.start else 0
        elif sizes is not None and (size, own) in sizes:
            start = sizes[size, own]
        else:
            return None
        output = output.narrow(axis, start, own)
    return output


def _outline(gaps: dict[str, float], modules: Mapping[str, nn.Module]) -> dict[str, float]:
    """The repeated blocks, and the innermost modules outside them."""
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    outermost = tuple(f"{name}." for name in lists if not any(name.startswith(f"{other}.") for other in lists))

    def belongs(name: str) -> bool:
        if name.startswith(outermost):
            return f"{name.rpartition('.')[0]}." in outermost
        return not modules[name]._modules and not isinstance(modules[name], nn.Dropout)

    return {name: gap for name, gap in gaps.items() if belongs(name)}
