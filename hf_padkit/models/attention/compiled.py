"""Attention for a compiled model. It is one operator whose boundaries are tensors, so one graph serves all lengths.

There is no mask. As for flash attention, the layer's own arguments say whether it is causal and how wide its window is.
Where `cu_seq_lens_k` counts more tokens for an example than `cu_seq_lens_q`, those are its ancestors in a prefix tree.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

from hf_padkit.compat.torch_internals import writes_so_far
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Layout
from hf_padkit.models.attention.dispatch import attend_by_pattern
from hf_padkit.models.attention.kernels import Kernel, dtype_of_attention
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.windows import Window, window_in

COMPILED_NAME = "padkit_compiled"
"""Only padkit's own passes switch this on, and only for a model that has passed its trial."""

_patterns_by_edges = WeakIdKeyDictionary()
_NO_MODULE = nn.Identity()


def attend_without_a_mask(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    query_edges, key_edges = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if attention_mask is not None or query_edges is None or key_edges is None:
        raise PadkitError("Its attention is given a mask, or is not given the boundaries of the examples.")
    window, dtype = window_in(module, options), dtype_of_attention(query)
    states = query.to(dtype), key.to(dtype), value.to(dtype)
    if not torch.compiler.is_compiling():
        return _attend(*states, query_edges, key_edges, window, scaling, dropout), None
    # The graph draws the seed, so that the backward pass and a recomputed layer drop the same weights.
    seed = torch.randint(1 << 62, (), device="cpu") if dropout else None
    return _attention(*states, query_edges, key_edges, seed, window.left, window.right, scaling, dropout), None


def _no_mask(**arguments: Any) -> None:
    if arguments.get("use_vmap"):
        raise PadkitError("Its mask has a pattern of its own, which a compiled flat row cannot follow.")


AttentionInterface.register(COMPILED_NAME, attend_without_a_mask)
AttentionMaskInterface.register(COMPILED_NAME, _no_mask)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_edges: Tensor,
    key_edges: Tensor,
    window: Window,
    scaling: float | None,
    dropout: float,
) -> Tensor:
    # Reading from a GPU waits for it, so the layers share one reading.
    patterns, state = _patterns_by_edges.setdefault(key_edges, {}), (window, writes_so_far(key_edges))
    if state not in patterns:
        sizes = np.diff(torch.stack([query_edges, key_edges]).cpu().numpy().astype(np.int64))
        own, lengths = sizes[:, sizes[0] > 0]
        layout = Layout.of("flat", lengths) if (own == lengths).all() else Layout.tree(lengths, lengths - own)
        patterns[state] = Pattern(layout, window, query.device)
    if (len(query), query.shape[2], key.shape[2]) != (1, *[patterns[state].layout.width] * 2):
        raise PadkitError("Its attention runs over other tokens than those of the flat row.")
    return attend_by_pattern(Kernel(_NO_MODULE, dropout, scaling, {}), query, key, value, patterns[state])


# Both operators read the boundaries on the host, which a CUDA graph could not replay.
@torch.library.custom_op("hf_padkit::attention", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_edges: Tensor,
    key_edges: Tensor,
    seed: Tensor | None,
    left: int,
    right: int,
    scaling: float | None,
    dropout: float,
) -> Tensor:
    with _repeatably(query.device, seed), torch.no_grad():
        return _attend(query, key, value, query_edges, key_edges, Window(left, right), scaling, dropout).contiguous()


@torch.library.custom_op("hf_padkit::attention_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_edges: Tensor,
    key_edges: Tensor,
    seed: Tensor | None,
    left: int,
    right: int,
    scaling: float | None,
    dropout: float,
) -> list[Tensor]:
    """Runs the attention again, since what its kernels save has shapes that the compiler cannot know."""
    with torch.inference_mode(False), torch.enable_grad(), _repeatably(query.device, seed):  # autograd is off in here
        q, k, v = (states.detach().requires_grad_() for states in (query, key, value))
        output = _attend(q, k, v, query_edges, key_edges, Window(left, right), scaling, dropout)
        return [one.transpose(1, 2).contiguous() for one in torch.autograd.grad(output, [q, k, v], gradient)]


@_attention.register_fake
def _shape_of_the_output(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


@_attention_backward.register_fake
def _shapes_of_the_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> list[Tensor]:
    return [states.new_empty(states.transpose(1, 2).shape) for states in (query, key, value)]


def _keep_the_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.numbers = inputs[6:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_states = _attention_backward(gradient, *ctx.saved_tensors, *ctx.numbers)
    return *(one.transpose(1, 2) for one in of_states), *[None] * 7


_attention.register_autograd(_gradients, setup_context=_keep_the_inputs)


@contextmanager
def _repeatably(device: torch.device, seed: Tensor | None) -> Iterator[None]:
    """Makes the result depend on the operator's arguments alone, and not on an autocast or the random state."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if seed is not None:
            generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(int(seed))
        yield
