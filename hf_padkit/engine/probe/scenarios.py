"""The table of made-up batches, and the one way in which a strategy is held to them.

A scenario puts a subject among neighbours. The batch runs twice, with other neighbours and another filler. The subject
must not move between the two, and must get what it gets alone. Where it does not, the scenario's repairs propose
other arguments for the model, until one set works or none is left.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from hf_padkit.engine.comparison import perturbed
from hf_padkit.engine.probe.failures import CannotRunError, raise_if_passing, suppress_lasting_errors
from hf_padkit.engine.probe.measurements import padded_targets, positions
from hf_padkit.engine.probe.session import Measurement, Probe
from hf_padkit.engine.probe.single_runs import MadeUp
from hf_padkit.engine.probe.token_wise_modules import token_wise_roles
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.models.attention.backend import routes_taken
from hf_padkit.models.conditions import facts_of
from hf_padkit.models.introspection import has_experts
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.tolerance import largest_gap
from hf_padkit.rows.ragged import Array

Finding = Literal["right", "leaks", "differs", "other route"]
"""As alone; moved by its neighbours or the filler; unmoved but not as alone; or not computed as the strategy says."""

_SAYS_THAT_IT_LEAKS = "keep packed sequences apart"


@dataclass(frozen=True)
class Attempt:
    """One strategy with one proposal for the model's arguments, which its verdict in `rules` holds."""

    probe: Probe
    strategy: Strategy
    rules: ModelRules

    @property
    def proposal(self) -> Verdict:
        return self.rules.verdict(self.strategy.name)

    def proposing(self, **changes: Any) -> "Attempt":
        proposal = replace(self.proposal, **changes)
        return replace(self, rules=self.rules.with_verdicts({self.strategy.name: proposal}))


Repair = Callable[[Attempt, Finding | Exception], Attempt | None]


@dataclass(frozen=True)
class Scenario:
    batch: Callable[[Probe, MadeUp], list[MadeUp]]
    """A function from the subject to its batch, with new neighbours each time."""
    leaks: Verdict
    differs: Verdict
    first_attempt: Callable[[Attempt], Attempt | Verdict] = lambda attempt: attempt
    repairs: Sequence[Repair] = ()
    has_neighbours: bool = True
    """False where every example is a subject, so that one run is enough."""


def verdict_in(scenario: Scenario, strategy: Strategy, probe: Probe) -> Verdict | Measurement:
    """The subject holds the special tokens. Only where that fails is it tried without them, and then with each."""
    singles = probe.singles
    first = scenario.first_attempt(Attempt(probe, strategy, probe.rules.with_verdicts({strategy.name: Verdict()})))
    if isinstance(first, Verdict):
        return first
    attempt, finding = _repaired(scenario, first, singles.special)
    if singles.special_tokens and finding not in ("right", "leaks") and not _says_that_it_leaks(finding):
        attempt, finding = _repaired(scenario, first, singles.plain)
        if finding == "right":
            unsafe = tuple(token for token in singles.special_tokens if not _is_right_with(token, attempt))
            attempt = attempt.proposing(unsafe_tokens=unsafe)
    if finding == "right":
        rules = attempt.rules
        return Measurement(attempt.proposal, {"first_position": rules.first_position, "token_wise": rules.token_wise})
    if _says_that_it_leaks(finding):
        return Verdict("examples_leak", "its kernels cannot keep the examples of a flat row apart")
    if isinstance(finding, Exception):
        raise finding
    if finding == "other route":
        return Verdict("unknown", "its attention is more than SDPA can compute")
    return scenario.leaks if finding == "leaks" else scenario.differs


def _repaired(scenario: Scenario, attempt: Attempt, subject: MadeUp) -> tuple[Attempt, Finding | Exception]:
    repairs = list(scenario.repairs)
    finding: Finding | Exception
    while True:
        try:
            attempt, finding = _compared(scenario, attempt, subject)
        except CannotRunError:
            raise
        except Exception as error:
            raise_if_passing(error)
            finding = error
        if finding == "right" or _says_that_it_leaks(finding):
            return attempt, finding
        repaired = ((repair, repair(attempt, finding)) for repair in repairs)
        if (found := next(((repair, better) for repair, better in repaired if better), None)) is None:
            return attempt, finding
        repairs.remove(found[0])
        attempt = found[1]


