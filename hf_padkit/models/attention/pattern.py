"""Which token of a flat row or a prefix tree sees which. It is worked out once, and serves all layers of a pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from hf_padkit.layout.record import Layout
from hf_padkit.models.attention.windows import UNLIMITED, Sees, Window, window_of
from hf_padkit.planning.budget import Ints

_Plan = TypeVar("_Plan")


@dataclass(frozen=True)
class Spans:
    """Each span is a run of an example's own queries, with the run of its keys that they may see.

    All four count the tokens of the examples laid end to end, which `Layout.slots` turns into columns.
    """

    first_query: Ints
    queries: Ints
    first_key: Ints
    keys: Ints

    def __getitem__(self, members: Ints) -> "Spans":
        return Spans(self.first_query[members], self.queries[members], self.first_key[members], self.keys[members])


@dataclass(eq=False)
class Pattern:
    layout: Layout
    rule: Window | Sees
    """A function is the model's own rule, for two columns of a flat row or for two depths of a tree."""
    device: torch.device
    """The rule takes its arguments here."""
    examples: slice | None = None
    """The examples whose queries attend, if not all."""
    _plans: dict[Hashable, Any] = field(default_factory=dict)

    def plan(self, make: Callable[..., _Plan], *arguments: Hashable) -> _Plan:
        """Calls `make(pattern, *arguments)` for the first layer that asks, and keeps the result for the others."""
        if (make, arguments) not in self._plans:
            with torch.inference_mode(False):  # a later pass may need gradients
                self._plans[make, arguments] = make(self, *arguments)
        plan: _Plan = self._plans[make, arguments]
        return plan

    @property
    def is_a_tree(self) -> bool:
        return self.layout.shared is not None

    @cached_property
    def columns(self) -> slice:
        """The columns of the queries that attend."""
        if self.examples is None:
            return slice(None)
        edges = np.append(0, np.cumsum(self._new_tokens))
        return slice(int(edges[self.examples.start]), int(edges[self.examples.stop]))

    def parts(self, most_keys: int) -> "list[Pattern]":
        """Return runs of a tree's branches that attend in turn, since each needs a copy of its ancestors' keys."""
        if not self.is_a_tree or (spans := self.spans()).keys.sum() <= most_keys:
            return [self]
        part_of = (np.cumsum(spans.keys) - spans.keys) // most_keys
        firsts = np.flatnonzero(self._new_tokens)[np.unique(part_of, return_index=True)[1]]
        edges = [*firsts.tolist(), len(self.layout.lengths)]
        return [Pattern(self.layout, self.window or self.rule, self.device, slice(*pair)) for pair in pairwise(edges)]

    @property
    def _new_tokens(self) -> Ints:
        """The number of tokens that each example adds to the row."""
        return self.layout.lengths if self.layout.shared is None else self.layout.lengths - self.layout.shared

    @cached_property
    def window(self) -> Window | None:
        lengths = self.layout.lengths
        if isinstance(self.rule, Window):
            return self.rule.within(int(lengths.max()))
        if not self.is_a_tree:
            return window_of(self.rule, lengths, self.device)
        window = window_of(self.rule, lengths.max(keepdims=True), self.device)
        return window and Window(window.left, 0)

    def sees(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """Takes columns. In a flat row, both must belong to one example."""
        rule = self.rule.sees if isinstance(self.rule, Window) else self.rule
        if not self.is_a_tree:
            return rule(query, key)
        ancestry = self.plan(_ancestry)
        last_descendant, depths = ancestry[0], ancestry[1]
        return (key <= query) & (query <= last_descendant[key]) & rule(depths[query], depths[key])

    def spans(self, most_queries: int | None = None) -> Spans:
        """Gives a span for each example that has tokens of its own, or several if it has more than `most_queries`."""
        layout, window = self.layout, self.window or Window(UNLIMITED, 0 if self.is_a_tree else UNLIMITED)
        own, attending = np.zeros_like(layout.lengths), self.examples or slice(None)
        own[attending] = self._new_tokens[attending]
        step = most_queries or int(own.max())
        counts = -(-own // step)
        example, piece = np.repeat(np.arange(len(own)), counts), runs(np.zeros_like(counts), counts)
        start, end = layout.offsets[example], (layout.offsets + layout.lengths)[example]
        first_query = end - own[example] + piece * step
        query_end = np.minimum(first_query + step, end)
        first_key = start if window.left == UNLIMITED else np.maximum(start, first_query - window.left)
        key_end = end if window.right == UNLIMITED else np.minimum(end, query_end + window.right)
        return Spans(first_query, query_end - first_query, first_key, key_end - first_key)


def _ancestry(pattern: Pattern) -> torch.Tensor:
    """Columns are in depth-first order, so a token's descendants are all those from it up to its last one."""
    tree = pattern.layout
    assert tree.shared is not None
    last_descendant = np.zeros(tree.width, dtype=np.int64)
    np.maximum.at(last_descendant, tree.slots, np.repeat(np.cumsum(tree.lengths - tree.shared) - 1, tree.lengths))
    return torch.as_tensor(np.stack([last_descendant, tree.positions()[0]]), device=pattern.device)


def runs(starts: Ints, sizes: Ints) -> Ints:
    """Gives the ranges of these starts and sizes, end to end."""
    shifts: Ints = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    return np.arange(len(shifts)) + shifts


def gathered(states: torch.Tensor, columns: torch.Tensor, dtype: torch.dtype, *, shared: bool) -> torch.Tensor:
    """Takes `[1, heads, tokens, size]` and returns `[columns, heads, size]`."""
    tokens = states.squeeze(0).transpose(0, 1)
    # A shared token adds up a gradient from each branch, and half precision would lose the small ones.
    tokens = tokens.float() if shared and states.requires_grad else tokens.to(dtype)
    return tokens.index_select(0, columns).to(dtype)
