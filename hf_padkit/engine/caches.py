"""The models' own caches: what their layers keep, how much of that fits, and a cache made of rows of others."""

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
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from hf_padkit.compat.transformers_internals import (
    CACHE_LAYERS_WITHOUT_WINDOWS,
    recurrent_states_of,
    set_recurrent_length,
)
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import uploaded
from hf_padkit.models.introspection import config_of, device_of, setting_of, weights_of
from hf_padkit.planning.budget import Ints

# Columns are added this many at a time. Most rows end long before a generous `max_new_tokens`.
_ROOM = 128
# Storage that is fuller than this is faster on memory that the allocator has used before.
_FULL_ENOUGH = 0.7
# A CPU that runs out of memory kills the process, so its share is fixed and small.
_CPU_CACHE_BYTES = 2 << 30
_SHARE_OF_FREE_GPU_MEMORY = 0.4
# A GPU step is bound by launching kernels, which takes about as long as reading this much.
_GPU_STEP_BYTES = 16 << 30

Index = Callable[[torch.device], torch.Tensor]


@dataclass(frozen=True)
class CacheKind:
    config: Any
    windows: dict[int, int]
    """By layer, the number of tokens that it keeps, where that is limited."""
    has_keys: bool
    is_recurrent: bool
    """Some layers keep a state of a fixed size, from which no token can be taken out again."""

    def empty(self) -> Cache:
        """Return a cache that keeps every token, so that rows of any lengths can be joined. Masks apply the windows."""
        if not self.is_recurrent:
            return DynamicCache()
        cache = DynamicCache(config=self.config)
        for index in self.windows:
            layer = cache.layers[index]
            sizes = {"number_of_states": layer.number_of_states} if recurrent_states_of(layer) else {}
            cache.layers[index] = CACHE_LAYERS_WITHOUT_WINDOWS[type(layer)](**sizes)
        return cache


def cache_kind_of(model: nn.Module) -> CacheKind | None:
    """Return None where a layer keeps anything but keys, values and recurrent states."""
    try:
        layers = DynamicCache(config=config_of(model)).layers
    except Exception:
        return None
    if not all(type(layer) in CACHE_LAYERS_WITHOUT_WINDOWS for layer in layers):
        return None
    windows = {index: layer.sliding_window for index, layer in enumerate(layers) if hasattr(layer, "sliding_window")}
    is_recurrent = any(map(recurrent_states_of, layers))
    has_keys = not is_recurrent or any(isinstance(layer, DynamicLayer) for layer in layers)
    return CacheKind(config_of(model), windows, has_keys, is_recurrent)


@dataclass(frozen=True)
class CacheBudget:
    """The most positions and rows that the cache of a batch holds by default."""

    positions: int
    rows: int
    batch_cost: float
    """One more batch costs as much as this many cached positions, since each of its steps reads all weights."""


