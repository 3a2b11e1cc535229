"""Finishes encoded rows for storage: the collator's labels and cut, written back beside the other columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.cutting import Cutter
from hf_padkit.rows.field_reading import read_aligned
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import IGNORED, LOSS_MASKS, PER_TOKEN_FIELDS, SPAN_FIELDS, Row, label_name_in
from hf_padkit.rows.labels import Labeller
from hf_padkit.rows.ragged import is_nested, is_single, numbers_in, read_ragged
from hf_padkit.rows.reader import RowReader
from hf_padkit.tasks import CAUSAL_LM, SEQ2SEQ

_ALIGNED = {"input_ids", "attention_mask", "offset_mapping", "word_ids", *PER_TOKEN_FIELDS}


@dataclass(frozen=True)
class FinalRow:
    fields: Row
    was_cut: bool = False
    has_no_label: bool = False


@dataclass(frozen=True)
class Finisher:
    reader: RowReader
    cutter: Cutter | None

    def finish(self, rows: Sequence[object], numbers: Sequence[int]) -> list[FinalRow]:
        raws = [self.reader.as_row(row, number) for row, number in zip(rows, numbers, strict=True)]
        encoded = self.reader.read(raws, numbers)
        return [self._finish(raw, dict(row), number) for raw, row, number in zip(raws, encoded, numbers, strict=True)]

    def _finish(self, raw: Row, row: Row, number: int) -> FinalRow:
        shape, task = self.reader.shape_of(raw), self.reader.task
        if not task.known and shape and shape.form == "translation":
            task = SEQ2SEQ
        labeller = Labeller(task, self.reader.head)
        _name_labels(row, labeller, number)
        if "input_ids" not in row or self._holds_choices(row, number):
            return FinalRow(row)
        if not task.known and row.keys() & LOSS_MASKS and not is_single(row.get("labels", [])):
            labeller = replace(labeller, task=CAUSAL_LM)
        limit = self.cutter.limit if self.cutter else np.inf
        was_cut = len(row["input_ids"]) > limit
        if was_cut and shape and self.reader.form_of(shape) == "text":
            shorter = replace(self.reader, limit=int(limit)).read([raw], [number])[0]
            row |= {name: cell for name, cell in shorter.items() if name in row and name != "labels"}
        if not (was_cut or labeller.task.is_causal or _has_label_ids(row)):
            return FinalRow(row)
        table = _labelled_table(row, labeller, number)
        was_cut |= any(target.lengths[0] > limit for target in table.targets.values())
        if self.cutter and was_cut:
            table = _cut(row, table, self.cutter)
        if table.labels is None:
            return FinalRow(row, was_cut)
        labels = table.targets["labels"].values if table.targets else table.tokens["labels"]
        row["labels"] = labels.tolist()
        return FinalRow(row, was_cut, bool((labels[table.labels == "causal" :] == IGNORED).all()))

    def _holds_choices(self, row: Row, number: int) -> bool:
        if is_single(ids := row["input_ids"]):
            raise PadkitError(f"Row {number}: `input_ids` is {ids!r:.60}. Give it a list of ids, or filter it out.")
        if is_nested(ids) and self.cutter and max(map(len, ids)) > self.cutter.limit:
            raise PadkitError(
                f"Row {number}: `input_ids` holds choices longer than max_length, and encode does not cut choices. "
                "Give max_length and truncation=True to the collator instead."
            )
        return is_nested(ids)


def _has_label_ids(row: Row) -> bool:
    return not is_single(labels := row.get("labels", 0)) and not isinstance(next(iter(labels), 0), str)


def _name_labels(row: Row, labeller: Labeller, number: int) -> None:
    if (name := label_name_in(row)) and not labeller.is_unwanted_class(name, label := row.pop(name)):
        if label is None:
            raise PadkitError(f"Row {number}: `{name}` is None. Fill it in, or filter the row out.")
        row["labels"] = labeller.class_of(label, name, number) if isinstance(label, str) else label


def _labelled_table(row: Row, labeller: Labeller, number: int) -> FieldTable:
    """Mask columns are used up here, since the stock Trainer removes them before any collator can honour them."""
    ids = read_ragged([row["input_ids"]], "input_ids", [number])
    table = FieldTable("input_ids", ids.lengths, [number], tokens={"input_ids": ids.values})
    if "attention_mask" in row and 0 in row["attention_mask"]:
        table.tokens["attention_mask"] = read_aligned(table, [row["attention_mask"]], "attention_mask")
    for name in row.keys() & LOSS_MASKS if labeller.task.is_causal else ():
        table.tokens[name] = read_aligned(table, [row.pop(name)], name)
    if _has_label_ids(row):
        if labeller.task.labels_each_token and len(row["labels"]) != len(ids.values):
            raise PadkitError(f"Row {number}: `labels` is not as long as `input_ids`. Give it one for each token.")
        labeller.read_sequences(table, [row["labels"]], "labels")
    if not is_single(row.get("labels", [])):
        labeller.finish(table)
    return table


def _cut(row: Row, table: FieldTable, cutter: Cutter) -> FieldTable:
    """Cuts the table, and with it the columns of `row` that have a value for each token."""
    length = len(row["input_ids"])
    table.tokens["places"] = np.arange(length)
    table.fixed = {name: np.array([row[name]]) for name in SPAN_FIELDS if name in row}
    table = cutter.apply(table)
    for name, cell in row.items():
        as_long = name != "labels" and not is_single(cell) and len(cell) == length
        if as_long and (name in _ALIGNED or numbers_in(cell) is not None):
            values = cell.tolist() if hasattr(cell, "tolist") else cell
            row[name] = [values[place] for place in table.tokens["places"].tolist()]
    row.update({name: position.item() for name, position in table.fixed.items()})
    return table
