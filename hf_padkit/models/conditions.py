"""The conditions under which a model will run, and the facts that decide between strategies without a pass."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import nn

from hf_padkit.compat.accelerate_internals import is_partitioned
from hf_padkit.compat.transformers_internals import attention_of
from hf_padkit.models.attention.backend import can_switch_attention
from hf_padkit.models.fingerprint import fingerprint_of
from hf_padkit.models.introspection import (
    config_of,
    configs_of,
    core_of,
    device_of,
    is_compiled,
    is_encoder_decoder,
    looks_ahead,
    modules_of,
    setting_of,
    weights_of,
)
from hf_padkit.models.precision import is_half
from hf_padkit.models.running_pass import read_once, running_pass

_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}


@dataclass(frozen=True)
class Conditions:
    device: torch.device
    autocast: torch.dtype | None
    threads: int
    """Some CPU kernels round by the number of threads."""
    in_compiled_code: bool = False


@dataclass
class Placement:
    """Where and how a Trainer will run a model that it has not prepared yet."""

    device: torch.device
    autocast: torch.dtype | None
    will_shard: bool
    will_compile: bool
    proxies: dict[nn.Module, nn.Module] = field(default_factory=dict)
    """The proxy model that has served for each model, so that it is built once."""


def conditions_of(model: nn.Module) -> Conditions:
    if placement := running_pass().placement:
        return Conditions(placement.device, placement.autocast, torch.get_num_threads(), placement.will_compile)
    device = device_of(model)
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return Conditions(device, autocast, torch.get_num_threads(), running_pass().in_compiled_code)


@dataclass(frozen=True)
class ModelFacts:
    """These are plain values, so DataLoader workers can choose a strategy without the model."""

    device_type: str
    half_precision: bool
    compiled: bool
    sharded: bool
    attention: str | None
    switchable_attention: bool
    training_noise: str | None
    """What makes two examples get different results for the tokens that they share, as far as settings tell."""
    recurrent: bool
    """Whether its config names layers that carry a state from token to token, beside any attention."""
    bidirectional: bool
    """Whether it has no decoder, and its tokens are known to see those that follow them."""
    router_loss: bool
    activated_adapter: bool


def facts_of(model: nn.Module) -> ModelFacts:
    conditions, placement, config = conditions_of(model), running_pass().placement, config_of(model)
    return ModelFacts(
        device_type=conditions.device.type,
        half_precision=conditions.autocast is not None or is_half(model),
        compiled=conditions.in_compiled_code or is_compiled(model),
        sharded=bool(placement and placement.will_shard) or is_sharded(model),
        attention=attention_of(config),
        switchable_attention=can_switch_attention(model),
        training_noise=_training_noise_of(model),
        recurrent=not _RECURRENT_LAYERS.isdisjoint(setting_of(model, "layer_types") or ()),
        bidirectional=looks_ahead(model) and not is_encoder_decoder(model),
        router_loss=bool(setting_of(model, "output_router_logits")),
        activated_adapter=_has_an_activated_adapter(model),
    )


def _has_an_activated_adapter(model: nn.Module) -> bool:
    configs = getattr(core_of(model), "peft_config", None) or {}
    return any(getattr(config, "alora_invocation_tokens", None) for config in configs.values())


@read_once
def _training_noise_of(model: nn.Module) -> str | None:
    """A trial on a proxy model would not show the noise of adapters or NEFTune, so it is read off the modules."""
    modules = modules_of(model)
    if dropouts := {module for module in modules if isinstance(module, nn.Dropout) and module.p > 0}:
        name, module = next((name, module) for name, module in model.named_modules() if module in dropouts)
        return f"lora_dropout={module.p}" if "lora_dropout" in name else f"a dropout of {module.p} in {name}"
    for name in ("attention_dropout", "neftune_noise_alpha"):
        for rate in [table[name] for table in map(vars, modules) if name in table]:
            if isinstance(rate, int | float) and rate > 0:
                return f"{name}={rate}"
    # These drop whole layers, which happens too seldom for one pass to show it.
    settings = (item for config in configs_of(model) for item in vars(config).items())
    rare = (f"{name}={value}" for name, value in settings if value and ("layerdrop" in name or "drop_path" in name))
    return next(rare, None)


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Tell a `DTensor` without importing its module, which a torch build without `distributed` cannot do."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


@read_once
def is_sharded(model: nn.Module) -> bool:
    """Whether a pass would wait for other processes."""
    # FSDP2 gives a module a subclass of its own, which still tells while the weights are gathered.
    classes, weights = set(map(type, modules_of(model))), weights_of(model)
    wrapped = any(kind.__name__.startswith(("FullyShardedDataParallel", "FSDP")) for kind in classes)
    of_each_class = dict(zip(map(type, weights), weights, strict=True)).values()
    return wrapped or any(map(is_dtensor, of_each_class)) or any(map(is_partitioned, weights))


def can_run_alone(model: nn.Module) -> bool:
    return not is_sharded(model) and not any(weight.is_meta for weight in weights_of(model))


def conditions_key(model: nn.Module) -> Hashable:
    """Return all that must stay the same for verdicts and audits to hold."""
    conditions = conditions_of(model)
    return conditions.device.type, conditions.autocast, conditions.threads, fingerprint_of(model)
