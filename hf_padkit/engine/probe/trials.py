"""The trials of padding and of the flat row. Each holds one strategy to the same examples run alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hf_padkit.engine.probe.failures import raise_if_passing, suppress_lasting_errors
from hf_padkit.engine.probe.session import Measurement, Probe, Trial, has_own_kernel, trial
from hf_padkit.engine.probe.single_runs import BatchRun
from hf_padkit.engine.probe.special_tokens import with_unsafe_tokens
from hf_padkit.engine.strategies.flat import FLAT_ROW, FLAT_ROW_ON_OWN_ATTENTION
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS, LEFT_PADDING, RIGHT_PADDING
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.models.attention.backend import attention_needs, can_switch_attention, routes_taken
from hf_padkit.models.attention.masks import MORE_THAN_SDPA
from hf_padkit.models.introspection import has_experts, main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import largest_gap
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array

_SAYS_THAT_IT_LEAKS = "keep packed sequences apart"


@trial(kernels="model's")
def right(probe: Probe) -> Verdict:
    return _padded(probe, RIGHT_PADDING)


@trial(kernels="model's")
def left(probe: Probe) -> Verdict:
    return _padded(probe, LEFT_PADDING)


@trial()
def left_without_positions(probe: Probe) -> Verdict:
    """Rotary positions are relative, so a shift of a whole row only changes its rounding."""
    if not (verdict := probe.verdict(left)).positions:
        return verdict
    singles = probe.singles
    if verdict.safe and singles.reference.agrees(_run(probe, LEFT_PADDING, Verdict(), singles.examples).results):
        return Verdict()
    return Verdict("wrong_position_ids", "it needs position_ids, and those of its images are not known")


@trial(cause_of_errors="examples_leak")
def equal(probe: Probe) -> Verdict:
    """Examples of one length fail only where the rows of a batch affect each other."""
    if probe.rules.right.safe or probe.rules.left.safe:
        return Verdict()  # the longest row of that trial had no padding
    singles = probe.singles
    try:
        run = _run(probe, EQUAL_LENGTHS, Verdict(), [singles.another(2), singles.another(2), singles.examples[2]])
    except Exception as error:
        raise_if_passing(error)
        if probe.inputs.pad_id is None and "pad" in str(error).lower():
            return Verdict("pad_id_mismatch", "its config has no pad id, so it cannot find a row's last token")
        raise
    if not singles.reference.explains(largest_gap(run.results[2:], singles.alone[2:])):
        return Verdict("examples_leak", "rows of a batch change each other even without padding")
    return Verdict()


@trial(subject="a flat row", cause_of_errors="examples_leak", kernels="model's")
def flat(probe: Probe) -> Verdict:
    """Tries a padding-free row under a plain `model(**batch)`, with the attention that the model has now."""
    return _flat(probe, FLAT_ROW_ON_OWN_ATTENTION)


@trial(subject="a flat row", cause_of_errors="examples_leak", kernels="padkit's")
def flat_on_padkit(probe: Probe) -> Verdict:
    # A model with flash attention keeps that for flat rows, but its prefix trees build on this verdict.
    has_flash = "flash" in (probe.rules.attention or "")
    if has_flash or (can_switch_attention(probe.model) and not has_own_kernel(probe.rules)):
        with attention_needs() as needs:
            verdict = _flat(probe, FLAT_ROW)
        if verdict.safe and has_flash and MORE_THAN_SDPA in needs:  # eager attention would take far more memory
            return Verdict("unknown", "its flash attention has terms that SDPA lacks")
        return verdict
    return Verdict("unknown", "its attention cannot be switched") if probe.verdict(flat).safe else probe.rules.flat


@trial(subject="a padded target", cause_of_errors="padding_leaks")
def padded_targets(probe: Probe) -> Verdict:
    """Tries whether the first steps of a decoder are unmoved by filler after them."""
    if not probe.inputs.has_targets:
        return Verdict()
    singles = probe.singles
    longer = np.append(singles.targets[2], [singles.filler] * 4)[None]
    result = main_output(singles.run(2, decoder_input_ids=longer))[0][: len(singles.targets[2])]
    if not singles.reference.explains(largest_gap([result], singles.alone[2:])):
        return Verdict("padding_leaks", "the decoder's outputs depend on how far its input is padded")
    return Verdict()


@trial()
def positions(probe: Probe) -> Verdict | Measurement:
    """Finds the `position_ids` that reproduce the model's own, and where they start."""
    singles, gaps = probe.singles, dict[int, float]()
    refusal = Verdict("wrong_position_ids", "it takes no position_ids, or none that give its own results")
    seen = [first for _, first in singles.tables.lookups]
    with suppress_lasting_errors():
        for first in dict.fromkeys([0, *seen, singles.filler + 1, 1] if probe.inputs.reads_text else []):
            # An index beyond a table would be fatal on a GPU, so large pad ids are not tried as offsets.
            if (first <= 3 or first in seen) and 0 not in gaps.values():
                output = singles.run(2, position_ids=first + np.arange(len(singles.examples[2]))[None])
                gaps[first] = largest_gap([main_output(output)[0]], singles.alone[2:])
        best = min(gaps, key=lambda first: gaps[first])
        return Measurement(Verdict() if singles.reference.explains(gaps[best]) else refusal, {"first_position": best})
    return refusal


