"""Imitates another order of rounding, to see how far rounding alone can move a model's outputs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

FLOAT32_UNIT = torch.finfo(torch.float32).eps


@contextmanager
def rounding_differently(model: nn.Module, seed: int = 0) -> Iterator[set[float]]:
    """Moves every innermost module's output by up to one rounding unit. Yields the units that it met."""
    generator, units = torch.Generator().manual_seed(seed), set()

    def jitter(module: nn.Module, inputs: Any, output: Any) -> Any:
        if type(output) is tuple and output:
            return (jitter(module, inputs, output[0]), *output[1:])
        if not isinstance(output, torch.Tensor) or not output.is_floating_point() or output.element_size() < 2:
            return output
        # Even a float64 model computes its norms, rotations and loss in float32.
        units.add(unit := max(torch.finfo(output.dtype).eps, FLOAT32_UNIT))
        # One draw for each feature is as good as one for each element, and costs next to nothing.
        steps = torch.randint(-1, 2, output.shape[-1:], generator=generator, device="cpu")
        return output * (1 + unit * steps.to(output))

    with ExitStack() as stack:
        for module in model.modules():
            if not module._modules and not isinstance(module, nn.Dropout | nn.Identity | torch.jit.ScriptModule):
                stack.callback(module.register_forward_hook(jitter).remove)
        yield units


def tolerance_for(noise: float, unit: float) -> float:
    """Kernels add up in float32, so there the order of a long sum matters more than any single rounding."""
    return noise * (20 if unit <= FLOAT32_UNIT else 4)


def differences(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """The largest difference for each entry of the first axis. NaN where either side is, or only one is infinite."""
    if ours.shape != theirs.shape:
        return torch.tensor([torch.inf])
    rows = len(ours) if ours.ndim > 1 else 1
    gaps = (ours - theirs).abs_().reshape(rows, -1).amax(1)
    if gaps.isfinite().all():
        return gaps
    gaps = torch.where(ours == theirs, 0, ours - theirs).abs().reshape(rows, -1).amax(1)
    return gaps.masked_fill(gaps.isinf(), torch.nan)


def largest_difference(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    return float(torch.stack([differences(*pair).max().double() for pair in zip(ours, theirs, strict=True)]).max())


def size_of(outputs: Sequence[torch.Tensor]) -> float:
    """Masked logits hold a huge constant, which says nothing about the size of the others."""
    sizes = (output.abs() for output in outputs if output.numel())
    return max((float(size.masked_fill_(~(size < 1e8), 0).max()) for size in sizes), default=0.0)
