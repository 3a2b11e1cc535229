"""Runs the passes of a check, so that the model and the process are as before, also for another thread meanwhile."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hf_padkit.compat.torch_internals import eagerly
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.fingerprint import users_hooks_in
from hf_padkit.models.isolation import caught_warnings, private_rng, quietly
from hf_padkit.models.patching import Interceptor, TorchFunction
from hf_padkit.models.restoring import evaluating, keeping_buffers, keeping_state, without_checkpointing
from hf_padkit.models.running_pass import running_with
from hf_padkit.models.state import lock_of


class _IgnoringGradientRequests(Interceptor):
    """A user's hook may ask for the gradient of its tensor, which would raise in a pass that computes none."""

    def call(self, function: TorchFunction, /, *args: object, **kwargs: object) -> object:
        if getattr(function, "__name__", "") in ("retain_grad", "register_hook") and not torch.is_grad_enabled():
            return RemovableHandle(OrderedDict())
        return function(*args, **kwargs)


@contextmanager
def as_a_guest(model: nn.Module) -> Iterator[None]:
    """Run passes whose results go to no user: in eval mode, plainly, and with nothing of theirs kept."""
    plainly = running_with(
        bypasses_unpad=True, is_a_check=True, in_compiled_code=False, tree=None, step=None, bitwise=None
    )
    with ExitStack() as stack:
        # The mode changes first, so that a module can take out again what eval mode has merged.
        for context in (
            lock_of(model),
            private_rng(),
            quietly(),
            caught_warnings(),
            evaluating(model),
            eagerly(),
            plainly,
        ):
            stack.enter_context(context)
        # FSDP and ZeRO swap a sharded model's weights as they see fit, and must not find them swapped back.
        stack.enter_context(keeping_buffers(model) if is_sharded(model) else keeping_state(model))
        stack.enter_context(without_checkpointing(model))
        if users_hooks_in(model):
            stack.enter_context(_IgnoringGradientRequests())
        yield
