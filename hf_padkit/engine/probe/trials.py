"""The trials of the strategies: what each builds on, and then its scenario."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hf_padkit.engine.probe import scenarios
from hf_padkit.engine.probe.failures import CannotRunError, raise_if_passing
from hf_padkit.engine.probe.head_trial import sparse_head
from hf_padkit.engine.probe.measurements import (
    causal,
    first_label_unused,
    no_noise_in_training,
    padded_targets,
    positions,
    runs_alone,
)
from hf_padkit.engine.probe.session import Measurement, Probe, Trial, has_own_kernel, trial
from hf_padkit.engine.probe.single_runs import MadeUp
from hf_padkit.engine.strategies.cached_prefixes import CACHED_PREFIXES
from hf_padkit.engine.strategies.compact import COMPACT, COMPACT_SHARING
from hf_padkit.engine.strategies.flat import (
    COMPILED_FLAT_ROW,
    COMPILED_PREFIX_TREE,
    FLAT_ROW,
    FLAT_ROW_ON_OWN_ATTENTION,
    PREFIX_TREE,
)
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS, LEFT_PADDING, RIGHT_PADDING
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.models.attention.backend import attention_needs, can_switch_attention
from hf_padkit.models.attention.masks import MORE_THAN_SDPA
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import largest_gap

__all__ = [
    "causal",
    "first_label_unused",
    "no_noise_in_training",
    "padded_targets",
    "positions",
    "runs_alone",
    "sparse_head",
]

Outcome = Verdict | Measurement


def in_its_scenario(strategy: Strategy, probe: Probe) -> Outcome:
    return scenarios.verdict_in(scenarios.scenario_for(strategy), strategy, probe)


@trial(cause_of_errors="examples_leak")
def equal(probe: Probe) -> Outcome:
    """Examples of one length fail only where the rows of a batch affect each other."""
    if probe.rules.right.safe or probe.rules.left.safe:
        return Verdict()  # that trial had other rows beside its subject
    try:
        return in_its_scenario(EQUAL_LENGTHS, probe)
    except Exception as error:
        raise_if_passing(error)
        if probe.inputs.pad_id is None and "pad" in str(error).lower() and not isinstance(error, CannotRunError):
            return Verdict("pad_id_mismatch", "its config has no pad id, so it cannot find a row's last token")
        raise


def _padded(strategy: Strategy, probe: Probe) -> Verdict:
    """Where even rows of equal length fail, that is the cause to report."""
    verdict = probe.run(Trial(strategy.name, partial(in_its_scenario, strategy), "a padded batch", "padding_leaks"))
    if verdict == scenarios.LEFT.leaks and strategy.kind == "left" and probe.rules.output == "example":
        verdict = Verdict("wrong_padding_side", "its head reads the first column, which then holds padding")
    return verdict if verdict.safe or probe.verdict(equal).safe else probe.verdict(equal)


right = Trial("right", partial(_padded, RIGHT_PADDING), kernels="model's")
left = Trial("left", partial(_padded, LEFT_PADDING), kernels="model's")


@trial()
def left_without_positions(probe: Probe) -> Verdict:
    """Rotary positions are relative, so a shift of a whole row only changes its rounding."""
    if not (verdict := probe.verdict(left)).positions:
        return verdict
    subject, rules = probe.singles.plain, probe.rules.with_verdicts({left.name: Verdict()})
    run = probe.together(LEFT_PADDING, rules, [probe.singles.another(2), subject])
    if verdict.safe and probe.singles.alone(subject).agrees(run.results):
        return Verdict()
    return Verdict("wrong_position_ids", "it needs position_ids, and those of its images are not known")


flat = Trial("flat", partial(in_its_scenario, FLAT_ROW_ON_OWN_ATTENTION), "a flat row", "examples_leak", "model's")
"""A padding-free row under a plain `model(**batch)`, with the attention that the model has now."""


def _on_padkit_attention(strategy: Strategy, probe: Probe) -> Outcome:
    # A model with flash attention keeps that for flat rows, but its prefix trees run on padkit's.
    has_flash = "flash" in (probe.rules.attention or "")
    if not has_flash and (has_own_kernel(probe.rules) or not can_switch_attention(probe.model)):
        return Verdict("unknown", "its attention cannot be switched") if probe.verdict(flat).safe else probe.rules.flat
    with attention_needs() as needs:
        outcome = in_its_scenario(strategy, probe)
    if isinstance(outcome, Measurement) and has_flash and MORE_THAN_SDPA in needs:
        return Verdict("unknown", "its flash attention has terms that SDPA lacks")  # eager would take far more memory
    return outcome


flat_on_padkit = Trial(
    "flat_on_padkit", partial(_on_padkit_attention, FLAT_ROW), "a flat row", "examples_leak", "padkit's"
)
prefix_tree = Trial("prefix_tree", partial(_on_padkit_attention, PREFIX_TREE), "a prefix tree", kernels="padkit's")


@trial(subject="a flat row without a mask", kernels="padkit's")
def compiled_flat(probe: Probe) -> Outcome:
    """The examples are too short to show a window, so each layer's arguments are also held to its mask."""
    if not (uncompiled := probe.verdict(flat_on_padkit)).safe:
        return uncompiled
    with attention_needs() as needs:
        probe.together(FLAT_ROW, probe.rules, scenarios.FLAT.batch(probe, probe.singles.plain))
    if needs:
        return Verdict("unknown", f"it is compiled, and its attention needs {' and '.join(sorted(needs))}")
    return in_its_scenario(COMPILED_FLAT_ROW, probe)


