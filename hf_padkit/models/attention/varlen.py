"""One CUDA kernel for all examples of a flat row, trusted once it has agreed with SDPA."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from itertools import accumulate

import torch
from torch.nn.attention.varlen import varlen_attn

from hf_padkit.models.attention.masks import Block
from hf_padkit.models.precision import HALF_DTYPES
from hf_padkit.models.tolerance import Reference

agreed_with_sdpa: dict[Hashable, bool] = {}


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    blocks: list[Block],
    lengths: tuple[int, ...],
    scaling: float | None,
    by_sdpa: Callable[[], torch.Tensor],
) -> torch.Tensor:
    """Attention for a flat row by the variable-length kernel where it applies, and `by_sdpa` where it does not."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    patterns = {block.causal for block in blocks if block.length > 1}
    if dtype not in HALF_DTYPES or len(patterns) != 1 or any(block.mask is not None for block in blocks):
        return by_sdpa()
    causal = patterns.pop()

    def by_kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (q, k, v))
        if (groups := q.shape[1] // k.shape[1]) > 1:  # torch 2.11 has no grouped heads here
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        edges, longest = _edges(lengths, q.device), max(lengths)
        window = (-1, 0) if causal else (-1, -1)
        output = varlen_attn(q, k, v, edges, edges, longest, longest, scale=scaling, window_size=window)
        assert isinstance(output, torch.Tensor)
        return output.unsqueeze(0)

    setting = (query.device, dtype, causal, query.shape[1], key.shape[1], query.shape[3], value.shape[3], scaling)
    if setting not in agreed_with_sdpa:
        # Without gradients, so that a checkpointed layer saves the same tensors when it is run again.
        with torch.no_grad():
            expected = Reference([by_sdpa()], torch.finfo(dtype).eps)
            try:
                agreed_with_sdpa[setting] = expected.agrees([by_kernel(query, key, value)])
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):  # this GPU or head size has no such kernel
                agreed_with_sdpa[setting] = False
    return by_kernel(query, key, value) if agreed_with_sdpa[setting] else by_sdpa()


@lru_cache(maxsize=4)
def _edges(lengths: tuple[int, ...], device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
