"""`encode`: raw rows to stored ones, with the collator's own labels and cut."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.cutting import Cutter
from hf_padkit.rows.field_reading import cells_of, read_aligned
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import IGNORED, LOSS_MASKS, PER_TOKEN_FIELDS, SPAN_FIELDS, Row, label_name_in
from hf_padkit.rows.labels import Head, Labeller
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS, stored
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES, Images, has_pixels
from hf_padkit.rows.ragged import Cell, is_nested, is_single, numbers_in, read_ragged
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tables import listed_rows, rows_of
from hf_padkit.rows.tokenizing import Tokenizer
from hf_padkit.tasks import CAUSAL_LM, SEQ2SEQ, task_named

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

Flags = Sequence[bool]

_BATCH_ROWS, _BATCH_ROWS_WITH_IMAGES = 1000, 32
# The counts are stored with the rows, so that a result from the cache reports them too.
_CUT, _NO_LABEL = "__padkit_cut", "__padkit_no_label"
# Part of the cache's key. Raise it with any change to what a row is encoded as.
_FORMAT = 3
_ALIGNED = {"input_ids", "attention_mask", "offset_mapping", "word_ids", *PER_TOKEN_FIELDS}


def encode(
    data: Any,
    tokenizer: Tokenizer,
    *,
    task: str | None = None,
    max_length: int | None = None,
    label_names: Sequence[str] | None = None,
    num_proc: int | None = None,
    columns: Mapping[str, str] | None = None,
    train_on: Literal["all", "last"] = "all",
) -> Any:
    """Encodes raw rows, with their final `labels`. No row is dropped, and a warning counts those cut or unlabelled.

    Args:
        data: A Dataset, DatasetDict or IterableDataset, which gives one of the same kind, or a list of rows, a
            DataFrame or a dict of columns, which give a list. Rows hold a text, a pair, a prompt and its answer, a
            chat, tagged words, or a question with a span of its context. Other columns are kept.
        tokenizer: Or a processor, for images and speech. It is not changed.
        task: Needed where the shape does not tell, as for plain text that is to get a causal model's labels.
        max_length: Longer rows are cut on the tokenizer's truncation side.
        label_names: The classes or tags in the order of their numbers, where the data has them as text. By default
            the sorted names that occur.
        num_proc: The number of processes for a Dataset.
        columns: Your own name for each usual column, as in `{"prompt": "q", "completion": "a"}`.
        train_on: Which of a chat's assistant turns get labels: "all", or only the "last".

    Returns:
        The rows in the same order, with `input_ids`, `attention_mask` and, where the rows tell, `labels`.

    Raises:
        PadkitError: For a row of no known shape, a preference row, or a chat whose answers cannot be found.

    Example:
        >>> [row] = encode([{"prompt": "2 + 2 =", "completion": " 4"}], tokenizer)
        >>> row["labels"]
        [-100, -100, -100, -100, 604, 50256]
    """
    reader = RowReader(tokenizer, task_named(task), columns=columns)
    if max_length is not None and (not isinstance(max_length, Integral) or max_length < 1):
        raise PadkitError(f"max_length is {max_length!r}. Use a whole number of at least 1, or None.")
    # Whoever holds a Dataset has imported the library, and nobody else should wait for it.
    datasets = sys.modules.get("datasets")
    in_splits = datasets is not None and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict)
    is_stream = datasets is not None and isinstance(data, datasets.IterableDataset | datasets.IterableDatasetDict)
    is_table = not is_stream and datasets is not None and isinstance(data, datasets.Dataset | datasets.DatasetDict)
    splits = dict(data) if in_splits else {"": data if is_stream or is_table else listed_rows(data)}
    if label_names is None and not is_stream:
        label_names = _names_in(splits.values(), reader)
    head = Head(label_ids={name: number for number, name in enumerate(() if label_names is None else label_names)})
    reader = replace(reader, head=head, chats=ChatSettings(train_on, from_arrow=is_table or is_stream))
    finisher = Finisher(reader, Cutter(reader.tokenizer, max_length) if max_length else None)
    results = {}
    for name, split in splits.items():
        if is_stream:
            results[name] = _encode_stream(split, finisher)
            continue
        results[name], cut, no_label = (
            _encode_table(split, finisher, num_proc) if is_table else _encode_list(split, finisher)
        )
        _report(cut, no_label, finisher, f" of {name}" if name else "")
    return type(data)(results) if in_splits else results[""]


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
        for row, number in zip(encoded, numbers, strict=True):
            if self.cutter and has_pixels(row) and len(row["input_ids"]) > self.cutter.limit:
                raise PadkitError(
                    f"Row {number} has pixels, so give max_length and truncation=True to the collator instead."
                )
        done = [self._finish(raw, dict(row), number) for raw, row, number in zip(raws, encoded, numbers, strict=True)]
        for raw, final in zip(raws, done, strict=True):
            if self.reader.vision.is_on and "input_ids" not in raw:
                _store_images(final.fields)
        return done

    @property
    def batch_rows(self) -> int:
        return _BATCH_ROWS_WITH_IMAGES if self.reader.vision.is_on else _BATCH_ROWS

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
        if was_cut and shape and IMAGES not in row and self.reader.form_of(shape) in ("text", "extraction"):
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


def _encode_list(rows: list[object], finisher: Finisher) -> tuple[list[Row], Flags, Flags]:
    numbers = range(len(rows))
    batches = (slice(start, start + _BATCH_ROWS) for start in numbers[::_BATCH_ROWS])
    done = [row for batch in batches for row in finisher.finish(rows[batch], numbers[batch])]
    return [row.fields for row in done], [row.was_cut for row in done], [row.has_no_label for row in done]


def _encode_table(dataset: "Dataset", finisher: Finisher, num_proc: int | None) -> tuple["Dataset", Flags, Flags]:
    if len(dataset) == 0:
        return dataset, [], []
    style, reader = dataset.format["type"], finisher.reader
    if "input_ids" not in dataset.column_names and not reader.speech.extractor:
        # Here, since other processes would each say it, and the cache would not.
        first_rows = rows_of((dataset if style == "custom" else dataset.with_format(None))[:16])
        reader.warn_of_unread_text([reader.as_row(row, number) for number, row in enumerate(first_rows)])
    source, features = dataset if style == "custom" else dataset.with_format(None), None
    if reader.vision.is_on and "input_ids" not in dataset.column_names:
        source, features = _with_image_files(source, finisher)
    result = source.map(
        _encode_batch,
        batched=True,
        batch_size=finisher.batch_rows,
        features=features,
        with_indices=True,
        remove_columns=dataset.column_names,
        fn_kwargs={"finisher": finisher, "version": _FORMAT},
        num_proc=num_proc,
        desc="Encoding",
    )
    result = result.with_format(None)
    cut, no_label = (result.data.column(name).to_numpy() for name in (_CUT, _NO_LABEL))
    result = _with_class_names(result.remove_columns([_CUT, _NO_LABEL]), dataset, finisher.reader)
    return result if style == "custom" else result.with_format(style), cut, no_label


def _with_image_files(dataset: "Dataset", finisher: Finisher) -> tuple["Dataset", object]:
    """Its images as they are stored, and the result's features, which Arrow cannot infer from rows without images."""
    from datasets import Dataset, Image, List

    for name in dataset.features.keys() & IMAGE_COLUMNS if dataset.format["type"] != "custom" else ():
        if isinstance(kind := dataset.features[name], Image) or isinstance(getattr(kind, "feature", None), Image):
            dataset = dataset.cast_column(
                name, Image(decode=False) if isinstance(kind, Image) else List(Image(decode=False))
            )
    first = _encode_batch(dataset[:1], [0], finisher, _FORMAT)
    features = Dataset.from_dict(first | {IMAGES: [[]]}).features
    features.update({name: dataset.features[name] for name in features.keys() & dataset.features.keys() - {"labels"}})
    features[IMAGES] = List(Image(decode=False))
    return dataset, features


