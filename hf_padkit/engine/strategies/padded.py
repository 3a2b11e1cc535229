"""The padded strategy: each example has a row of its own. A grouping rule can keep padding out altogether."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Strategy
from hf_padkit.layout.record import Kind
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.planning.budget import Ints


@dataclass(frozen=True)
class Padded(Strategy):
    grouping: Literal["any lengths", "equal lengths", "one at a time"] = "any lengths"
    """Equal lengths are safe unless the rows of a batch affect each other, and one at a time is always safe."""

    @property
    def traits(self) -> tuple[str, ...]:
        return ("padding",) if self.mixes_lengths else ()

    @property
    def mixes_lengths(self) -> bool:
        return self.grouping == "any lengths"

    @property
    def batches(self) -> bool:
        return self.grouping != "one at a time"

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        return not self.mixes_lengths or needs.side in (None, self.kind)

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        return Obstacle("padding changes the last bits") if needs.bitwise and self.mixes_lengths else None

    def remedy(self, verdict: Verdict) -> str:
        return "Call ensure_pad_token(tokenizer, model)." if verdict.cause == "pad_id_mismatch" else ""

    def verdict(self, rules: ModelRules | None) -> Verdict:
        if rules is None or not self.batches:
            return Verdict(positions=self.kind == "left")
        return super().verdict(rules)

    def classes(self, rules: ModelRules, lengths: Ints, needs: Needs) -> Ints | None:
        return super().classes(rules, lengths, needs) if self.batches else np.arange(len(lengths))

    def _equal_within_a_pass(self, rules: ModelRules, lengths: Ints, needs: Needs) -> list[Ints]:
        if not self.mixes_lengths and (needs.bitwise or "padding" in needs.ruled_out):
            return list(lengths.T)
        # Outputs of another length than the inputs could not be cut back to their examples.
        untraceable = needs.traceable and rules.output == "other"
        inputs = [lengths[:, 0]] if untraceable or not self.mixes_lengths else []
        return inputs + super()._equal_within_a_pass(rules, lengths, needs)


RIGHT_PADDING = Padded("right", "right", "padding on the right")
LEFT_PADDING = Padded("left", "left", "padding on the left")
EQUAL_LENGTHS = Padded("equal", "right", "batches of examples of equal length", grouping="equal lengths")
SINGLE_EXAMPLES = Padded("single", "right", "one example at a time", grouping="one at a time")


def padding_on(side: Kind) -> Padded:
    return LEFT_PADDING if side == "left" else RIGHT_PADDING
