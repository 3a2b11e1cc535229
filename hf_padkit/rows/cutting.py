"""Cuts rows to a length, all aligned fields together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpy.typing as npt

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.ragged import Array, Ragged
from hf_padkit.rows.tokenizing import Frame, Tokenizer, frame_of


@dataclass(frozen=True)
class Cut:
    """Cuts as the tokenizer would have, inside its special tokens. `[CLS] a b c [SEP]` cut to 4:

    right  [CLS] a b [SEP]
    left   [CLS] b c [SEP]
    """

    limit: int
    side: str
    frame: Frame

    def kept(self, ids: Sequence[int] | Array) -> npt.NDArray[np.bool_]:
        kept = np.ones(len(ids), dtype=np.bool_)
        excess = len(ids) - self.limit
        if excess > 0 and self.side == "left":
            start = self._spared(ids, self.frame.opening)
            kept[start : start + excess] = False
        elif excess > 0:
            start = self.limit - self._spared(ids[::-1], self.frame.closing[::-1])
            kept[start : start + excess] = False
        return kept

    def kept_around(self, ids: Sequence[int] | Array, spared: npt.NDArray[np.bool_]) -> npt.NDArray[np.bool_]:
        """The cut passes over the `spared` tokens."""
        kept = spared.copy()
        kept[~spared] = replace(self, limit=self.limit - int(spared.sum())).kept(np.asarray(ids)[~spared])
        return kept

    def kept_in(self, rows: Ragged) -> npt.NDArray[np.bool_]:
        return np.concatenate([self.kept(row) for row in rows.rows()])

    def _spared(self, ids: Sequence[int] | Array, special: tuple[int, ...]) -> int:
        return len(special) if len(special) < self.limit and tuple(ids[: len(special)]) == special else 0


@dataclass(frozen=True)
class Cutter:
    tokenizer: Tokenizer
    """None for speech, which is cut at its end."""
    limit: int
    may_cut: bool = True
    limit_name: str = "max_length"

    def apply(self, table: FieldTable) -> FieldTable:
        """Cuts the rows that are too long where that was asked for, and refuses them otherwise."""
        if table.lengths.max() > self.limit:
            table = table.without_own_padding()
        if self._exceeds(table.lengths, table.input_name, table.numbers):
            # An end token after a cut would teach a causal model to stop in mid-sentence.
            frame = replace(self._frame, closing=()) if table.labels == "causal" else self._frame
            cut = self.cut(frame)
            table = table.keeping(self._around_images(cut, table) if table.images else cut.kept_in(table.inputs))
        for name in ("labels", "decoder_input_ids") if table.input_name == "input_ids" else ():
            if (whole := table.targets.get(name)) and self._exceeds(whole.lengths, name, table.numbers):
                kept = self.cut(self._target_frame).kept_in(whole)
                for other, field in table.targets.items():
                    if np.array_equal(field.lengths, whole.lengths):
                        table.targets[other] = Ragged(field.values[kept], np.minimum(field.lengths, self.limit))
        return table

    def cut(self, frame: Frame) -> Cut:
        return Cut(self.limit, getattr(self.tokenizer, "truncation_side", "right"), frame)

    def _around_images(self, cut: Cut, table: FieldTable) -> npt.NDArray[np.bool_]:
        kept = []
        for ids, images, number in zip(table.inputs.rows(), table.images, table.numbers, strict=True):
            spared = images.spared(ids) if images and len(ids) > self.limit else np.zeros(len(ids), dtype=np.bool_)
            if spared.sum() >= self.limit:
                raise PadkitError(
                    f"Row {number} cannot be cut to {self.limit} tokens, since its images alone take {spared.sum()}. "
                    f"Raise {self.limit_name}, or have the processor make fewer tokens of an image."
                )
            kept.append(cut.kept_around(ids, spared))
        return np.concatenate(kept)

    def _exceeds(self, lengths: Ints, name: str, numbers: Sequence[int]) -> bool:
        if (longer := lengths > self.limit).any() and not self.may_cut:
            raise PadkitError(
                f"Row {numbers[int(longer.argmax())]}: `{name}` has {lengths[longer][0]} values, more than "
                f"{self.limit_name} ({self.limit}). Pass truncation=True to cut it, or shorten or filter out the row."
            )
        return bool(longer.any())

    @cached_property
    def _frame(self) -> Frame:
        return frame_of(self.tokenizer)

    @cached_property
    def _target_frame(self) -> Frame:
        return frame_of(self.tokenizer, target=True)
