"""Says how many positions and rows the cache of a batch may hold by default."""

from dataclasses import dataclass

import torch
from torch import nn

from hf_padkit.models.introspection import device_of, setting_of

# A CPU that runs out of memory kills the process, so its share is fixed and small.
_CPU_CACHE_BYTES = 2 << 30
_SHARE_OF_FREE_GPU_MEMORY = 0.4
# A GPU step is bound by launching kernels, which takes about as long as reading this much.
_GPU_STEP_BYTES = 16 << 30


@dataclass(frozen=True)
class CacheBudget:
    positions: int
    rows: int
    batch_cost: float
    """One more batch costs as much as this many cached positions, since each of its steps reads all weights."""


def cache_budget(model: nn.Module) -> CacheBudget:
    width, heads = setting_of(model, "hidden_size") or 1024, setting_of(model, "num_attention_heads")
    if isinstance(heads, int) and isinstance(shared := setting_of(model, "num_key_value_heads"), int):
        width = shared * (setting_of(model, "head_dim") or width // heads)
    weights, device = list(model.parameters()), device_of(model)
    per_position = 2 * (setting_of(model, "num_hidden_layers") or 12) * width * max(2, weights[0].element_size())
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
