"""The probe runs trials on a model, and leaves no trace on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from transformers.utils import ModelOutput

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.accelerate_internals import autocast_inside
from hf_padkit.compat.transformers_internals import attention_of
from hf_padkit.engine.probe.failures import CannotRunError, raise_if_passing
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.engine.probe.proxy_model import needs_a_proxy, placed_like, proxies_of
from hf_padkit.engine.probe.single_runs import MadeUp, SingleRuns
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.strategy import Pass, Strategy
from hf_padkit.errors import describe
from hf_padkit.layout.record import Layout
from hf_padkit.models.attention import NAME
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.conditions import can_run_alone, conditions_of
from hf_padkit.models.guest import as_a_guest
from hf_padkit.models.introspection import config_of, device_of, main_output, takes, weights_of
from hf_padkit.models.isolation import caught_warnings, private_rng, quietly
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.patching import Interceptor, TorchFunction, with_values
from hf_padkit.models.precision import computes_in, in_float32, is_half, rounding_of, without_accelerates_autocast
from hf_padkit.models.restoring import forgetting_lengths
from hf_padkit.models.running_pass import running_pass
from hf_padkit.models.tolerance import Results

Result = TypeVar("Result")

_MAY_HOLD_A_WEIGHT = {nn.Parameter, list, tuple}


@dataclass(frozen=True)
class Measurement:
    """A trial's verdict, with the fields of `ModelRules` that the trial has found on the way."""

    verdict: Verdict
    facts: Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    name: str
    run: "Callable[[Probe], Verdict | Measurement]" = field(compare=False)
    subject: str = "a batch"
    """An error in the trial is reported as "<subject> fails with ..."."""
    cause_of_errors: str = "unknown"
    kernels: Literal["any", "model's", "padkit's", "real"] = "any"
    """A trial of the model's or padkit's attention is confirmed on the real kernels. A "real" one runs only there."""


def trial(**fields: Any) -> Callable[["Callable[[Probe], Verdict | Measurement]"], Trial]:
    """Makes a `Trial` that is named like the function."""
    return lambda run: Trial(run.__name__, run, **fields)


@dataclass(frozen=True)
class BatchRun:
    results: Results
    """Each subject's part of the main output."""
    outputs: ModelOutput
    layout: Layout


class Probe:
    """The trials of one probe share its made-up inputs, its single runs and each other's verdicts."""

    def __init__(self, model: nn.Module, rules: ModelRules, rounding: float) -> None:
        self.model, self.rules, self.rounding = model, rules, rounding
        self.inputs = ProbeInputs(model)
        self.trials_run: list[Trial] = []

    def verdict(self, trial: Trial) -> Verdict:
        """Runs the trial unless its verdict is known."""
        if trial.name not in self.rules.verdicts:
            verdict = self.run(trial)
            self.rules = self.rules.with_verdicts({trial.name: verdict})
            self.trials_run.append(trial)
        return self.rules.verdict(trial.name)

    def run(self, trial: Trial) -> Verdict:
        try:
            outcome = trial.run(self)
        except CannotRunError:
            raise
        except Exception as error:
            raise_if_passing(error)
            return Verdict(trial.cause_of_errors, f"{trial.subject} fails with {describe(error)}")
        if isinstance(outcome, Measurement):
            self.rules = replace(self.rules, **outcome.facts)
            return outcome.verdict
        return outcome

    @cached_property
    def singles(self) -> SingleRuns:
        """Probes of one call share their single runs, where they run the same kernels."""
        key = SingleRuns, self.model, self.rounding, attention_of(config_of(self.model))
        readings = running_pass().readings
        singles: SingleRuns = (readings or {}).get(key) or SingleRuns(self.inputs, self.rounding)
        if readings is not None:
            readings[key] = singles
        self.inputs = singles.inputs  # so that no neighbour repeats a subject's tokens
        if not self.rules.measured and takes(self.model, "position_ids"):
            self.rules = replace(self.rules, first_position=singles.tables.first_position)
        self.rules = replace(self.rules, **singles.facts)
        return singles

    def together(
        self, strategy: Strategy, rules: ModelRules, examples: Sequence[MadeUp], filler: float | None = None
    ) -> BatchRun:
        """Run the examples through the very code that will lay out and run the user's. `rules` hold what is tried."""
        batch = self.laid_out(strategy, rules, examples, filler)
        results, outputs = self.run_pass(batch, rules)
        subjects = [(result, example) for result, example in zip(results, examples, strict=True) if example.is_subject]
        assert batch.layout is not None
        if rules.output == "other" and batch.layout.has_padding:  # such as virtual tokens, or frames of speech
            results = [result[: len(self.singles.alone(example).results[0])] for result, example in subjects]
        else:
            results = [result for result, _ in subjects]
        return BatchRun(results, outputs, batch.layout)

    def laid_out(
        self, strategy: Strategy, rules: ModelRules, examples: Sequence[MadeUp], filler: float | None = None
    ) -> Pass:
        name = self.inputs.input_name
        rows = [
            {name: example.inputs} | ({} if example.target is None else {"decoder_input_ids": example.target})
            for example in examples
        ]
        fills = {name: (self.inputs.pad_id or 0) * self.inputs.reads_text if filler is None else filler}
        collation = Collation(use="run", pad_values=fills).bound_to(self.model, rules)
        return strategy.lay_out(collation, collation.prepare(rows), list(range(len(rows))))

    def run_pass(self, batch: Pass, rules: ModelRules) -> tuple[Results, ModelOutput]:
        """Return each example's part of the main output, and all outputs."""
        outputs = Runner(self.model, rules).read(
            batch, lambda batch: self.inputs.call(self.inputs.as_choices(batch.inputs))
        )
        output, layout = main_output(outputs), {"tokens": batch.layout, "targets": batch.targets}.get(rules.output)
        is_laid_out = layout is not None and output.shape[:2] == layout.shape
        return layout.split(output) if layout and is_laid_out else list(output), outputs


