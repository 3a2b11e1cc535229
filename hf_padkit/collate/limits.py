"""How long a row may be, which ids it may hold, and how wide its batch gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.cutting import Cut
from hf_padkit.rows.field_table import Columns
from hf_padkit.rows.ragged import Ragged
from hf_padkit.rows.tokenizing import Frame, frame_of, length_limit


@dataclass
class Limits:
    tokenizer: Any
    rules: ModelRules | None
    padding: str
    max_length: int | None
    truncation: bool
    multiple: int | None

    @cached_property
    def hard_limit(self) -> int | None:
        return self.rules.hard_limit if self.rules else None

    @cached_property
    def cut_at(self) -> int | None:
        """The most tokens that a row may keep. The tokenizer's limit counts only where a length is called for."""
        limits = [limit for limit in (self.max_length, self.hard_limit) if limit]
        if limits:
            return min(limits)
        return length_limit(self.tokenizer) if self.truncation or self.padding == "max_length" else None

    def require_known_ids(self, columns: Columns) -> None:
        if columns.input_name != "input_ids":
            return
        # Seen as unsigned, a negative id is too large as well.
        ids = columns.tokens["input_ids"].view(np.uint64)
        if ids.max() < self.vocab_size:
            return
        del self.vocab_size  # tokens may have been added since it was counted
        if (unknown := ids >= self.vocab_size).any():
            at = unknown.argmax()
            owner = self.rules.name if self.rules and self.rules.vocab_size else "the tokenizer"
            raise PadkitError(
                f"Row {columns.numbers[columns.inputs.row_of(at)]}: `input_ids` holds {columns.inputs.values[at]}, "
                f"outside the vocabulary of {owner} (0 to {self.vocab_size - 1}). Encode with the model's own "
                "tokenizer. After adding tokens, call model.resize_token_embeddings and then make the collator."
            )

    def apply(self, columns: Columns) -> Columns:
        """Cuts the rows that are too long where that was asked for, and refuses them otherwise."""
        reads_text = columns.input_name == "input_ids"
        limit = self.cut_at if reads_text else self.max_length
        if limit is None or not columns.tokens:
            return columns
        side = getattr(self.tokenizer, "truncation_side", "right") if reads_text else "right"
        if columns.lengths.max() > limit:
            columns = columns.without_own_padding()
        if self._exceeds(columns.lengths, limit, columns.input_name, columns.numbers):
            frame = frame_of(self.tokenizer) if reads_text else Frame()
            if columns.labels == "causal":
                # An end token after a cut would teach the model to stop in mid-sentence.
                frame = replace(frame, closing=())
            columns = columns.keeping(Cut(limit, side, frame).kept_in(columns.inputs))
        if reads_text and columns.targets:
            columns.targets = self._cut_targets(columns, limit, side)
        return columns

    def layout(self, kind: Kind, columns: Columns) -> Layout:
        if kind == "flat" or not columns.tokens:
            return Layout.of(kind, columns.lengths)
        return self._padded(
            kind, columns.lengths, self.cut_at if columns.input_name == "input_ids" else self.max_length
        )

    def target_layout(self, columns: Columns, name: str) -> Layout:
        """Always padded on the right: a decoder's first token must be at its first position."""
        lengths = columns.targets[name].lengths
        if columns.input_name == "input_ids":
            return self._padded("right", lengths, self.cut_at)
        return Layout.of("right", lengths)  # the sizes that were asked for count samples, not letters

    def _padded(self, kind: Kind, lengths: Ints, limit: int | None) -> Layout:
        if self.padding == "max_length" and limit is None:
            raise PadkitError('padding="max_length" needs a length, and the tokenizer has none. Pass max_length.')
        layout = Layout.of(kind, lengths, width=limit if self.padding == "max_length" else None, multiple=self.multiple)
        if self.hard_limit and layout.width > self.hard_limit:
            return Layout.of(kind, lengths, width=self.hard_limit)
        return layout

    def _cut_targets(self, columns: Columns, limit: int, side: str) -> dict[str, Ragged]:
        targets = dict(columns.targets)
        for name in ("labels", "decoder_input_ids"):
            if name in targets and self._exceeds(targets[name].lengths, limit, name, columns.numbers):
                whole = targets[name]
                kept = Cut(limit, side, frame_of(self.tokenizer, target=True)).kept_in(whole)
                for other, field in targets.items():
                    if np.array_equal(field.lengths, whole.lengths):
                        targets[other] = Ragged(field.values[kept], np.minimum(field.lengths, limit))
        return targets

    def _exceeds(self, lengths: Ints, limit: int, name: str, numbers: Sequence[int]) -> bool:
        if lengths.max() <= limit:
            return False
        if self.truncation:
            return True
        row = int((lengths > limit).argmax())
        whose = f"the hard limit of {self.rules.name}" if self.rules and limit == self.hard_limit else "max_length"
        raise PadkitError(
            f"Row {numbers[row]}: `{name}` has {lengths[row]} values, more than {whose} ({limit}). "
            "Pass truncation=True to cut it, or shorten or filter out the row."
        )

    @cached_property
    def vocab_size(self) -> int:
        if self.rules and self.rules.vocab_size:
            return self.rules.vocab_size
        if self.tokenizer is None:
            return 2**63
        # Added tokens may leave gaps, so the count alone can be too small.
        return max(len(self.tokenizer), max(self.tokenizer.added_tokens_decoder, default=0) + 1)
