"""Runs a model and puts it back as it was found."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hf_padkit.compat.torch_internals import tables_of
from hf_padkit.compat.transformers_internals import (
    CAPTURING_HOOKS_FLAG,
    forget_last_sequence,
    forget_long_inputs,
    remembers_lengths,
)
from hf_padkit.models.fingerprint import library_of
from hf_padkit.models.introspection import configs_of, modules_of
from hf_padkit.models.patching import Interceptor, TorchFunction, patch

# Larger buffers hold weights or fixed tables, which no forward pass writes to.
_LARGEST_COPIED_BUFFER = 1 << 20
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model in eval mode without gradients."""
    with in_mode(model, training=False), torch.no_grad():
        yield


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Afterwards each module has the mode that it had, set through its own `train` method.

    Some adapters merge into their weights in eval mode and out of them again. That rounds, so those weights get
    their old values back.
    """
    if {module.training for module in modules_of(model)} == {training}:
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    with _RecordingWrites() as first_writes:
        model.train(training)
    try:
        yield
    finally:
        with _RecordingWrites() as later_writes:
            for module, mode in modes:
                if module.training != mode:
                    module.train(mode)
        first_writes.undo_where_repeated(later_writes)


def _writes_in_place(function: TorchFunction) -> bool:
    name = getattr(function, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def writes_to_a_weight(function: TorchFunction, arguments: Sequence[object]) -> bool:
    return _writes_in_place(function) and bool(arguments) and isinstance(arguments[0], nn.Parameter)


class _RecordingWrites(Interceptor):
    """Keeps the old values of each weight that is written to, in place or through its `data`."""

    def __init__(self) -> None:
        super().__init__()
        self._owners: dict[int, nn.Parameter] = {}
        self._originals: dict[int, tuple[nn.Parameter, torch.Tensor]] = {}

    def call(self, function: TorchFunction, /, *args: Any, **kwargs: object) -> object:
        if args and type(args[0]) is nn.Parameter:
            self._owners[args[0].data_ptr()] = args[0]
        writes = _writes_in_place(function) or getattr(function, "__name__", "") == "__set__"
        if writes and type(args[0]) in (torch.Tensor, nn.Parameter):
            weight = self._owners.get(args[0].data_ptr())
            if weight is not None and id(weight) not in self._originals:
                self._originals[id(weight)] = weight, weight.data.clone()
        return function(*args, **kwargs)

    def undo_where_repeated(self, later: "_RecordingWrites") -> None:
        """A weight that was changed only once stays changed, since its module counts on that."""
        for key in self._originals.keys() & later._originals.keys():
            weight, original = self._originals[key]
            if original.shape == weight.shape:
                weight.data.copy_(original)


class _UndoingWrites(Interceptor):
    """Copies a weight only when something is about to change it, and puts it back on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def call(self, function: TorchFunction, /, *args: torch.Tensor, **kwargs: object) -> object:
        if writes_to_a_weight(function, args) and args[0].data_ptr() not in self._originals:
            self._originals[args[0].data_ptr()] = (args[0].data, args[0].data.clone())
        return function(*args, **kwargs)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for weight, original in self._originals.values():
            weight.copy_(original)


@contextmanager
def keeping_state(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to a model's attributes, submodules, hooks, buffers, configs and weights.

    BigBird swaps its attention modules on a short input, dynamic RoPE rewrites its buffers, RWKV rescales its
    weights, and classifiers write `problem_type` to the config.
    """
    with _keeping(modules_of(model), configs_of(model)), _UndoingWrites():
        yield


@contextmanager
def _keeping(modules: Sequence[nn.Module], configs: Sequence[object]) -> Iterator[None]:
    tables = [*map(vars, configs), *(table for module in modules for table in tables_of(module))]
    saved = [(table, dict(table)) for table in tables]
    with _keeping_buffers(modules):
        try:
            yield
        finally:
            for table, before in saved:
                _put_back(table, before)


def _put_back(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Touch only what has changed, since another thread may be reading the table."""
    for key in table.keys() - before.keys():
        del table[key]
    table.update(before)


@contextmanager
def keeping_hooks(model: nn.Module) -> Iterator[None]:
    """Take off the hooks that Transformers sets the first time that it is asked for hidden states."""
    tables = [(hooks, set(hooks)) for module in modules_of(model) for hooks in tables_of(module)[-2:]]
    without_them = [vars(module) for module in modules_of(model) if CAPTURING_HOOKS_FLAG not in vars(module)]
    try:
        yield
    finally:
        for attributes in without_them:
            attributes.pop(CAPTURING_HOOKS_FLAG, None)
        for hooks, before in tables:
            for number in [number for number in hooks.keys() - before if library_of(hooks[number]) == "transformers"]:
                del hooks[number]


def keeping_buffers(model: nn.Module) -> AbstractContextManager[None]:
    return _keeping_buffers(modules_of(model))


@contextmanager
def _keeping_buffers(modules: Sequence[nn.Module]) -> Iterator[None]:
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if not buffer.is_meta and buffer.numel() <= _LARGEST_COPIED_BUFFER
    ]
    try:
        yield
    finally:
        for module, name, buffer, before_values in buffers:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if not torch.equal(buffer, before_values):
                buffer.data = before_values


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """For a checkpointed layer, an activated LoRA sets hooks that only a backward pass would take off."""
    with ExitStack() as stack:
        for module in modules_of(model):
            if vars(module).get("gradient_checkpointing") is True:
                stack.enter_context(patch(module, gradient_checkpointing=False))
        yield


@contextmanager
def as_if_fresh(model: nn.Module) -> Iterator[None]:
    """The model forgets the lengths that it has seen, and keeps nothing of the passes that follow."""
    with keeping_state(model), forgetting_lengths(model):
        yield


@contextmanager
def forgetting_lengths(model: nn.Module) -> Iterator[None]:
    """Do `as_if_fresh` for just the modules that remember a length. Other modules keep what they learn."""
    with _keeping(modules := list(filter(remembers_lengths, modules_of(model))), configs_of(model)):
        for module in modules:
            forget_long_inputs(module)
        yield


@contextmanager
def without_carried_state(model: nn.Module) -> Iterator[None]:
    """Keep a sequence's state from outliving it, in a model that holds that in its modules in place of a cache.

    Each module that is given another tensor meanwhile is put back whole, so that its tables and flags still agree.
    """
    saved = {module: [dict(table) for table in tables_of(module)[:3]] for module in modules_of(model)}
    try:
        for module in saved:
            forget_last_sequence(module)
        yield
    finally:
        for module, before in saved.items():
            old, new = before[0], vars(module)
            changes = ((old.get(name), value) for name, value in new.items() if value is not old.get(name))
            if any(isinstance(value, torch.Tensor) for pair in changes for value in pair):
                for table, entries in zip(tables_of(module), before, strict=False):
                    _put_back(table, entries)
