"""Each example alone, which is always safe."""

from dataclasses import dataclass

import numpy as np

from hf_padkit.engine.strategies.strategy import Needs, Strategy
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.planning.budget import Ints


@dataclass(frozen=True)
class SingleExamples(Strategy):
    def verdict(self, rules: ModelRules | None) -> Verdict:
        return Verdict()

    def classes(self, rules: ModelRules, lengths: Ints, needs: Needs) -> Ints:
        return np.arange(len(lengths))


SINGLE_EXAMPLES = SingleExamples("single", "right", "one example at a time")