@trial()
def first_label_unused(probe: Probe) -> Measurement:
    """Finds whether a causal model's loss shifts the labels."""
    shifts = probe.rules.shifts_labels
    if probe.rules.task.is_causal:
        singles = probe.singles
        ids = singles.examples[0][None]

        def loss_on(scored: Array) -> float:
            return float(singles.run(0, labels=np.where(scored, ids, IGNORED))["loss"])

        with suppress_lasting_errors():
            # With no other label, a shifted loss has nothing to average. Only an auxiliary loss needs a closer look.
            first = np.arange(ids.size) == 0
            shifts = not loss_on(first) > 0 or loss_on(~first) == loss_on(ids >= 0)
    verdict = Verdict() if shifts else Verdict("wrong_labels", "its loss does not shift the labels")
    return Measurement(verdict, {"shifts_labels": shifts})


@trial()
def causal(probe: Probe) -> Verdict:
    """Tries whether the states of an example's first tokens are unmoved by its later ones."""
    singles, looks_ahead = probe.singles, Verdict("examples_leak", "its tokens see those after them")
    if probe.inputs.has_targets:
        return looks_ahead
    example = singles.examples[2]
    half = len(example) // 2
    runs = (
        singles.run(2, ids, output_hidden_states=True)
        for ids in (example, np.append(example[:half], singles.another(2)[half:]))
    )
    before, after = ([run["hidden_states"][-1][0, :half]] for run in runs)
    return Verdict() if singles.reference.explains(largest_gap(after, before), same_shapes=True) else looks_ahead


PADDING: tuple[Trial, ...] = (right, padded_targets, equal)
EVERY_TRIAL: tuple[Trial, ...] = (*PADDING, left, flat, flat_on_padkit, positions, first_label_unused)


def _run(
    probe: Probe, strategy: Strategy, candidate: Verdict, examples: Sequence[Array], filler: int | None = None
) -> BatchRun:
    """`candidate` says what the model is passed, and becomes the verdict if the results are right."""
    return probe.singles.together(strategy, probe.rules.with_verdicts({strategy.name: candidate}), examples, filler)


def _padded(probe: Probe, strategy: Strategy) -> Verdict:
    """Where even rows of equal length fail, that is the cause to report."""
    padding = Trial(strategy.name, partial(_padding_verdict, strategy), "a padded batch", "padding_leaks")
    verdict = probe.run(padding)
    return verdict if verdict.safe or probe.verdict(equal).safe else probe.verdict(equal)


def _padding_verdict(strategy: Strategy, probe: Probe) -> Verdict:
    singles, on_the_left = probe.singles, strategy.kind == "left"
    if on_the_left and probe.rules.output == "other":
        return Verdict("wrong_padding_side", "its outputs cannot be traced back to left-padded inputs")
    candidate, run = _with_positions_if_they_help(probe, strategy)
    leaks = _filler_moves_the_results(probe, strategy, candidate, run)
    if leaks and probe.inputs.reads_text:
        # It may find the padding by its own pad id, so that id stays and only its embedding changes.
        candidate = replace(candidate, needs_pad_id=True)
        with probe.inputs.perturbed(1.0, ~strategy.layout(singles.examples).real):
            leaks = _filler_moves_the_results(probe, strategy, candidate, run)
    if leaks and on_the_left and probe.rules.output == "example":
        return Verdict("wrong_padding_side", "its head reads the first column, which then holds padding")
    if leaks:
        return Verdict("padding_leaks", "what the padding holds reaches the real tokens, in spite of the mask")
    if singles.reference.agrees(run.results):
        return with_unsafe_tokens(probe, strategy, replace(candidate, reason=singles.pooler_caveat(run.outputs)))
    if on_the_left:
        return Verdict("wrong_position_ids", "it counts the padding as positions, and position_ids do not stop it")
    return Verdict("padding_leaks", "its outputs depend on how wide the batch is")


