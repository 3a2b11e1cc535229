"""The trials of the layouts. Each holds one way of batching to the same examples run alone.

A trial is a function from the probe to a verdict, which the rules keep under the function's name.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from hf_padkit.errors import describe
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.attention.backend import can_switch_attention, padkit_attention, routes_taken
from hf_padkit.models.introspection import main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import largest_gap
from hf_padkit.probe.inputs import SingleRuns
from hf_padkit.probe.session import Probe, has_own_kernel
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array

Trial = Callable[[Probe], Verdict]


def right(probe: Probe) -> Verdict:
    return _padded(probe, "right")


def left(probe: Probe) -> Verdict:
    return _padded(probe, "left")


def left_without_positions(probe: Probe) -> Verdict:
    """Rotary positions are relative, so a shift of a whole row only changes its rounding."""
    if not (verdict := probe.verdict(left)).positions:
        return verdict
    singles = probe.singles
    if verdict.safe and singles.reference.agrees(singles.together("left", singles.examples, Verdict())):
        return Verdict()
    return Verdict("wrong_position_ids", "it needs position_ids, and those of its images are not known")


def equal(probe: Probe) -> Verdict:
    """Examples of one length, unpadded. It fails only where the rows of a batch affect each other."""
    if probe.rules.right.safe or probe.rules.left.safe:
        return Verdict()  # the longest row of that trial had no padding
    singles = probe.singles
    try:
        results = singles.together("right", [singles.another(2), singles.another(2), singles.examples[2]], Verdict())
    except Exception as error:
        if probe.inputs.pad_id is None and "pad" in str(error).lower():
            return Verdict("pad_id_mismatch", "its config has no pad id, so it cannot find a row's last token")
        return Verdict("examples_leak", f"a batch fails with {describe(error)}")
    if not singles.reference.explains(largest_gap(results[2:], singles.alone[2:])):
        return Verdict("examples_leak", "rows of a batch change each other even without padding")
    return Verdict()


def flat(probe: Probe) -> Verdict:
    """A padding-free row under a plain `model(**batch)`, with the attention that the model has now."""
    return _flat(probe, switches_attention=False)


def flat_on_padkit(probe: Probe) -> Verdict:
    """A padding-free row once padkit's attention is switched on."""
    if can_switch_attention(probe.model) and not has_own_kernel(probe.rules):
        return _flat(probe, switches_attention=True)
    return Verdict("unknown", "its attention cannot be switched") if probe.verdict(flat).safe else probe.rules.flat


def padded_targets(probe: Probe) -> Verdict:
    """Whether the first steps of a decoder are unmoved by filler after them."""
    if not probe.inputs.has_targets:
        return Verdict()
    singles = probe.singles
    longer = np.append(singles.targets[2], [singles.filler] * 4)[None]
    result = main_output(singles.run(2, decoder_input_ids=longer))[0][: len(singles.targets[2])]
    if not singles.reference.explains(largest_gap([result], singles.alone[2:])):
        return Verdict("padding_leaks", "the decoder's outputs depend on how far its input is padded")
    return Verdict()


def positions(probe: Probe) -> Verdict:
    """Whether some `position_ids` reproduce the model's own. It notes in the rules where they start."""
    singles, gaps = probe.singles, dict[int, float]()
    layout, seen = Layout.of("right", [len(singles.examples[2])]), [first for _, first in singles.tables.lookups]
    with suppress(Exception):
        for first in dict.fromkeys([0, *seen, singles.filler + 1, 1] if probe.inputs.reads_text else []):
            # An index beyond a table would be fatal on a GPU, so large pad ids are not tried as offsets.
            if (first <= 3 or first in seen) and 0 not in gaps.values():
                output = singles.run(2, position_ids=layout.positions(first))
                gaps[first] = largest_gap([main_output(output)[0]], singles.alone[2:])
        probe.rules.first_position = best = min(gaps, key=lambda first: gaps[first])
        if singles.reference.explains(gaps[best]):
            return Verdict()
    return Verdict("wrong_position_ids", "it takes no position_ids, or none that give its own results")


def first_label_unused(probe: Probe) -> Verdict:
    """Whether a causal model's loss shifts the labels. It notes that in the rules."""
    if probe.rules.task.is_causal:
        singles = probe.singles
        ids = singles.examples[0][None]

        def loss_on(scored: Array) -> float:
            return float(singles.run(0, labels=np.where(scored, ids, IGNORED))["loss"])

        with suppress(Exception):
            # With no other label, a shifted loss has nothing to average. Only an auxiliary loss needs a closer look.
            first = np.arange(ids.size) == 0
            probe.rules.shifts_labels = not loss_on(first) > 0 or loss_on(~first) == loss_on(ids >= 0)
    return Verdict() if probe.rules.shifts_labels else Verdict("wrong_labels", "its loss does not shift the labels")


