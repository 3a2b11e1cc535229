"""Picks the way in which one layer attends in a flat row or a prefix tree."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from hf_padkit.models.attention.kernels import Kernel
from hf_padkit.models.attention.length_groups import attend_in_length_groups
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.per_branch import attend_per_branch
from hf_padkit.models.attention.per_example import attend_per_example
from hf_padkit.models.attention.varlen import varlen_attention
from hf_padkit.models.running_pass import running_pass

# One call of attention gathers about this many keys for the branches of a tree.
_MOST_GATHERED_KEYS, _MOST_GATHERED_KEYS_ON_A_CPU = 1 << 17, 1 << 15


def attend_by_pattern(
    kernel: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: Pattern,
    dense_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend, on CUDA in a few calls. `dense_mask` is one that the model has made for a whole flat row."""
    note_route("in a tree" if pattern.is_a_tree else "per example")
    attention = kernel.for_this_layer()
    is_gathered = query.is_cuda and not running_pass().bitwise
    if not is_gathered and not pattern.is_a_tree:
        return attend_per_example(attention, query, key, value, pattern, dense_mask)

    def attend(part: Pattern, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if not is_gathered:
            return attend_per_branch(attention, query, key, value, part)
        by_sdpa = partial(attend_in_length_groups, attention, query, key, value, part, dense_mask)
        is_plain = kernel.is_sdpa and not kernel.dropout and dense_mask is None
        return varlen_attention(query, key, value, part, kernel.scaling, by_sdpa) if is_plain else by_sdpa()

    parts = pattern.plan(Pattern.parts, _MOST_GATHERED_KEYS if is_gathered else _MOST_GATHERED_KEYS_ON_A_CPU)
    if len(parts) == 1:
        return attend(parts[0], query, key, value)
    # All copies of the ancestors' keys would otherwise stay until the backward pass, and grow with the square.
    run = partial(checkpoint, attend, use_reentrant=False) if torch.is_grad_enabled() else attend
    return torch.cat([run(part, query, key, value) for part in parts], 1)


def note_route(route: str) -> None:
    if (routes := running_pass().attention_routes) is not None:
        routes.add(route)
