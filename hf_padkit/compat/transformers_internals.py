"""Private names of Transformers' models and of PEFT, and what differs between the supported versions."""

import inspect
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, cache_utils, masking_utils
from transformers.utils import output_capturing

# Older versions count windows and chunks from the start of a flat row, not from the start of each example.
MASKS_RESTART_IN_FLAT_ROWS = hasattr(masking_utils, "remap_positions_for_packed_sequence")

_GENERATION_INPUTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _GENERATION_INPUTS else "past_key_values"

ATTENTION_SETTING = "_attn_implementation_internal"
"""Where one config keeps its attention. The public setter walks the whole model, and refuses some models."""
ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")
"""The attributes of a PEFT layer that say which adapters it applies."""

CAPTURING_HOOKS_FLAG = "_output_capturing_hooks_installed"
"""The attribute by which a model knows that it has the hooks that collect hidden states."""

CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")
"""Where Transformers' layers and torch's wrapper keep the function that recomputes them in the backward pass."""

_WITHOUT_WINDOWS = {
    "DynamicLayer": "DynamicLayer",
    "DynamicSlidingWindowLayer": "DynamicLayer",
    "DynamicCompressedLayer": "DynamicCompressedLayer",
    "DummyLayer": "DummyLayer",
    "LinearAttentionLayer": "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer": "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionAndFullAttentionLayer",
}
CACHE_LAYERS_WITHOUT_WINDOWS: dict[type, type] = {
    getattr(cache_utils, name): getattr(cache_utils, whole)
    for name, whole in _WITHOUT_WINDOWS.items()
    if hasattr(cache_utils, name)
}
"""It maps each kind of cache layer whose rows padkit can copy to the kind that keeps every token.

In older versions a recurrent model has a cache class of its own, and only the first two kinds exist.
"""

sampling_loop_of = attrgetter("_sample")
beam_search_of = attrgetter("_beam_search")


def recurrent_states_of(layer: object) -> list[dict[Any, Any]]:
    """Gives the dicts in which a cache layer keeps its states, each of which is None or has a row for each sequence."""
    names = ("conv_states", "recurrent_states", "compression_tails", "compressed_states")
    return [vars(layer)[name] for name in names if name in vars(layer)]


def set_recurrent_length(layer: object, length: int) -> None:
    """A recurrent cache layer counts its tokens itself, and the masks of the other layers may go by that count."""
    own = vars(layer)
    if (count := own.get("cumulative_length_linear")) is not None:
        own["cumulative_length_linear"] = torch.full_like(count, length)
    # Sparse attention keeps a summary of each group of a row's real tokens, counted from the row's first.
    for name, summaries in own.get("compressed_states", {}).items():
        group = own["compression_tails"][name].shape[1] if name in own["compression_tails"] else 1
        missing = math.ceil(length / group) - summaries.shape[1]
        own["compressed_states"][name] = torch.nn.functional.pad(summaries, (0, 0, 0, missing))


def attention_of(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def supports_sdpa(model_class: object) -> bool:
    return getattr(model_class, "_supports_sdpa", False)


def can_load(auto_class: Any, config: PreTrainedConfig) -> bool:
    return type(config) in auto_class._model_mapping


def mask_query_length(arguments: Mapping[str, Any]) -> int:
    """The number of queries in a call of a mask function. Older versions pass their positions instead."""
    return int(arguments["q_length"]) if "q_length" in arguments else len(arguments["cache_position"])


def mask_device(arguments: Mapping[str, Any]) -> torch.device:
    return torch.device(arguments["device"] if "device" in arguments else arguments["cache_position"].device)


def remembers_lengths(module: torch.nn.Module) -> bool:
    """Rotary embeddings, BigBird's attention and Reformer's hashing all change with the inputs that they have seen."""
    return any(hasattr(module, name) for name in ("rope_type", "inv_freq", "set_attention_type", "num_buckets"))


def forget_long_inputs(module: torch.nn.Module) -> None:
    """Gives a dynamic rotary embedding the frequencies that it was built with."""
    own = vars(module)
    if "dynamic" in str(own.get("rope_type")) and "original_max_seq_len" in own:
        # The names have a prefix where each type of layer has frequencies of its own.
        own.update({name: own["original_max_seq_len"] for name in own if name.endswith("max_seq_len_cached")})
        for name in [*own, *dict(module.named_buffers(recurse=False, remove_duplicate=False))]:
            if name.endswith("original_inv_freq"):
                setattr(module, name.replace("original_", ""), getattr(module, name).clone())


def forget_last_sequence(module: torch.nn.Module) -> None:
    """Empty the states that a layer like RecurrentGemma's has kept, in place of a cache, from an earlier call."""
    if hasattr(type(module), "_setup_cache") and not isinstance(module, PreTrainedModel):
        for attributes in map(vars, module.modules()):
            states = [name for name, value in attributes.items() if torch.is_tensor(value) and "state" in name]
            attributes.update(dict.fromkeys(states))
            for name in {"key_states", "value_states"}.intersection(states):  # older versions ask whether they exist
                del attributes[name]


def flag_for_hidden_states(layers: list[int]) -> bool | list[int]:
    """Gives the value of `output_hidden_states` that keeps just these layers'. Older versions keep those of all."""
    return layers if hasattr(output_capturing, "selected_hidden_states") else True
