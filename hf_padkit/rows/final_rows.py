"""Finishes encoded rows for storage: final labels, and the cut to a length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.cutting import Cut
from hf_padkit.rows.field_table import SPAN_FIELDS, moved_span
from hf_padkit.rows.fields import IGNORED, LABEL_NAMES, LOSS_MASKS, PER_TOKEN_FIELDS
from hf_padkit.rows.ragged import as_array, is_single, numbers_in
from hf_padkit.rows.reader import RowEncoder
from hf_padkit.rows.tokenizing import Frame, Row, frame_of


@dataclass(frozen=True)
class FinalRow:
    fields: Row
    was_cut: bool
    has_no_label: bool


@dataclass(frozen=True)
class Finisher:
    encoder: RowEncoder
    max_length: int | None

    def finish(self, rows: Sequence[Any], numbers: Sequence[int]) -> list[FinalRow]:
        encoded = self.encoder.encoded(rows, numbers)
        return [self._finish(raw, dict(row), number) for raw, row, number in zip(rows, encoded, numbers, strict=True)]

    def _finish(self, raw: Any, row: Row, number: int) -> FinalRow:
        self._name_labels(row, number)
        if "input_ids" not in row or self._holds_choices(row["input_ids"], number):
            return FinalRow(row, False, False)
        self._write_causal_labels(row, number)
        kind = self._label_kind(raw, row)
        if kind == "targets" and self.encoder.task in ("token_classification", "masked_lm"):
            raise PadkitError(f"Row {number}: `labels` is not as long as `input_ids`. Give it one for each token.")
        was_cut = False
        if self.max_length is not None and len(row["input_ids"]) > self.max_length:
            was_cut = True
            if self.encoder.is_pair(raw):
                shorter = replace(self.encoder, pair_limit=self.max_length).encoded([raw], [number])[0]
                row |= {name: cell for name, cell in shorter.items() if name in row and name != "labels"}
            self._cut_inputs(row, kind, self.max_length)
        if self.max_length is not None and kind == "targets" and len(row["labels"]) > self.max_length:
            was_cut = True
            kept = Cut(self.max_length, self._side, self._target_frame).kept(list(row["labels"]))
            row["labels"] = list(compress(row["labels"], kept))
        scored = row["labels"][kind == "causal" :] if kind else None
        return FinalRow(row, was_cut, scored is not None and all(label == IGNORED for label in scored))

    def _holds_choices(self, ids: Any, number: int) -> bool:
        if is_single(ids):
            raise PadkitError(f"Row {number}: `input_ids` is {ids!r:.60}. Give it a list of ids, or filter it out.")
        nested = len(ids) > 0 and not is_single(ids[0])
        if nested and self.max_length is not None and max(map(len, ids)) > self.max_length:
            raise PadkitError(
                f"Row {number}: `input_ids` holds choices longer than max_length, and encode does not cut choices. "
                "Give max_length and truncation=True to the collator instead."
            )
        return nested

    def _name_labels(self, row: Row, number: int) -> None:
        name = next((name for name in LABEL_NAMES if name in row), None)
        if name is None:
            return
        label = row.pop(name)
        if self.encoder.task in ("causal_lm", "masked_lm") and name == "label" and is_single(label):
            return  # the class column of a corpus that is used as plain text
        if label is None or (isinstance(label, str) and label not in self.encoder.label_ids):
            raise PadkitError(
                f"Row {number}: `{name}` is {label!r:.60}. Give it a number or one of label_names, or filter it out."
            )
        row["labels"] = self.encoder.label_ids[label] if isinstance(label, str) else label

    def _write_causal_labels(self, row: Row, number: int) -> None:
        """The stock Trainer removes the mask columns before any collator can honour them."""
        task, masks = self.encoder.task, [name for name in LOSS_MASKS if name in row]
        if task not in (None, "causal_lm") or is_single(row.get("labels", [])) or not (task or masks):
            return
        masks += ["attention_mask"] if "attention_mask" in row and "labels" not in row else []
        labels = as_array(row.get("labels", row["input_ids"]), "labels", number)
        for name in ["labels"] * ("labels" in row) + masks:
            if np.shape(row[name]) != np.shape(row["input_ids"]):
                raise PadkitError(f"Row {number}: `{name}` is not as long as `input_ids`. Give it one for each token.")
        for name in masks:
            mask = row[name] if name == "attention_mask" else row.pop(name)
            labels = np.where(as_array(mask, name, number), labels.astype(np.int64), IGNORED)
        row["labels"] = labels.tolist()

    def _label_kind(self, raw: Any, row: Row) -> str | None:
        """None where the labels belong to the whole example."""
        task, labels = self.encoder.task, row.get("labels")
        if (
            is_single(labels)
            or task == "sequence_classification"
            or any(isinstance(x, float) for x in row["labels"][:1])
        ):
            return None
        translated = task is None and isinstance(raw, Mapping) and "target" in raw and "target" not in row
        if task == "seq2seq" or translated or len(row["labels"]) != len(row["input_ids"]):
            return "targets"
        pairs = zip(row["labels"], row["input_ids"], strict=True)
        causal = task == "causal_lm" or (task is None and all(label in (IGNORED, token) for label, token in pairs))
        return "causal" if causal else "tags"

    def _cut_inputs(self, row: Row, kind: str | None, limit: int) -> None:
        # An end token after a cut would teach a causal model to stop in mid-sentence.
        frame = replace(self._frame, closing=()) if kind == "causal" else self._frame
        kept = Cut(limit, self._side, frame).kept(list(row["input_ids"]))
        aligned = {"input_ids", "attention_mask", "offset_mapping", "word_ids", *PER_TOKEN_FIELDS}
        for name, cell in row.items():
            if is_single(cell) or len(cell) != len(kept):
                continue
            if kind in ("causal", "tags") if name == "labels" else name in aligned or numbers_in(cell) is not None:
                row[name] = list(compress(cell.tolist() if hasattr(cell, "tolist") else cell, kept))
        if all(name in row for name in SPAN_FIELDS):
            row.update(zip(SPAN_FIELDS, moved_span(kept, *(int(row[name]) for name in SPAN_FIELDS)), strict=True))

    @property
    def _side(self) -> str:
        return getattr(self.encoder.tokenizer, "truncation_side", "right")

    @cached_property
    def _frame(self) -> Frame:
        return frame_of(self.encoder.tokenizer)

    @cached_property
    def _target_frame(self) -> Frame:
        return frame_of(self.encoder.tokenizer, target=True)
