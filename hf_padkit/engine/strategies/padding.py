"""Padding on the right or on the left: each example has a row of its own."""

from dataclasses import dataclass

from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Strategy
from hf_padkit.layout.record import Kind
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.planning.budget import Ints


@dataclass(frozen=True)
class Padding(Strategy):
    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        return needs.side in (None, self.kind)

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        return Obstacle("padding changes the last bits") if needs.bitwise else needs.no_padding

    def verdict(self, rules: ModelRules | None) -> Verdict:
        return Verdict(positions=self.kind == "left") if rules is None else super().verdict(rules)

    def _equal_within_a_pass(self, rules: ModelRules, lengths: Ints, needs: Needs) -> list[Ints]:
        # Outputs of another length than the inputs could not be cut back to their examples.
        untraceable = needs.traceable and rules.output == "other"
        return [lengths[:, 0]] * untraceable + super()._equal_within_a_pass(rules, lengths, needs)


RIGHT_PADDING = Padding("right", "right", "padding on the right")
LEFT_PADDING = Padding("left", "left", "padding on the left")


def padding_on(side: Kind) -> Padding:
    return LEFT_PADDING if side == "left" else RIGHT_PADDING
