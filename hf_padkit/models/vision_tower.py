"""Spares a measurement most of a large vision tower, whose layers treat each image alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import nn

from hf_padkit.models.anatomy import is_a_vision_config
from hf_padkit.models.restoring import overriding

_LARGE = 20_000_000


@dataclass
class _FirstLayer:
    forward: Callable[..., object]
    output: object = None

    def run(self, *arguments: object, **options: object) -> object:
        self.output = self.forward(*arguments, **options)
        return self.output

    def repeat(self, *_: object, **__: object) -> object:
        return self.output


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
            shared = _FirstLayer(first.forward)
            stack.enter_context(overriding(first, forward=shared.run))
            for layer in others:
                stack.enter_context(overriding(layer, forward=shared.repeat))
        yield bool(large)
