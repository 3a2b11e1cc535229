"""How many positions a batch of `generate` should hold by default, from the size of the model's cache."""

from dataclasses import dataclass

import torch
from torch import nn

from hf_padkit.models.anatomy import device_of, setting_of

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
    """What one more batch costs, in cached positions: each of its steps reads all weights once more."""


def cache_budget(model: nn.Module) -> CacheBudget:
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
