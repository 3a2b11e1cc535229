"""The compact strategy: the model sees its padded batch, and its token-wise modules only the distinct real tokens.

the model sees  s t a a      a token-wise module computes  s t a a b c
                s t b .
                c . . .
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.strategies.padded import RIGHT_PADDING, Padded
from hf_padkit.engine.strategies.sharing import numbers_of_distinct, sharing_keys, why_not_to_share
from hf_padkit.engine.strategies.strategy import PADDING_WAS_ASKED_FOR, Needs, Obstacle, Pass
from hf_padkit.layout.record import Layout
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.model_rules import ModelRules, Sequences
from hf_padkit.models.token_wise import TokenMap, compacting
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.ragged import Array

# Gathering and spreading the tokens costs about as much as computing this fraction of them.
_LEAST_SAVING = 0.05
# Sharing takes the place of a flat row and of grouping by length, so it must save more than they do.
_LEAST_SHARED = 0.1


@dataclass(frozen=True)
class Compact(Padded):
    """Under causal attention, tokens whose inputs are equal so far have equal states, which sharing computes once."""

    skips_padding = True
    builds_on = ("right", "compact")

    @property
    def traits(self) -> tuple[str, ...]:
        return ("sharing", "padding", "compact") if self.shares_prefixes else ("padding", "compact")

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        return True

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        if needs.padding_free is True:
            return Obstacle("a padding-free row was asked for")
        if needs.padding_free is False:
            return PADDING_WAS_ASKED_FOR
        if needs.images or needs.decoding or needs.side == "left" or rules.input_name != "input_ids":
            return Obstacle("only text that is padded on the right can be compacted")
        if facts.compiled:
            return Obstacle("it is compiled, and its layers would be traced anew for each number of tokens")
        return super().obstacle(facts, rules, needs) or self._why_nothing_is_saved(facts, needs)

    def _why_nothing_is_saved(self, facts: ModelFacts, needs: Needs) -> Obstacle | None:
        if self.shares_prefixes:
            # A router's auxiliary loss is no obstacle, since the router itself still sees every token.
            return why_not_to_share(replace(facts, router_loss=False), needs, _LEAST_SHARED)
        return None if needs.uneven else Obstacle("the examples need no padding")

    def lay_out(self, collation: Collation, examples: Sequence[Example], numbers: list[int]) -> Pass:
        padded = RIGHT_PADDING.lay_out(collation, examples, numbers)
        sources, targets = (padded.inputs.get(name) for name in ("input_ids", "decoder_input_ids"))
        assert padded.layout is not None and sources is not None
        rows = [ids.numpy() for ids in padded.layout.split(sources.flatten(0, -2))]
        if any(example.family for example in examples):
            rows = sharing_keys(examples, has_decoder=False)
        target_rows = None
        if padded.targets is not None and targets is not None:
            target_rows = [ids.numpy() for ids in padded.targets.split(targets)]
        return self.compacted(padded, rows, target_rows, collation.rules)

    def bare_pass(self, layout: Layout, sequences: Sequence[Array] = (), rules: ModelRules | None = None) -> Pass:
        return self.compacted(RIGHT_PADDING.bare_pass(layout), sequences, None, rules)

    def compacted(
        self, padded: Pass, sources: Sequence[Array], targets: Sequence[Array] | None, rules: ModelRules | None
    ) -> Pass:
        """Return the padded pass itself where too little would be saved."""
        assert padded.layout is not None
        knows_targets = rules is not None and rules.output == "targets"
        if (padded.targets or "decoder_input_ids" in padded.inputs) and not knows_targets:
            return padded  # the probe saw its decoder run on the sources, as that of BART's classifier does
        source_keys, target_keys = self._keys(sources, targets, has_decoder=bool(rules and rules.encoder_decoder))
        maps: dict[Sequences, TokenMap] = {"sources": TokenMap.of(padded.layout, source_keys)}
        if padded.targets is not None:
            maps["targets"] = TokenMap.of(padded.targets, target_keys)
        distinct = sum(len(tokens.distinct) for tokens in maps.values())
        # With one row, a tensor that belongs to no token could pass for the batch.
        if distinct > padded.positions * (1 - _LEAST_SAVING) or padded.layout.shape[0] == 1:
            return padded
        worthwhile = {name: tokens for name, tokens in maps.items() if len(tokens.distinct) < len(tokens.spread)}
        return replace(padded, strategy=self, positions=distinct, token_maps=worthwhile)

    def _keys(
        self, sources: Sequence[Array], targets: Sequence[Array] | None, *, has_decoder: bool
    ) -> tuple[Sequence[Ints] | None, Sequence[Ints] | None]:
        if not self.shares_prefixes or not has_decoder:
            return sources if self.shares_prefixes else None, None
        # An encoder's tokens all see each other, so a source is shared whole or not at all.
        numbers = numbers_of_distinct(sources)
        source_keys = [np.full(len(source), number) for source, number in zip(sources, numbers, strict=True)]
        if targets is None:
            return source_keys, None
        return source_keys, [(number << 32) + target for target, number in zip(targets, numbers, strict=True)]

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, batch: Pass) -> Iterator[None]:
        with super().active(model, rules, batch), compacting(model, rules.token_wise, batch.token_maps):
            yield


COMPACT = Compact("compact", "right", "padded batches whose token-wise modules skip the padding")
COMPACT_SHARING = Compact(
    "compact_sharing", "right", "padded batches whose token-wise modules compute shared beginnings once", True
)
