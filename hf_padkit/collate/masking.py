"""The masking of masked language modelling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import Columns


@dataclass(frozen=True)
class Masker:
    mask_id: int
    special_ids: Ints
    ordinary_ids: Ints

    @classmethod
    def of(cls, tokenizer: Any, vocab_size: int | None) -> Self:
        if getattr(tokenizer, "mask_token_id", None) is None:
            raise PadkitError(
                "Masked language modelling needs a tokenizer with a mask token. Pass one, give the rows their own "
                '`labels`, or use task="causal_lm".'
            )
        added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        special = np.union1d(tokenizer.all_special_ids, added).astype(np.int64)
        size = min(len(tokenizer), vocab_size or len(tokenizer))
        return cls(tokenizer.mask_token_id, special, np.setdiff1d(np.arange(size), special))

    def apply(self, columns: Columns, probability: float, seeds: Sequence[int], ignored: int) -> None:
        """Of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay as they are."""
        tokens, ids = columns.tokens, columns.tokens["input_ids"]
        # Each row draws from its own seed, so its batch mates do not change its masking.
        rows = zip(seeds, columns.lengths.tolist(), strict=True)
        choice, fate, substitute = np.hstack([np.random.default_rng(seed).random((3, size)) for seed, size in rows])
        chosen = (choice < probability) & ~np.isin(ids, self.special_ids)
        chosen &= (tokens.pop("special_tokens_mask", 0) == 0) & (tokens.get("attention_mask", 1) != 0)
        columns.labels, tokens["labels"] = "tags", np.where(chosen, ids, ignored)
        ids[chosen & (fate < 0.8)] = self.mask_id
        replaced = chosen & (fate >= 0.9)
        ids[replaced] = self.ordinary_ids[(substitute[replaced] * len(self.ordinary_ids)).astype(np.int64)]
