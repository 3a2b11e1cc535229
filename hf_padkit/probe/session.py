"""The probe, and the conditions under which it measures a model."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from hf_padkit.compat.accelerate_internals import is_partitioned
from hf_padkit.compat.torch_internals import eagerly
from hf_padkit.compat.transformers_internals import ATTENTION_SETTING, attention_of
from hf_padkit.models.attention import NAME
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.introspection import config_of, configs_of, core_of, device_of
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.precision import HALF_DTYPES, computes_in, in_float32, is_half
from hf_padkit.models.restoring import (
    as_if_fresh,
    calls_go_unchanged,
    evaluating,
    keeping_rng,
    seed_rng,
    setting,
)
from hf_padkit.probe.inputs import CannotRunError, ProbeInputs, SingleRuns

Result = TypeVar("Result")
_LARGE, _MOST_WEIGHTS = 20_000_000, 300_000_000
_DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_INNER_WIDTHS = ("intermediate_size", "moe_intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim")


class Probe:
    """One sitting with a model. Trials share its probe_inputs, its single runs and each other's verdicts."""

    def __init__(self, model: nn.Module, rules: ModelRules, rounding: float) -> None:
        self.model, self.rules, self.rounding = model, rules, rounding
        self.inputs = ProbeInputs(model)

    def verdict(self, trial: Callable[["Probe"], Verdict]) -> Verdict:
        if trial.__name__ not in self.rules.verdicts:
            self.rules.verdicts[trial.__name__] = trial(self)
        return self.rules.verdicts[trial.__name__]

    @cached_property
    def singles(self) -> SingleRuns:
        return SingleRuns(self.inputs, self.rules, self.rounding)


@dataclass
class Workplace:
    """Where and how a Trainer will run a model that it has not readied yet."""

    device: torch.device
    autocast: torch.dtype | None
    shards: bool
    twins: dict[nn.Module, nn.Module] = field(default_factory=dict)


workplace: ContextVar[Workplace | None] = ContextVar("workplace", default=None)


def conditions_of(model: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """The device on which the model will run, and the dtype of its autocast."""
    if place := workplace.get():
        return place.device, place.autocast
    kind = (device := device_of(model)).type
    return device, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def examine(
    model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result], *, as_it_runs: bool = False
) -> Result:
    """Calls `experiment` without leaving a trace and without any collective.

    It runs in float32 where the kernels allow, or with `as_it_runs` on the real device and at the real precision.
    A small twin stands in for a model that cannot run alone, or that is large and waits on the CPU to be sharded.
    """
    run = _examine_as_it_runs if as_it_runs else _examine_in_float32
    with keeping_rng(model), quietly(), warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        place, alone = workplace.get(), can_run_alone(model)
        elsewhere = place is not None and device_of(model).type != place.device.type
        waits = place is not None and place.shards and device_of(model).type == "cpu" and _is_large(model)
        for twin in _twins_of(model) if not alone or waits or (as_it_runs and elsewhere) else ():
            with suppress(CannotRunError), torch.device("cpu"):
                result = run(_as_it_will_run(twin, model) if as_it_runs else twin, rules, experiment)
                if place:
                    place.twins[model] = twin
                return result
        if alone:
            return run(model, rules, experiment)
    raise CannotRunError("its weights are sharded or absent, and no small twin could be built from its config")


@contextmanager
def quietly() -> Iterator[None]:
    """Hides what Transformers logs about inputs that the user never gave."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _examine_in_float32(model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result]) -> Result:
    """Flash attention has no float32 kernel, so padkit's stands in for it. Quantised layers have no stand-in."""
    for stands_in in () if computes_in(model) else (False, True) if has_own_kernel(rules) else (False,):
        try:
            with _isolated(model), in_float32(model), padkit_attention(model) if stands_in else nullcontext():
                return experiment(Probe(model, rules, torch.finfo(torch.float32).eps))
        except CannotRunError:
            if not (is_half(model) or has_own_kernel(rules)):
                raise
    return _examine_as_it_runs(model, rules, experiment)


def _examine_as_it_runs(model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result]) -> Result:
    autocast, device = conditions_of(model)[1], device_of(model).type
    if autocast is None and "flash" in (rules.attention or "") and not is_half(model):
        autocast = torch.bfloat16  # it can only ever run under some autocast
    dtypes = {autocast, computes_in(model), *(weight.dtype for weight in model.parameters())} & {*HALF_DTYPES}
    rounding = max(torch.finfo(dtype).eps for dtype in (torch.float32, *filter(None, dtypes)))
    with _isolated(model), torch.autocast(device, autocast, enabled=autocast is not None, cache_enabled=False):
        return experiment(Probe(model, rules, rounding))


def has_own_kernel(rules: ModelRules) -> bool:
    return rules.attention not in ("eager", "sdpa", NAME, None)


@contextmanager
def _isolated(model: nn.Module) -> Iterator[None]:
    with as_if_fresh(model), evaluating(model), _woken(model), setting(calls_go_unchanged, True), eagerly():
        yield


@contextmanager
def _woken(model: nn.Module) -> Iterator[None]:
    """Lends random values to weights that are still constant.

    Fresh biases, gates, norms and adapters hide leaks that the first training step would open.
    """
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for weight in model.parameters():
            if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() < 2:
                continue
            values = weight.data.reshape(-1)
            if len(values) and (values[:16] == values[0]).all() and (values == values[0]).all():
                spread = 0.1 if weight.ndim < 2 else min(0.1, weight.shape[-1] ** -0.5)
                jitter = torch.randn(weight.shape, generator=generator, device="cpu") * spread
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data + jitter.to(weight)
        yield


def is_sharded(model: nn.Module) -> bool:
    """Whether a pass would wait for other processes."""
    wrapped = any("FullyShardedDataParallel" in type(module).__name__ for module in model.modules())
    return wrapped or any(isinstance(weight, DTensor) or is_partitioned(weight) for weight in model.parameters())


def can_run_alone(model: nn.Module) -> bool:
    return not is_sharded(model) and not any(weight.is_meta for weight in model.parameters())


def _is_large(model: nn.Module) -> bool:
    return sum(weight.numel() for weight in model.parameters()) > _LARGE


def _twins_of(model: nn.Module) -> Iterator[nn.Module]:
    """Smallest first. Shrinking a setting can break a rule that ties it to another."""
    if (place := workplace.get()) and model in place.twins:
        yield place.twins[model]
        return
    # FSDP swaps the model's class for a subclass of its own.
    kind = next(kind for kind in type(core_of(model)).__mro__ if not kind.__name__.startswith("FSDP"))
    for narrow, shallow in ((True, False), (True, True), (False, True), (False, False)):
        twin = None
        with suppress(Exception):
            _shrink(config := deepcopy(core_of(model).config), narrow=narrow, shallow=shallow)
            with torch.device("meta"):
                size = sum(weight.numel() for weight in kind(deepcopy(config)).parameters())
            seed_rng(model, 0)
            with torch.device("cpu"):
                twin = kind(config).float() if size <= _MOST_WEIGHTS else None
        yield from [twin] if twin is not None else []


def _as_it_will_run(twin: nn.Module, model: nn.Module) -> nn.Module:
    """A copy of the twin with the model's own device, dtype and attention."""
    dtype = next((weight.dtype for weight in model.parameters() if weight.dtype in HALF_DTYPES), torch.float32)
    twin = deepcopy(twin).to(conditions_of(model)[0])
    for weight in twin.parameters():
        weight.data = weight.data.to(dtype)
    for config in configs_of(twin):
        vars(config)[ATTENTION_SETTING] = attention_of(config_of(model))
    return twin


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
