"""The one way to change a model for a while: its attributes, its methods, and both again when a layer is recomputed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from threading import RLock
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hf_padkit.compat.transformers_internals import CHECKPOINT_FUNCTIONS
from hf_padkit.models.introspection import modules_of
from hf_padkit.models.running_pass import running_pass, running_with

TorchFunction = Callable[..., object]
Handler = Callable[..., Any]
"""A function of the patched object, the method that it replaces, and the call's arguments."""
Settings = Callable[[nn.Module | None], AbstractContextManager[object]]
"""A function of the module that is recomputed, or of None for the whole pass."""

_ABSENT = object()
_lock = RLock()
_values: dict[tuple[int, str], list[object]] = {}
"""For each patched attribute of an object, its own value and then that of every patch in force."""


@contextmanager
def patch(target: object, /, **attributes: object) -> Iterator[None]:
    """Set attributes on one object. Patches may overlap on several threads, and the last to end puts them back."""
    for name, value in attributes.items():
        _push(target, name, value)
    try:
        yield
    finally:
        for name, value in attributes.items():
            _pop(target, name, value)


@contextmanager
def patch_method(targets: Iterable[object], handler: Handler, name: str = "forward") -> Iterator[None]:
    """Send this thread's calls of a method to `handler`. Calls from other threads go through unchanged."""
    with _lock:
        switches = [_Switch.on(target, name) for target in targets]
        for switch in switches:
            _push(switch.target, name, switch)
    before = running_pass().handlers
    added = {switch: (*own, handler) for switch in switches if handler not in (own := before.get(switch, ()))}
    try:
        with running_with(handlers={**before, **added}):
            yield
    finally:
        for switch in switches:
            _pop(switch.target, name, switch)


def as_this_thread_calls(target: object, name: str) -> Callable[..., Any]:
    """Return a method with the handlers that it has now, and none that are added later."""
    return _Switch.on(target, name).with_handlers()


def unpatched(target: object, name: str) -> Any:
    """Return the attribute that this very object has apart from any patch, or None."""
    values = _values.get((id(target), name))
    value = values[0] if values else vars(target).get(name)
    return None if value is _ABSENT else value


def _push(target: object, name: str, value: object) -> None:
    with _lock:
        _values.setdefault((id(target), name), [vars(target).get(name, _ABSENT)]).append(value)
        vars(target)[name] = value


def _pop(target: object, name: str, value: object) -> None:
    with _lock:
        values = _values[id(target), name]
        del values[next(place for place in range(len(values) - 1, 0, -1) if values[place] is value)]
        if len(values) == 1:
            del _values[id(target), name]
        if values[-1] is _ABSENT:
            vars(target).pop(name, None)
        else:
            vars(target)[name] = values[-1]


class _Switch:
    """A patched method, which looks up the calling thread's handlers."""

    def __init__(self, target: object, name: str) -> None:
        self.target = target
        self.__wrapped__: Callable[..., Any] = getattr(target, name)  # which gives it that signature

    @classmethod
    def on(cls, target: object, name: str) -> "_Switch":
        return method if isinstance(method := vars(target).get(name), cls) else cls(target, name)

    def with_handlers(self) -> Callable[..., Any]:
        method = self.__wrapped__
        for handler in running_pass().handlers.get(self, ()):
            method = partial(handler, self.target, method)
        return method

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.with_handlers()(*args, **kwargs)


class Interceptor(TorchFunctionMode):
    """While it is entered, every torch function that this thread calls goes through `call`."""

    call: Callable[..., object]

    def __torch_function__(self, func: TorchFunction, types: object, args: Any = (), kwargs: Any = None) -> object:
        return self.call(func, *args, **(kwargs or {}))


def with_values(arguments: tuple[Any, ...], options: Mapping[str, Any], change: Callable[[Any], Any]) -> Any:
    """Return a call's arguments and options, with `change` applied to each and to the items of lists among them."""

    def changed(value: object) -> object:
        return type(value)(map(changed, value)) if type(value) is list or type(value) is tuple else change(value)

    return changed(arguments), {name: changed(value) for name, value in options.items()}


@contextmanager
def also_when_recomputed(model: nn.Module, settings: Settings) -> Iterator[None]:
    """Enter `settings` now, and again for each layer that is recomputed under activation checkpointing.

    That may happen after the call has returned, after other passes, and on another thread.
    """
    with settings(None), ExitStack() as stack:
        for module in modules_of(model) if torch.is_grad_enabled() else ():
            for name in vars(module).keys() & CHECKPOINT_FUNCTIONS:
                checkpoint = partial(_checkpoint_with, partial(settings, module), vars(module)[name])
                stack.enter_context(patch(module, **{name: checkpoint}))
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
