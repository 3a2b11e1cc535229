"""The probe, and the conditions under which it measures a model."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from hf_padkit.compat.accelerate_internals import is_partitioned
from hf_padkit.compat.transformers_internals import ATTENTION_SETTING, attention_of
from hf_padkit.models.anatomy import core_of
from hf_padkit.models.attention import NAME
from hf_padkit.models.precision import in_float32, is_half
from hf_padkit.models.probe.rules import ModelRules, Verdict
from hf_padkit.models.probe.specimen import CannotRunError, SingleRuns, Specimen
from hf_padkit.models.restoring import as_if_fresh, calls_go_unchanged, evaluating, keeping_rng, seed_rng, setting

Result = TypeVar("Result")
_MOST_WEIGHTS = 300_000_000
_DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_INNER_WIDTHS = ("intermediate_size", "moe_intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim")


class Probe:
    """One sitting with a model. Trials share its specimen, its single runs and each other's verdicts."""

    def __init__(self, model: nn.Module, rules: ModelRules, rounding: float) -> None:
        self.model, self.rules, self.rounding = model, rules, rounding
        self.specimen = Specimen(model)

    def verdict(self, trial: Callable[["Probe"], Verdict]) -> Verdict:
        if trial.__name__ not in self.rules.verdicts:
            self.rules.verdicts[trial.__name__] = trial(self)
        return self.rules.verdicts[trial.__name__]

    @cached_property
    def singles(self) -> SingleRuns:
        return SingleRuns(self.specimen, self.rules, self.rounding)


def examine(model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result]) -> Result:
    """Calls `experiment` without leaving a trace and without any collective.

    The model runs in float32 where its kernels allow. One that cannot run alone is replaced by a small twin.
    """
    with keeping_rng(model), quietly(), warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        if can_run_alone(model):
            return _examine_runnable(model, rules, experiment)
        for config in shrunken_twins(model):
            seed_rng(model, 0)
            if (twin := build_twin(model, config)) is not None:
                with suppress(CannotRunError), torch.device("cpu"):
                    return _examine_runnable(twin, rules, experiment)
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


def _examine_runnable(model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result]) -> Result:
    with as_if_fresh(model), evaluating(model), _woken(model), setting(calls_go_unchanged, True):
        try:
            with in_float32(model):
                return experiment(Probe(model, rules, torch.finfo(torch.float32).eps))
        except CannotRunError:
            if not is_half(model):
                raise
        # Flash attention and quantised layers have no float32 kernels.
        coarsest = max(torch.finfo(weight.dtype).eps for weight in model.parameters() if weight.element_size() == 2)
        return experiment(Probe(model, rules, coarsest))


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
