"""Attention for a step of decoding in one flat row, where each example has a key-value cache of its own length."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import nn

from hf_padkit.compat.torch_internals import without_interceptors
from hf_padkit.models.attention.kernels import Attention
from hf_padkit.models.attention.prefix_tree import Sees

# Positions added at a time. Most examples end long before a generous `max_new_tokens`.
_ROOM = 64

running_step: ContextVar["DecodingStep | None"] = ContextVar("running_step", default=None)


@dataclass
class OwnCache:
    most: int
    """The length that it can reach."""
    layers: list[torch.Tensor] = field(default_factory=list)
    """Each is `[1, heads, room, key size + value size]`."""


@dataclass(frozen=True)
class Span:
    """The tokens that one example adds in a step."""

    cache: OwnCache
    past: int
    size: int
    donor: OwnCache | None = None
    """Of a new cache: one that holds the same first `past` tokens, or will by this one's turn in the layer."""
    decodes: bool = False

    def write(self, layer: int, states: torch.Tensor) -> torch.Tensor:
        layers, end = self.cache.layers, self.past + self.size
        if layer == len(layers) or layers[layer].shape[2] < end:
            room = states.new_empty(
                1, states.shape[1], min(self.cache.most, end + max(_ROOM, end // 8)), states.shape[3]
            )
            if self.past:
                room[:, :, : self.past] = (self.donor or self.cache).layers[layer][:, :, : self.past]
            layers[layer : layer + 1] = [room]
        layers[layer].narrow(2, self.past, self.size).copy_(states)
        return layers[layer]


@dataclass
class DecodingStep:
    spans: Sequence[Span]
    windows: Mapping[int, int]
    """By layer, how many tokens the model's own cache would keep."""
    device: torch.device
    _calls: int = 0
    _views: dict[Sees | None, list[tuple[int, torch.Tensor | None]]] = field(default_factory=dict)

    def attend(
        self,
        attention: Attention,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sees: Sees | None,
    ) -> torch.Tensor:
        """Calls are counted, since some models run one module at several depths."""
        layer, self._calls = self._calls, self._calls + 1
        sizes, window = [span.size for span in self.spans], self.windows.get(getattr(module, "layer_idx", -1))
        if sees not in self._views:
            self._views[sees] = [self._view(span, sees or torch.ge) for span in self.spans]
        queries, states, outputs = query.split(sizes, 2), torch.cat([key, value], -1).split(sizes, 2), []
        widths = [key.shape[3], value.shape[3]]
        with without_interceptors():  # each call has one example's own shapes, and there are many
            for span, (first, mask), q, new in zip(self.spans, self._views[sees], queries, states, strict=True):
                held, end = span.write(layer, new), span.past + span.size
                if span.size:
                    first = max(first, end - window) if window and span.decodes else first
                    k, v = held.narrow(2, first, end - first).split_with_sizes(widths, 3)
                    outputs.append(attention(q, k, v, mask, mask is None))
        return torch.cat(outputs, 1)

    def _view(self, span: Span, sees: Sees) -> tuple[int, torch.Tensor | None]:
        """The first key that the span's tokens see, and their mask from there on. None for plain causal attention."""
        keys = torch.arange(span.past + span.size, device=self.device)
        if span.size <= 1:  # windows and chunks leave a query one unbroken run of keys
            return len(keys) - int(sees(keys[-1:], keys).sum()), None
        if not span.past and sees(keys[-1:], keys[:1]).item():
            return 0, None
        return 0, sees(keys[span.past :, None], keys[None])
