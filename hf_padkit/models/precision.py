"""Runs any model in full float32, so that a small leak stands clear of rounding."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hf_padkit.compat.accelerate_internals import autocast_inside, forward_without_autocast
from hf_padkit.models.introspection import device_of, modules_of, weights_of
from hf_padkit.models.patching import Interceptor, TorchFunction, patch_method, with_values
from hf_padkit.models.restoring import writes_to_a_weight
from hf_padkit.models.running_pass import read_once

HALF_DTYPES = (torch.float16, torch.bfloat16)
_COARSE_FLOAT32 = {"tf32": torch.float16, "bf16": torch.bfloat16}
_READS_METADATA = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point", "data_ptr"}
_READS_A_PART = {"embedding", "__getitem__"}
_PRODUCTS = {
    "linear",
    "matmul",
    "__matmul__",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "scaled_dot_product_attention",
}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_WEIGHTS_AT_A_TIME = 1 << 24


class _Widening(Interceptor):
    """Casts each operand as it is used, so that no float32 copy of the whole model is ever held."""

    def call(self, function: TorchFunction, /, *args: object, **kwargs: object) -> object:
        name = getattr(function, "__name__", "")
        if name in _READS_METADATA or writes_to_a_weight(function, args):
            return function(*args, **kwargs)
        if name in _READS_A_PART:
            return _widen(function(*args, **kwargs))
        return _widen(function(*map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()}))


def _widen(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_widen, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


class _InFloat64(Interceptor):
    """Keeps these functions from TF32 and its kin, whose switches would change every other thread's results."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names

    def call(self, function: TorchFunction, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__name__", "") not in self._names:
            return function(*args, **kwargs)
        if function is nn.functional.linear and not kwargs and args[1].numel() > _WEIGHTS_AT_A_TIME:
            states, *weights = (value for value in args if value is not None)
            parts = zip(*(weight.split(_WEIGHTS_AT_A_TIME // states.shape[-1]) for weight in weights), strict=True)
            return torch.cat([self.call(function, states, *part) for part in parts], -1)
        if any(getattr(value, "dtype", None) == torch.float64 for value in args):
            return function(*args, **kwargs)
        args, kwargs = with_values(args, kwargs, _cast(torch.float32, torch.float64))
        return _cast(torch.float64, torch.float32)(function(*args, **kwargs))


def _cast(source: torch.dtype, target: torch.dtype) -> Callable[[Any], object]:
    return lambda value: value.to(target) if isinstance(value, torch.Tensor) and value.dtype == source else value


@read_once
def is_half(model: nn.Module) -> bool:
    return not {weight.dtype for weight in weights_of(model)}.isdisjoint(HALF_DTYPES)


def computes_in(model: nn.Module) -> torch.dtype | None:
    """The half precision to which quantised layers cast their inputs, whatever the other weights have."""
    dtypes = (vars(module).get("compute_dtype") for module in modules_of(model))
    return next((dtype for dtype in dtypes if dtype in HALF_DTYPES), None)


def without_accelerates_autocast(model: nn.Module) -> AbstractContextManager[None]:
    """Run this thread's passes past the autocast in `forward`, which stays on for good if it is entered twice."""

    def without_autocast(module: nn.Module, _: object, /, *args: object, **kwargs: object) -> object:
        return plain_forwards[module](*args, **kwargs)

    plain_forwards = {module: plain for module in modules_of(model) if (plain := forward_without_autocast(module))}
    return patch_method(plain_forwards, without_autocast)


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Run this thread's passes without autocast, half precision or TF32."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device_of(model).type, enabled=False))
        stack.enter_context(without_accelerates_autocast(model))
        if coarse := {name for names, _ in _coarse_float32_kernels(model) for name in names}:
            stack.enter_context(_InFloat64(coarse))
        if is_half(model):
            stack.enter_context(_Widening())
        yield


def _coarse_float32_kernels(model: nn.Module) -> list[tuple[set[str], torch.dtype]]:
    """Return the functions that torch may compute in less than float32, each with a dtype of as many digits."""
    backends: Any = torch.backends
    on_gpu = device_of(model).type == "cuda"
    kernels = [(_PRODUCTS, backends.cuda.matmul if on_gpu else backends.mkldnn.matmul)]
    if any(isinstance(part, nn.Conv1d | nn.Conv2d) and part.groups == 1 for part in modules_of(model)):
        kernels.append((_CONVOLUTIONS, backends.cudnn.conv if on_gpu else backends.mkldnn.conv))
    precisions = ((names, kernel.fp32_precision) for names, kernel in kernels)
    return [(names, _COARSE_FLOAT32[precision]) for names, precision in precisions if precision in _COARSE_FLOAT32]


def rounding_of(model: nn.Module, autocast: torch.dtype | None) -> float:
    """Gives the rounding unit of the coarsest precision in which the model computes."""
    dtypes = {autocast, computes_in(model), *(weight.dtype for weight in weights_of(model))}
    return max(torch.finfo(dtype).eps for dtype in (torch.float32, *(one for one in HALF_DTYPES if one in dtypes)))


def rounding_as_it_runs(model: nn.Module, autocast: torch.dtype | None) -> float:
    """This is `rounding_of`, with the autocast that accelerate puts inside `forward`, and with TF32."""
    autocast = autocast or next(filter(None, map(autocast_inside, modules_of(model))), None)
    return max([rounding_of(model, autocast), *(torch.finfo(dtype).eps for _, dtype in _coarse_float32_kernels(model))])