PADDING: tuple[Trial, ...] = (right, padded_targets, equal)
EVERY_TRIAL: tuple[Trial, ...] = (*PADDING, left, flat, flat_on_padkit, positions, first_label_unused)
FALLBACKS: dict[Trial, tuple[Trial, ...]] = {right: (left,), left: PADDING, flat: PADDING, flat_on_padkit: PADDING}


def _padded(probe: Probe, kind: Kind) -> Verdict:
    singles = probe.singles
    try:
        verdict = _padding_verdict(probe, singles, kind)
    except Exception as error:
        verdict = Verdict("padding_leaks", f"a padded batch fails with {describe(error)}")
    return verdict if verdict.safe or probe.verdict(equal).safe else probe.verdict(equal)


def _padding_verdict(probe: Probe, singles: SingleRuns, kind: Kind) -> Verdict:
    if kind == "left" and probe.rules.output == "other":
        return Verdict("wrong_padding_side", "its outputs cannot be traced back to left-padded inputs")
    verdict, examples, explains = Verdict(), singles.examples, singles.reference.explains
    results = singles.together(kind, examples, verdict)
    gap = largest_gap(results, singles.alone)
    if (kind == "left" or not explains(gap)) and probe.verdict(positions).safe:
        # A model that derives its positions from the mask, or ignores them, gives the same bits either way.
        told = singles.together(kind, examples, Verdict(positions=True))
        told_gap = largest_gap(told, singles.alone)
        if largest_gap(told, results) > 0 and (told_gap <= gap or explains(told_gap)):
            verdict, results, gap = Verdict(positions=True), told, told_gap
    caveat = singles.pooler_caveat()

    def moves(filler: int | None = None) -> bool:
        """The shapes stay as they are and only the filler changes, so rounding cannot explain a difference."""
        return not explains(largest_gap(singles.together(kind, examples, verdict, filler), results), same_shapes=True)

    leaks = moves(int(probe.inputs.tokens(1)[0]) if probe.inputs.reads_text else 3)
    if leaks and probe.inputs.reads_text:
        verdict = replace(verdict, needs_pad_id=True)
        with probe.inputs.perturbed(1.0, ~Layout.of(kind, [len(example) for example in examples]).real):
            leaks = moves()
    if leaks and kind == "left" and probe.rules.output == "example":
        return Verdict("wrong_padding_side", "its head reads the first column, which then holds padding")
    if leaks:
        return Verdict("padding_leaks", "what the padding holds reaches the real tokens, in spite of the mask")
    if not explains(gap) and kind == "left":
        return Verdict("wrong_position_ids", "it counts the padding as positions, and position_ids do not stop it")
    if not explains(gap):
        return Verdict("padding_leaks", "its outputs depend on how wide the batch is")
    return replace(verdict, reason=caveat)


def _flat(probe: Probe, *, switches_attention: bool) -> Verdict:
    singles = probe.singles
    if probe.rules.output != "tokens" or not probe.inputs.reads_text or probe.inputs.has_targets:
        return Verdict("examples_leak", "it reads a whole row as one example")

    def attempt(recipe: Verdict) -> Verdict:
        with padkit_attention(probe.model) if switches_attention else nullcontext(), routes_taken() as routes:
            among_others = singles.together(
                "flat", [singles.another(0), singles.examples[1], singles.another(2)], recipe
            )
            results = singles.together("flat", singles.examples, recipe)
        if not singles.reference.explains(largest_gap(among_others[1:2], results[1:2]), same_shapes=True):
            return Verdict("examples_leak", "the examples of a flat row see each other")
        if not singles.reference.agrees(results):
            return Verdict("wrong_position_ids", "its positions do not restart with each example of a flat row")
        if switches_attention and routes != {"per example"}:
            return Verdict("unknown", "its attention is more than SDPA can compute")
        return replace(recipe, reason=singles.pooler_caveat())

    recipe = Verdict(positions=probe.verdict(positions).safe, boundaries=True)
    try:
        verdict = attempt(recipe)
        if not verdict.safe and (numbered := attempt(replace(recipe, example_numbers=True))).safe:
            return numbered
        return verdict
    except Exception:
        try:  # it may just not take the boundaries as arguments
            return attempt(replace(recipe, boundaries=False))
        except Exception as error:
            return Verdict("examples_leak", f"a flat row fails with {describe(error)}")
