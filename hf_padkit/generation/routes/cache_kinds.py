"""Reads from the cache that Transformers would build for a model what its layers keep."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from hf_padkit.compat.transformers_internals import CACHE_LAYERS_WITHOUT_WINDOWS, recurrent_states_of
from hf_padkit.models.introspection import config_of


@dataclass(frozen=True)
class CacheKind:
    config: Any
    windows: dict[int, int]
    """These layers keep only so many tokens."""
    has_keys: bool
    is_recurrent: bool
    """Some layers keep a state of a fixed size, from which no token can be taken out again."""

    def empty(self) -> Cache:
        """It keeps every token, so that rows of any lengths can be joined. The mask applies the windows."""
        if not self.is_recurrent:
            return DynamicCache()
        cache = DynamicCache(config=self.config)
        for index in self.windows:
            layer = cache.layers[index]
            sizes = {"number_of_states": layer.number_of_states} if recurrent_states_of(layer) else {}
            cache.layers[index] = CACHE_LAYERS_WITHOUT_WINDOWS[type(layer)](**sizes)
        return cache


def cache_kind_of(model: nn.Module) -> CacheKind | None:
    """It is None where a layer keeps anything but keys, values and recurrent states."""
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
