"""The audit reruns a few of the user's own examples alone, since a model may treat them otherwise than made-up ones."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import nn

from hf_padkit.compat.torch_internals import eagerly
from hf_padkit.engine.audit_picks import pick_examples
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.engine.strategies.padded import SINGLE_EXAMPLES
from hf_padkit.engine.strategies.ranking import STRATEGIES
from hf_padkit.engine.strategies.strategy import Pass, Strategy
from hf_padkit.errors import PadkitWarning, describe
from hf_padkit.models.conditions import conditions_key, conditions_of, is_sharded
from hf_padkit.models.fingerprint import users_hooks_in
from hf_padkit.models.introspection import core_of, has_experts, unwrap
from hf_padkit.models.isolation import private_rng, quietly
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.precision import rounding_as_it_runs
from hf_padkit.models.restoring import evaluating, keeping_buffers, keeping_state, without_checkpointing
from hf_padkit.models.running_pass import running_pass, running_with
from hf_padkit.models.state import AuditHistory, give_up, lock_of, state_of
from hf_padkit.models.tolerance import ROUNDING_UNITS_IN_FLOAT32, Reference, Results, largest_gap
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths
from hf_padkit.rows.ragged import Array

Read = TypeVar("Read")

_MOST_COST = 0.03
_GROWTH_OF_INTERVALS = 1.25
_MOST_HISTORIES = 64
_MOST_LOGITS = 1 << 25
# With fewer outputs than this, one perturbed run is too small a sample of the rounding noise.
_ENOUGH_OUTPUTS, _RUNS_FOR_FEW_OUTPUTS = 1000, 8


@dataclass(frozen=True)
class Sample:
    """The examples of one pass that an audit takes."""

    strategy: Strategy
    places: list[int]
    sequences: list[Array]
    urgency: Literal["first", "affordable"]


@dataclass(frozen=True)
class Fault:
    strategy: Strategy
    of_sparse_head: bool
    place: int
    """It counts within the sample."""
    gap: float

    @property
    def name(self) -> str:
        return "sparse_head" if self.of_sparse_head else self.strategy.name


Pairs = Callable[[Results], Sequence[tuple[torch.Tensor, torch.Tensor]]]


class Audit:
    """It decides when examples are rerun, compares the results, and gives up what was wrong."""

    def __init__(
        self, model: nn.Module, *, every_call: bool = False, redoes_its_call: bool = False, key: Hashable = None
    ) -> None:
        """With `every_call`, a model with hooks of the user's is audited whenever a new `Audit` is made for it."""
        self.model, self._key = model, hash(conditions_key(unwrap(model)) if key is None else key)
        self._distrusts = every_call and bool(users_hooks_in(model))
        self._redoes_its_call = redoes_its_call
        self._audited: set[Strategy] = set()
        self._own_examples: Counter[Strategy] = Counter()
        self._suspects: set[bytes] = set()
        """These examples showed a fault, so the strategy that takes over must prove itself on them."""
        self._cleared: defaultdict[Strategy, set[bytes]] = defaultdict(set)
        self._has_warned = False

    def sample(self, one: Pass, sequences: Callable[[], Sequence[Array]], *, runs_each: int = 1) -> Sample | None:
        """Gives the examples to rerun if an audit is due. `runs_each` says how often the audit would compute each."""
        if running_pass().is_a_check:
            return None
        history = self._history(one.strategy)
        is_first = not history.audits or (len(one.numbers) > 1 and not history.has_seen_neighbours)
        is_first = is_first or (self._distrusts and one.strategy not in self._audited)
        suspects = self.suspects_in(one, sequences)
        is_first = is_first or bool(suspects)
        lengths = one.layout.lengths if one.layout is not None else np.zeros(1, np.int64)
        has_a_new_length = lengths.max() > 2 * history.longest
        is_time = has_a_new_length or history.positions_since_audit >= history.interval * _GROWTH_OF_INTERVALS
        allowed = history.positions_since_audit * _MOST_COST
        if not is_first and not (is_time and allowed > lengths.min()):
            return None
        own = list(sequences())
        shared = _shared_with_any(own) if one.strategy.shares_prefixes else np.zeros(len(own), np.int64)
        places = pick_examples(own, shared, history.tokens, history.longest, first=suspects)
        # Half precision often needs a perturbed run as well, and a padded batch of them is as wide as the longest.
        runs_each += self.rounding > 1e-6
        targets = 0 if one.targets is None else one.targets.width
        cost = runs_each * len(places) * (max(len(own[at]) for at in places) + targets)
        if not is_first and cost > allowed:
            return None
        return Sample(one.strategy, places, [own[at] for at in places], "first" if is_first else "affordable")

    def count(self, one: Pass) -> None:
        """Notes a pass whose results were kept."""
        if not running_pass().is_a_check:
            history = self._history(one.strategy)
            self._own_examples[one.strategy] += len(one.numbers)
            history.examples += len(one.numbers)
            history.examples_since_audit += len(one.numbers)
            history.positions_since_audit += one.positions

    def find_fault(
        self,
        sample: Sample,
        alone: Callable[..., Results],
        pairs: Pairs,
        *,
        tries_sparse_head: bool = False,
        on_any_process: Callable[[bool], bool] = bool,
    ) -> Fault | None:
        """`alone()` gives each example's outputs from the plain `forward`, and `alone(sparse=True)` by the sparse head.

        `pairs` sets each result of the batch beside what those outputs make of it. Processes that audit in lockstep
        pass `on_any_process`, so that all of them run equally many passes.
        """
        try:
            with without_side_effects(self.model):
                fault = self._compared(sample, alone, pairs, tries_sparse_head, on_any_process)
        except Exception as error:
            # A pass of the audit that fails, if only for lack of memory, shows nothing about the batch.
            logging.getLogger("hf_padkit").info("An audit could not be run: %s", describe(error), exc_info=True)
            fault = None
        if fault is None:
            self._note_audit(sample)
        else:
            self._suspects.update(sequence.tobytes() for sequence in sample.sequences)
        return fault

    def suspects_in(self, one: Pass, sequences: Callable[[], Sequence[Array]]) -> list[int]:
        if not (pending := self._suspects - self._cleared[one.strategy]):
            return []
        places = {sequence.tobytes(): at for at, sequence in enumerate(sequences())}
        return [places[suspect] for suspect in sorted(pending & places.keys())]

    def _compared(
        self,
        sample: Sample,
        alone: Callable[..., Results],
        pairs: Pairs,
        tries_sparse_head: bool,
        on_any_process: Callable[[bool], bool],
    ) -> Fault | None:
        outputs = alone()
        gaps = _gaps(pairs(outputs))
        is_rounding = self._is_rounding(max(gaps), outputs, alone, on_any_process)
        if not on_any_process(not is_rounding):
            return None
        head_gap = max(_gaps(zip(alone(sparse=True), outputs, strict=True))) if tries_sparse_head else 0
        if is_rounding:
            return None
        of_sparse_head = head_gap > 0 and not Reference(_not_empty(outputs), self.rounding).explains(head_gap)
        return Fault(sample.strategy, of_sparse_head, int(np.argmax(gaps)), max(gaps))

    def _is_rounding(
        self, gap: float, outputs: Results, alone: Callable[[], Results], on_any_process: Callable[[bool], bool]
    ) -> bool:
        """It applies the probe's tolerance, and runs perturbed passes only where the gap needs explaining."""
        rounding, outputs = self.rounding, _not_empty(outputs)
        explained = gap == 0 or largest_gap(outputs, outputs) > 0  # a model that gives NaN even alone
        explained = explained or Reference(outputs, rounding).explains(gap)

        def perturbed(units: int = 1) -> list[torch.Tensor]:
            with inputs.perturbed(rounding * units):
                return _not_empty(alone())

        if not on_any_process(not explained):
            return True
        inputs, are_few = ProbeInputs(self.model), sum(output.numel() for output in outputs) < _ENOUGH_OUTPUTS
        for _ in range(_RUNS_FOR_FEW_OUTPUTS if on_any_process(are_few) else 1):
            moved = perturbed()
            explained = explained or Reference(outputs, rounding, moved.copy).explains(gap)
            if not on_any_process(not explained):
                return True
        if rounding < 1e-6 and has_experts(self.model):
            # Rounding can tip a near tie between two experts. A perturbation as large as the tolerance does so too.
            moved = perturbed(ROUNDING_UNITS_IN_FLOAT32)
            return explained or gap <= 2 * largest_gap(moved, outputs)
        return explained

    def give_up(self, fault: Fault, example: str) -> None:
        strategy = fault.strategy
        if fault.of_sparse_head:
            names, cause, what = [fault.name], "unknown", "the sparse head"
        else:
            alike = [strategy, *(one for one in STRATEGIES if strategy.name in one.builds_on)]
            names = [name for one in alike for name in (one.name, f"{one.name} with images")]
            cause = "padding_leaks" if "padding" in strategy.traits else "examples_leak"
            what = strategy.description
        reason = f"an audit found that with {what}, {example} was off by {fault.gap:.2g} from its run alone"
        give_up(self.model, names, Verdict(cause, reason))
        hooks = " A forward hook may be the cause." * bool(users_hooks_in(self.model))
        message = f"{type(core_of(self.model)).__name__} falls back to a safer way of batching, since {reason}.{hooks}"
        affected = self._what_may_be_affected(strategy)
        message += f" That work is done again, {affected or 'and no earlier result is affected'}."
        # One fault often rules out several strategies in a row, and `explain` lists them.
        if affected or not self._has_warned:
            self._has_warned = True
            warnings.warn(message, PadkitWarning, stacklevel=2)

    def _what_may_be_affected(self, strategy: Strategy) -> str | None:
        history, redone = self._history(strategy), self._own_examples[strategy] * self._redoes_its_call
        if history.examples == redone:
            return None
        return (
            f"but earlier results may be affected: {history.examples - redone:,} examples were computed that way, "
            f"{max(0, history.examples_since_audit - redone):,} of them since the last audit"
        )

    @cached_property
    def rounding(self) -> float:
        return rounding_as_it_runs(self.model, conditions_of(self.model).autocast)

    def _note_audit(self, sample: Sample) -> None:
        history = self._history(sample.strategy)
        history.audits += 1
        history.has_seen_neighbours |= len(sample.places) > 1
        history.interval = max(history.interval, history.positions_since_audit * (sample.urgency != "first"))
        history.examples_since_audit = history.positions_since_audit = 0
        history.longest = max(history.longest, *map(len, sample.sequences))
        if sample.sequences[0].dtype.kind == "i":
            history.tokens = np.union1d(history.tokens, np.concatenate(sample.sequences, axis=None))
        self._audited.add(sample.strategy)
        self._cleared[sample.strategy] |= self._suspects & {sequence.tobytes() for sequence in sample.sequences}

    def _history(self, strategy: Strategy) -> AuditHistory:
        histories = state_of(self.model).audits
        if (key := (self._key, strategy.name)) not in histories and len(histories) >= _MOST_HISTORIES:
            del histories[next(iter(histories))]
        return histories.setdefault(key, AuditHistory())