def _store_images(row: Row) -> None:
    """Pixels and token types are made again for each batch."""
    images = row.get(IMAGES)
    for name in (*IMAGE_COLUMNS, *TOKEN_TYPES):
        row.pop(name, None)
    row[IMAGES] = [stored(source) for source in images.sources] if isinstance(images, Images) else []


def _encode_stream(dataset: "IterableDataset", finisher: Finisher) -> "IterableDataset":
    dataset = dataset.with_format(None)
    raw = dataset.column_names or list(next(iter(dataset), []))
    batches = {"batched": True, "batch_size": finisher.batch_rows, "with_indices": True}
    return dataset.map(_encode_and_report, fn_kwargs={"finisher": finisher}, remove_columns=raw, **batches)


def _encode_batch(batch: Row, numbers: list[int], finisher: Finisher, version: int) -> Row:
    done = finisher.finish(rows_of(batch), numbers)
    rows = [row.fields for row in done]
    columns = {name: cells_of(rows, name, numbers) for name in dict.fromkeys(name for row in rows for name in row)}
    return columns | {_CUT: [row.was_cut for row in done], _NO_LABEL: [row.has_no_label for row in done]}


def _encode_and_report(batch: Row, numbers: list[int], finisher: Finisher) -> Row:
    columns = _encode_batch(batch, numbers, finisher, _FORMAT)
    _report(columns.pop(_CUT), columns.pop(_NO_LABEL), finisher, " in a batch of the stream", numbers[0])
    return columns


