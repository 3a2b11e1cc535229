"""Puts a handler of `unpad` in the place of a method: until it is removed, or for the length of a trial."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import itemgetter
from weakref import WeakSet

from torch import nn

from hf_padkit.compat.accelerate_internals import DISPATCHED_FORWARD, FORWARD_WITHOUT_AUTOCAST
from hf_padkit.compat.torch_internals import pausing_the_compiler, with_the_compiler
from hf_padkit.layout.record import Batch
from hf_padkit.models.patching import patch_method, unpatched
from hf_padkit.models.running_pass import running_pass, running_with

Forward = Callable[..., object]
Handler = Callable[[Forward, Batch], object]
"""A function of the object's own method, and of the call's arguments by name."""


def patch_for_now(module: nn.Module, handler: Handler) -> AbstractContextManager[None]:
    """Send this thread's calls of `forward` to the handler."""
    names = list(inspect.signature(module.forward).parameters)

    def call(_: nn.Module, forward: Forward, /, *arguments: object, **options: object) -> object:
        return _call(handler, forward, names, arguments, options)

    return patch_method([module], call)


class LastingPatch:
    """A method that stays in place until it is removed, and that copies and pickles do not keep.

    It becomes the object's own attribute, which other libraries may wrap in turn, and which `patch` leaves as it is.
    A hook would not do, since some libraries call `forward` itself.
    """

    def __init__(self, module: object, handler: Handler, name: str = "forward", attribute: str = "") -> None:
        self.module, self.handler, self.name, self.active = module, handler, name, True
        attribute = attribute or name
        self.replaced_by_unpad = unpatched(module, attribute)
        self.__wrapped__: Forward = getattr(module, attribute)  # which gives it that signature
        self.positional = list(inspect.signature(self.__wrapped__).parameters)
        vars(module)[attribute] = self
        _lasting_patches.add(self)

    def __call__(self, *arguments: object, **options: object) -> object:
        return _call(self, self.__wrapped__, self.positional, arguments, options)

    def remove(self) -> None:
        """Put back what was there. Where another library has wrapped the patch since, it lets every call through."""
        self.active = False
        attributes = vars(self.module)
        for name in (self.name, DISPATCHED_FORWARD, FORWARD_WITHOUT_AUTOCAST):
            while isinstance(patch := attributes.get(name), LastingPatch) and not patch.active:
                del attributes[name]
                if patch.replaced_by_unpad or name != self.name:
                    attributes[name] = patch.replaced_by_unpad or patch.__wrapped__

    @property
    def __func__(self) -> Callable[..., object]:
        """accelerate wraps and binds this for mixed precision, so a copy of the model then binds its own `forward`."""
        plain: Callable[..., object] = self.__wrapped__.__func__  # type: ignore[attr-defined]

        def forward(module: nn.Module, /, *arguments: object, **options: object) -> object:
            return self(*arguments, **options) if module is self.module else plain(module, *arguments, **options)

        # With `functools.wraps`, accelerate's unwrapping would strip the patch too.
        vars(forward)["__signature__"] = inspect.signature(plain)
        return forward

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle of the model gets its own plain `forward`."""
        if self.replaced_by_unpad:
            return itemgetter(0), ([self.replaced_by_unpad],)
        return getattr, (self.module, self.name)


class _Standby(LastingPatch):
    """Takes over when accelerate takes its autocast off again, which it does by looking for an equal `forward`."""

    __hash__ = LastingPatch.__hash__

    def __eq__(self, other: object) -> bool:
        return other is self or other in (self.__wrapped__, getattr(self.__wrapped__, "__func__", self.__wrapped__))


def lasting_patches(module: nn.Module, handler: Handler) -> list[LastingPatch]:
    """Patch `forward`, also where accelerate has wrapped it and may later put back what it found."""
    if DISPATCHED_FORWARD in vars(module):
        return [LastingPatch(module, handler, attribute=DISPATCHED_FORWARD)]
    has_autocast = FORWARD_WITHOUT_AUTOCAST in vars(module)
    standby = [_Standby(module, handler, attribute=FORWARD_WITHOUT_AUTOCAST)] if has_autocast else []
    return [LastingPatch(module, handler), *standby]


_lasting_patches: WeakSet[LastingPatch] = WeakSet()


def handlers_on(module: object, name: str = "forward") -> list[Handler]:
    """Return the handlers that receive the calls of this method, whoever has wrapped them since."""
    return [
        patch.handler for patch in _lasting_patches if patch.active and patch.module is module and patch.name == name
    ]


def beneath_unpad(method: Forward) -> Forward:
    while isinstance(method, LastingPatch):
        method = method.__wrapped__
    return method


@pausing_the_compiler
def _call(
    compiler: object,
    receiver: Handler | LastingPatch,
    method: Forward,
    positional: list[str],
    arguments: tuple[object, ...],
    options: Batch,
) -> object:
    """A compiler cannot trace the planning, which reads the mask. It gets the module's own `forward` alone."""
    handler: Handler | None = receiver
    if isinstance(receiver, LastingPatch):  # a trial has handlers of its own
        handler = receiver.handler if receiver.active and not running_pass().is_a_check else None
    if handler is None or running_pass().bypasses_unpad:
        return with_the_compiler(compiler, method, *arguments, **options)
    call: Batch = dict(zip(positional, arguments, strict=False)) | options

    def forward(*values: object, **given: object) -> object:
        """A call that is unchanged goes on as it came, also to a `forward` that takes `*args`."""
        unchanged = not values and given.keys() == call.keys() and all(given[name] is call[name] for name in call)
        run = partial(with_the_compiler, compiler if running_pass().in_compiled_code else None, method)
        return run(*arguments, **options) if unchanged else run(*values, **given)

    with nullcontext() if compiler is None else running_with(in_compiled_code=True):
        return handler(forward, dict(call))
