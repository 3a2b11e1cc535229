"""A model's hard limit: the length at which it runs off a table of positions."""

import torch
from torch import nn

from hf_padkit.models.anatomy import setting_of, token_embedding_of
from hf_padkit.models.restoring import Interceptor, TorchFunction


class PositionTables(Interceptor):
    """Watches a pass over `length` tokens for embeddings that are looked up at consecutive indices."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.lookups: list[tuple[torch.Tensor, int]] = []

    def call(self, function: TorchFunction, /, *args: torch.Tensor, **kwargs: object) -> object:
        if function is nn.functional.embedding and args[0].numel() >= self.length:
            # Some models pad the row themselves before they number it.
            indices = args[0].reshape(-1, args[0].shape[-1])[0, : self.length]
            one_row = args[0].numel() == args[0].shape[-1]
            if one_row and len(indices) == self.length and bool((indices.diff() == 1).all()):
                self.lookups.append((args[1], int(indices[0])))
        return function(*args, **kwargs)

    def hard_limit(self, model: nn.Module) -> int | None:
        growing = [module for module in model.modules() if _extends_itself(module)]
        grown = {id(weight) for module in growing for weight in module.parameters(recurse=False)}
        others = grown | {id(getattr(token_embedding_of(model), "weight", None))}
        limits = [len(table) - first for table, first in self.lookups if id(table) not in others]
        # Fixed sinusoids are indexed directly.
        declared = setting_of(model, "max_position_embeddings")
        for module in model.modules():
            tables = [buffer for buffer in module.buffers(recurse=False) if buffer.is_floating_point()]
            if not _extends_itself(module) and any(table.ndim == 2 and len(table) == declared for table in tables):
                limits.append(declared)
        return min(limits, default=None)


def _extends_itself(module: nn.Module) -> bool:
    return any(hasattr(module, name) for name in ("make_weights", "make_weight", "inv_freq"))
