"""Picks the way in which one layer attends in a flat row or a prefix tree."""

from functools import partial

import torch

from hf_padkit.models.attention.kernels import Kernel
from hf_padkit.models.attention.length_groups import attend_in_length_groups
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.per_branch import attend_per_branch
from hf_padkit.models.attention.per_example import attend_per_example
from hf_padkit.models.attention.varlen import varlen_attention
from hf_padkit.models.running_pass import running_pass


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
    if not query.is_cuda or running_pass().bitwise:
        if pattern.is_a_tree:
            return attend_per_branch(attention, query, key, value, pattern)
        return attend_per_example(attention, query, key, value, pattern, dense_mask)
    outputs = []
    for part in pattern.parts:
        attend = partial(attend_in_length_groups, attention, query, key, value, part, dense_mask)
        if kernel.is_sdpa and not kernel.dropout and dense_mask is None:
            attend = partial(varlen_attention, query, key, value, part, kernel.scaling, attend)
        outputs.append(attend())
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def note_route(route: str) -> None:
    if (routes := running_pass().attention_routes) is not None:
        routes.add(route)
