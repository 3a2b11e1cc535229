"""The trials that find one fact about a model, and that the scenarios build on."""

import numpy as np

from hf_padkit.engine.probe.failures import suppress_lasting_errors
from hf_padkit.engine.probe.session import Measurement, Probe, trial
from hf_padkit.engine.probe.single_runs import MadeUp
from hf_padkit.models.introspection import main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.restoring import in_mode
from hf_padkit.models.tolerance import largest_gap
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array


@trial()
def runs_alone(probe: Probe) -> Verdict:
    """Find how the model is called, what it returns and how long an input may be."""
    probe.singles.alone(probe.singles.special)
    return Verdict()


@trial(subject="a padded target", cause_of_errors="padding_leaks")
def padded_targets(probe: Probe) -> Verdict:
    """Try whether the first steps of a decoder are unmoved by filler after them."""
    if not probe.inputs.has_targets:
        return Verdict()
    singles, subject = probe.singles, probe.singles.special
    assert subject.target is not None
    padded = MadeUp(subject.inputs, np.append(subject.target, [singles.filler] * 4))
    if not singles.alone(subject).agrees([main_output(singles.run(padded))[0][: len(subject.target)]]):
        return Verdict("padding_leaks", "the decoder's outputs depend on how far its input is padded")
    return Verdict()


@trial()
def positions(probe: Probe) -> Verdict | Measurement:
    """Find the `position_ids` that reproduce the model's own, and where they start."""
    singles, gaps = probe.singles, dict[int, float]()
    refusal = Verdict("wrong_position_ids", "it takes no position_ids, or none that give its own results")
    seen = [first for _, first in singles.tables.lookups]
    candidates = dict.fromkeys([probe.rules.first_position, 0, *seen, singles.filler + 1, 1])
    subject = singles.plain if probe.inputs.pad_id in singles.special_tokens else singles.special  # a pad may get none
    with suppress_lasting_errors():
        alone = singles.alone(subject)
        for first in candidates if probe.inputs.reads_text else ():
            # An index beyond a table would be fatal on a GPU, so large pad ids are not tried as offsets.
            if (first <= 3 or first in seen) and 0 not in gaps.values():
                output = singles.run(subject, position_ids=first + np.arange(len(subject.inputs))[None])
                gaps[first] = largest_gap([main_output(output)[0]], alone.results)
        best = min(gaps, key=lambda first: gaps[first])
        return Measurement(Verdict() if alone.explains(gaps[best]) else refusal, {"first_position": best})
    return refusal


@trial()
def first_label_unused(probe: Probe) -> Measurement:
    """Find whether a causal model's loss shifts the labels."""
    shifts = probe.rules.shifts_labels
    if probe.rules.task.is_causal:
        singles = probe.singles
        ids = singles.examples[0][None]

        def loss_on(scored: Array) -> float:
            return float(singles.run(MadeUp(ids[0]), labels=np.where(scored, ids, IGNORED))["loss"])

        with suppress_lasting_errors():
            # With no other label, a shifted loss has nothing to average. Only an auxiliary loss needs a closer look.
            first = np.arange(ids.size) == 0
            shifts = not loss_on(first) > 0 or loss_on(~first) == loss_on(ids >= 0)
    verdict = Verdict() if shifts else Verdict("wrong_labels", "its loss does not shift the labels")
    return Measurement(verdict, {"shifts_labels": shifts})


@trial()
def causal(probe: Probe) -> Verdict:
    """Try whether the states of an example's first tokens are unmoved by its later ones."""
    singles, looks_ahead = probe.singles, Verdict("examples_leak", "its tokens see those after them")
    if probe.inputs.has_targets:
        return looks_ahead
    example = singles.examples[2]
    half = len(example) // 2
    changed = np.append(example[:half], singles.another(2).inputs[half:])
    runs = (singles.run(MadeUp(ids), output_hidden_states=True) for ids in (example, changed))
    before, after = ([run["hidden_states"][-1][0, :half]] for run in runs)
    is_unmoved = singles.alone(singles.special).explains(largest_gap(after, before), same_shapes=True)
    return Verdict() if is_unmoved else looks_ahead


@trial(subject="a pass in training mode")
def no_noise_in_training(probe: Probe) -> Verdict:
    """Find the noise that no setting tells of. Under it, two examples differ even in the tokens that they share."""
    singles, alone = probe.singles, probe.singles.alone(probe.singles.special)
    with in_mode(probe.model, training=True):
        trained = main_output(singles.run(singles.special))[0]
    if alone.explains(largest_gap([trained], alone.results), same_shapes=True):
        return Verdict()
    return Verdict("unknown", "it trains with dropout or other noise, which each example must draw for itself")
