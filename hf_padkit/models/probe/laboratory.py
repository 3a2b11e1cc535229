"""The probe, and the conditions under which it measures a model."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import TypeVar

import torch
from torch import nn

from hf_padkit.models.precision import in_float32, is_half
from hf_padkit.models.probe.rules import ModelRules, Verdict
from hf_padkit.models.probe.specimen import CannotRunError, SingleRuns, Specimen
from hf_padkit.models.probe.twin import build_twin, can_run_alone, shrunken_twins
from hf_padkit.models.restoring import as_if_fresh, evaluating, keeping_rng, seed_rng

Result = TypeVar("Result")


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
    with as_if_fresh(model), evaluating(model), _woken(model):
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
