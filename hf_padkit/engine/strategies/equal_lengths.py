"""Examples of one length, unpadded. It is safe unless the rows of a batch affect each other."""

from dataclasses import dataclass

from hf_padkit.engine.strategies.strategy import Needs, Strategy
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.planning.budget import Ints


@dataclass(frozen=True)
class EqualLengths(Strategy):
    def remedy(self, verdict: Verdict) -> str:
        return "Call ensure_pad_token(tokenizer, model)." if verdict.cause == "pad_id_mismatch" else ""

    def _equal_within_a_pass(self, rules: ModelRules, lengths: Ints, needs: Needs) -> list[Ints]:
        if needs.no_padding or needs.bitwise:
            return list(lengths.T)
        return [lengths[:, 0], *super()._equal_within_a_pass(rules, lengths, needs)]


EQUAL_LENGTHS = EqualLengths("equal", "right", "batches of examples of equal length")