def cache_budget(model: nn.Module) -> CacheBudget:
    width, heads = setting_of(model, "hidden_size") or 1024, setting_of(model, "num_attention_heads")
    if isinstance(heads, int) and isinstance(shared := setting_of(model, "num_key_value_heads"), int):
        width = shared * (setting_of(model, "head_dim") or width // heads)
    weights, device = weights_of(model), device_of(model)
    element_size = max(2, next(model.parameters()).element_size())
    per_position = 2 * (setting_of(model, "num_hidden_layers") or 12) * width * element_size
    weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
    positions = max(1, cache_bytes_on(device) // per_position)
    if device.type != "cuda":
        return CacheBudget(positions, 256, max(1024, weight_bytes / per_position))
    return CacheBudget(positions, 1024, max(weight_bytes, _GPU_STEP_BYTES) / per_position)


def cache_bytes_on(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(free * _SHARE_OF_FREE_GPU_MEMORY)


def _index_of(values: Any) -> Index:
    """The layers of a model may be on several devices, and each of those gets the index once."""
    return cache(partial(uploaded, values))


@dataclass(frozen=True, eq=False)
class CachedRow:
    """One row of `cache` holds `length` tokens, in the columns before `end`."""

    cache: Cache
    row: int
    end: int
    length: int
    slots: Ints | None = None
    """In a `CachePool`, the columns of its tokens, which lie anywhere. `row` is then that of its recurrent states."""

    @property
    def columns(self) -> Ints:
        return np.arange(self.end - self.length, self.end) if self.slots is None else self.slots


@dataclass(frozen=True)
class FinishedRows:
    """Finished rows leave a batch. The last rows move into their places, so that only those are copied."""

    kept: list[int]
    """The old places of the rows that stay, in their new order."""
    moves: Index | None

    @classmethod
    def all_but(cls, stays: Sequence[bool]) -> "FinishedRows":
        kept = np.arange(sum(stays))
        holes = np.flatnonzero(np.logical_not(stays[: len(kept)]))
        kept[holes] = len(kept) + np.flatnonzero(stays[len(kept) :])
        return cls(kept.tolist(), _index_of([holes, kept[holes]]) if len(holes) else None)

    def removed_from(self, rows: torch.Tensor) -> torch.Tensor:
        """Move the rows in place, and return a view of those that stay."""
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
        is_sparse = sum(row.length for row in rows) < len(rows) * columns * _FULL_ENOUGH
        self._storage = {
            index: [_zeros(states, len(rows), columns, is_sparse=is_sparse) for states in (layer.keys, layer.values)]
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
    def for_decoding(cls, rows: Sequence[CachedRow], max_new_tokens: int) -> "JointCache":
        return cls(rows, min(max_new_tokens, _ROOM))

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

    def shrink(self, finished: FinishedRows, width: int, *, was: int) -> None:
        """Keep the rows that stay, and the last `width` of the columns, of which there were `was`."""
        for index, layer in enumerate(self.layers):
            if index in self._storage:
                storage = self._storage[index] = [states[:, :, was - width :] for states in self._storage[index]]
                for states in storage:
                    finished.removed_from(states[:, :, :width])
                self._storage[index] = [states[: len(finished.kept)] for states in storage]
                self._show(index, width)
            for table in recurrent_states_of(layer):
                table.update({key: finished.removed_from(state) for key, state in table.items() if state is not None})
            if width < was:
                set_recurrent_length(layer, width)

    def _show(self, index: int, width: int) -> None:
        self.layers[index].keys, self.layers[index].values = (states[:, :, :width] for states in self._storage[index])

    def _copy_in(self, rows: dict[int, CachedRow]) -> None:
        """The rows, by their places here, are all of one cache."""
        sources, ends, lengths = np.array([(row.row, row.end, row.length) for row in rows.values()]).T
        width, first = int(lengths.max()), next(iter(rows.values()))
        # The padding repeats a row's first token, which is sure to be finite.
        places = np.array([row.columns[np.arange(row.length - width, row.length).clip(0)] for row in rows.values()])
        here, there = _index_of(list(rows)), _index_of(sources)
        sources = sources if first.slots is None else 0 * sources
        # Rows that all go on from one prefix gather it once.
        gathered = 1 if (places == places[0]).all() and (sources == sources[0]).all() else len(rows)
        rows_of_keys, columns = _index_of(sources[:gathered]), _index_of(places[:gathered])
        for index, source in enumerate(first.cache.layers):
            layer = self.layers[index]
            if index in self._storage:
                _require_keys(source, sources.max(), ends.max() - 1)
                for ours, theirs in ((layer.keys, source.keys), (layer.values, source.values)):
                    copied = theirs[rows_of_keys(ours.device)[:, None], :, columns(ours.device)]
                    own_rows = slice(None) if len(rows) == len(ours) else here(ours.device)
                    ours[own_rows, :, self.width - width :] = copied.transpose(1, 2)
            for ours, theirs in zip(_states_in(layer), _states_in(source), strict=True):
                common = slice(min(ours.shape[1], theirs.shape[1]))  # compressed keys grow with the row
                ours[here(ours.device), common] = theirs[there(ours.device), common]


class CachePool(Cache):  # type: ignore[misc]
    """Room for single tokens' keys and values in the columns of one row, and for recurrent states row by row."""

    def __init__(self, like: Cache) -> None:
        with torch.inference_mode(False):
            super().__init__(layers=[_blank_layer(layer, 0, 0) for layer in like.layers])
            self._with_keys = [at for at, layer in enumerate(self.layers) if getattr(layer, "keys", None) is not None]
            for layer in (self.layers[at] for at in self._with_keys):
                layer.keys, layer.values = (old.new_zeros(1, old.shape[1], 0, old.shape[3]) for old in _keys_in(layer))
        keys = (states for at in self._with_keys for states in _keys_in(self.layers[at]))
        self.token_bytes = sum(states.shape[1] * states.shape[3] * states.element_size() for states in keys)
        states = (state for layer in self.layers for state in _states_in(layer))
        self.state_bytes = sum(state.shape[1:].numel() * state.element_size() for state in states)
        self._columns = self._rows = 0

    @property
    def nbytes(self) -> int:
        return self._columns * self.token_bytes + self._rows * self.state_bytes

    def grow(self, columns: int, most_columns: int, rows: int, most_rows: int) -> None:
        """Make room for at least so many, and by half for more, so that the pool is seldom copied."""
        more_columns = min(most_columns, columns * 3 // 2) - self._columns if columns > self._columns else 0
        more_rows = min(most_rows, rows * 3 // 2) - self._rows if rows > self._rows else 0
        self._columns, self._rows = self._columns + more_columns, self._rows + more_rows
        with torch.inference_mode(False), torch.no_grad():
            for layer in (self.layers[at] for at in self._with_keys if more_columns):
                layer.keys, layer.values = (_longer(old, 2, more_columns) for old in _keys_in(layer))
            for table in (table for layer in self.layers for table in recurrent_states_of(layer) if more_rows):
                table.update({key: _longer(old, 0, more_rows) for key, old in table.items() if old is not None})

    def copy_keys(self, cache: Cache, rows: Ints, columns: Ints, slots: Ints) -> None:
        index = _index_of([rows, columns, slots])
        for at in self._with_keys:
            _require_keys(cache.layers[at], rows.max(), columns.max())
            for ours, theirs in zip(_keys_in(self.layers[at]), _keys_in(cache.layers[at]), strict=True):
                own_rows, own_columns, own_slots = index(ours.device)
                ours[0].index_copy_(1, own_slots, theirs[own_rows, :, own_columns].transpose(0, 1))

    def copy_states(self, cache: Cache, rows: Ints, places: Ints) -> None:
        index = _index_of([rows, places])
        for layer, source in zip(self.layers, cache.layers, strict=True):
            for ours, theirs in zip(_states_in(layer), _states_in(source), strict=True):
                if ours.shape[1:] != theirs.shape[1:] or len(theirs) <= rows.max():
                    raise PadkitError("Its recurrent states grow with the row.")
                own_rows, own_places = index(ours.device)
                ours[own_places] = theirs[own_rows].to(ours.dtype)


def _longer(values: torch.Tensor, axis: int, more: int) -> torch.Tensor:
    longer = values.new_empty(*values.shape[:axis], values.shape[axis] + more, *values.shape[axis + 1 :])
    longer.narrow(axis, 0, values.shape[axis]).copy_(values)
    return longer


def _require_keys(layer: Any, row: int, column: int) -> None:
    if layer.keys.shape[0] <= row or layer.keys.shape[2] <= column:  # indexing it would be fatal on a GPU
        raise PadkitError("Its cache does not hold a key for each token.")


def _keys_in(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return layer.keys, layer.values


def recurrent_bytes_of(cache: Cache) -> int:
    return sum(state.numel() * state.element_size() for layer in cache.layers for state in _states_in(layer))


def _states_in(layer: object) -> list[torch.Tensor]:
    return [state for table in recurrent_states_of(layer) for state in table.values() if state is not None]


def _blank_layer(like: object, rows: int, width: int) -> object:
    layer = copy(like)
    vars(layer).update({name: dict(value) for name, value in vars(like).items() if isinstance(value, dict)})
    for table in recurrent_states_of(layer):
        table.update({key: old.new_zeros(rows, *old.shape[1:]) for key, old in table.items() if old is not None})
    set_recurrent_length(layer, width)
    return layer


def _zeros(like: torch.Tensor, rows: int, columns: int, *, is_sparse: bool) -> torch.Tensor:
    """The storage starts as zeros, since a NaN in the padding would spread in spite of the mask."""
    shape = (rows, like.shape[1], columns, like.shape[3])
    if like.device.type != "cpu" or not is_sparse or 0 in shape:
        return like.new_zeros(shape)
    # Pages that are never written all map to one page of zeros, so the padding takes no memory and reads fast.
    try:
        pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(str(error)) from error
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)
