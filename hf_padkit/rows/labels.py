"""Reads, checks and makes the labels of every task."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.columns.loss_marks import apply_loss_masks, require_weights_for_labels
from hf_padkit.rows.columns.padding import ignore_closing_pads
from hf_padkit.rows.field_reading import cells_of, require_aligned, require_integers, same_lengths
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import IGNORED, LABEL_ORDER, LOSS_WEIGHTS, SHIFT_LABELS, Row, label_name_in
from hf_padkit.rows.head import Head
from hf_padkit.rows.ragged import Array, Cell, Ragged, is_single, numbers_in, read_ragged, read_stacked
from hf_padkit.tasks import LabelKind, Task


@dataclass(frozen=True)
class Labeller:
    task: Task
    head: Head
    ignored: int = IGNORED
    encoder_decoder: bool = False
    pad_id: int | None = None
    """The id that can only be padding, also in a target."""

    def read(self, table: FieldTable, rows: Sequence[Row], names: Collection[str], vocab_size: int) -> None:
        """Adds the labels that the rows bring, under the name `labels`."""
        name, numbers = label_name_in(names), table.row_numbers
        if name is None or self.task.labels == "span":
            return
        if self.is_unwanted_class(name, next(row[name] for row in rows if name in row)):
            return
        if self.task.is_causal and table.input_name == "input_ids":
            # A plain text among labelled rows learns what it would learn alone.
            rows = [row if name in row else {name: self._own_ids(row)} for row in rows]
        cells = cells_of(rows, name, numbers)
        if LABEL_ORDER in names and self.task.scores == "classes":
            cells = [
                self._in_the_models_order(cell, row.get(LABEL_ORDER)) for cell, row in zip(cells, rows, strict=True)
            ]
        labels = None if table.choices else self.read_sequences(table, cells, name)
        if labels is None:
            return self._read_per_example(table, cells, name)
        if table.labels == "targets" and table.input_name == "input_ids" and not labels.lengths.all():
            raise PadkitError(f"Row {numbers[int(labels.lengths.argmin())]}: `{name}` is empty. Filter the row out.")
        count = self.head.label_count or (vocab_size if self.task.predicts_its_input else None)
        self._require_known(labels, name, numbers, count)

    def _in_the_models_order(self, cell: Cell, names: Sequence[str] | None) -> Cell:
        """Renumber classes that the model knows by the same names. A head with other names is about to learn anew."""
        theirs = {name.casefold(): number for name, number in self.head.label_ids.items()}
        labels = None if names is None or isinstance(cell, str) else numbers_in(cell)
        order = np.array([theirs.get(name.casefold(), -1) for name in (() if names is None else names)])
        if labels is None or not len(order) or (order < 0).any() or len(set(order)) < len(order):
            return cell
        if labels.dtype.kind != "i" or (self.task.labels == "example" and labels.size > 1):
            return cell
        is_a_class = (labels >= 0) & (labels < len(order))
        return np.where(is_a_class, order[labels * is_a_class], labels).tolist()

    def read_sequences(self, table: FieldTable, cells: Sequence[Cell], name: str) -> Ragged | None:
        """Adds labels that run along the tokens or along a target. None where they belong to the whole example."""
        if self.task.labels in ("example", "span") or (not self.task.known and is_single(cells[0])):
            return None
        labels = read_ragged(cells, name, table.row_numbers)
        if (kind := self.task.labels or self._kind_of(labels, table)) == "example":
            return None
        if kind != "tags" or self.task.predicts_its_input:
            require_integers(labels, cells, name, table.row_numbers)
        if kind == "targets":
            table.targets["labels"] = Ragged(labels.values.astype(np.int64, copy=False), labels.lengths)
            ignore_closing_pads(table.targets["labels"], self.pad_id, self.ignored)
        else:
            require_aligned(table, labels, name)
            table.tokens["labels"] = labels.values
        table.labels = kind
        return labels

    def is_unwanted_class(self, name: str, cell: Cell) -> bool:
        """The class column of a corpus that is used as plain text."""
        return name == "label" and self.task.predicts_its_input and is_single(cell)

    def finish(self, table: FieldTable) -> None:
        """Makes a causal model's labels where there are none, and takes labels off tokens that must not count."""
        tokens = table.tokens
        if SHIFT_LABELS in tokens and table.labels is None:  # for a model that does not take them shifted
            table.labels, tokens["labels"] = "causal", np.roll(tokens[SHIFT_LABELS], 1)
            tokens["labels"][np.cumsum(table.lengths) - table.lengths] = self.ignored
        if self.task.is_causal and table.labels is None and "input_ids" in tokens:
            table.labels = "causal"
            tokens["labels"] = np.where(tokens.get("attention_mask", 1), tokens["input_ids"], self.ignored)
        given = tokens["labels"].copy() if SHIFT_LABELS in tokens and "labels" in tokens else None
        if self.task.known:
            require_weights_for_labels(table, LOSS_WEIGHTS)
        apply_loss_masks(table, self.ignored, labels_follow=self.task.masks_tokens)
        if table.labels == "causal" and (images := next(filter(None, table.images), None)):
            tokens["labels"][np.isin(tokens["input_ids"], images.token_ids)] = self.ignored
        # With no task, labels that look like tags may be targets that were padded to the width of their source.
        if "labels" in tokens and "attention_mask" in tokens and (self.task.known or table.labels == "causal"):
            tokens["labels"][~table.within_own_padding()] = self.ignored
        if given is not None:
            self._hide_shift_labels(table, tokens["labels"] != given)

    def _hide_shift_labels(self, table: FieldTable, lost: Array) -> None:
        """A token that has lost its label loses it at the position before it too. Padding predicts nothing."""
        lost[np.cumsum(table.lengths) - table.lengths] = False
        hidden = np.roll(lost, -1)
        if "attention_mask" in table.tokens:
            hidden |= ~table.within_own_padding()
        table.tokens[SHIFT_LABELS][hidden] = self.ignored

    def _own_ids(self, row: Row) -> Array:
        return np.where(row.get("attention_mask", 1), row["input_ids"], self.ignored)

    def _kind_of(self, labels: Ragged, table: FieldTable) -> LabelKind:
        """With no task, the labels tell."""
        aligned = table.input_name == "input_ids" and same_lengths(labels, table)
        if labels.values.size and (not labels.holds_integers or labels.values.ndim > 1):
            return "tags" if aligned and labels.lengths.min() < labels.lengths.max() else "example"
        if not aligned or self.encoder_decoder:
            return "targets"
        return "tags" if (self._scored(labels) & (labels.values != table.tokens["input_ids"])).any() else "causal"

    def _scored(self, labels: Ragged) -> Array:
        scored: Array = labels.values != IGNORED
        return scored if self.ignored == IGNORED else scored & (labels.values != self.ignored)

    def _read_per_example(self, table: FieldTable, cells: Sequence[Cell], name: str) -> None:
        numbers = table.row_numbers
        classes = [
            self.class_of(cell, name, number) if isinstance(cell, str) else cell
            for cell, number in zip(cells, numbers, strict=True)
        ]
        labels = read_stacked(classes, name, numbers)
        if not np.isfinite(labels).all():
            row = int(np.isfinite(labels).reshape(len(labels), -1).all(1).argmin())
            raise PadkitError(f"Row {numbers[row]}: `{name}` holds {labels[row]}. Fill it in, or filter the row out.")
        # Transformers picks the loss by the labels' type, and only floats give regression or several labels a row.
        if self.head.wants_floats or (self.task.scores == "classes" and labels.size > len(labels)):
            labels = labels.astype(np.float32)
        elif labels.size == len(labels):
            each = Ragged(labels.ravel(), np.ones(len(labels), dtype=np.int64))
            self._require_known(each, name, numbers, table.choices or self.head.label_count)
        table.labels, table.fixed["labels"] = "example", labels

    def class_of(self, label: str, name: str, number: int) -> int:
        if label not in self.head.label_ids:
            raise PadkitError(
                f"Row {number}: `{name}` is the text {label!r:.60}. Give it a number, or list it in "
                "encode's label_names or the model's config.id2label."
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
