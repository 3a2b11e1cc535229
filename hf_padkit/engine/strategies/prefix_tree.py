"""The prefix tree: a flat row in which examples that begin alike share those positions.

examples  s t a a     tokens     s t a a b
          s t b       positions  0 1 2 3 2
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.strategies.flat_row import FLAT_ROW, runs_compiled, why_attention_stays
from hf_padkit.engine.strategies.sharing import why_not_to_share
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.running_pass import running_with
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.ragged import Array

# CUDA gathers each branch's keys. Other accelerators launch a kernel for each branch, so the positions must halve.
_LEAST_SHARED_FRACTION = {"cpu": 0.03, "cuda": 0.1}
_LEAST_SHARED_FRACTION_ELSEWHERE = 0.5


@dataclass(frozen=True)
class PrefixTree(Strategy):
    skips_padding = True
    shares_prefixes = True
    builds_on = ("flat_on_padkit", "flat", "compiled_flat")
    uses_padkit_attention = True
    attention_route = "in a tree"
    can_be_compiled = False

    @property
    def without_sharing(self) -> Strategy:
        return FLAT_ROW

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        return not runs_compiled(facts, needs)

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        if not needs.share_prefixes:
            return needs.no_sharing or Obstacle("share_prefixes is False", 'Pass share_prefixes="auto".')
        if needs.bitwise or needs.decoding or needs.images:
            return Obstacle("a prefix tree serves neither bitwise results, decoding nor images")
        if obstacle := needs.no_sharing or needs.no_tree or why_attention_stays(facts):
            return obstacle
        least = _LEAST_SHARED_FRACTION.get(facts.device_type, _LEAST_SHARED_FRACTION_ELSEWHERE)
        return why_not_to_share(facts, needs, least)

    def order(self, sequences: Sequence[Array]) -> Ints:
        return alphabetical_order(sequences)

    def layout(self, sequences: Sequence[Array]) -> Layout:
        """Each sequence shares its beginning with the one before it."""
        return Layout.tree([len(sequence) for sequence in sequences], shared_lengths(sequences))

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch:
        # The full mask stops Transformers from taking each jump in the positions for a new example.
        arguments = super().arguments(rules, layout)
        arguments["position_ids"] = layout.positions(rules.first_position if rules else 0)
        return arguments | ({"use_cache": False} if rules is None or rules.takes_use_cache else {})

    def lay_out(self, collation: Collation, examples: Sequence[Example], numbers: list[int]) -> Pass:
        """`labels` stay those of a flat row, since examples may label a shared token differently."""
        flat = self.without_sharing.lay_out(collation, examples, numbers)
        tree = self.layout(ids := [example["input_ids"] for example in examples])
        if tree.width == flat.positions:
            return flat
        inputs = as_tensors({"input_ids": tree.place(np.concatenate(ids), 0), **self.arguments(collation.rules, tree)})
        labels = {"labels": flat.inputs["labels"]} if "labels" in flat.inputs else {}
        return replace(flat, positions=tree.width, inputs=inputs | labels, layout=tree, strategy=self)

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, one: Pass) -> Iterator[None]:
        with FLAT_ROW.active(model, rules, one), running_with(tree=one.layout):
            yield


PREFIX_TREE = PrefixTree("prefix_tree", "flat", "a prefix tree, in which shared beginnings are computed once")
