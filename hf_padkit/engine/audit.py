"""The audit reruns a few of the user's own examples alone, since a model may treat them otherwise than made-up ones."""

import logging
import warnings
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import nn

from hf_padkit.engine.audit_picks import MOST_EXAMPLES, Sample, due_sample, work_that_pays_for
from hf_padkit.engine.comparison import Alone
from hf_padkit.engine.strategies.padded import SINGLE_EXAMPLES
from hf_padkit.engine.strategies.ranking import STRATEGIES
from hf_padkit.engine.strategies.strategy import Pass, Strategy, ids_of
from hf_padkit.errors import PadkitWarning, describe
from hf_padkit.models.conditions import conditions_key, conditions_of
from hf_padkit.models.fingerprint import users_hooks_in
from hf_padkit.models.guest import as_a_guest
from hf_padkit.models.introspection import core_of, unwrap
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.precision import rounding_as_it_runs
from hf_padkit.models.running_pass import running_pass
from hf_padkit.models.state import AuditHistory, give_up, state_of
from hf_padkit.models.tolerance import Reference, Results, largest_gap
from hf_padkit.rows.ragged import Array

Result = TypeVar("Result")
Value = TypeVar("Value")

_MOST_HISTORIES = 64
_MOST_LOGITS = 1 << 25
_MOST_RANGES_NAMED = 12