def _not_empty(outputs: Results) -> list[torch.Tensor]:
    """An example without a label has no logits to compare."""
    return [output for output in outputs if output.numel()]


def _gaps(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[float]:
    return [largest_gap([ours.detach().to(own.device)], [own]) if own.numel() else 0 for ours, own in pairs]


def is_a_plain_call(one: Pass) -> bool:
    """Whether the pass is just what its one example would be given alone."""
    is_padded = any(layout is not None and layout.has_padding for layout in (one.layout, one.targets))
    is_bare = len(one.numbers) == 1 and not is_padded and not one.strategy.skips_padding
    return not one.strategy.batches or (is_bare and "position_ids" not in one.inputs)


def logits_fit(rules: ModelRules, single: Pass) -> bool:
    """Otherwise even the run alone takes the sparse head, and only the batching is audited."""
    return single.positions * rules.logit_count <= _MOST_LOGITS


def run_plainly(model: nn.Module, rules: ModelRules, single: Pass, read: Callable[[], Read]) -> Read:
    """Nothing is switched on, but a model that remembers lengths starts afresh."""
    with SINGLE_EXAMPLES.active(model, rules, single):
        return read()


def _shared_with_any(sequences: Sequence[Array]) -> Ints:
    order, shared = alphabetical_order(sequences), np.zeros(len(sequences), np.int64)
    shared[order] = shared_lengths([sequences[at] for at in order])
    return shared


@contextmanager
def without_side_effects(model: nn.Module) -> Iterator[None]:
    """The passes inside run in eval mode, and leave the model and the random generators as they were."""
    with ExitStack() as stack:
        for context in (lock_of(model), private_rng(), quietly(), evaluating(model), eagerly()):
            stack.enter_context(context)
        # FSDP and ZeRO swap a sharded model's weights as they see fit, and must not find them swapped back.
        stack.enter_context(keeping_buffers(model) if is_sharded(model) else keeping_state(model))
        stack.enter_context(without_checkpointing(model))
        stack.enter_context(running_with(bypasses_unpad=True, is_a_check=True, in_compiled_code=False))
        stack.enter_context(running_with(tree=None, step=None, bitwise=None))
        yield
