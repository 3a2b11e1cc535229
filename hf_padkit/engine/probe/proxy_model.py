"""A small model of the same class, with random weights, which the probe measures where the real one cannot run."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_padkit.compat.transformers_internals import ATTENTION_SETTING, attention_of
from hf_padkit.engine.probe.failures import suppress_lasting_errors
from hf_padkit.models.attention import NAME
from hf_padkit.models.conditions import can_run_alone, conditions_of
from hf_padkit.models.introspection import config_of, configs_of, core_of, device_of
from hf_padkit.models.isolation import private_rng
from hf_padkit.models.precision import HALF_DTYPES
from hf_padkit.models.running_pass import running_pass

_LARGE, _MOST_WEIGHTS = 20_000_000, 300_000_000
_SLIM_VOCABULARY, _SLIM_WIDTH, _SLIM_EXPERTS = 2048, 128, 32
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_INNER_WIDTHS = ("intermediate_size", "moe_intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim")


def needs_a_proxy(model: nn.Module, *, on_real_kernels: bool) -> bool:
    if not can_run_alone(model):
        return True
    if (placement := running_pass().placement) is None:
        return False
    device = device_of(model).type
    if device != placement.device.type:
        return on_real_kernels or placement.will_shard
    is_large = sum(weight.numel() for weight in model.parameters()) > _LARGE
    return placement.will_shard and device == "cpu" and is_large


def proxies_of(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the proxy that has served for this model, or else those that its config allows."""
    if (placement := running_pass().placement) and model in placement.proxies:
        yield placement.proxies[model]
        return
    # FSDP swaps the model's class for a subclass of its own.
    kind = next(kind for kind in type(core_of(model)).__mro__ if not kind.__name__.startswith("FSDP"))
    yield from proxies_from(kind, core_of(model).config)


def proxies_from(kind: type[PreTrainedModel], whole: PreTrainedConfig) -> Iterator[nn.Module]:
    """Yield the smallest first. Shrinking a setting can break a rule that ties it to another."""
    for narrow, shallow in ((True, False), (True, True), (False, True), (False, False)):
        proxy = None
        with suppress_lasting_errors():
            _shrink(config := deepcopy(whole), narrow=narrow, shallow=shallow)
            with torch.device("meta"):
                size = sum(weight.numel() for weight in kind(deepcopy(config)).parameters())
            with torch.device("cpu"), private_rng():
                proxy = kind(config).float() if size <= _MOST_WEIGHTS else None
        if proxy is not None:
            yield proxy


def placed_like(proxy: nn.Module, model: nn.Module, *, on_real_kernels: bool) -> nn.Module:
    """Gives the proxy on the model's device, and for its real kernels with its dtype and attention too.

    The model's code may have been patched with kernels that run on that device alone. The proxy itself stays on the
    CPU, so that it holds none of a GPU's memory between probes.
    """
    if not on_real_kernels:
        device = conditions_of(model).device
        return proxy if device.type == "cpu" else deepcopy(proxy).to(device)
    dtype = next((weight.dtype for weight in model.parameters() if weight.dtype in HALF_DTYPES), torch.float32)
    proxy = deepcopy(proxy).to(conditions_of(model).device)
    for weight in proxy.parameters():
        weight.data = weight.data.to(dtype)
    for config in configs_of(proxy):
        vars(config)[ATTENTION_SETTING] = attention_of(config_of(model))
    return proxy


def slimmed(config: PreTrainedConfig) -> tuple[PreTrainedConfig, dict[int, int]]:
    """Return a copy with few tokens, experts and channels, and the real id of each special token that had to move.

    Its model takes no real rows, so it serves only where the probe makes up all inputs.
    """
    config, moved = deepcopy(config), dict[int, int]()

    def within_the_vocabulary(token: object) -> object:
        if isinstance(token, list):
            return list(map(within_the_vocabulary, token))
        is_beyond = isinstance(token, int) and token >= _SLIM_VOCABULARY // 2
        return moved.setdefault(token, _SLIM_VOCABULARY - 1 - len(moved)) if is_beyond else token  # type: ignore[arg-type]

    def slim(part: PreTrainedConfig) -> None:
        settings = vars(part)
        width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
        # Where the heads' size follows from the width, `_shrink` narrows the two together.
        narrows = isinstance(width, int) and width > _SLIM_WIDTH and (settings.get("head_dim") or not heads)
        for name, value in list(settings.items()):
            if name.endswith(("token_id", "token_index")):
                settings[name] = within_the_vocabulary(value)
            elif isinstance(value, int) and "vocab_size" in name:
                settings[name] = min(value, _SLIM_VOCABULARY)
            elif isinstance(value, int) and name in _EXPERT_COUNTS:
                settings[name] = min(value, _SLIM_EXPERTS)
            elif narrows and value == width and name.endswith(("hidden_size", "width")):
                settings[name] = _SLIM_WIDTH
        if narrows and heads:
            _keep_two_heads(part)
        for name in part.sub_configs:
            if (inner := getattr(part, name, None)) is not None:
                slim(inner)

    slim(config)
    return config, {new: real for real, new in moved.items()}


def _keep_two_heads(config: PreTrainedConfig) -> None:
    if vars(config).get("num_key_value_heads"):
        config.num_key_value_heads = 2 if config.num_key_value_heads == config.num_attention_heads else 1
    config.num_attention_heads = 2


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
        _keep_two_heads(config)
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
