"""Gives a checkpointed layer the settings of its own pass when the backward pass computes it again."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from hf_padkit.compat.transformers_internals import CHECKPOINT_FUNCTIONS
from hf_padkit.models.restoring import overriding

Settings = Callable[[nn.Module | None], AbstractContextManager[object]]
"""It is told the module that is recomputed, or None for the whole pass."""


@contextmanager
def also_when_recomputed(model: nn.Module, settings: Settings) -> Iterator[None]:
    """Enters `settings` now, and again for each layer that is recomputed.

    That may happen after the call has returned, after other passes, and on another thread.
    """
    with settings(None), ExitStack() as stack:
        for module in model.modules() if torch.is_grad_enabled() else ():
            for name in vars(module).keys() & CHECKPOINT_FUNCTIONS:
                checkpoint = partial(_checkpoint_with, partial(settings, module), vars(module)[name])
                stack.enter_context(overriding(module, **{name: checkpoint}))
        yield


def _checkpoint_with(
    settings: Callable[[], AbstractContextManager[object]],
    checkpoint: Callable[..., object],
    layer: Callable[..., object],
    /,
    *arguments: object,
    **options: object,
) -> object:
    def layer_with_settings(*inputs: object, **keywords: object) -> object:
        if torch.compiler.is_compiling():  # the graph holds the recomputation too, as it was traced
            return layer(*inputs, **keywords)
        with settings():
            return layer(*inputs, **keywords)

    return checkpoint(layer_with_settings, *arguments, **options)
