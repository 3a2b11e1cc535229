"""Puts a function of `unpad` in the place of a method, so that copies and pickles do not keep it."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import itemgetter

from torch import nn

from hf_padkit.compat.torch_internals import pausing_the_compiler, with_the_compiler
from hf_padkit.layout.record import Batch
from hf_padkit.models.running_pass import running_pass, running_with

Handler = Callable[[Callable[..., object], Batch], object]
"""It is given the object's own method, and the call's arguments by name."""


class PatchedMethod:
    """It is set as an attribute, since some libraries call `forward` itself, past any hook."""

    def __init__(self, module: object, handler: Handler, name: str = "forward") -> None:
        self.module, self.handler, self.name, self.active = module, handler, name, True
        self.replaced_by_unpad = vars(module).get(name)
        self.__wrapped__: Callable[..., object] = getattr(module, name)  # which gives it that signature
        self.positional = list(inspect.signature(self.__wrapped__).parameters)
        vars(module)[name] = self

    def __call__(self, *arguments: object, **options: object) -> object:
        return _call(self, arguments, options)

    def remove(self) -> None:
        """Where accelerate has wrapped it since, it stays in place and lets every call through."""
        attributes = vars(self.module)
        if attributes.get(self.name) is self and self.active:
            del attributes[self.name]
            attributes.update({self.name: self.replaced_by_unpad} if self.replaced_by_unpad else {})
        self.active = False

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


@pausing_the_compiler
def _call(compiler: object, patch: PatchedMethod, arguments: tuple[object, ...], options: Batch) -> object:
    """A compiler cannot trace the planning, which reads the mask. It gets the module's own `forward` alone."""
    if not patch.active or running_pass().bypasses_unpad:
        return with_the_compiler(compiler, patch.__wrapped__, *arguments, **options)
    call: Batch = dict(zip(patch.positional, arguments, strict=False)) | options

    def forward(**given: object) -> object:
        """A call that is unchanged goes on as it came, also to a `forward` that takes `*args`."""
        unchanged = given.keys() == call.keys() and all(given[name] is call[name] for name in call)
        run = partial(with_the_compiler, compiler if running_pass().in_compiled_code else None, patch.__wrapped__)
        return run(*arguments, **options) if unchanged else run(**given)

    with nullcontext() if compiler is None else running_with(in_compiled_code=True):
        return patch.handler(forward, dict(call))
