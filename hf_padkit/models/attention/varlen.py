"""One CUDA kernel for all examples of a flat row or all branches of a tree, trusted once it has agreed with SDPA."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from hf_padkit.compat.torch_internals import VARLEN_TAKES_GROUPED_HEADS
from hf_padkit.models.attention.kernels import dtype_of_attention
from hf_padkit.models.attention.pattern import Pattern, gathered, runs
from hf_padkit.models.precision import HALF_DTYPES
from hf_padkit.models.tolerance import Reference

# From torch 2.14 on, longer sequences may take cuDNN, of which a comparison on short ones says nothing.
_LONGEST_OF_THE_SHORT = 128

agreed_with_sdpa: dict[Hashable, bool] = {}


@dataclass(frozen=True)
class Boundaries:
    query_edges: torch.Tensor
    key_edges: torch.Tensor
    most_queries: int
    most_keys: int
    key_columns: torch.Tensor | None
    """In a tree, each branch's keys are gathered with its ancestors'. The kernel aligns them at their ends."""


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: Pattern,
    scaling: float | None,
    by_sdpa: Callable[[], torch.Tensor],
) -> torch.Tensor:
    """Attends by the variable-length kernel where it applies, and `by_sdpa` where it does not."""
    dtype = dtype_of_attention(query)
    if dtype not in HALF_DTYPES or (window := pattern.window) is None:
        return by_sdpa()
    bounds = pattern.plan(_boundaries_of, query.device)

    def as_tokens(states: torch.Tensor, columns: torch.Tensor | None = None) -> torch.Tensor:
        if columns is not None:
            return gathered(states, columns, dtype, shared=True)
        return states.squeeze(0).transpose(0, 1).to(dtype)

    def by_kernel() -> torch.Tensor:
        q = as_tokens(query[:, :, pattern.columns] if pattern.examples else query)
        k, v = as_tokens(key, bounds.key_columns), as_tokens(value, bounds.key_columns)
        options: dict[str, object] = {"scale": scaling, "window_size": tuple(window)}
        if (groups := q.shape[1] // k.shape[1]) > 1 and VARLEN_TAKES_GROUPED_HEADS:
            options["enable_gqa"] = True
        elif groups > 1:
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        sizes = bounds.query_edges, bounds.key_edges, bounds.most_queries, bounds.most_keys
        output = varlen_attn(q, k, v, *sizes, **options)  # type: ignore[arg-type]
        assert isinstance(output, torch.Tensor)
        return output.unsqueeze(0)

    heads = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
    # A comparison shows only the features that its own input uses.
    features = window, bounds.key_columns is not None, bounds.most_queries > _LONGEST_OF_THE_SHORT
    setting = (query.device, dtype, heads, scaling, features, bounds.most_queries == 1)
    if setting not in agreed_with_sdpa:
        agreed_with_sdpa[setting] = _agree(by_kernel, by_sdpa, dtype)
    return by_kernel() if agreed_with_sdpa[setting] else by_sdpa()


# Without gradients, so that a checkpointed layer saves the same tensors when it is run again.
@torch.no_grad()
def _agree(by_kernel: Callable[[], torch.Tensor], by_sdpa: Callable[[], torch.Tensor], dtype: torch.dtype) -> bool:
    try:
        output = by_kernel()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):  # this GPU or head size has no such kernel
        return False
    return Reference([by_sdpa()], torch.finfo(dtype).eps).agrees([output])


def _boundaries_of(pattern: Pattern, device: torch.device) -> Boundaries:
    spans = pattern.spans()
    edges = np.pad(np.cumsum([spans.queries, spans.keys], axis=1), ((0, 0), (1, 0))).astype(np.int32)
    query_edges, key_edges = (torch.as_tensor(row, device=device) for row in edges)
    most = int(spans.queries.max()), int(spans.keys.max())
    if pattern.examples is None and (spans.keys == spans.queries).all():
        return Boundaries(query_edges, query_edges, *most, None)
    columns = torch.as_tensor(pattern.layout.slots[runs(spans.first_key, spans.keys)], device=device)
    return Boundaries(query_edges, key_edges, *most, columns)
