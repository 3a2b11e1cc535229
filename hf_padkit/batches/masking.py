"""The masking of masked language modelling."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch.utils.data import get_worker_info

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.ragged import Array
from hf_padkit.rows.tokenizing import Tokenizer

_MOST_WORKERS = 1024


@dataclass(frozen=True)
class Masker:
    mask_id: int
    special_ids: Ints
    ordinary_ids: Ints
    words: "WordPieces | None"

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int | None, whole_words: bool) -> Self:
        if getattr(tokenizer, "mask_token_id", None) is None:
            raise PadkitError(
                "Masked language modelling needs a tokenizer with a mask token. Pass one, give the rows their own "
                '`labels`, or use task="causal_lm".'
            )
        added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        special = np.union1d(tokenizer.all_special_ids, added).astype(np.int64)
        size = min(len(tokenizer), vocab_size or len(tokenizer))
        return cls(
            tokenizer.mask_token_id,
            special,
            np.setdiff1d(np.arange(size), special),
            WordPieces.of(tokenizer) if whole_words else None,
        )

    def apply(self, table: FieldTable, probability: float, seeds: Sequence[int], ignored: int) -> None:
        """Of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay as they are.

        Whole words always become mask tokens, as in the stock collator.
        """
        tokens, ids = table.tokens, table.tokens["input_ids"]
        # Each row draws from its own seed, so its batch mates do not change its masking.
        rows = zip(seeds, table.lengths.tolist(), strict=True)
        choice, fate, substitute = np.hstack([np.random.default_rng(seed).random((3, size)) for seed, size in rows])
        ordinary = ~np.isin(ids, self.special_ids)
        ordinary &= (tokens.pop("special_tokens_mask", 0) == 0) & (tokens.get("attention_mask", 1) != 0)
        if self.words is not None:
            choice, fate = choice[self.words.first_tokens(table, ordinary)], np.zeros_like(fate)
        chosen = (choice < probability) & ordinary
        table.labels, tokens["labels"] = "tags", np.where(chosen, ids, ignored)
        ids[chosen & (fate < 0.8)] = self.mask_id
        replaced = chosen & (fate >= 0.9)
        ids[replaced] = self.ordinary_ids[(substitute[replaced] * len(self.ordinary_ids)).astype(np.int64)]


@dataclass(frozen=True)
class WordPieces:
    """WordPiece marks the tokens that carry a word on, and the other schemes those that follow a space."""

    inner_ids: Ints
    ids_after_a_space: Ints

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        vocabulary = tokenizer.get_vocab()
        inner = np.array([number for token, number in vocabulary.items() if token.startswith("##")])
        spaced = np.array([number for token, number in vocabulary.items() if token.startswith(("▁", "Ġ", "Ċ"))])
        return cls(inner, spaced[:0]) if len(inner) > len(spaced) else cls(inner[:0], spaced)

    def first_tokens(self, table: FieldTable, ordinary: Array) -> Ints:
        """For each token, where its word begins. With offsets, a word is a run of tokens that touch."""
        ids, spans = table.tokens["input_ids"], table.tokens.get("offset_mapping")
        if spans is not None:
            carries_on = spans[:, 0] <= np.roll(spans[:, 1], 1)
        else:
            carries_on = np.isin(ids, self.inner_ids) | (len(self.ids_after_a_space) > 0)
        # SentencePiece counts the space before a word into its offsets.
        carries_on &= ~np.isin(ids, self.ids_after_a_space) & np.roll(ordinary, 1)
        carries_on[np.cumsum(table.lengths) - table.lengths] = False
        return np.maximum.accumulate(np.where(carries_on, 0, np.arange(len(ids))))


@dataclass
class MaskSeeds:
    """Seeds for masking that differ between DataLoader workers, epochs and ranks, yet repeat from run to run."""

    seed: int
    starts: torch.Tensor = field(default_factory=lambda: torch.zeros(_MOST_WORKERS, dtype=torch.int64))
    worker: int | None = None
    random: np.random.Generator | None = None

    def __post_init__(self) -> None:
        # Every epoch starts new workers from the same copy of the collator. Only shared memory can tell them so.
        self.starts.share_memory_()

    def draw(self, count: int) -> list[int]:
        worker = get_worker_info()
        if worker is not None and worker.id != self.worker:
            self.worker, slot = worker.id, worker.id % _MOST_WORKERS
            self.starts[slot] += 1
            self.random = self._generator(worker.id + 1, int(self.starts[slot]))
        self.random = self.random or self._generator(0, 0)
        seeds: list[int] = self.random.integers(2**62, size=count).tolist()
        return seeds

    def _generator(self, worker: int, start: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, int(os.environ.get("RANK", 0)), worker, start])
