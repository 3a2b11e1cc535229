"""Runs any model in full float32, so that a small leak stands clear of rounding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hf_padkit.models.anatomy import device_of
from hf_padkit.models.restoring import overriding, writes_to_a_weight

HALF_DTYPES = (torch.float16, torch.bfloat16)
_READS_METADATA = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point", "data_ptr"}
_READS_A_PART = {"embedding", "__getitem__"}


class _Widening(TorchFunctionMode):
    """Casts each operand as it is used, so that no float32 copy of the whole model is ever held."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS_METADATA or writes_to_a_weight(name, args):
            return func(*args, **kwargs)
        if name in _READS_A_PART:
            return _widen(func(*args, **kwargs))
        return _widen(func(*_widen(args), **{key: _widen(value) for key, value in kwargs.items()}))


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


def is_half(model: nn.Module) -> bool:
    return any(weight.dtype in HALF_DTYPES for weight in model.parameters())


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device_of(model).type, enabled=False))
        for module in model.modules():
            if "_original_forward" in vars(module):  # accelerate has wrapped the module in autocast
                stack.enter_context(overriding(module, forward=module._original_forward))
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            if backend.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        if is_half(model):
            stack.enter_context(_Widening())
        yield
