"""Cached prefixes that outlive the call: each example goes on from what a `PrefixCache` has of its unscored tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import nn
from transformers.utils import ModelOutput

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.caches import CachedRow, cache_kind_of
from hf_padkit.engine.planner import Workload
from hf_padkit.engine.prefill import Prefill
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.engine.prefix_store import PrefixStore
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.session import Probe, trial
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.cached_prefixes import CACHED_PER_POSITION, CachedPrefixes, Stages
from hf_padkit.engine.strategies.compact import COMPACT_SHARING
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy
from hf_padkit.layout.record import Batch, uploaded
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.fingerprint import checksum_of
from hf_padkit.models.introspection import backbone_of, core_of, main_output
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.patching import patch
from hf_padkit.models.running_pass import running_pass
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import IGNORED

# What mixes tokens runs on the padded stage, and so its memory goes by that.
_PADDED_PER_DISTINCT = 4


@dataclass(frozen=True)
class KeptScoring(CachedPrefixes):
    """Its passes have each label at the position that scores it. Only those positions are sure to get outputs."""

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        return super().obstacle(facts, rules, replace(needs, share_prefixes=True, sequences=()))

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, batch: Pass) -> Iterator[None]:
        backbone, size, store = backbone_of(core_of(model)), pass_size_for(model, rules), running_pass().prefixes
        assert batch.layout is not None and store is not None
        fork_cost = 1 if self.at_every_fork else size.pass_cost
        stages = _KeptStages(model, rules, batch.layout, backbone.forward, size, fork_cost, batch, store)
        with Strategy.active(self, model, rules, batch), store.opened(model), patch(backbone, forward=stages.run):
            yield


@dataclass(frozen=True)
class _Rest:
    """An example with the cached row of its first tokens."""

    columns: Ints
    past: CachedRow | None

    @property
    def new_columns(self) -> Ints:
        return self.columns[self.past.length if self.past else 0 :]


@dataclass
class _KeptStages(Stages):
    batch: Pass
    store: PrefixStore
    _ids: Ints = field(init=False)

    def run_stages(self) -> None:
        self._ids, labels = self.batch.inputs["input_ids"][0].numpy(), self.batch.inputs["labels"][0].numpy()
        unscored: dict[bytes, tuple[Ints, int]] = {}
        for columns, own in zip(
            *(np.split(each, self.tree.offsets[1:]) for each in (self.tree.slots, labels)), strict=True
        ):
            first = int((own != IGNORED).argmax()) if (own != IGNORED).any() else len(own) - 1
            key = columns.tobytes()
            unscored[key] = columns, min(first, unscored[key][1] if key in unscored else first)
        examples = list(unscored.values())
        prefill = Prefill(Runner(self.model, self.rules, prefixes=self.store), self.fork_cost, self._call)
        waiting: list[_Rest] = []
        contexts = [self._ids[columns[:first]] for columns, first in examples]
        for past, places in prefill.branches(contexts, lambda _: self.fork_cost):
            for rest in (_Rest(examples[place][0], past) for place in places):
                widest = max(len(each.columns) for each in (rest, *waiting))
                if widest * (len(waiting) + 1) > CACHED_PER_POSITION * self.size.tokens:
                    self._finish(prefill, waiting)
                    waiting = []
                waiting.append(rest)
        self._finish(prefill, waiting)

    def _call(self, ids: Ints, arguments: Batch) -> ModelOutput:
        """The backbone may have been given embeddings, so each id takes those of a column that holds it."""
        distinct, columns = np.unique(self._ids, return_index=True)
        return self.call(columns[distinct.searchsorted(ids).clip(max=len(distinct) - 1)], arguments)

    def _finish(self, prefill: Prefill, rests: Sequence[_Rest]) -> None:
        """Run what is left of each example. What they still have in common is left to the token-wise modules."""
        shares, columns = self.rules.verdict(COMPACT_SHARING.name).safe, [rest.new_columns for rest in rests]
        strategy, lengths = COMPACT_SHARING if shares else RIGHT_PADDING, np.array([[len(own)] for own in columns])

        def lay_out(members: Ints) -> Pass:
            rows = [columns[at] for at in members]
            return replace(strategy.bare_pass(strategy.layout(rows), rows, self.rules), numbers=members.tolist())

        def read(batch: Pass) -> None:
            own, layout = [rests[at] for at in batch.numbers], batch.layout
            assert layout is not None
            new = [rest.new_columns for rest in own]
            call = partial(self.call, layout.place(np.concatenate(new), 0))
            outputs, rows = prefill.continued_by(call, layout, [rest.past for rest in own if rest.past])
            self.keep(outputs, layout, new)
            self.store.keep([self._ids[rest.columns] for rest in own], rows, (layout.lengths == layout.width).tolist())

        budget, classes = Budget(max_tokens=self.size.tokens), np.array([rest.past is None for rest in rests], np.int64)
        work = Workload(lengths, budget, self.size.pass_cost, lay_out, classes)
        if shares and _share_much(columns):
            work = replace(work, ids=columns, most_padded=_PADDED_PER_DISTINCT * self.size.tokens)
        list(Runner(self.model, self.rules).run(work.passes() if rests else (), read))


def _share_much(columns: Sequence[Ints]) -> bool:
    return bool(columns) and len(np.unique(np.concatenate(columns))) < 0.9 * sum(map(len, columns))


KEPT_SCORING = KeptScoring("kept_prefixes", "flat", "beginnings that a PrefixCache has kept", True)


def why_nothing_can_be_kept(model: nn.Module) -> Verdict:
    if cache_kind_of(model) is None:
        return Verdict("unknown", "its cache holds more than keys, values and recurrent states")
    return Verdict("unknown", "a change of its weights could not be seen") if checksum_of(model) is None else Verdict()


@trial(subject="going on from a kept cache", kernels="model's")
def kept_prefixes(probe: Probe) -> Verdict:
    """The second call has an example that goes on from an end, one that leaves the middle of another, and a new one."""
    if not (verdict := why_nothing_can_be_kept(probe.model)).safe:
        return verdict
    for basis in (trials.left, trials.compact_sharing):
        probe.verdict(basis)
    tokens, strategy = probe.inputs.tokens, replace(KEPT_SCORING, at_every_fork=True)
    long, other = tokens(7), tokens(6)
    later = [np.append(long, tokens(5)), np.append(other[:3], tokens(3)), tokens(4)]
    runner = Runner(probe.model, probe.rules, prefixes=PrefixStore(PrefixCache(), worth_a_snapshot=1))

    def last_logits(sequences: Sequence[Ints]) -> list[torch.Tensor]:
        order = strategy.order(sequences).tolist()
        labels = [np.append(np.full(len(ids) - 1, IGNORED), 0) for ids in sequences]
        examples = [Example(input_ids=sequences[at], labels=labels[at]) for at in order]
        batch = strategy.lay_out(Collation(), examples, order)
        assert batch.layout is not None
        [(_, outputs)] = runner.run([batch], lambda _: probe.inputs.call({"input_ids": batch.inputs["input_ids"]}))
        ends = batch.layout.slots[batch.layout.lengths.cumsum() - 1][np.argsort(order)]
        return list(main_output(outputs)[0, uploaded(ends, main_output(outputs).device)])

    def alone() -> list[torch.Tensor]:
        return [main_output(probe.inputs.run(ids[None], {}))[0, -1] for ids in later[:2]]

    last_logits([long, other])
    if probe.inputs.reference(alone, probe.rounding).agrees(last_logits(later)[:2]):
        return Verdict()
    return Verdict("examples_leak", "it gives other results when it goes on from a kept cache")
