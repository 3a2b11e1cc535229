"""Attention on a GPU without the variable-length kernel: one padded call for each of a few groups of like lengths."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import torch

from hf_padkit.models.attention.kernels import Attention, dtype_of_attention
from hf_padkit.models.attention.pattern import Pattern, Spans, gathered
from hf_padkit.models.attention.windows import CAUSAL, FULL, UNLIMITED, additive
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.padded_groups import padded_groups

# A mask has at most this many rows, or as many as the window is wide, so its size is linear in the length.
_MOST_MASKED_QUERIES = 512
# CUDA's kernel would copy a mask of any other width in every layer.
_MASK_ALIGNMENT = 8


@dataclass(frozen=True)
class Group:
    """The columns are `[spans, tokens]`. Padding repeats a span's last token, so it holds nothing of another's."""

    queries: torch.Tensor
    keys: torch.Tensor
    mask: torch.Tensor | None
    """It is None for plain causal attention."""


@dataclass(frozen=True)
class Groups:
    each: list[Group]
    queries: torch.Tensor
    keys: torch.Tensor
    way_back: torch.Tensor
    """For each column that attends, the place of its output among those of all groups."""


def attend_in_length_groups(
    attention: Attention,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: Pattern,
    dense_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes `[1, heads, tokens, size]` and returns `[1, tokens, heads, size]`."""
    dtype = dtype_of_attention(query)
    groups = pattern.plan(_groups_of, query.device, dtype)

    def padded(states: torch.Tensor, columns: torch.Tensor, shapes: list[torch.Size]) -> list[torch.Tensor]:
        tokens = gathered(states, columns, dtype, shared=pattern.is_a_tree and columns is groups.keys)
        parts = tokens.split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    queries = padded(query, groups.queries, [group.queries.shape for group in groups.each])
    keys, values = (padded(one, groups.keys, [group.keys.shape for group in groups.each]) for one in (key, value))
    outputs = []
    with _without_cudnn():
        for group, q, k, v in zip(groups.each, queries, keys, values, strict=True):
            mask = group.mask if dense_mask is None else _cut_from(dense_mask, group)
            outputs.append(attention(q, k, v, mask, mask is None).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups.way_back).unsqueeze(0)


def _groups_of(pattern: Pattern, device: torch.device, dtype: torch.dtype) -> Groups:
    window, slots = pattern.window, pattern.layout.slots
    is_limited = window is not None and window.left != UNLIMITED
    spans = pattern.spans(max(_MOST_MASKED_QUERIES, *window) if window and is_limited else None)
    # A long branch gets its ancestors' queries too. Its attention is then plain causal, and needs no mask.
    widened = np.where((window == CAUSAL) & (spans.queries > _MOST_MASKED_QUERIES), spans.keys - spans.queries, 0)
    computed = replace(spans, first_query=spans.first_query - widened, queries=spans.queries + widened)
    is_plain = (window == CAUSAL) & (computed.queries == computed.keys)
    each, way_back, used = [], np.empty(pattern.layout.width, dtype=np.int64), 0
    for members in padded_groups(computed.queries, computed.keys, is_plain):
        group = _group_of(pattern, computed[members], device, dtype, is_plain=bool(is_plain[members[0]]))
        places = np.arange(group.queries.shape[1])
        is_own = (places >= widened[members, None]) & (places < computed.queries[members, None])
        way_back[slots[(computed.first_query[members, None] + places)[is_own]]] = used + np.flatnonzero(is_own)
        each.append(group)
        used += is_own.size
    queries, keys = torch.cat([one.queries.flatten() for one in each]), torch.cat([one.keys.flatten() for one in each])
    return Groups(each, queries, keys, torch.as_tensor(way_back[pattern.columns], device=device))


def _group_of(pattern: Pattern, spans: Spans, device: torch.device, dtype: torch.dtype, *, is_plain: bool) -> Group:
    def upload(values: npt.ArrayLike) -> torch.Tensor:
        return torch.as_tensor(values, device=device)

    def padded(first: Ints, sizes: Ints, multiple: int = 1) -> Ints:
        return first[:, None] + np.minimum(np.arange(-(-sizes.max() // multiple) * multiple), sizes[:, None] - 1)

    query_tokens = padded(spans.first_query, spans.queries)
    queries = upload(pattern.layout.slots[query_tokens])
    if is_plain:
        return Group(queries, queries, None)
    key_tokens = padded(spans.first_key, spans.keys, _MASK_ALIGNMENT)
    keys = upload(pattern.layout.slots[key_tokens])
    seen = upload(np.arange(keys.shape[1]) < spans.keys[:, None])[:, None]
    if pattern.window is None:
        seen = seen & pattern.sees(queries.to(pattern.device)[..., None], keys.to(pattern.device)[:, None]).to(device)
    elif pattern.window != FULL:
        seen = seen & pattern.window.sees(upload(query_tokens)[..., None], upload(key_tokens)[:, None])
    return Group(queries, keys, additive(seen[:, None], dtype))


def _cut_from(dense_mask: torch.Tensor, group: Group) -> torch.Tensor:
    """The group's own mask hides only its padding here."""
    assert group.mask is not None
    whole = dense_mask[0].to(group.mask.device).expand(-1, dense_mask.shape[-1], -1)
    cut = whole[:, group.queries[..., None], group.keys[:, None]].transpose(0, 1)
    return group.mask + (additive(cut, group.mask.dtype) if cut.dtype == torch.bool else cut.to(group.mask.dtype))


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's attention builds a plan for each new shape, and these shapes change with every pass."""
    backends = torch.backends.cuda
    # A thread that finds it switched off leaves the switch alone, so it ends as it began in any order.
    switches = backends.cudnn_sdp_enabled() and backends.mem_efficient_sdp_enabled() and backends.math_sdp_enabled()
    if switches:
        backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if switches:
            backends.enable_cudnn_sdp(True)
