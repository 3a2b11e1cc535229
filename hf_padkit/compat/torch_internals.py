"""What padkit needs of torch and has no public name for."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only
from torch.utils.data._utils import worker as _worker

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only"]

_Item = TypeVar("_Item")

VARLEN_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # from torch 2.12

_stance = ExitStack()
_stance_lock = threading.Lock()
_eager_users: set[object] = set()

_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
without_interceptors = torch._C.DisableTorchFunction


def tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts in which a module keeps its own attributes, submodules, buffers, weights and forward hooks."""
    hooks = module._forward_hooks, module._forward_pre_hooks
    return [vars(module), module._modules, module._buffers, module._parameters, *hooks]


def submodules_of(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` level by level, many times faster."""
    found, level = {model: None}, [model]
    while level:
        children = [child for table in map(vars, level) for child in table["_modules"].values() if child is not None]
        level = [child for child in dict.fromkeys(children) if child not in found]
        found.update(dict.fromkeys(level))
    return list(found)


def own_weights_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Return `parameters(recurse=False)` of each module, many times faster."""
    return [weight for table in map(vars, modules) for weight in table["_parameters"].values() if weight is not None]


def hooked_among(modules: Iterable[nn.Module], *, backward: bool = False) -> list[int]:
    """Return the places of the modules that have forward hooks, or with `backward` those that have backward ones."""
    tables = enumerate(map(vars, modules))
    if backward:
        return [place for place, table in tables if table["_backward_hooks"] or table["_backward_pre_hooks"]]
    return [place for place, table in tables if table["_forward_hooks"] or table["_forward_pre_hooks"]]


def hooks_of(module: nn.Module, *, backward: bool = False) -> dict[int, Callable[..., object]]:
    """A module's own forward hooks by their numbers, and with `backward` the backward ones too."""
    forward = {**module._forward_pre_hooks, **module._forward_hooks}
    return {**forward, **module._backward_pre_hooks, **module._backward_hooks} if backward else forward


def global_hooks() -> list[Callable[..., object]]:
    """Return the forward hooks that are registered for all modules."""
    return [*nn.modules.module._global_forward_pre_hooks.values(), *nn.modules.module._global_forward_hooks.values()]


def output_hooks_of(module: nn.Module | None) -> list[Callable[..., object]]:
    """Those of a module's own hooks that are shown its output."""
    return [] if module is None else list(module._forward_hooks.values())


@contextmanager
def without_gradient_hooks(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """`torch.autograd.grad` would call the hooks of `register_hook` too, as if its result were a whole gradient."""
    tables = [(hooks, dict(hooks)) for weight in weights if (hooks := weight._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in tables:
            hooks.update(before)


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` has wrapped in this one."""
    return module._modules.get("_orig_mod")


def any_is_compiled(modules: Iterable[nn.Module]) -> bool:
    """In any of the three ways: wrapped, in place, or by its `forward`."""
    return any(
        "_orig_mod" in table["_modules"]
        or table.get("_compiled_call_impl")
        or ("forward" in table and hasattr(table["forward"], "_torchdynamo_orig_callable"))
        for table in map(vars, modules)
    )


def writes_so_far(tensor: torch.Tensor) -> int | None:
    """How often a tensor was changed in place. None for one made in inference mode, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


def read_as_if_outside_a_worker(source: Iterable[_Item]) -> Iterator[_Item]:
    """While `source` runs, `get_worker_info()` gives None, so that it does not shard itself."""
    worker = _worker._worker_info
    _worker._worker_info = None
    try:
        for item in source:
            _worker._worker_info = worker
            yield item
            _worker._worker_info = None
    finally:
        _worker._worker_info = worker


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled code runs as written meanwhile, so that odd shapes do not use up its allowance of recompilations.

    The compiler's stance is global, so the last thread to leave restores it.
    """
    token = object()
    with _stance_lock:
        if not _eager_users and "torch._dynamo" in sys.modules:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users.add(token)
    try:
        yield
    finally:
        with _stance_lock:
            _eager_users.remove(token)
            if not _eager_users:
                _stance.close()


def pausing_the_compiler(function: Callable[..., _Item]) -> Callable[..., _Item]:
    """Makes `function` run as written, even when compiled code calls it.

    It gets one more first argument: None outside compiled code, and otherwise the compiler, for `with_the_compiler`.
    """

    def paused(*arguments: object, **options: object) -> _Item:
        compiler = _set_eval_frame(None)
        try:
            return function(compiler, *arguments, **options)
        finally:
            _set_eval_frame(compiler)

    skipped: Callable[..., _Item] = torch.compiler.disable(paused, recursive=False)
    return skipped


def with_the_compiler(compiler: Any, function: Callable[..., _Item], /, *arguments: object, **options: object) -> _Item:
    before = _set_eval_frame(compiler)
    try:
        return function(*arguments, **options)
    finally:
        _set_eval_frame(before)