def _label_column(row: object, reader: RowReader) -> str | None:
    """The column of classes or word tags, going by one row."""
    if not isinstance(row, Mapping) or reader.task.scores in ("vocabulary", "letters"):
        return None
    shape, named = reader.shape_of(dict(row)), reader.columns or {}
    return (shape and reader.tag_column(shape)) or named.get(label_name_in(named) or "") or label_name_in(row)


def _names_in(splits: Iterable["Dataset"], reader: RowReader) -> list[str]:
    found: set[str] = set()
    for split in splits:
        first = split[0] if len(split) else None
        column = _label_column(first, reader)
        if column is None or not any(isinstance(label, str) for label in _listed(first[column])):  # type: ignore[index]
            continue
        cells = [row.get(column) for row in split] if isinstance(split, list) else split.with_format(None)[column][:]
        found.update(label for cell in cells for label in _listed(cell) if isinstance(label, str))
    names = sorted(found)
    if names:
        warnings.warn(
            f"The labels are text, and were numbered in this order: {names!r:.400}. Pass label_names, so that data "
            "which lacks one of them is numbered the same way.",
            PadkitWarning,
            stacklevel=3,
        )
    return names


def _listed(cell: Cell) -> Iterable[object]:
    return [cell] if is_single(cell) else cell


def _with_class_names(result: "Dataset", source: "Dataset", reader: RowReader) -> "Dataset":
    """Keeps the names of the classes with `labels`. Tags get none, since ClassLabel has no room for -100."""
    from datasets import ClassLabel, Value

    feature = source.features.get(
        (named := reader.columns or {}).get(label_name_in(named) or "") or label_name_in(source.features)
    )
    if isinstance(feature, Value) and "string" in feature.dtype:
        feature = ClassLabel(names=list(reader.head.label_ids))
    if isinstance(feature, ClassLabel) and isinstance(result.features.get("labels"), Value):
        return result.cast_column("labels", feature)
    return result


def _report(cut: Flags, no_label: Flags, finisher: Finisher, where: str, first: int = 0) -> None:
    findings = []
    if finisher.cutter and np.any(cut):
        findings.append(
            f"{np.sum(cut):,} of {len(cut):,} rows{where} were cut to {finisher.cutter.limit:,} tokens (the first is "
            f"row {first + np.argmax(cut)})."
        )
    if np.any(no_label):
        findings.append(
            f"{np.sum(no_label):,} of {len(no_label):,} rows{where} are left with no label (the first is row "
            f"{first + np.argmax(no_label)}), and teach nothing. Filter them out, or raise max_length if it cut them."
        )
    if findings:
        warnings.warn(" ".join(findings), PadkitWarning, stacklevel=3)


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
    table.images = [row[IMAGES]] if isinstance(row.get(IMAGES), Images) else []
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
        as_long = name not in ("labels", IMAGES) and not is_single(cell) and len(cell) == length
        if as_long and (name in _ALIGNED or numbers_in(cell) is not None):
            values = cell.tolist() if hasattr(cell, "tolist") else cell
            row[name] = [values[place] for place in table.tokens["places"].tolist()]
    row.update({name: position.item() for name, position in table.fixed.items()})
    return table
