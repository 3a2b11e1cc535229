"""Attention in a prefix tree with one call for each branch, which a CPU runs fastest. No mask spans the whole row."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from hf_padkit.models.attention.kernels import Attention
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.windows import CAUSAL, Window, attend_in_window

# Short branches share one call of SDPA up to this many tokens, which spares copying their ancestors for each.
_TOKENS_PER_CALL = 128


@dataclass(frozen=True)
class Branches:
    """The columns that neighbouring examples add to the tree, and the ancestors that they see before those."""

    size: int
    ancestors: torch.Tensor
    rule: Window | torch.Tensor


def attend_per_branch(
    attention: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: Pattern
) -> torch.Tensor:
    """Takes `[1, heads, tokens, size]` and returns `[1, tokens, heads, size]`."""
    branches = pattern.plan(_branches_of)
    sizes, counts = [one.size for one in branches], [len(one.ancestors) for one in branches]
    ancestors = torch.cat([one.ancestors for one in branches]).to(query.device)

    def with_ancestors(states: torch.Tensor) -> Iterator[torch.Tensor]:
        # One gather and one split: the backward pass of each would otherwise fill a tensor as long as the row.
        parts = zip(
            states.index_select(2, ancestors).split(counts, 2),
            states[:, :, pattern.columns].split(sizes, 2),
            strict=True,
        )
        return (torch.cat([before, own], 2) if before.shape[2] else own for before, own in parts)

    pieces = zip(
        branches, query[:, :, pattern.columns].split(sizes, 2), with_ancestors(key), with_ancestors(value), strict=True
    )
    outputs = [
        attend_in_window(attention, q, k, v, one.rule)
        if isinstance(one.rule, Window)
        else attention(q, k, v, one.rule, False)
        for one, q, k, v in pieces
    ]
    return torch.cat(outputs, 1)


def _branches_of(pattern: Pattern) -> list[Branches]:
    tree, device = pattern.layout, pattern.device
    assert tree.shared is not None
    own, attending = np.zeros_like(tree.lengths), pattern.examples or slice(None)
    own[attending] = (tree.lengths - tree.shared)[attending]
    groups: list[list[int]] = []
    for example in np.flatnonzero(own).tolist():
        if groups and own[groups[-1]].sum() + own[example] <= _TOKENS_PER_CALL:
            groups[-1].append(example)
        else:
            groups.append([example])
    branches, start = [], pattern.columns.start or 0
    for group in groups:
        first, size = tree.offsets[group[0]], int(own[group].sum())
        ancestors = torch.as_tensor(tree.slots[first : first + tree.shared[group[0]]], device=device)
        queries = torch.arange(start, start := start + size, device=device)[:, None]
        if size > _TOKENS_PER_CALL and pattern.window:
            branches.append(Branches(size, ancestors, pattern.window))
            continue
        keys = torch.cat([ancestors, queries[:, 0]])
        mask = pattern.sees(queries, keys[None])
        is_causal = not len(ancestors) and torch.equal(mask, keys <= queries)
        branches.append(Branches(size, ancestors, CAUSAL if is_causal else mask))
    return branches
