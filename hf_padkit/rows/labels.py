"""Reads, checks and makes the labels of every task."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.models.head_labels import Head
from hf_padkit.rows.field_table import Columns, LabelKind
from hf_padkit.rows.fields import LABEL_NAMES, LOSS_MASKS
from hf_padkit.rows.ragged import Array, Ragged, is_single, read_ragged, read_stacked
from hf_padkit.rows.reading import Rows, cells_of, require_aligned, require_integers, same_lengths

_KINDS: dict[str | None, LabelKind] = {
    "causal_lm": "causal",
    "masked_lm": "tags",
    "token_classification": "tags",
    "seq2seq": "targets",
    "ctc": "targets",
    "sequence_classification": "example",
    "multiple_choice": "example",
}


@dataclass(frozen=True)
class LabelReader:
    task: str | None
    head: Head
    ignored: int
    encoder_decoder: bool

    def read(self, columns: Columns, rows: Rows, names: Collection[str], vocab_size: int) -> None:
        """Adds the labels that the rows bring, under the name `labels`."""
        name = next((name for name in LABEL_NAMES if name in names), None)
        if name is None or self.task == "question_answering":
            return
        numbers, kind = columns.row_numbers, _KINDS.get(self.task)
        cells = cells_of(rows, name, numbers)
        if name == "label" and self.task in ("causal_lm", "masked_lm") and is_single(cells[0]):
            return  # the class column of a corpus that is used as plain text
        if kind == "example" or columns.choices or (kind is None and is_single(cells[0])):
            return self._read_per_example(columns, cells, name)
        labels = read_ragged(cells, name, numbers)
        columns.labels = kind = kind or self._kind_of(labels, columns)
        if kind == "example":
            return self._read_per_example(columns, cells, name)
        if kind != "tags" or self.task == "masked_lm":
            require_integers(labels, cells, name, numbers)
        if kind == "targets" and columns.input_name == "input_ids" and not labels.lengths.all():
            raise PadkitError(f"Row {numbers[int(labels.lengths.argmin())]}: `{name}` is empty. Filter the row out.")
        if kind == "targets":
            columns.targets["labels"] = Ragged(labels.values.astype(np.int64, copy=False), labels.lengths)
        else:
            require_aligned(columns, labels, name)
            columns.tokens["labels"] = labels.values
        predicts_ids = self.task in ("causal_lm", "masked_lm")
        self._require_known(labels, name, numbers, self.head.label_count or (vocab_size if predicts_ids else None))
        return None

    def finish(self, columns: Columns) -> None:
        """Makes a causal model's labels where there are none, and takes labels off tokens that must not count."""
        tokens = columns.tokens
        if self.task == "causal_lm" and columns.labels is None and "input_ids" in tokens:
            columns.labels = "causal"
            tokens["labels"] = np.where(tokens.get("attention_mask", 1), tokens["input_ids"], self.ignored)
        if columns.labels == "causal":
            for name in LOSS_MASKS:
                if name in tokens:
                    tokens["labels"][tokens.pop(name) == 0] = self.ignored
        # With no task, labels that look like tags may be targets that were padded to the width of their source.
        if "labels" in tokens and "attention_mask" in tokens and (self.task or columns.labels == "causal"):
            tokens["labels"][~columns.within_own_padding()] = self.ignored

    def _kind_of(self, labels: Ragged, columns: Columns) -> LabelKind:
        """With no task, the labels tell."""
        aligned = columns.input_name == "input_ids" and same_lengths(labels, columns)
        if labels.values.size and (not labels.holds_integers or labels.values.ndim > 1):
            return "tags" if aligned and labels.lengths.min() < labels.lengths.max() else "example"
        if not aligned or self.encoder_decoder:
            return "targets"
        return "tags" if (self._scored(labels) & (labels.values != columns.tokens["input_ids"])).any() else "causal"

    def _scored(self, labels: Ragged) -> Array:
        scored: Array = labels.values != -100
        return scored if self.ignored == -100 else scored & (labels.values != self.ignored)

    def _read_per_example(self, columns: Columns, cells: Sequence[Any], name: str) -> None:
        numbers = columns.row_numbers
        classes = [
            self._class_of(cell, name, number) if isinstance(cell, str) else cell
            for cell, number in zip(cells, numbers, strict=True)
        ]
        labels = read_stacked(classes, name, numbers)
        if not np.isfinite(labels).all():
            row = int(np.isfinite(labels).reshape(len(labels), -1).all(1).argmin())
            raise PadkitError(f"Row {numbers[row]}: `{name}` holds {labels[row]}. Fill it in, or filter the row out.")
        # Transformers picks the loss by the labels' type, and only floats give regression or several labels a row.
        if self.head.wants_floats or (self.task == "sequence_classification" and labels.size > len(labels)):
            labels = labels.astype(np.float32)
        elif labels.size == len(labels):
            each = Ragged(labels.ravel(), np.ones(len(labels), dtype=np.int64))
            self._require_known(each, name, numbers, columns.choices or self.head.label_count)
        columns.labels, columns.fixed["labels"] = "example", labels

    def _class_of(self, label: str, name: str, number: int) -> int:
        if label not in self.head.label_ids:
            raise PadkitError(
                f"Row {number}: `{name}` is the text {label!r:.60}. Turn the labels into numbers with encode, "
                "or pass a model whose config.id2label has this name."
            )
        return self.head.label_ids[label]

    def _require_known(self, labels: Ragged, name: str, numbers: Sequence[int], count: int | None) -> None:
        values = labels.values
        if count is None or not labels.holds_integers:
            return
        # Seen as unsigned, a negative label is out of range too.
        unknown = (values.view(np.uint64) >= count) & self._scored(labels)
        if unknown.any():
            at = unknown.argmax()
            raise PadkitError(
                f"Row {numbers[labels.row_of(at // (values.size // len(values)))]}: `{name}` holds {values.flat[at]}, "
                f"but there are only the labels 0 to {count - 1}. Use {self.ignored} for no label, or give the model "
                "more outputs."
            )
