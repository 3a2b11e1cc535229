"""Spares a measurement most of a large vision tower, whose layers treat each image alone."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from hf_padkit.compat.torch_internals import tree_leaves, tree_map_only
from hf_padkit.models.introspection import is_a_vision_config
from hf_padkit.models.patching import patch_method

_LARGE, _CALLS_REMEMBERED = 20_000_000, 12


@dataclass
class _FirstLayer:
    output: object = None
    seen: deque[tuple[list[object], object]] = field(default_factory=lambda: deque(maxlen=_CALLS_REMEMBERED))

    def run(self, _: object, forward: Callable[..., object], /, *arguments: object, **options: object) -> object:
        """A measurement shows the tower the same few images again and again."""
        if torch.is_grad_enabled():
            self.output = forward(*arguments, **options)
            return self.output
        inputs = [*tree_leaves((arguments, options)), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled()]
        self.output = next((output for before, output in self.seen if _are_equal(before, inputs)), None)
        if self.output is None:
            self.output = forward(*arguments, **options)
            self.seen.append((inputs, self.output))
        self.output = tree_map_only(torch.Tensor, torch.clone, self.output)
        return self.output

    def repeat(self, *_: object, **__: object) -> object:
        return self.output


def _are_equal(ours: list[object], theirs: list[object]) -> bool:
    def is_equal(one: object, other: object) -> bool:
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
            return one.dtype == other.dtype and torch.equal(one, other)
        return type(one) is type(other) and one == other

    return len(ours) == len(theirs) and all(map(is_equal, ours, theirs))


@contextmanager
def shortened_vision_tower(model: nn.Module) -> Iterator[bool]:
    """Of a stack of like layers only the first runs, and the others hand on its output. Yields whether any was cut."""
    towers = (part for part in model.modules() if is_a_vision_config(vars(part).get("config")))
    stacks = {part for tower in towers for part in tower.modules() if isinstance(part, nn.ModuleList)}
    large = [
        layers
        for layers in stacks
        if sum(weight.numel() for weight in layers.parameters()) > _LARGE
        and len({tuple(weight.shape for weight in layer.parameters()) for layer in layers}) == 1
    ]
    with ExitStack() as stack:
        for first, *others in large:
            shared = _FirstLayer()
            stack.enter_context(patch_method([first], shared.run))
            stack.enter_context(patch_method(others, shared.repeat))
        yield bool(large)
