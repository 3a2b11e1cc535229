"""A key-value cache that is written in place, and that gives up the rows which have finished."""

from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicLayer

# Columns added at a time. Most rows end long before a generous `max_new_tokens`.
_ROOM = 128


class _InPlaceLayer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` are views of storage with room to spare. DynamicLayer copies everything at each step."""

    def __init__(self, like: Any, rows: int, width: int, room: int) -> None:
        super().__init__()
        self.storage = [
            states.new_empty(rows, states.shape[1], width + min(room, _ROOM), states.shape[3])
            for states in (like.keys, like.values)
        ]
        self.dtype, self.device, self.is_initialized = like.keys.dtype, like.keys.device, True
        self.show(rows, 0, width)

    def show(self, rows: int, first: int, end: int) -> None:
        self.rows, self.first, self.end = rows, first, end
        self.keys, self.values = (states[:rows, :, first:end] for states in self.storage)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self.end + keys.shape[2] > self.storage[0].shape[2]:
            self.storage = [nn.functional.pad(states, (0, 0, 0, _ROOM)) for states in (self.keys, self.values)]
            self.show(self.rows, 0, self.end - self.first)
        self.show(self.rows, self.first, self.end + keys.shape[2])
        self.keys[:, :, -keys.shape[2] :] = keys
        self.values[:, :, -keys.shape[2] :] = values
        return self.keys, self.values


class ShrinkingCache(Cache):  # type: ignore[misc]
    """All rows end in the same column, as under left padding."""

    def __init__(self, like: Any, rows: int, width: int, room: int) -> None:
        super().__init__(layers=[_InPlaceLayer(layer, rows, width, room) for layer in like.layers])

    def fill(self, rows: torch.Tensor, prefilled: Any, sources: torch.Tensor) -> None:
        """Copies rows `sources` of a narrower, left-padded cache into `rows`."""
        for layer, source in zip(self.layers, prefilled.layers, strict=True):
            for ours, theirs in ((layer.keys, source.keys), (layer.values, source.values)):
                there, here = sources.to(ours.device), rows.to(ours.device)
                ours[here, :, : -theirs.shape[2]] = 0  # masked, but NaN would still spread
                ours[here, :, -theirs.shape[2] :] = theirs if len(there) == len(theirs) else theirs[there]

    def shrink(self, holes: list[int], movers: list[int], rows: int, unused_columns: int) -> None:
        """Moves rows `movers` into `holes`, so that only those are copied, and keeps the first `rows`."""
        moves = torch.tensor([holes, movers], dtype=torch.int64, device=self.layers[0].device)
        for layer in self.layers:
            layer.show(layer.rows, layer.first + unused_columns, layer.end)
            if holes:
                here, there = moves.to(layer.device)
                layer.keys[here], layer.values[here] = layer.keys[there], layer.values[there]
            layer.show(rows, layer.first, layer.end)
