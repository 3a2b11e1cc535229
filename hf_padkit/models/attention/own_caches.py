"""Attention for a step of decoding in one flat row, where each example has a key-value cache of its own length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from hf_padkit.compat.torch_internals import without_interceptors
from hf_padkit.models.attention.kernels import Attention
from hf_padkit.models.attention.windows import Sees

# Positions added for a sample at a time. Most examples end long before a generous `max_new_tokens`.
_ROOM = 64
# A longer prompt that needs a mask attends in blocks of this many tokens, so that memory is linear in its length.
_MOST_MASKED_QUERIES = 256

View = tuple[int, torch.Tensor | None]
"""It holds the first key that a span's tokens see, and their mask from there on, or None for causal attention."""


@dataclass
class OwnCache:
    """Holds a prompt once, and then a column for each of its samples at each step: `a b c | x1 y1 | x2 y2`."""

    prompt_length: int
    max_new_tokens: int
    samples: list[int]
    layers: list[torch.Tensor] = field(default_factory=list)
    """Each is `[1, heads, room, key size + value size]`."""

    def length_after(self, steps: int) -> int:
        return self.prompt_length + steps * len(self.samples)

    def keep(self, running: Sequence[int], steps: int) -> None:
        """Closes the gaps that finished samples leave."""
        kept = [at for at, sample in enumerate(self.samples) if sample in running]
        if steps and 0 < len(kept) < len(self.samples):
            columns = torch.tensor([self.length_after(step) + at for step in range(steps) for at in kept])
            for layer in self.layers:
                layer.narrow(2, self.prompt_length, len(columns)).copy_(layer[:, :, columns])
        self.samples = [self.samples[at] for at in kept]


@dataclass(frozen=True)
class Span:
    """What a step adds to one cache: the rest of its prompt, or a token for each of its samples."""

    cache: OwnCache
    past: int
    size: int
    copied_from: OwnCache | None = None
    """Of a new cache: one that holds the same first `past` tokens, or will by this one's turn in the layer."""
    decodes: bool = False

    def write(self, layer: int, states: torch.Tensor) -> torch.Tensor:
        layers, end = self.cache.layers, self.past + self.size
        if layer == len(layers) or layers[layer].shape[2] < end:
            wanted = end + max(_ROOM * len(self.cache.samples), end // 8)
            length = min(wanted, self.cache.length_after(self.cache.max_new_tokens))
            room = states.new_empty(1, states.shape[1], length, states.shape[3])
            if self.past:
                room[:, :, : self.past] = (self.copied_from or self.cache).layers[layer][:, :, : self.past]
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
    _views: dict[tuple[Sees | None, int | None], list[View | None]] = field(default_factory=dict)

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
        if not (views := self._views.get((sees, window))):
            views = self._views[sees, window] = [self._view(span, sees or torch.ge, window) for span in self.spans]
        queries, states, outputs = query.split(sizes, 2), torch.cat([key, value], -1).split(sizes, 2), []
        widths = [key.shape[3], value.shape[3]]
        with without_interceptors():  # each call has one example's own shapes, and there are many
            for span, view, q, new in zip(self.spans, views, queries, states, strict=True):
                held, end = span.write(layer, new), span.past + span.size
                if view is None:
                    for start, stop, first, seen in self._blocks(span, sees or torch.ge):
                        k, v = held[:, :, first:stop].split_with_sizes(widths, 3)
                        outputs.append(attention(q[:, :, start - span.past : stop - span.past], k, v, seen, False))
                elif span.size:
                    first, mask = view
                    k, v = held.narrow(2, first, end - first).split_with_sizes(widths, 3)
                    outputs.append(attention(q, k, v, mask, mask is None))
        return torch.cat(outputs, 1)

    def _blocks(self, span: Span, sees: Sees) -> Iterator[tuple[int, int, int, torch.Tensor]]:
        """Yields where each block of a prompt starts and stops, the first key that it sees, and its mask."""
        keys = torch.arange(span.past + span.size, device=self.device)
        for start in range(span.past, len(keys), _MOST_MASKED_QUERIES):
            stop = min(start + _MOST_MASKED_QUERIES, len(keys))
            first = start + 1 - int(sees(keys[start : start + 1], keys[: start + 1]).sum())
            yield start, stop, first, sees(keys[start:stop, None], keys[None, first:stop])

    def _view(self, span: Span, sees: Sees, window: int | None) -> View | None:
        """It is None where the mask is too large to keep."""
        keys, prompt = torch.arange(span.past + span.size, device=self.device), span.cache.prompt_length
        if not span.decodes and span.size > 1:
            if not span.past and sees(keys[-1:], keys[:1]).item():
                return 0, None
            return (0, sees(keys[span.past :, None], keys[None])) if span.size <= _MOST_MASKED_QUERIES else None
        places = keys if span.size <= 1 else torch.where(keys < prompt, keys, prompt + (keys - prompt) // span.size)
        seen = sees(places[-1:], places)
        if window and span.decodes:
            seen = seen & (places > places[-1] - window)
        first = len(keys) - int(seen.sum())  # windows and chunks leave a query one unbroken run of keys
        if span.size <= 1:
            return first, None
        return first, (keys[first:] < prompt) | ((keys[first:] - keys[span.past :, None]) % span.size == 0)
