"""A key-value cache that is written in place, and that gives up the rows which have finished."""

import math
import mmap
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicLayer

from hf_padkit.planning.budget import Ints

# Columns added at a time. Most rows end long before a generous `max_new_tokens`.
_ROOM = 128


def _zeros(like: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Zeros, since a NaN in the padding would spread in spite of the mask."""
    shape = (rows, like.shape[1], columns, like.shape[3])
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    # Pages that are never written all map to one page of zeros, so the padding takes no memory and reads fast.
    try:
        pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(str(error)) from error
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


class _InPlaceLayer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` are views of storage with room to spare. DynamicLayer copies everything at each step."""

    def __init__(self, like: Any, rows: int, width: int, room: int) -> None:
        super().__init__()
        self.storage = [_zeros(states, rows, width + min(room, _ROOM)) for states in (like.keys, like.values)]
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

    def __init__(self, prompts: int, samples: int, width: int, room: int) -> None:
        super().__init__(layers=[])
        self._samples, self._sizes = samples, (prompts * samples, width, room)

    def fill(self, prompts: Ints, lengths: Ints, prefilled: Any) -> None:
        """Copies the first `lengths` columns of each row of `prefilled`, or of its only row, to these prompts."""
        self.layers: list[_InPlaceLayer] = self.layers or [
            _InPlaceLayer(like, *self._sizes) for like in prefilled.layers
        ]
        rows = (prompts[:, None] * self._samples + np.arange(self._samples)).ravel()
        sources = np.arange(len(prompts)).repeat(self._samples) % len(prefilled.layers[0].keys)
        width = int(lengths.max())
        columns = np.maximum(np.arange(width) - (width - lengths.repeat(self._samples))[:, None], 0)
        indices = [torch.as_tensor(index, device=self.layers[0].device) for index in (rows, sources[:, None], columns)]
        for layer, source in zip(self.layers, prefilled.layers, strict=True):
            here, there, column = (index.to(layer.device) for index in indices)
            for ours, theirs in ((layer.keys, source.keys), (layer.values, source.values)):
                ours[here, :, ours.shape[2] - width :] = theirs[there, :, column].transpose(1, 2)

    def shrink(self, holes: list[int], movers: list[int], rows: int, unused_columns: int) -> None:
        """Moves rows `movers` into `holes`, so that only those are copied, and keeps the first `rows`."""
        moves = torch.tensor([holes, movers], dtype=torch.int64, device=self.layers[0].device)
        for layer in self.layers:
            layer.show(layer.rows, layer.first + unused_columns, layer.end)
            if holes:
                here, there = moves.to(layer.device)
                layer.keys[here], layer.values[here] = layer.keys[there], layer.values[there]
            layer.show(rows, layer.first, layer.end)
