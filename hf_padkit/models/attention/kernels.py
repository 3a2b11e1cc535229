"""Attention for one piece of a flat row: SDPA, or the model's own function where SDPA has no such term."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch

_TERMS_OF_A_HEAD = ("softcap", "s_aux")
_TERMS_OF_A_WHOLE_ROW = ("position_bias", "indices", "block_indices")


@dataclass(frozen=True)
class Kernel:
    """Takes `[rows, heads, tokens, size]` and returns `[rows, tokens, heads, size]`."""

    module: nn.Module
    dropout: float
    scaling: float | None
    options: Batch

    @property
    def needs_the_whole_row(self) -> bool:
        return any(self.options.get(name) is not None for name in _TERMS_OF_A_WHOLE_ROW)

    @property
    def is_sdpa(self) -> bool:
        return all(self.options.get(name) is None for name in (*_TERMS_OF_A_HEAD, *_TERMS_OF_A_WHOLE_ROW))

    def for_this_layer(self) -> "Attention":
        return self._sdpa if self.is_sdpa else self._eager

    def _sdpa(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, causal: bool
    ) -> torch.Tensor:
        rows, heads, tokens, size = query.shape
        groups, attention = heads // key.shape[1], nn.functional.scaled_dot_product_attention
        if tokens == 1 and mask is None:  # the heads that share keys can pass for several queries
            output = attention(query.view(rows, -1, groups, size), key, value, None, self.dropout, scale=self.scaling)
            return output.reshape(rows, 1, heads, -1)
        if groups > 1 and query.is_cuda:  # most CUDA kernels have no grouped heads, and SDPA would take its slowest
            key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
        mask = None if mask is None else mask.to(query.device)
        output = attention(query, key, value, mask, self.dropout, causal, scale=self.scaling, enable_gqa=groups > 1)
        return output.transpose(1, 2)

    def _eager(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, causal: bool
    ) -> torch.Tensor:
        modules = (sys.modules.get(kind.__module__) for kind in type(self.module).__mro__)
        eager = next(filter(None, (getattr(module, "eager_attention_forward", None) for module in modules)), None)
        if eager is None:
            name = type(self.module).__name__
            raise PadkitError(f'{name} needs more than SDPA. Load the model with attn_implementation="eager".')
        mask = additive_mask(query, key, mask, causal)
        output: torch.Tensor = eager(
            self.module, query, key, value, mask, dropout=self.dropout, scaling=self.scaling, **self.options
        )[0]
        return output


Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, bool], torch.Tensor]
"""Of queries, keys and values, a mask, and whether it is causal without one."""


def dtype_of_attention(query: torch.Tensor) -> torch.dtype:
    kind = query.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype


def additive_mask(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, causal: bool) -> torch.Tensor:
    if mask is None:
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
        mask = mask.tril() if causal and query.shape[2] > 1 else mask
    mask = mask.to(query.device)
    if mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return mask[(None,) * (4 - mask.ndim)]
