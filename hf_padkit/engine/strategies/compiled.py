"""The flat row and the prefix tree of a compiled model. Both have the same inputs, so one graph serves them.

examples  s t a a     tokens  s t a a b     cu_seq_lens_q  0 4 5 5 5 5
          s t b                             cu_seq_lens_k  0 4 7 7 7 7
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import nn

from hf_padkit.engine.strategies.flat_row import FlatRow, runs_compiled, why_attention_stays
from hf_padkit.engine.strategies.prefix_tree import PrefixTree
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.attention.compiled import COMPILED_NAME
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.budget import Ints


@dataclass(frozen=True)
class _Compiled(Strategy):
    can_be_compiled = True
    uses_padkit_attention = True

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        return runs_compiled(facts, needs)

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        if obstacle := super().obstacle(facts, rules, needs):
            return obstacle
        if needs.images:
            return Obstacle("images may need a mask, and a compiled flat row has none")
        if facts.device_type not in ("cpu", "cuda"):
            return Obstacle("its attention would take one kernel launch for each example")
        return why_attention_stays(facts)

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch:
        """Gives tensors alone, since the compiler would trace the model anew for each value of a plain number."""
        own = layout.lengths if layout.shared is None else layout.lengths - layout.shared

        def edges(sizes: Ints) -> npt.NDArray[np.int32]:
            """Their number follows the width, so that a new number of examples is no new shape."""
            return np.cumsum(np.pad(sizes[own > 0], (1, layout.width - int(np.count_nonzero(own)))), dtype=np.int32)

        return {
            "position_ids": layout.positions(rules.first_position if rules else 0),
            "cu_seq_lens_q": edges(own),
            "cu_seq_lens_k": edges(layout.lengths),
        } | ({"use_cache": False} if rules is None or rules.takes_use_cache else {})

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, one: Pass) -> Iterator[None]:
        with Strategy.active(self, model, rules, one), padkit_attention(model, COMPILED_NAME):
            yield


@dataclass(frozen=True)
class CompiledFlatRow(_Compiled, FlatRow):
    attention_route = "per example"

    def _why_slower_than_padding(self, facts: ModelFacts, needs: Needs) -> Obstacle | None:
        return None


@dataclass(frozen=True)
class CompiledPrefixTree(_Compiled, PrefixTree):
    @property
    def without_sharing(self) -> Strategy:
        return COMPILED_FLAT_ROW


COMPILED_FLAT_ROW = CompiledFlatRow("compiled_flat", "flat", "one padding-free row, inside the compiled graph")
COMPILED_PREFIX_TREE = CompiledPrefixTree("compiled_tree", "flat", "a prefix tree, inside the compiled graph")
