"""Attention in a prefix tree: each token sees its ancestors and itself, and no mask spans the whole row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from hf_padkit.layout.record import Layout
from hf_padkit.models.attention.kernels import Attention

# Short branches share one call of SDPA up to this many tokens, which spares copying their ancestors for each.
_TOKENS_PER_CALL = 128


@dataclass(frozen=True)
class Branches:
    """The columns that neighbouring examples add to the tree, and the ancestors that they see before those."""

    size: int
    ancestors: torch.Tensor
    mask: torch.Tensor | None
    """None for plain causal attention."""


Sees = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def rule_in(tree: Layout, sees: Sees, device: torch.device) -> Sees:
    """Which column sees which. `sees` is the model's own rule for two positions of one example, with its window."""
    assert tree.shared is not None
    # Columns are in depth-first order, so a token's descendants are all those from it up to this one.
    last_descendant = np.zeros(tree.width, dtype=np.int64)
    np.maximum.at(last_descendant, tree.slots, np.repeat(np.cumsum(tree.lengths - tree.shared) - 1, tree.lengths))
    reach, depths = (torch.as_tensor(values, device=device) for values in (last_descendant, tree.positions()[0]))
    return lambda queries, keys: (keys <= queries) & (queries <= reach[keys]) & sees(depths[queries], depths[keys])


def branches_of(tree: Layout, rule: Sees, device: torch.device) -> list[Branches]:
    assert tree.shared is not None
    own = tree.lengths - tree.shared
    groups: list[list[int]] = []
    for example in np.flatnonzero(own).tolist():
        if groups and own[groups[-1]].sum() + own[example] <= _TOKENS_PER_CALL:
            groups[-1].append(example)
        else:
            groups.append([example])
    branches, start = [], 0
    for group in groups:
        first = tree.offsets[group[0]]
        ancestors = torch.as_tensor(tree.slots[first : first + tree.shared[group[0]]], device=device)
        queries = torch.arange(start, start := start + int(own[group].sum()), device=device)[:, None]
        keys = torch.cat([ancestors, queries[:, 0]])
        mask = rule(queries, keys[None])
        is_causal = not len(ancestors) and torch.equal(mask, keys <= queries)
        branches.append(Branches(len(queries), ancestors, None if is_causal else mask))
    return branches


def attend_in_tree(
    attention: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: list[Branches]
) -> torch.Tensor:
    """Takes `[1, heads, tokens, size]` and returns `[1, tokens, heads, size]`."""
    sizes, counts = [one.size for one in branches], [len(one.ancestors) for one in branches]
    ancestors = torch.cat([one.ancestors for one in branches]).to(query.device)

    def with_ancestors(states: torch.Tensor) -> Iterator[torch.Tensor]:
        # One gather and one split: the backward pass of each would otherwise fill a tensor as long as the row.
        parts = zip(states.index_select(2, ancestors).split(counts, 2), states.split(sizes, 2), strict=True)
        return (torch.cat([before, own], 2) if before.shape[2] else own for before, own in parts)

    outputs = [
        attention(q, k, v, one.mask, one.mask is None)
        for one, q, k, v in zip(
            branches, query.split(sizes, 2), with_ancestors(key), with_ancestors(value), strict=True
        )
    ]
    return torch.cat(outputs, 1)