def _after(bases: Sequence[Trial], strategy: Strategy, probe: Probe) -> Outcome:
    failures = (verdict for verdict in map(probe.verdict, bases) if not verdict.safe)
    return next(failures, None) or in_its_scenario(strategy, probe)


compiled_tree = Trial(
    "compiled_tree",
    partial(_after, [compiled_flat, prefix_tree], COMPILED_PREFIX_TREE),
    "a prefix tree without a mask",
    kernels="padkit's",
)
compact = Trial("compact", partial(_after, [right], COMPACT), "a compacted batch", kernels="model's")
compact_sharing = Trial(
    "compact_sharing", partial(_after, [right], COMPACT_SHARING), compact.subject, kernels="model's"
)


@trial(subject="going on from its cache", kernels="model's")
def cached_prefixes(probe: Probe) -> Outcome:
    probe.verdict(compact_sharing)  # the stages leave to it what their rows still have in common
    return _after([right], replace(CACHED_PREFIXES, at_every_fork=True), probe)


def _same_bits(strategy: Strategy, batches: Sequence[Sequence[int]], probe: Probe) -> Verdict:
    """Try `bitwise=True` at the model's own precision: does each example keep its bits in a batch?"""
    inputs, limit = probe.inputs, probe.rules.hard_limit
    target = inputs.tokens(3) if inputs.has_targets else None
    with batch_invariant_kernels() as kernels:
        for lengths in batches:
            batch = [
                MadeUp(inputs.example(min(length, limit or length)), target, is_subject=True) for length in lengths
            ]
            together, *alone = (probe.together(strategy, probe.rules, rows).results for rows in (batch, *zip(batch)))
            if cause := kernels.why_bits_differ(largest_gap(together, [result for [result] in alone])):
                return Verdict("unknown", cause)
    return Verdict()


same_bits_flat = Trial("same_bits_flat", partial(_same_bits, FLAT_ROW, [(1, 2), (5, 5, 19, 37)]), kernels="real")
same_bits_equal = Trial("same_bits_equal", partial(_same_bits, EQUAL_LENGTHS, [(7, 7), (19, 19, 19)]), kernels="real")

PADDING: tuple[Trial, ...] = (right, padded_targets, equal)
EVERY_TRIAL: tuple[Trial, ...] = (*PADDING, left, flat, flat_on_padkit, positions, first_label_unused)

_TRIALS_BY_STRATEGY: dict[str, tuple[Trial, ...]] = {
    trials[0].name: trials
    for trials in (
        *zip([compiled_tree, compiled_flat, prefix_tree, cached_prefixes, flat_on_padkit, flat]),
        (compact_sharing, *PADDING),
        (compact, *PADDING),
        PADDING,
        (left, padded_targets, equal),
        (equal, padded_targets),
    )
}


def trials_of(strategy: Strategy) -> tuple[Trial, ...]:
    """The first one decides. A strategy without a trial of its own gets the scenario for its traits."""
    if not strategy.batches:
        return ()
    general = Trial(strategy.name, partial(in_its_scenario, strategy), strategy.description, kernels="model's")
    general = replace(general, kernels="padkit's") if strategy.uses_padkit_attention else general
    return _TRIALS_BY_STRATEGY.get(strategy.name, (general,))


def same_bits_trial(strategy: Strategy) -> Trial:
    return same_bits_flat if strategy.skips_padding else same_bits_equal
