"""A cache that is put together from rows of other caches, is written in place, and gives up rows that have finished."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import Cache

from hf_padkit.compat.transformers_internals import recurrent_states_of, set_recurrent_length
from hf_padkit.generation.uploads import uploaded

# Columns are added this many at a time. Most rows end long before a generous `max_new_tokens`.
_ROOM = 128

Index = Callable[[torch.device], torch.Tensor]


def index_of(values: Any) -> Index:
    """The layers of a model may be on several devices, and each of those gets the index once."""
    return cache(partial(uploaded, values))


@dataclass(frozen=True)
class CachedRow:
    """One row of `cache` holds `length` tokens, in the columns before `end`."""

    cache: Cache
    row: int
    end: int
    length: int


@dataclass(frozen=True)
class Departure:
    """Finished rows leave a batch. The last rows move into their places, so that only those are copied."""

    kept: list[int]
    """These are the old places of the rows that stay, in their new order."""
    moves: Index | None

    @classmethod
    def of_all_but(cls, stays: Sequence[bool]) -> "Departure":
        kept = np.arange(sum(stays))
        holes = np.flatnonzero(np.logical_not(stays[: len(kept)]))
        kept[holes] = len(kept) + np.flatnonzero(stays[len(kept) :])
        return cls(kept.tolist(), index_of([holes, kept[holes]]) if len(holes) else None)

    def applied_to(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` is written to, and the result is a view of it."""
        if self.moves:
            holes, movers = self.moves(rows.device)
            rows[holes] = rows[movers]
        return rows[: len(self.kept)]


class JointCache(Cache):  # type: ignore[misc]
    """All rows end in the same column, as under left padding. A row of no tokens holds zeros.

    The layers are Transformers' own, but their keys and values are views of storage with `room` to spare.
    """

    def __init__(self, rows: Sequence[CachedRow], room: int) -> None:
        self.width = max(row.length for row in rows)
        super().__init__(layers=[_blank_layer(layer, len(rows), self.width) for layer in rows[0].cache.layers])
        columns = self.width + room
        self._storage = {
            index: [_zeros(states, len(rows), columns) for states in (layer.keys, layer.values)]
            for index, layer in enumerate(self.layers)
            if getattr(layer, "keys", None) is not None
        }
        for index in self._storage:
            self._show(index, self.width)
        by_source: dict[int, dict[int, CachedRow]] = defaultdict(dict)
        for place, row in enumerate(rows):
            if row.length:
                by_source[id(row.cache)][place] = row
        for of_one_cache in by_source.values():
            self._copy_in(of_one_cache)

    @classmethod
    def for_decoding(cls, rows: Sequence[CachedRow], most_new_tokens: int) -> "JointCache":
        return cls(rows, min(most_new_tokens, _ROOM))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.layers[layer_idx]
        if layer_idx not in self._storage:
            return layer.update(key_states, value_states, *args, **kwargs)  # type: ignore[no-any-return]
        start, size = layer.keys.shape[2], key_states.shape[2]
        if start + size > self._storage[layer_idx][0].shape[2]:
            spare = (0, 0, 0, size + _ROOM)
            self._storage[layer_idx] = [nn.functional.pad(states, spare) for states in (layer.keys, layer.values)]
        self._show(layer_idx, start + size)
        layer.keys[:, :, start:] = key_states
        layer.values[:, :, start:] = value_states
        return layer.keys, layer.values

    def shrink(self, departure: Departure, width: int, *, was: int) -> None:
        """It keeps the rows that stay, and the last `width` of the columns, of which there were `was`."""
        for index, layer in enumerate(self.layers):
            if index in self._storage:
                storage = self._storage[index] = [states[:, :, was - width :] for states in self._storage[index]]
                for states in storage:
                    departure.applied_to(states[:, :, :width])
                self._storage[index] = [states[: len(departure.kept)] for states in storage]
                self._show(index, width)
            for table in recurrent_states_of(layer):
                table.update({key: departure.applied_to(state) for key, state in table.items() if state is not None})
            if width < was:
                set_recurrent_length(layer, width)

    def _show(self, index: int, width: int) -> None:
        self.layers[index].keys, self.layers[index].values = (one[:, :, :width] for one in self._storage[index])

    def _copy_in(self, rows: dict[int, CachedRow]) -> None:
        """The rows, by their places here, are all of one cache."""
        sources, ends, lengths = np.array([(row.row, row.end, row.length) for row in rows.values()]).T
        width = int(lengths.max())
        # The padding repeats a row's first token, which is sure to be finite.
        columns = index_of(ends[:, None] - np.minimum(np.arange(width, 0, -1), lengths[:, None]))
        here, there = index_of(list(rows)), index_of(sources)
        for index, source in enumerate(next(iter(rows.values())).cache.layers):
            layer = self.layers[index]
            if index in self._storage:
                for ours, theirs in ((layer.keys, source.keys), (layer.values, source.values)):
                    own = theirs[there(ours.device)[:, None], :, columns(ours.device)]
                    ours[here(ours.device), :, self.width - width :] = own.transpose(1, 2)
            for ours, theirs in zip(_states_in(layer), _states_in(source), strict=True):
                common = slice(min(ours.shape[1], theirs.shape[1]))  # compressed keys grow with the row
                ours[here(ours.device), common] = theirs[there(ours.device), common]


def recurrent_bytes_of(cache: Cache) -> int:
    return sum(state.numel() * state.element_size() for layer in cache.layers for state in _states_in(layer))


def _states_in(layer: object) -> list[torch.Tensor]:
    return [state for table in recurrent_states_of(layer) for state in table.values() if state is not None]


def _blank_layer(like: object, rows: int, width: int) -> object:
    layer = copy(like)
    vars(layer).update({name: dict(value) for name, value in vars(like).items() if isinstance(value, dict)})
    for table in recurrent_states_of(layer):
        table.update({key: one.new_zeros(rows, *one.shape[1:]) for key, one in table.items() if one is not None})
    set_recurrent_length(layer, width)
    return layer


def _zeros(like: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The storage starts as zeros, since a NaN in the padding would spread in spite of the mask."""
    shape = (rows, like.shape[1], columns, like.shape[3])
    if like.device.type != "cpu" or not math.prod(shape):
        return like.new_zeros(shape)
    # Pages that are never written all map to one page of zeros, so the padding takes no memory and reads fast.
    try:
        pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(str(error)) from error
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)