def _compared(scenario: Scenario, attempt: Attempt, subject: MadeUp) -> tuple[Attempt, Finding]:
    probe, strategy, batch = attempt.probe, attempt.strategy, scenario.batch(attempt.probe, subject)
    alone = probe.singles.alone(*(example for example in batch if example.is_subject))
    with routes_taken() as routes:
        run = probe.together(strategy, attempt.rules, batch)
    if scenario.has_neighbours:
        # The shapes stay as they are, so rounding cannot explain a difference. A model may find the padding by its
        # own pad id, and then that id stays and only its embedding changes.
        keeps_the_filler = attempt.proposal.needs_pad_id
        other_filler = int(probe.inputs.tokens(1)[0]) if probe.inputs.reads_text else 3
        with perturbed(probe.model, 1.0, ~run.layout.real) if keeps_the_filler else nullcontext():
            batch_again = scenario.batch(probe, subject)
            again = probe.together(strategy, attempt.rules, batch_again, None if keeps_the_filler else other_filler)
        gap = largest_gap(again.results, run.results)
        is_flat = run.layout.kind == "flat"
        if not alone.explains(gap, same_shapes=True) or (gap > 0 and is_flat and _neighbours_never_move_a_bit(probe)):
            return attempt, "leaks"
    if not alone.agrees(run.results):
        return attempt, "differs"
    if strategy.attention_route and routes != {strategy.attention_route}:
        return attempt, "other route"
    caveat = "" if strategy.shares_prefixes else probe.singles.pooler_caveat(batch, run.outputs)
    return attempt.proposing(reason=caveat), "right"


def _neighbours_never_move_a_bit(probe: Probe) -> bool:
    """Half precision could hide a leak in its tolerance, unless the same shapes are seen to give the very same bits.

    Experts round by how the tokens are routed, and int8 picks its outliers across the batch.
    """
    if probe.rounding < 1e-6 or has_experts(probe.model):
        return False
    batches = (among_equals(probe, probe.singles.plain) for _ in range(2))
    return largest_gap(*(probe.together(EQUAL_LENGTHS, probe.rules, batch).results for batch in batches)) == 0


def _is_right_with(token: int, attempt: Attempt) -> bool:
    """Both examples get the token, since a classifier may insist on equally many EOS tokens in all rows."""
    singles = attempt.probe.singles
    neighbour, subject = (singles.holding([token], singles.examples[index]) for index in (2, 1))
    batch = [MadeUp(neighbour, singles.target), singles.subject(subject)]
    if not singles.runs_alone(batch[1]):
        return True  # the model itself takes no such row
    with suppress_lasting_errors():
        return singles.alone(batch[1]).agrees(attempt.probe.together(attempt.strategy, attempt.rules, batch).results)
    return False


def _says_that_it_leaks(finding: Finding | Exception) -> bool:
    return isinstance(finding, Exception) and _SAYS_THAT_IT_LEAKS in str(finding)


# The batches


def among_equals(probe: Probe, subject: MadeUp) -> list[MadeUp]:
    return [probe.singles.another(1), probe.singles.another(1), subject]


def _between_others(probe: Probe, subject: MadeUp) -> list[MadeUp]:
    return [probe.singles.another(0), subject, probe.singles.another(2)]


def _beside_a_short_subject(probe: Probe, subject: MadeUp) -> list[MadeUp]:
    """A row that is mostly padding shows faults that a longer one hides."""
    short = probe.singles.subject(probe.singles.examples[0])
    return [subject, probe.singles.another(2), short if probe.singles.runs_alone(short) else probe.singles.another(0)]


def _padded_on_the_right(probe: Probe, subject: MadeUp) -> list[MadeUp]:
    """A causal model's tokens come before their padding, so a second subject would show nothing more."""
    return (_between_others if probe.rules.task.is_causal else _beside_a_short_subject)(probe, subject)


def _with_uneven_targets(probe: Probe, subject: MadeUp) -> list[MadeUp]:
    short, _, long = _between_others(probe, subject)
    if subject.target is None or not probe.verdict(padded_targets).safe:
        return [short, subject, long]
    return [replace(short, target=probe.inputs.tokens(7)), subject, replace(long, target=probe.inputs.tokens(2))]


