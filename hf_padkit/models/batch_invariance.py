"""Makes the bits of a token's result independent of how many other tokens a pass holds.

Libraries choose a kernel, and so an order of rounding, by the shape of the whole tensor. Here a product with weights
runs only at numbers of rows that were seen to round alike, a product between activations runs for each row apart, and
an element-wise function gets whole vectors, so that no element falls to its scalar remainder.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hf_padkit.models.patching import Interceptor, TorchFunction
from hf_padkit.models.running_pass import running_pass, running_with

_SIZES = (1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512)
_STANDARD_SIZE = 64
_WIDEST_VECTOR = 128
_ELEMENTS_PER_THREAD = 32768
_ELEMENT_WISE = {
    *("cos", "elu", "erf", "exp", "expm1", "gelu", "log", "log1p", "log_sigmoid", "mish", "pow", "__pow__"),
    *("reciprocal", "rsqrt", "selu", "sigmoid", "silu", "sin", "softplus", "sqrt", "tanh"),
}
_ACROSS_ROWS = {"scaled_dot_product_attention", "bmm", "baddbmm", "conv1d", "conv2d", "conv3d", "matmul", "__matmul__"}
_BATCH_DEPENDENT = re.compile("einsum|tensordot|grouped_mm|fft|conv_transpose")

_rounds_alike: dict[Hashable, dict[int, bool]] = {}


class BatchInvariantKernels(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.batch_dependent: set[str] = set()
        """The functions that were called although nothing can be done about their rounding."""

    def call(self, function: TorchFunction, /, *args: Any, **kwargs: Any) -> object:
        name = getattr(function, "__name__", "")
        if name == "linear" and not kwargs.keys() - {"bias"}:
            return _with_weights(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
        if name == "addmm" and not kwargs and args[0].ndim == 1:
            return _with_weights(args[1], args[2].T, args[0])
        if name in ("matmul", "__matmul__", "mm") and not kwargs and args[1].ndim == 2:
            return _with_weights(args[0], args[1].T, None)
        if name in _ELEMENT_WISE and args and _is_unary(args, kwargs):
            return _on_whole_vectors(lambda values: function(values, *args[1:], **kwargs), args[0])
        if name in _ACROSS_ROWS and args:
            return _row_by_row(function, args, kwargs, shared_weights=name.startswith("conv"))
        if _BATCH_DEPENDENT.search(name):
            self.batch_dependent.add(name)
        return function(*args, **kwargs)

    def why_bits_differ(self, gap: float) -> str | None:
        """`gap` is the largest difference between a batch and the single runs."""
        if gap > 0:
            return "its kernels round otherwise in a batch"
        return (
            f"it calls {min(self.batch_dependent)}, whose rounding may depend on the batch"
            if self.batch_dependent
            else None
        )


@contextmanager
def batch_invariant_kernels() -> Iterator[BatchInvariantKernels]:
    if (kernels := running_pass().bitwise) is not None:
        yield kernels
        return
    with BatchInvariantKernels() as kernels, running_with(bitwise=kernels):
        yield kernels


def _with_weights(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows, parts = values.reshape(-1, values.shape[-1]).contiguous(), list[torch.Tensor]()
    device = weight.device.type
    precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device), weight.dtype, weight.device
    key = weight.shape, weight.stride(), bias is None, precision, torch.get_num_threads()
    known = _rounds_alike.setdefault(key, {})

    def rounds_alike(size: int) -> bool:
        if size not in known:
            known[size] = _rounds_as_the_standard_size(size, weight, bias)
        return known[size]

    while len(rows) or not parts:
        # The smallest size that holds the rest, unless a smaller one and its remainder would waste much less.
        larger = [size for size in _SIZES if size >= len(rows)]
        smaller = [size for size in reversed(_SIZES) if size < len(rows)]
        splits = not larger or larger[0] - len(rows) > _STANDARD_SIZE // 2
        size = next(filter(rounds_alike, [*smaller, *larger] if splits else [*larger, *smaller]), 1)
        part, rows = rows[:size], rows[size:]
        padded = part if len(part) == size else nn.functional.pad(part, (0, 0, 0, size - len(part)))
        parts.append(nn.functional.linear(padded, weight, bias)[: len(part)])
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(*values.shape[:-1], len(weight))


@torch.no_grad()
def _rounds_as_the_standard_size(size: int, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """The terms of each sum cancel in pairs, so the result is its rounding alone, even in half precision."""
    (outputs, width), generator = weight.shape, torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, device="cpu")
    order = torch.randperm(width, generator=generator, device="cpu")
    one, other = order[: width // 2], order[width // 2 : width // 2 * 2]
    for _ in range(1 if outputs >= 32 else 8):
        terms = draw(65, width) * 2 ** (8 * torch.rand(65, width, generator=generator, device="cpu"))
        terms[:, other] = terms[:, one]
        terms[0, other] *= -1
        terms = terms.to(weight)
        made = torch.empty_like(weight).copy_(terms[1 + torch.arange(outputs, device=weight.device) % 64])
        shift = None if bias is None else (draw(outputs) / 64).to(bias)
        standard, results = (
            nn.functional.linear(terms[0].repeat(rows, 1), made, shift) for rows in (_STANDARD_SIZE, size)
        )
        if not ((standard == standard[0]).all() and (results == standard[0]).all()):
            return False
    return True


def _is_unary(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    others = (*args[1:], *kwargs.values())
    is_float = isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and args[0].is_cpu
    return is_float and not kwargs.get("inplace") and not any(isinstance(one, torch.Tensor) for one in others)


def _on_whole_vectors(function: Callable[[torch.Tensor], Any], values: torch.Tensor) -> torch.Tensor:
    """Each thread's share must be whole vectors too."""
    count, threads = values.numel(), torch.get_num_threads()
    busy = [min(threads, count // _ELEMENTS_PER_THREAD + more) for more in (1, 2)]
    missing = -count % (_WIDEST_VECTOR * math.lcm(threads, *busy))
    flat = values.contiguous().view(-1)
    result: torch.Tensor = function(nn.functional.pad(flat, (0, missing)) if missing else flat)
    return result[:count].view(values.shape)


def _row_by_row(function: TorchFunction, args: Any, kwargs: dict[str, Any], *, shared_weights: bool) -> object:
    rank = max(one.ndim for one in (*args[:1], *args[: 3 * (not shared_weights)]) if isinstance(one, torch.Tensor))

    def has_rows(value: object, place: int | str) -> bool:
        return isinstance(value, torch.Tensor) and value.ndim == rank > 2 and not (shared_weights and place != 0)

    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    parts: list[Any] = []
    for row in range(max((len(value) for place, value in given.items() if has_rows(value, place)), default=1)):
        # Copied, since a kernel may also go by the strides and by where the memory begins.
        own = {
            place: value[row % len(value)][None].clone(memory_format=torch.contiguous_format)
            if has_rows(value, place)
            else value
            for place, value in given.items()
        }
        parts.append(function(*(own[place] for place in range(len(args))), **{name: own[name] for name in kwargs}))
    return parts[0] if len(parts) == 1 else torch.cat(parts)