class Rerun(ABC, Generic[Result]):
    """How an entry point runs the examples of its passes again. That is all that it supplies to an audit."""

    noun = "input"
    """What the user calls an example."""

    @property
    @abstractmethod
    def rules(self) -> ModelRules: ...

    @property
    def uses_sparse_head(self) -> bool:
        return False

    def checked_part(self, batch: Pass, result: Result) -> Pass:
        """For an audit after the pass: return those of its examples whose results can be compared."""
        return batch

    def unfinished(self) -> Collection[int]:
        """Return the numbers of examples that have been in a pass, but whose results nobody has got yet."""
        return ()

    def can_differ(self, batch: Pass) -> bool:
        """False for a pass that is just what its one example would be given alone."""
        is_padded = any(layout is not None and layout.has_padding for layout in (batch.layout, batch.targets))
        is_bare = len(batch.numbers) == 1 and not is_padded and not batch.strategy.skips_padding
        is_plain = not batch.strategy.batches or (is_bare and "position_ids" not in batch.inputs)
        return self.uses_sparse_head or not is_plain

    def sequences(self, batch: Pass) -> Sequence[Array]:
        return ids_of(batch.examples)

    def numbers(self, batch: Pass) -> Sequence[int]:
        """Return the numbers by which the user knows the examples."""
        return [example.number for example in batch.examples] or batch.numbers

    @abstractmethod
    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        """Return one example's outputs from the plain `forward`, or with `sparse` through the sparse head."""

    def paired(self, batch: Pass, result: Result, place: int, alone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For an audit after the pass: return what its result holds for an example, and what `alone` makes of that."""
        raise NotImplementedError

    def together(self, batch: Pass, places: list[int]) -> Results:
        """For an audit before the pass: run these examples by its strategy, and return outputs like `alone`'s."""
        raise NotImplementedError

    def abridged(self, sample: Sample) -> Sample | None:
        """For an audit before the pass: return shorter examples that stand in until whole ones are affordable."""
        return None


class Peers:
    """The processes that must decide as one. The base class is a process that decides for itself."""

    in_lockstep = False
    """Whether every pass is a collective, so that all must run equally many."""

    def agree_on(self, sample: Sample | None) -> tuple[bool, Sample | None]:
        """Return whether an audit takes place, and what this process reruns in it."""
        return sample is not None, sample

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def on_any(self, flag: bool) -> bool:
        return any(self.gather(flag)) if self.in_lockstep else flag


@dataclass(frozen=True)
class _Fault:
    strategy: Strategy
    of_sparse_head: bool
    example: str
    gap: float

    @property
    def name(self) -> str:
        return "sparse_head" if self.of_sparse_head else self.strategy.name


class Audit:
    """Decides when examples are rerun, compares the results, and gives up what was wrong."""

    def __init__(
        self, model: nn.Module, *, every_call: bool = False, streams: bool | None = None, key: Hashable = None
    ) -> None:
        """With `every_call`, a model with hooks of the user's is audited whenever a new `Audit` is made for it.

        Where the audit serves one call, `streams` says whether that hands out its results as it goes. A stream's
        warning names those, and any other call is redone whole.
        """
        self.model, self._streams, self._every_call = model, streams, every_call
        self._computed: defaultdict[Strategy, array[int]] = defaultdict(partial(array, "q"))
        """The numbers of the call's examples that each strategy has computed."""
        self._suspects: set[bytes] = set()
        """The examples that showed a fault, on which the strategy that takes over must prove itself."""
        self._cleared: defaultdict[Strategy, set[bytes]] = defaultdict(set)
        self._has_warned = False
        self.look_at_the_model(key)

    def look_at_the_model(self, key: Hashable = None) -> None:
        """Begin anew with the model as it is now. The user of a stream may have changed it."""
        self._key = hash(conditions_key(unwrap(self.model)) if key is None else key)
        self._distrusts = self._every_call and bool(users_hooks_in(self.model))
        self._audited: set[Strategy] = set()
        self._has_reused = False
        vars(self).pop("rounding", None)

    @cached_property
    def rounding(self) -> float:
        return rounding_as_it_runs(self.model, conditions_of(self.model).autocast)

    def accepts(self, batch: Pass, result: Result, rerun: Rerun[Result], reused: Array | None = None) -> bool:
        """Audit a pass that has run, if one is due. False means that something was given up.

        `reused` is the longest prefix that it has got from a `PrefixCache`.
        """
        if not rerun.can_differ(batch := rerun.checked_part(batch, result)) or running_pass().is_a_check:
            return True
        going_on: list[int] = []
        if reused is not None and len(reused):
            batch = replace(batch, positions=max(1, batch.positions - len(reused)))
            going_on = [
                at for at, ids in enumerate(rerun.sequences(batch)) if np.array_equal(ids[: len(reused)], reused)
            ]
            if not self._has_reused:  # a hook may act otherwise than when the prefix was computed
                self._has_reused = True
                self._audited.discard(batch.strategy)
        sample = self.sample(batch, rerun, runs_each=1, favoured=going_on[:1])
        if sample and (fault := self._fault_in(sample, rerun, Peers(), [result])):
            self._give_up(fault, rerun)
            return False
        self._count(batch, rerun)
        return True

    def accepts_in_advance(self, batches: Sequence[Pass], rerun: Rerun[Result], peers: Peers | None = None) -> bool:
        """Audit passes whose effects could not be undone, such as gradients. All peers must call this together."""
        if running_pass().is_a_check:
            return True
        batches, peers = list(filter(rerun.can_differ, batches)), peers or Peers()
        while True:
            # The pass with the most examples is likeliest to hold one of each kind.
            ranked = sorted(batches, key=lambda batch: (len(self._suspects_in(batch, rerun)), len(batch.numbers)))
            samples = (self.sample(batch, rerun, runs_each=2) for batch in reversed(ranked))
            takes_place, sample = peers.agree_on(next(filter(None, samples), None))
            if not takes_place:
                break
            own_fault = self._fault_in(sample, rerun, peers, []) if sample else None
            if faults := {fault.name: fault for fault in reversed(peers.gather(own_fault)) if fault}:
                for fault in faults.values():
                    self._give_up(fault, rerun)
                return False
            if not self._has_warned:  # after a fault, every pass that holds a suspect has its turn
                break
        for batch in batches:
            self._count(batch, rerun)
        return True

    def sample(
        self, batch: Pass, rerun: Rerun[Result], *, runs_each: int, favoured: Sequence[int] = ()
    ) -> Sample | None:
        """Return the examples to rerun if an audit is due. `runs_each` says how often the audit would compute each."""
        history, suspects = self._history(batch.strategy), self._suspects_in(batch, rerun)
        is_first = not history.audits or (len(batch.numbers) > 1 and not history.has_seen_neighbours)
        is_urgent = is_first or bool(suspects) or (self._distrusts and batch.strategy not in self._audited)
        is_urgent = is_urgent or 0 < history.put_off <= history.positions_since_audit
        sample = due_sample(
            batch,
            partial(rerun.sequences, batch),
            history,
            suspects or favoured,
            is_urgent=is_urgent,
            runs_each=runs_each,
            is_coarse=lambda: self.rounding > 1e-6,
        )
        if sample and sample.is_costly and is_first and not suspects and (shorter := rerun.abridged(sample)):
            return replace(shorter, suspects=sample.suspects, puts_off=work_that_pays_for(sample))
        return sample

    def _suspects_in(self, batch: Pass, rerun: Rerun[Result]) -> list[int]:
        if not (pending := self._suspects - self._cleared[batch.strategy]):
            return []
        places = {sequence.tobytes(): place for place, sequence in enumerate(rerun.sequences(batch))}
        return [places[suspect] for suspect in sorted(pending & places.keys())]

    def _fault_in(self, sample: Sample, rerun: Rerun[Result], peers: Peers, results: list[Result]) -> _Fault | None:
        """`results` holds that of the pass, or nothing if it has not run yet."""
        try:
            with as_a_guest(self.model):
                fault = self._compared(sample, rerun, peers, results)
        except Exception as error:
            if peers.in_lockstep:  # the others are inside a collective that this process has left
                raise
            # A pass of the audit that fails, if only for lack of memory, shows nothing about the batch.
            logging.getLogger("hf_padkit").info("An audit could not be run: %s", describe(error), exc_info=True)
            fault = None
        if fault is None:
            self._note_audit(sample)
        else:
            self._suspects.update(sequence.tobytes() for sequence in sample.suspects)
        return fault

    def _compared(self, sample: Sample, rerun: Rerun[Result], peers: Peers, results: list[Result]) -> _Fault | None:
        batch, places = sample.batch, sample.places
        if peers.in_lockstep:
            places = [places[at % len(places)] for at in range(MOST_EXAMPLES)]

        def each_alone(*, sparse: bool = False) -> Results:
            outputs = []
            for place in places:
                with SINGLE_EXAMPLES.active(self.model, rerun.rules, batch):  # a model that remembers starts afresh
                    outputs.append(rerun.alone(batch, place, sparse=sparse))
            return outputs

        alone = Alone(self.model, each_alone, self.rounding, peers.on_any)
        if not results:
            together = dict(zip(sample.company, rerun.together(batch, sample.company), strict=True))
            # Outputs of another length than the inputs, such as frames of speech, keep some padding at their end.
            ends = [len(own) if rerun.rules.output == "other" else None for own in alone.results]
            ours = [together[place][:end] for place, end in zip(places, ends, strict=True)]
            gaps = _gaps(zip(ours, alone.results, strict=True))
        else:
            gaps = _gaps(rerun.paired(batch, results[0], *pair) for pair in zip(places, alone.results, strict=True))
        gap = 0 if alone.has_nan else max(gaps)
        is_rounding = alone.explains(gap)
        if peers.on_any(not is_rounding):
            is_rounding = alone.tipped_expert_explains(gap) or is_rounding
        if not peers.on_any(not is_rounding):
            return None
        head_gap = max(_gaps(zip(each_alone(sparse=True), alone.results, strict=True))) if rerun.uses_sparse_head else 0
        if is_rounding:
            return None
        plain = Reference([output for output in alone.results if output.numel()], self.rounding)
        example = f"{rerun.noun} {rerun.numbers(batch)[places[int(np.argmax(gaps))]]}"
        return _Fault(batch.strategy, head_gap > 0 and not plain.explains(head_gap), example, gap)

    def _give_up(self, fault: _Fault, rerun: Rerun[Result]) -> None:
        strategy = fault.strategy
        if fault.of_sparse_head:
            names, cause, what = [fault.name], "unknown", "the sparse head"
        else:
            alike = [strategy, *(other for other in STRATEGIES if strategy.name in other.builds_on)]
            names = [name for other in alike for name in (other.name, f"{other.name} with images")]
            cause = "padding_leaks" if "padding" in strategy.traits else "examples_leak"
            what = strategy.description
        reason = f"an audit found that with {what}, {fault.example} was off by {fault.gap:.2g} from its run alone"
        give_up(self.model, names, Verdict(cause, reason))
        hooks = " A forward hook may be the cause." * bool(users_hooks_in(self.model))
        message = f"{type(core_of(self.model)).__name__} falls back to a safer way of batching, since {reason}.{hooks}"
        affected = self._what_may_be_affected(strategy, rerun)
        # One fault often rules out several strategies in a row, and `explain` lists them.
        if affected or not self._has_warned:
            self._has_warned = True
            message += f" That work is done again, {affected or 'and no earlier result is affected'}."
            warnings.warn(message, PadkitWarning, stacklevel=2)

    def _what_may_be_affected(self, strategy: Strategy, rerun: Rerun[Result]) -> str | None:
        history, of_this_call = self._history(strategy), self._computed[strategy]
        given_out = np.setdiff1d(of_this_call, list(rerun.unfinished())).tolist() if self._streams else []
        redone = len(of_this_call) - int(np.isin(of_this_call, given_out).sum())
        # A stream may have given out results under another adapter, which has a history of its own.
        if (earlier := max(len(given_out), history.examples - redone)) <= 0:
            return None
        text = (
            f"but earlier results may be affected: {earlier:,} examples were computed that way, "
            f"{max(0, history.examples_since_audit - redone):,} of them since the last audit"
        )
        if given_out:
            text += f". Run these {rerun.noun}s of this stream again: {_as_ranges(given_out)}"
        return text

    def _count(self, batch: Pass, rerun: Rerun[Result]) -> None:
        history = self._history(batch.strategy)
        history.examples += len(batch.numbers)
        history.examples_since_audit += len(batch.numbers)
        history.positions_since_audit += batch.positions
        if self._streams is not None:
            self._computed[batch.strategy].extend(rerun.numbers(batch))

    def _note_audit(self, sample: Sample) -> None:
        strategy = sample.batch.strategy
        history = self._history(strategy)
        history.audits += 1
        history.put_off = sample.puts_off
        history.has_seen_neighbours |= len(sample.company) > 1
        history.interval = max(history.interval, history.positions_since_audit * (not sample.is_urgent))
        history.examples_since_audit = history.positions_since_audit = 0
        history.longest = max(history.longest, *map(len, sample.sequences))
        if sample.sequences[0].dtype.kind == "i":
            history.tokens = np.union1d(history.tokens, np.concatenate(sample.sequences, axis=None))
        self._audited.add(strategy)
        self._cleared[strategy] |= self._suspects & {sequence.tobytes() for sequence in sample.sequences}

    def _history(self, strategy: Strategy) -> AuditHistory:
        histories = state_of(self.model).audits
        if (key := (self._key, strategy.name)) not in histories and len(histories) >= _MOST_HISTORIES:
            del histories[next(iter(histories))]
        return histories.setdefault(key, AuditHistory())


def logits_fit(rules: ModelRules, single: Pass) -> bool:
    """Otherwise even the run alone takes the sparse head, and only the batching is audited."""
    return single.positions * rules.logit_count <= _MOST_LOGITS


def _gaps(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[float]:
    return [largest_gap([ours.detach().to(alone.device)], [alone]) if alone.numel() else 0 for ours, alone in pairs]


def _as_ranges(numbers: Iterable[int]) -> str:
    """Write `0 to 5, 9`. The smallest gaps are closed until the text is short, so that no number goes missing."""
    distinct = np.unique(list(numbers))
    gaps = np.diff(distinct)
    widest = np.argsort(-gaps, kind="stable")[: _MOST_RANGES_NAMED - 1]
    runs = np.split(distinct, np.sort(widest[gaps[widest] > 1]) + 1)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
