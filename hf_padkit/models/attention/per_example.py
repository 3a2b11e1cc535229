"""Attention in a flat row with one call for each example, which a CPU runs fastest and `bitwise` needs."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import torch

from hf_padkit.models.attention.kernels import Attention
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.windows import CAUSAL, FULL, Window, attend_in_window

# An example that is longer gets no square mask.
_LONGEST_WITH_A_MASK = 256


@dataclass(frozen=True)
class Block:
    """Neighbouring examples of one length, which share one call of SDPA."""

    start: int
    count: int
    length: int
    rule: Window | torch.Tensor = FULL


def attend_per_example(
    attention: Attention,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: Pattern,
    dense_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes `[1, heads, tokens, size]` and returns `[1, tokens, heads, size]`."""
    blocks = pattern.plan(_blocks_of) if dense_mask is None else _blocks_cut_from(dense_mask, pattern)
    # One split, not a slice per block: the backward pass of each slice would fill a tensor as long as the row.
    sizes = [block.count * block.length for block in blocks]
    pieces = zip(*(states.squeeze(0).transpose(0, 1).split(sizes) for states in (query, key, value)), strict=True)
    outputs = []
    for block, states in zip(blocks, pieces, strict=True):
        q, k, v = (part.unflatten(0, (block.count, block.length)).transpose(1, 2) for part in states)
        if isinstance(block.rule, Window):
            outputs.append(attend_in_window(attention, q, k, v, block.rule).flatten(0, 1))
        else:
            outputs.append(attention(q, k, v, block.rule, False).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()).unsqueeze(0)


def _equal_neighbours(pattern: Pattern) -> list[Block]:
    blocks, start = [], 0
    for length, run in groupby(pattern.layout.lengths.tolist()):
        blocks.append(Block(start, len(list(run)), length))
        start += blocks[-1].count * length
    return blocks


def _blocks_of(pattern: Pattern) -> list[Block]:
    return [replace(block, rule=_rule_of(block, pattern)) for block in _equal_neighbours(pattern)]


def _rule_of(block: Block, pattern: Pattern) -> Window | torch.Tensor:
    """An example must take the same kernel whatever its neighbours are, or its last bits would depend on them."""
    if block.length == 1:
        return CAUSAL
    window = pattern.window and pattern.window.within(block.length)
    if window and (window in (CAUSAL, FULL) or block.length > _LONGEST_WITH_A_MASK):
        return window
    columns = torch.arange(block.start, block.start + block.count * block.length, device=pattern.device)
    columns = columns.view(block.count, 1, block.length)
    mask = pattern.sees(columns[..., None], columns[..., None, :])
    if not window and (mask == torch.ones_like(mask).tril()).all():
        return CAUSAL
    return FULL if not window and mask.all() else mask


def _blocks_cut_from(mask: torch.Tensor, pattern: Pattern) -> list[Block]:
    whole = mask[0].expand(-1, pattern.layout.width, -1)
    blocks = []
    for block in _equal_neighbours(pattern):
        edges = range(block.start, block.start + block.count * block.length + 1, block.length)
        blocks.append(replace(block, rule=torch.stack([whole[:, a:b, a:b] for a, b in pairwise(edges)])))
    return blocks
