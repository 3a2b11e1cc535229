"""A small random model of the same class, to be measured in place of one that cannot be run."""

from contextlib import suppress
from copy import deepcopy

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from hf_padkit.compat.accelerate_internals import is_partitioned
from hf_padkit.compat.transformers_internals import ATTENTION_SETTING, attention_of
from hf_padkit.models.anatomy import core_of
from hf_padkit.models.attention import NAME

_MOST_WEIGHTS = 300_000_000
_DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_INNER_WIDTHS = ("intermediate_size", "moe_intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim")


def is_sharded(model: nn.Module) -> bool:
    """Whether a pass would wait for other processes."""
    wrapped = any("FullyShardedDataParallel" in type(module).__name__ for module in model.modules())
    return wrapped or any(isinstance(weight, DTensor) or is_partitioned(weight) for weight in model.parameters())


def can_run_alone(model: nn.Module) -> bool:
    return not is_sharded(model) and not any(weight.is_meta for weight in model.parameters())


def shrunken_twins(model: nn.Module) -> list[PreTrainedConfig]:
    """Configs for the twin, smallest first. Shrinking a setting can break a rule that ties it to another."""
    twins = []
    for narrow, shallow in ((True, False), (True, True), (False, True), (False, False)):
        with suppress(Exception):
            config = deepcopy(core_of(model).config)
            _shrink(config, narrow=narrow, shallow=shallow)
            twins.append(config)
    return twins


def build_twin(model: nn.Module, config: PreTrainedConfig) -> nn.Module | None:
    core = core_of(model)
    # FSDP swaps the model's class for a subclass of its own.
    kind = next(kind for kind in type(core).__mro__ if not kind.__name__.startswith("FSDP"))
    with suppress(Exception):
        with torch.device("meta"):
            size = sum(weight.numel() for weight in kind(deepcopy(config)).parameters())
        if size <= _MOST_WEIGHTS:
            with torch.device("cpu"):
                twin: nn.Module = kind(config).float()
            return twin
    return None


def _shrink(config: PreTrainedConfig, *, narrow: bool, shallow: bool) -> None:
    settings = vars(config)
    settings.pop("quantization_config", None)
    if attention_of(config) not in ("eager", "sdpa", NAME, None):
        settings[ATTENTION_SETTING] = NAME  # flash kernels need a GPU; this reads the same boundaries
    for name in _INNER_WIDTHS:
        if isinstance(settings.get(name), int):
            settings[name] = min(settings[name], 64)
    heads = getattr(config, "num_attention_heads", None)
    if narrow and isinstance(heads, int) and heads > 4 and getattr(config, "hidden_size", 1) % heads == 0:
        config.hidden_size = config.hidden_size // heads * 2
        config.num_attention_heads = 2
        if settings.get("num_key_value_heads"):
            config.num_key_value_heads = 2 if config.num_key_value_heads == heads else 1
    for name in _DEPTHS if shallow else ():
        if isinstance(depth := settings.get(name), int):
            per_layer = {key: value for key, value in settings.items() if type(value) is list and len(value) == depth}
            # Deep enough to hold every kind of layer.
            firsts = [kinds.index(kind) + 1 for kinds in per_layer.values() for kind in kinds if isinstance(kind, str)]
            settings[name] = min(depth, max([8, *firsts]))
            settings.update({key: value[: settings[name]] for key, value in per_layer.items()})
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _shrink(part, narrow=narrow, shallow=shallow)
