"""A key-value cache that is written in place, and gives up the rows that have finished, and how large it may be."""

import math
import mmap
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicLayer

from hf_padkit.models.introspection import device_of, setting_of
from hf_padkit.planning.budget import Ints

# Columns added at a time. Most rows end long before a generous `max_new_tokens`.
_ROOM = 128
# A CPU that runs out of memory kills the process, so its share is fixed and small.
_CPU_CACHE_BYTES = 2 << 30
_SHARE_OF_FREE_GPU_MEMORY = 0.4
# A GPU step is bound by launching kernels, which takes about as long as reading this much.
_GPU_STEP_BYTES = 16 << 30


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

    def __init__(self, like: DynamicLayer, rows: int, width: int, room: int) -> None:
        super().__init__()
        self.storage = [_zeros(states, rows, width + min(room, _ROOM)) for states in (like.keys, like.values)]
        self.dtype, self.device, self.is_initialized = like.keys.dtype, like.keys.device, True
        self.show(rows, 0, width)

    def show(self, rows: int, first: int, end: int) -> None:
        self.rows, self.first, self.end = rows, first, end
        self.keys, self.values = (states[:rows, :, first:end] for states in self.storage)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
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

    def fill(self, prompts: Ints, lengths: Ints, prefilled: Cache) -> None:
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


@dataclass(frozen=True)
class CacheBudget:
    positions: int
    rows: int
    batch_cost: float
    """What one more batch costs, in cached positions: each of its steps reads all weights once more."""


def cache_budget(model: nn.Module) -> CacheBudget:
    """What a batch of `generate` holds by default."""
    width, heads = setting_of(model, "hidden_size") or 1024, setting_of(model, "num_attention_heads")
    if isinstance(heads, int) and isinstance(shared := setting_of(model, "num_key_value_heads"), int):
        width = shared * (setting_of(model, "head_dim") or width // heads)
    weights = list(model.parameters())
    per_position = 2 * (setting_of(model, "num_hidden_layers") or 12) * width * max(2, weights[0].element_size())
    weight_bytes, device = sum(weight.numel() * weight.element_size() for weight in weights), device_of(model)
    if device.type != "cuda":
        return CacheBudget(max(1, _CPU_CACHE_BYTES // per_position), 256, max(1024, weight_bytes / per_position))
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    positions = max(1, int(free * _SHARE_OF_FREE_GPU_MEMORY) // per_position)
    return CacheBudget(positions, 1024, max(weight_bytes, _GPU_STEP_BYTES) / per_position)
