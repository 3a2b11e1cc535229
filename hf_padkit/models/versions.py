"""Everything that differs between the supported versions of Transformers."""

import inspect
from typing import Any

import torch
from transformers import GenerationMixin, masking_utils

# Older versions count windows and chunks from the start of a flat row, not from the start of each example.
MASKS_RESTART_IN_FLAT_ROWS = hasattr(masking_utils, "remap_positions_for_packed_sequence")

_GENERATION_INPUTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _GENERATION_INPUTS else "past_key_values"


def mask_query_length(arguments: dict[str, Any]) -> int:
    """The number of queries in a call of a mask function. Older versions pass their positions instead."""
    return int(arguments["q_length"]) if "q_length" in arguments else len(arguments["cache_position"])


def mask_device(arguments: dict[str, Any]) -> torch.device:
    return torch.device(arguments["device"] if "device" in arguments else arguments["cache_position"].device)
