"""The flat row: examples end to end in one row, which the attention keeps apart.

tokens     a a a b c c
positions  0 1 2 0 0 1
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import nn

from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.length_dependence import faults_of_a_wide_row
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.ragged import Array


@dataclass(frozen=True)
class FlatRow(Strategy):
    """The model keeps its own attention, which must honour the boundaries as flash attention does."""

    skips_padding = True
    builds_on = (
        "flat_on_padkit",
        "flat",
        "compiled_flat",
    )  # what is wrong in one kind of flat row is wrong in the other
    can_be_compiled = False

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        return needs.padding_free is True or not (facts.switchable_attention or runs_compiled(facts, needs))

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        if obstacle := self._ruled_out_by_the_caller(needs):
            return obstacle
        if faults := faults_of_a_wide_row(rules.length_faults):
            return Obstacle(f"{faults[0].reason} (length_dependent)")
        return None if needs.padding_free is True else self._why_slower_than_padding(facts, needs)

    def _ruled_out_by_the_caller(self, needs: Needs) -> Obstacle | None:
        if needs.padding_free is False:
            return needs.no_flat_row or Obstacle("padded batches were asked for", 'Pass padding_free="auto".')
        return needs.no_flat_row

    def _why_slower_than_padding(self, facts: ModelFacts, needs: Needs) -> Obstacle | None:
        if needs.bitwise or needs.decoding:
            return Obstacle(f"padkit cannot replace its {facts.attention} attention", _LOAD_WITH_SDPA)
        if "flash" not in (facts.attention or ""):
            return Obstacle(f"its {facts.attention} attention would span the whole row", _LOAD_WITH_SDPA)
        return None

    def verdict(self, rules: ModelRules | None) -> Verdict:
        return Verdict(positions=True, boundaries=True) if rules is None else super().verdict(rules)

    def order(self, sequences: Sequence[Array]) -> Ints:
        """Neighbours of equal length share one call of the attention kernel."""
        return np.argsort([-len(sequence) for sequence in sequences], kind="stable")

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch:
        verdict, arguments = self.verdict(rules), super().arguments(rules, layout)
        # Transformers looks for boundaries in the positions only where there is no mask and no cache.
        arguments.pop("attention_mask", None)
        if verdict.boundaries:
            arguments |= layout.boundaries()
        if verdict.example_numbers:
            arguments["seq_idx"] = layout.example_numbers()
        return arguments | ({"use_cache": False} if rules is None or rules.takes_use_cache else {})


@dataclass(frozen=True)
class FlatRowOnPadkitAttention(FlatRow):
    """padkit's attention takes the place of SDPA or eager attention for the pass."""

    uses_padkit_attention = True
    attention_route = "per example"

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        return facts.switchable_attention and (needs.padding_free is True or not runs_compiled(facts, needs))

    def _why_slower_than_padding(self, facts: ModelFacts, needs: Needs) -> Obstacle | None:
        if needs.bitwise:
            return None
        if facts.compiled:
            return Obstacle("it is compiled, and decoding would trace it anew for every set of lengths")
        if facts.device_type == "cpu":
            return None
        if needs.decoding or facts.device_type != "cuda":
            return Obstacle("its attention would take one kernel launch for each example")
        return None

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, one: Pass) -> Iterator[None]:
        with super().active(model, rules, one), padkit_attention(model):
            yield


_LOAD_WITH_SDPA = 'Load the model with attn_implementation="sdpa".'

FLAT_ROW = FlatRowOnPadkitAttention("flat_on_padkit", "flat", "one padding-free row, on padkit's attention")
FLAT_ROW_ON_OWN_ATTENTION = FlatRow("flat", "flat", "one padding-free row, on the model's own attention")


def runs_compiled(facts: ModelFacts, needs: Needs) -> bool:
    """Such a model gets the strategies of `compiled.py`. Bitwise passes and decoding run its code as written."""
    return facts.compiled and not (needs.bitwise or needs.decoding)


def why_attention_stays(facts: ModelFacts) -> Obstacle | None:
    """Flash attention is replaced too, for what it cannot do itself."""
    if facts.switchable_attention or "flash" in (facts.attention or ""):
        return None
    return Obstacle(f"padkit cannot replace its {facts.attention} attention", _LOAD_WITH_SDPA)


def fit_a_flat_row(examples: Iterable[Example]) -> bool:
    """False where an example has holes in its mask, positions of its own, or pixels that belong to a whole row."""
    return not any(
        "position_ids" in row or "pixel_values" in row or not np.all(row.get("attention_mask", 1)) for row in examples
    )