def _with_positions_if_they_help(probe: Probe, strategy: Strategy) -> tuple[Verdict, BatchRun]:
    singles, explains = probe.singles, probe.singles.reference.explains
    plain = _run(probe, strategy, Verdict(), singles.examples)
    plain_gap = largest_gap(plain.results, singles.alone)
    if (strategy.kind == "left" or not explains(plain_gap)) and probe.verdict(positions).safe:
        numbered = _run(probe, strategy, Verdict(positions=True), singles.examples)
        gap = largest_gap(numbered.results, singles.alone)
        # A model that derives its positions from the mask, or ignores them, gives the same bits either way.
        if largest_gap(numbered.results, plain.results) > 0 and (gap <= plain_gap or explains(gap)):
            return Verdict(positions=True), numbered
    return Verdict(), plain


def _filler_moves_the_results(probe: Probe, strategy: Strategy, candidate: Verdict, before: BatchRun) -> bool:
    """The shapes stay as they are and only the filler changes, so rounding cannot explain a difference."""
    other_filler = int(probe.inputs.tokens(1)[0]) if probe.inputs.reads_text else 3
    after = _run(probe, strategy, candidate, probe.singles.examples, None if candidate.needs_pad_id else other_filler)
    return not probe.singles.reference.explains(largest_gap(after.results, before.results), same_shapes=True)


def _flat(probe: Probe, strategy: Strategy) -> Verdict:
    if probe.singles.facts()["output"] != "tokens" or not probe.inputs.reads_text or probe.inputs.has_targets:
        return Verdict("examples_leak", "it reads a whole row as one example")
    candidate = Verdict(positions=probe.verdict(positions).safe, boundaries=True)
    try:
        verdict = _flat_verdict(probe, strategy, candidate)
        if (
            not verdict.safe
            and (numbered := _flat_verdict(probe, strategy, replace(candidate, example_numbers=True))).safe
        ):
            verdict = numbered
    except Exception as error:
        raise_if_passing(error)
        if _SAYS_THAT_IT_LEAKS in str(error):
            return Verdict("examples_leak", "its kernels cannot keep the examples of a flat row apart")
        # The model may just not take the boundaries as arguments.
        verdict = _flat_verdict(probe, strategy, replace(candidate, boundaries=False))
    return with_unsafe_tokens(probe, strategy, verdict)


def _flat_verdict(probe: Probe, strategy: Strategy, candidate: Verdict) -> Verdict:
    singles = probe.singles
    with routes_taken() as routes:
        among_others = _run(probe, strategy, candidate, [singles.another(0), singles.examples[1], singles.another(2)])
        run = _run(probe, strategy, candidate, singles.examples)
    gap = largest_gap(among_others.results[1:2], run.results[1:2])
    if not singles.reference.explains(gap, same_shapes=True) or (gap > 0 and _neighbours_never_move_a_bit(probe)):
        return Verdict("examples_leak", "the examples of a flat row see each other")
    if not singles.reference.agrees(run.results):
        return Verdict("wrong_position_ids", "its positions do not restart with each example of a flat row")
    if strategy.attention_route and routes != {strategy.attention_route}:
        return Verdict("unknown", "its attention is more than SDPA can compute")
    return replace(candidate, reason=singles.pooler_caveat(run.outputs))


def _neighbours_never_move_a_bit(probe: Probe) -> bool:
    """Half precision could hide a leak in its tolerance, unless the same shapes are seen to give the very same bits.

    Experts round by how the tokens are routed, and int8 picks its outliers across the batch.
    """
    if probe.rounding < 1e-6 or has_experts(probe.model):
        return False
    singles = probe.singles
    batches = ([singles.another(2), singles.examples[2], singles.another(2)] for _ in range(2))
    first, second = (_run(probe, EQUAL_LENGTHS, Verdict(), batch).results[1:2] for batch in batches)
    return largest_gap(first, second) == 0
