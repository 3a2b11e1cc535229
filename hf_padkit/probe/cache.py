"""Runs the trials that a call needs, and remembers their verdicts for as long as the model stays the same."""

import warnings
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import nn

from hf_padkit.compat.torch_internals import hooks_of
from hf_padkit.compat.transformers_internals import ADAPTER_SWITCHES, attention_of
from hf_padkit.errors import PadkitWarning
from hf_padkit.models import introspection
from hf_padkit.models.length_dependence import length_faults_of
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.precision import is_half
from hf_padkit.models.restoring import lock_of
from hf_padkit.probe.inputs import CannotRunError
from hf_padkit.probe.saving_trials import prefix_tree
from hf_padkit.probe.session import Probe, conditions_of, examine, has_own_kernel
from hf_padkit.probe.trials import EVERY_TRIAL, FALLBACKS, Trial, flat, flat_on_padkit, left, right

# Ordinary use changes these, and no layout depends on them.
_IRRELEVANT_SETTINGS = {"problem_type", "use_cache", "id2label", "label2id", "architectures", "dtype"}
_known: WeakKeyDictionary[nn.Module, tuple[Hashable, ModelRules]] = WeakKeyDictionary()


def rules_for(model: nn.Module, trials: Iterable[Trial] = EVERY_TRIAL) -> ModelRules:
    """What `model` allows, with the verdicts of at least these trials.

    It leaves no trace on the model, and waits for no other process. The rules are kept until the model's modules,
    dtype, device, config, adapters or hooks change.
    """
    model = introspection.unwrap(model)
    with lock_of(model):
        fingerprint = _fingerprint(model)
        if model not in _known or _known[model][0] != fingerprint:
            _known[model] = fingerprint, _unmeasured_rules(model)
        rules = _known[model][1]
        if missing := [trial for trial in trials if trial.__name__ not in rules.verdicts]:
            before = set(rules.verdicts)
            try:
                examine(model, rules, lambda probe: _run_trials(probe, missing))
            except CannotRunError as error:
                unknown = Verdict("unknown", f"it could not be measured, since {error}")
                given_up = missing if rules.measured else [*missing, *EVERY_TRIAL]
                assumed = {} if rules.measured else _assumed_verdicts(model)
                rules.verdicts = {trial.__name__: unknown for trial in given_up} | assumed | rules.verdicts
            for trial in _with_other_kernels(model, rules):
                if trial.__name__ not in before and rules.verdict(trial.__name__).safe:
                    _confirm(model, rules, trial)
        return rules


def verdict_as_it_runs(model: nn.Module, trial: Trial) -> Verdict:
    """Of a trial that is about the real kernels alone. Some of those go by the number of threads."""
    with lock_of(model):
        rules, name = rules_for(model, ()), f"{trial.__name__} on {torch.get_num_threads()} threads"
        if name not in rules.verdicts:
            try:
                rules.verdicts[name] = examine(model, rules, trial, as_it_runs=True)
            except CannotRunError as error:
                rules.verdicts[name] = Verdict("unknown", f"it could not be measured, since {error}")
        return rules.verdicts[name]


def _with_other_kernels(model: nn.Module, rules: ModelRules) -> tuple[Trial, ...]:
    """The trials whose passes will really run on other kernels than those that they were judged on."""
    device, autocast = conditions_of(model)
    if has_own_kernel(rules):
        return (right, left, flat)
    differs = autocast or is_half(model) or device.type != introspection.device_of(model).type
    return (flat_on_padkit, prefix_tree) if differs else ()


def _confirm(model: nn.Module, rules: ModelRules, trial: Trial) -> None:
    """The same trial again, to show that the real kernels run and agree. A single run that fails shows nothing."""
    with suppress(CannotRunError):
        second = examine(model, replace(rules, verdicts=dict(rules.verdicts)), trial, as_it_runs=True)
        if not second.safe:
            reason = f"on its own device and at its own precision, {second.reason}"
            rules.verdicts[trial.__name__] = replace(second, reason=reason)
            warnings.warn(f"{rules.name} takes a slower path, since {reason}.", PadkitWarning, stacklevel=2)
            rules_for(model, FALLBACKS.get(trial, ()))


def _run_trials(probe: Probe, trials: Iterable[Trial]) -> None:
    """Where a layout fails, so that another must be taken or advised, the next best are tried in the same sitting."""
    for trial in trials:
        if not probe.verdict(trial).safe:
            _run_trials(probe, (one for one in FALLBACKS.get(trial, ()) if one.__name__ not in probe.rules.verdicts))


def _unmeasured_rules(model: nn.Module) -> ModelRules:
    config, task = introspection.config_of(model), introspection.task_of(model)
    return ModelRules(
        name=type(introspection.core_of(model)).__name__,
        task=task,
        encoder_decoder=introspection.is_encoder_decoder(model),
        input_name=introspection.input_name_of(model),
        attention=attention_of(config),
        vocab_size=introspection.vocab_size_of(model),
        pad_id=introspection.pad_id_of(model),
        length_faults=length_faults_of(config),
        shifts_labels=task.is_causal,
        output="targets" if task.feeds_a_decoder else "other",
    )


def _assumed_verdicts(model: nn.Module) -> dict[str, Verdict]:
    """For a model that cannot be measured. Whisper's inputs are never padded, and its decoder is causal."""
    return dict.fromkeys(["equal", "padded_targets"] if introspection.has_fixed_frames(model) else ["equal"], Verdict())


def _fingerprint(model: nn.Module) -> Hashable:
    device, autocast = conditions_of(model)
    parts: list[Hashable] = [device.type, autocast]
    for module in model.modules():
        own = vars(module)
        # Transformers adds its own hooks the first time that hidden states are asked for.
        hooks = [
            number
            for number, hook in hooks_of(module).items()
            if not getattr(hook, "__module__", "").startswith("transformers.")
        ]
        weights = [(w.dtype, w.device, w.shape, type(w)) for w in module.parameters(recurse=False)]
        adapters = [repr(own[name]) for name in ADAPTER_SWITCHES if name in own]
        parts.append((id(type(module).forward), id(own.get("forward")), *hooks, *weights, *adapters))
    for config in introspection.configs_of(model):
        parts.append(repr([item for item in vars(config).items() if item[0] not in _IRRELEVANT_SETTINGS]))
    return tuple(parts)