def run_probe(
    model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result], *, on_real_kernels: bool = False
) -> Result:
    """Calls `experiment` without leaving a trace and without any collective.

    It runs in float32 where the kernels allow, or with `on_real_kernels` on the real device and at the real precision.
    A small proxy model takes the place of one that cannot run alone, or that is large and waits to be sharded.
    """
    run = _run_on_real_kernels if on_real_kernels else _run_in_float32
    with private_rng(), quietly(), caught_warnings(), torch.inference_mode(False):
        for proxy in proxies_of(model) if needs_a_proxy(model, on_real_kernels=on_real_kernels) else ():
            with suppress(CannotRunError), torch.device("cpu"):
                result = run(placed_like(proxy, model, on_real_kernels=on_real_kernels), rules, experiment)
                if placement := running_pass().placement:
                    placement.proxies[model] = proxy
                return result
        if can_run_alone(model):
            return run(model, rules, experiment)
    raise CannotRunError("its weights are sharded or absent, and no small proxy model could be built from its config")


def _run_in_float32(model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result]) -> Result:
    """Flash attention has no float32 kernel, so padkit's attention replaces it. Quantised layers have no such form."""
    attentions = [nullcontext, padkit_attention] if has_own_kernel(rules) else [nullcontext]
    for attention in [] if computes_in(model) else attentions:
        try:
            with _isolated(model), in_float32(model), attention(model):  # type: ignore[operator]
                return experiment(Probe(model, rules, torch.finfo(torch.float32).eps))
        except CannotRunError:
            if not (is_half(model) or has_own_kernel(rules) or _autocast_for(model)):
                raise
    return _run_on_real_kernels(model, rules, experiment)


def _run_on_real_kernels(model: nn.Module, rules: ModelRules, experiment: Callable[[Probe], Result]) -> Result:
    autocast, device = _autocast_for(model), device_of(model).type
    if autocast is None and "flash" in (rules.attention or "") and not is_half(model):
        autocast = torch.bfloat16  # it can only ever run under some autocast
    with (
        _isolated(model),
        without_accelerates_autocast(model) if autocast else nullcontext(),
        torch.autocast(device, autocast, enabled=autocast is not None, cache_enabled=False),
    ):
        return experiment(Probe(model, rules, rounding_of(model, autocast)))


def _autocast_for(model: nn.Module) -> torch.dtype | None:
    autocast: torch.dtype | None = conditions_of(model).autocast or autocast_inside(model)
    return autocast


def has_own_kernel(rules: ModelRules) -> bool:
    return rules.attention not in ("eager", "sdpa", NAME, None)


@contextmanager
def _isolated(model: nn.Module) -> Iterator[None]:
    with as_a_guest(model), forgetting_lengths(model), _RandomAdapters(model):
        yield


class _RandomAdapters(Interceptor):
    """Shows this thread random values in place of the weights that are still constant, which stay as they are.

    Fresh biases, gates, norms and adapters hide leaks that the first training step would open.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        generator, self._stand_ins = torch.Generator().manual_seed(0), dict[int, nn.Parameter]()
        for weight in filter(_is_constant, weights_of(model)):
            spread = 0.1 if weight.ndim < 2 else min(0.1, weight.shape[-1] ** -0.5)
            jitter = torch.randn(weight.shape, generator=generator, device="cpu") * spread
            self._stand_ins[id(weight)] = nn.Parameter(weight.data + jitter.to(weight), requires_grad=False)

    def call(self, function: TorchFunction, /, *args: object, **kwargs: object) -> object:
        if not _MAY_HOLD_A_WEIGHT.isdisjoint(map(type, (*args, *kwargs.values()))):
            args, kwargs = with_values(args, kwargs, lambda value: self._stand_ins.get(id(value), value))
        return function(*args, **kwargs)


def _is_constant(weight: nn.Parameter) -> bool:
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() < 2:
        return False
    values = weight.data.reshape(-1)
    return bool(len(values) and (values[:16] == values[0]).all() and (values == values[0]).all())
