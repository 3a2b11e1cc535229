"""Causal attention, full attention and sliding windows are all one thing: how far a query sees to each side."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from hf_padkit.layout.record import Batch
from hf_padkit.models.attention.kernels import Attention, dtype_of_attention
from hf_padkit.planning.budget import Ints

Sees = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Says for the places of queries and of keys, which broadcast together, whether each query sees its key."""

UNLIMITED = -1


class Window(NamedTuple):
    """A query sees this many keys before its own, and this many after it. Flash attention counts in the same way."""

    left: int
    right: int

    def within(self, length: int) -> "Window":
        """Drops the limits that a sequence of this length never reaches."""
        left, right = (UNLIMITED if side >= length - 1 else side for side in self)
        return Window(left, 0 if self.right == 0 else right)

    def sees(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        left, right = (torch.iinfo(torch.int32).max if side == UNLIMITED else side for side in self)
        return (key >= query - left) & (key <= query + right)


CAUSAL, FULL = Window(UNLIMITED, 0), Window(UNLIMITED, UNLIMITED)


def window_in(module: nn.Module, options: Batch) -> Window:
    """Reads the window from a layer's arguments, as flash attention does. Their size counts the query itself."""
    size = options.get("sliding_window")
    left = size - 1 if isinstance(size, int) and size > 0 else UNLIMITED
    return Window(left, 0 if is_causal(module, options) else left)


def is_causal(module: nn.Module, options: Batch) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def window_of(sees: Sees, lengths: Ints, device: torch.device) -> Window | None:
    """Finds the window that a rule gives examples laid end to end. It is None for any other pattern, such as chunks."""
    ends, longest = np.cumsum(lengths), int(lengths.argmax())
    first, last = torch.as_tensor(np.repeat([ends - lengths, ends - 1], lengths, axis=1), device=device)
    queries = torch.arange(int(ends[-1]), device=device)
    example = queries[int(ends[longest] - lengths[longest]) : int(ends[longest])]
    left, right = sees(example[-1:], example).sum() - 1, sees(example[:1], example).sum() - 1
    # Windows and chunks leave each query one unbroken run of keys, so its two ends tell the whole pattern.
    start, stop = queries - left, queries + right
    keys = torch.stack([start - 1, start, stop, stop + 1]).clamp(first, last)
    fits = (sees(queries[None], keys) == ((keys >= start) & (keys <= stop))).all()
    *sides, is_a_window = torch.stack([left, right, fits.long()]).tolist()
    return Window(*sides).within(len(example)) if is_a_window and min(sides) >= 0 else None


def attend_in_window(
    attention: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: Window
) -> torch.Tensor:
    """Attends for queries that are the last tokens of their keys. On a CPU, its memory is linear in the length."""
    queries, keys = query.shape[2], key.shape[2]
    window = window.within(keys)
    if window == FULL or (window == CAUSAL and queries == keys):
        return attention(query, key, value, None, window == CAUSAL)
    # With the queries in reverse, each row of the mask is the one before it moved by one, so one vector holds them all.
    places = torch.arange(queries + keys - 1, device=query.device)
    mask = additive(window.sees(places[keys - 1], places), dtype_of_attention(query))
    return attention(query.flip(2), key, value, mask.as_strided((queries, keys), (1, 1)), False).flip(1)


def additive(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """SDPA would otherwise make such a copy of a boolean mask in every layer, and keep it for the backward pass."""
    return torch.zeros(seen.shape, dtype=dtype, device=seen.device).masked_fill_(~seen, -torch.inf)