def _behind_branches(probe: Probe, subject: MadeUp) -> list[MadeUp]:
    """Two neighbours part from the subject early and late. With a decoder, they have its source and targets part."""

    def branches_of(sequence: Array) -> list[Array]:
        forks = (len(sequence) // 4, 2 * len(sequence) // 3)
        rests = (probe.inputs.tokens(len(sequence) - size + 1, unlike=sequence[size]) for size in forks)
        return [np.append(sequence[:size], rest) for size, rest in zip(forks, rests, strict=True)]

    short = probe.singles.another(0)
    short.inputs[0] = probe.inputs.tokens(1, unlike=subject.inputs[0])[0]
    if subject.target is None:
        return [short, *map(MadeUp, branches_of(subject.inputs)), subject]
    targets = [target[: len(subject.target)] for target in branches_of(subject.target)]
    return [short, *(MadeUp(subject.inputs, target) for target in targets), subject]


def _going_on_from_a_beginning(probe: Probe, subject: MadeUp) -> list[MadeUp]:
    """Some caches go wrong only when they are continued by several tokens, by few, or by more than one chunk."""
    tokens, first = probe.inputs.tokens, subject.inputs
    inner, room = np.append(first, tokens(2)), probe.rules.hard_limit or 128
    rests = [(inner, 1), (inner, 3), (first, 67)]
    examples = [np.append(start, tokens(size))[:room] for start, size in rests]
    return [probe.singles.subject(example) for example in sorted(examples, key=lambda example: example.tolist())]


# The first attempts and the repairs


def _with_positions_if_they_help(attempt: Attempt) -> Attempt | Verdict:
    probe = attempt.probe
    if probe.rules.output == "other":
        return Verdict("wrong_padding_side", "its outputs cannot be traced back to left-padded inputs")
    numbered, batch = attempt.proposing(positions=True), _between_others(probe, probe.singles.special)
    with suppress_lasting_errors():
        ours, plain = (probe.together(attempt.strategy, each.rules, batch).results for each in (numbered, attempt))
        alone = probe.singles.alone(probe.singles.special)
        # A model that derives its positions from the mask, or ignores them, gives the same bits either way.
        if probe.inputs.reads_text and largest_gap(ours, plain) > 0 and alone.agrees(ours):
            return numbered
    return attempt


def _in_one_row(attempt: Attempt) -> Attempt | Verdict:
    probe = attempt.probe
    if probe.rules.output != "tokens" or not probe.inputs.reads_text or probe.inputs.has_targets:
        return Verdict("examples_leak", "it reads a whole row as one example")
    if attempt.strategy.shares_prefixes:
        return attempt.proposing(positions=True)
    return attempt.proposing(positions=True, boundaries=True, example_numbers=facts_of(probe.model).recurrent)


def _with_token_wise_blocks(attempt: Attempt) -> Attempt | Verdict:
    """A whole block saves the most. What right padding needs holds here too."""
    probe, rules = attempt.probe, attempt.rules
    batch = _with_uneven_targets(probe, probe.singles.plain)
    if not (roles := rules.token_wise or token_wise_roles(probe, batch, whole_blocks=True)):
        return Verdict("unknown", "none of its modules was found to treat tokens one by one")
    return replace(attempt, rules=replace(rules, token_wise=roles).with_verdicts({attempt.strategy.name: rules.right}))


def _with_smaller_modules(attempt: Attempt, finding: Finding | Exception) -> Attempt | None:
    """Try a block's linear layers and experts by themselves, unless another strategy already counts on the block."""
    probe = attempt.probe
    if probe.rules.token_wise:
        return None
    roles = token_wise_roles(probe, _with_uneven_targets(probe, probe.singles.plain), whole_blocks=False)
    is_new = roles and roles != attempt.rules.token_wise
    return replace(attempt, rules=replace(attempt.rules, token_wise=roles)) if is_new else None


def _with_its_own_pad_id(attempt: Attempt, finding: Finding | Exception) -> Attempt | None:
    return attempt.proposing(needs_pad_id=True) if finding == "leaks" and attempt.probe.inputs.reads_text else None


def _with_measured_positions(attempt: Attempt, finding: Finding | Exception) -> Attempt | None:
    is_padded = "padding" in attempt.strategy.traits
    if finding != "differs" and (is_padded or not isinstance(finding, Exception)):
        return None
    takes_them, first = attempt.probe.verdict(positions).safe, attempt.probe.rules.first_position
    if (takes_them, first) == (attempt.proposal.positions, attempt.rules.first_position):
        return None
    return replace(attempt, rules=replace(attempt.rules, first_position=first)).proposing(positions=takes_them)


def _without_boundaries(attempt: Attempt, finding: Finding | Exception) -> Attempt | None:
    """The model may just not take them as arguments."""
    return attempt.proposing(boundaries=False) if isinstance(finding, Exception) else None


def _without_example_numbers(attempt: Attempt, finding: Finding | Exception) -> Attempt | None:
    is_refused = isinstance(finding, Exception) and attempt.proposal.example_numbers
    return attempt.proposing(example_numbers=False) if is_refused else None


def _with_example_numbers(attempt: Attempt, finding: Finding | Exception) -> Attempt | None:
    is_untried = attempt.proposal.boundaries and not facts_of(attempt.probe.model).recurrent
    return attempt.proposing(example_numbers=True) if finding == "leaks" and is_untried else None


# The table

_FILLER_LEAKS = Verdict("padding_leaks", "what the padding holds reaches the real tokens, in spite of the mask")
_ROWS_LEAK = Verdict("examples_leak", "rows of a batch change each other even without padding")
_LOOKS_BEYOND = "a token's result depends on more than the tokens before it"
_NOT_TOKEN_WISE = Verdict("padding_leaks", "its results change when its token-wise modules skip the padding")
_CACHE_DIFFERS = Verdict("examples_leak", "its cache gives other results when several tokens go on from it at once")

EQUAL = Scenario(among_equals, _ROWS_LEAK, _ROWS_LEAK)
RIGHT = Scenario(
    _padded_on_the_right,
    leaks=_FILLER_LEAKS,
    differs=Verdict("padding_leaks", "its outputs depend on how wide the batch is"),
    repairs=(_with_its_own_pad_id, _with_measured_positions),
)
LEFT = Scenario(
    _beside_a_short_subject,
    leaks=_FILLER_LEAKS,
    differs=Verdict("wrong_position_ids", "it counts the padding as positions, and position_ids do not stop it"),
    first_attempt=_with_positions_if_they_help,
    repairs=(_with_its_own_pad_id, _with_measured_positions),
)
FLAT = Scenario(
    _between_others,
    leaks=Verdict("examples_leak", "the examples of a flat row see each other"),
    differs=Verdict("wrong_position_ids", "its positions do not restart with each example of a flat row"),
    first_attempt=_in_one_row,
    repairs=(_without_example_numbers, _with_measured_positions, _without_boundaries, _with_example_numbers),
)
TREE = Scenario(
    _behind_branches,
    leaks=Verdict("examples_leak", "examples that begin alike see each other"),
    differs=Verdict("wrong_position_ids", _LOOKS_BEYOND),
    first_attempt=_in_one_row,
    repairs=(_with_measured_positions,),
)
COMPACT = Scenario(
    _with_uneven_targets,
    leaks=_NOT_TOKEN_WISE,
    differs=_NOT_TOKEN_WISE,
    first_attempt=_with_token_wise_blocks,
    repairs=(_with_smaller_modules,),
)
COMPACT_SHARING = replace(
    COMPACT,
    batch=_behind_branches,
    leaks=Verdict("examples_leak", _LOOKS_BEYOND),
    differs=Verdict("examples_leak", _LOOKS_BEYOND),
)
CACHED = Scenario(_going_on_from_a_beginning, _CACHE_DIFFERS, _CACHE_DIFFERS, _in_one_row, has_neighbours=False)


def scenario_for(strategy: Strategy) -> Scenario:
    """Pick by traits, so that a new strategy is tried like those that it resembles."""
    traits = set(strategy.traits)
    if "tree" in traits:
        return CACHED if "compact" in traits else TREE
    if "compact" in traits:
        return COMPACT_SHARING if "sharing" in traits else COMPACT
    if "padding" in traits:
        return LEFT if strategy.kind == "left" else RIGHT
    return FLAT if "flat_row" in traits else EQUAL
