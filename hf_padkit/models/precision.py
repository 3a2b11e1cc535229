"""Runs any model in full float32, so that a small leak stands clear of rounding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hf_padkit.compat.accelerate_internals import forward_without_autocast
from hf_padkit.models.introspection import device_of
from hf_padkit.models.restoring import Interceptor, TorchFunction, overriding, writes_to_a_weight

HALF_DTYPES = (torch.float16, torch.bfloat16)
_COARSE_FLOAT32 = {"tf32": torch.float16, "bf16": torch.bfloat16}
_READS_METADATA = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point", "data_ptr"}
_READS_A_PART = {"embedding", "__getitem__"}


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


def is_half(model: nn.Module) -> bool:
    return any(weight.dtype in HALF_DTYPES for weight in model.parameters())


def computes_in(model: nn.Module) -> torch.dtype | None:
    """The half precision to which quantised layers cast their inputs, whatever the other weights have."""
    dtypes = (vars(module).get("compute_dtype") for module in model.modules())
    return next((dtype for dtype in dtypes if dtype in HALF_DTYPES), None)


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device_of(model).type, enabled=False))
        for module in model.modules():
            if forward := forward_without_autocast(module):
                stack.enter_context(overriding(module, forward=forward))
        stack.enter_context(_exact_float32_kernels(device_of(model).type))
        if is_half(model):
            stack.enter_context(_Widening())
        yield


@contextmanager
def _exact_float32_kernels(device_type: str) -> Iterator[None]:
    """Turns TF32 and its kin off for this device, and leaves torch's settings as they were, inherited ones too."""
    backends: Any = torch.backends
    on_gpu = device_type == "cuda"
    family = backends.cudnn if on_gpu else backends.mkldnn
    with ExitStack() as stack:
        if on_gpu:
            # cuDNN's own precision has a default that cannot be set again, and its old and new switches must agree.
            stack.callback(setattr, backends.cudnn, "enabled", backends.cudnn.enabled)
            backends.cudnn.enabled = False
        for operation in [backends.cuda.matmul] if on_gpu else [family.matmul, family.conv]:
            if operation.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, operation, "fp32_precision", _own_precision(operation, [backends, family]))
                operation.fp32_precision = "ieee"
        yield


def _own_precision(operation: Any, parents: list[Any]) -> str:
    """torch reports an inherited precision like one that was set, so the parents' are cleared while it is read."""
    with ExitStack() as stack:
        for parent in parents:
            if parent.fp32_precision != "none":
                stack.callback(setattr, parent, "fp32_precision", parent.fp32_precision)
                parent.fp32_precision = "none"
        return str(operation.fp32_precision)


def rounding_of(model: nn.Module, autocast: torch.dtype | None) -> float:
    """Gives the rounding unit of the coarsest precision in which the model computes."""
    dtypes = {autocast, computes_in(model), *(weight.dtype for weight in model.parameters())}
    return max(torch.finfo(dtype).eps for dtype in (torch.float32, *(one for one in HALF_DTYPES if one in dtypes)))


def rounding_as_it_runs(model: nn.Module, autocast: torch.dtype | None) -> float:
    """This is `rounding_of`, with the autocast that accelerate puts inside `forward`, and with TF32."""
    if autocast is None and any(map(forward_without_autocast, model.modules())):
        autocast = torch.bfloat16
    backends: Any = torch.backends
    precisions = [backends.mkldnn.matmul.fp32_precision]
    if device_of(model).type == "cuda":
        convolves = any(isinstance(part, nn.Conv1d | nn.Conv2d) and part.groups == 1 for part in model.modules())
        precisions = [backends.cuda.matmul.fp32_precision, convolves and backends.cudnn.conv.fp32_precision]
    # TF32 has as many digits as float16.
    coarse = [torch.finfo(dtype).eps for name, dtype in _COARSE_FLOAT32.items() if name in precisions]
    return max([rounding_of(model, autocast), *coarse])
