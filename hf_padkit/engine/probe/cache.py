"""The one cache of verdicts. `rules_for` runs the trials that a call needs, once for each set of conditions."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import nn

from hf_padkit.compat.transformers_internals import attention_of
from hf_padkit.engine.probe.failures import CannotRunError, PassingError
from hf_padkit.engine.probe.session import Probe, Trial, has_own_kernel, run_probe
from hf_padkit.engine.probe.trials import EVERY_TRIAL
from hf_padkit.errors import PadkitWarning
from hf_padkit.models import introspection
from hf_padkit.models.conditions import conditions_key, conditions_of
from hf_padkit.models.length_dependence import length_faults_of
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.precision import is_half
from hf_padkit.models.state import given_up_for, lock_of, state_of

Measure = Callable[..., ModelRules]
"""A function like `rules_for`, without the model."""

# A model that keeps changing must not fill the memory with verdicts that no longer hold.
_MOST_ENTRIES = 32


@dataclass(frozen=True)
class _Wanted:
    trials: Sequence[Trial]
    alternatives: Sequence[Sequence[Trial]]

    def next_trial(self, rules: ModelRules) -> Trial | None:
        needed: list[Trial] = []
        for group in self.alternatives:
            needed += group
            if not group or group[0].name not in rules.verdicts or rules.verdict(group[0].name).safe:
                break
        return next((trial for trial in (*needed, *self.trials) if trial.name not in rules.verdicts), None)


def rules_for(
    model: nn.Module, trials: Iterable[Trial] = EVERY_TRIAL, *, alternatives: Sequence[Sequence[Trial]] = ()
) -> ModelRules:
    """Return what `model` allows, with the verdicts of at least these trials.

    The groups of `alternatives` are run in turn until the first trial of one passes. All trials run together where
    they can, because setting up the probe is the slow part. It leaves no trace, and waits for no other process.
    """
    model, wanted = introspection.unwrap(model), _Wanted(tuple(trials), alternatives)
    with lock_of(model):
        key, entries = conditions_key(model), state_of(model).rules
        rules = entries.pop(key, None) or _unmeasured_rules(model)
        try:
            while wanted.next_trial(rules):
                rules = _measured_further(model, rules, wanted)
        except PassingError as error:
            return _interrupted(rules, wanted, error).with_verdicts(given_up_for(model))
        finally:
            entries[key] = rules
            if len(entries) > _MOST_ENTRIES:
                del entries[next(iter(entries))]
        return rules.with_verdicts(failures) if (failures := given_up_for(model)) else rules


def _measured_further(model: nn.Module, rules: ModelRules, wanted: _Wanted) -> ModelRules:
    """Run the next wanted trials that need the same kind of kernels."""
    first, probes = wanted.next_trial(rules), list[Probe]()
    assert first is not None
    on_real_kernels = first.kernels == "real"

    def run_trials(probe: Probe) -> None:
        probes.append(probe)
        while (trial := wanted.next_trial(probe.rules)) and (trial.kernels == "real") == on_real_kernels:
            probe.verdict(trial)

    try:
        run_probe(model, rules, run_trials, on_real_kernels=on_real_kernels)
    except CannotRunError as error:
        rules = probes[-1].rules if probes else rules
        failed = wanted.next_trial(rules) or first
        rules = _after_failed_single_runs(model, rules, failed, error)
    else:
        rules = probes[-1].rules
    for trial in probes[-1].trials_run if probes else ():
        if rules.verdict(trial.name).safe and _will_run_on_other_kernels(model, rules, trial):
            rules = _confirmed(model, rules, trial)
    return rules


def _after_failed_single_runs(model: nn.Module, rules: ModelRules, failed: Trial, error: CannotRunError) -> ModelRules:
    unknown = Verdict("unknown", f"it could not be measured, since {error}")
    if rules.measured:
        return rules.with_verdicts({failed.name: unknown})
    verdicts = {trial.name: unknown for trial in (failed, *EVERY_TRIAL)} | {"equal": Verdict()}
    if introspection.has_fixed_frames(model):  # Whisper's inputs are never padded, and its decoder is causal
        verdicts["padded_targets"] = Verdict()
    return replace(rules, verdicts={**verdicts, **rules.verdicts})


def _interrupted(rules: ModelRules, wanted: _Wanted, error: PassingError) -> ModelRules:
    """Count the missing trials as failed, for this call alone."""
    reason = f"it could not be measured just now ({error})"
    message = f"{rules.name} runs in safer and slower batches for this call, since {reason}."
    warnings.warn(message, PadkitWarning, stacklevel=3)
    while trial := wanted.next_trial(rules):
        rules = rules.with_verdicts({trial.name: Verdict("unknown", reason, lasting=False)})
    return rules


def _will_run_on_other_kernels(model: nn.Module, rules: ModelRules, trial: Trial) -> bool:
    if has_own_kernel(rules):
        return trial.kernels in ("model's", "padkit's")
    conditions = conditions_of(model)
    will_move = conditions.device.type != introspection.device_of(model).type
    return trial.kernels == "padkit's" and bool(conditions.autocast or is_half(model) or will_move)


def _confirmed(model: nn.Module, rules: ModelRules, trial: Trial) -> ModelRules:
    """Run the trial again, to show that the real kernels run and agree. A single run that fails shows nothing."""
    with suppress(CannotRunError):
        second = run_probe(model, rules, lambda probe: probe.run(trial), on_real_kernels=True)
        if not second.safe:
            reason = f"on its own device and at its own precision, {second.reason}"
            warnings.warn(f"{rules.name} takes a slower path, since {reason}.", PadkitWarning, stacklevel=2)
            return rules.with_verdicts({trial.name: replace(second, reason=reason)})
    return rules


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
