"""`encode`: raw rows to stored ones, with the collator's own labels and cut."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntFlag
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow.compute as pc

from hf_padkit.compat.datasets_internals import may_mix_columns, selected_rows
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.branches import BRANCH_COLUMNS, Branch, branch_lengths, each_branch, has_branches, with_branches
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.columns.nulls import columns_read
from hf_padkit.rows.cutting import Cutter
from hf_padkit.rows.field_reading import read_aligned, read_fields
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import (
    IGNORED,
    LABEL_ORDER,
    LOSS_MASKS,
    LOSS_WEIGHTS,
    SPAN_FIELDS,
    SPENT_MASKS,
    Row,
    label_name_in,
)
from hf_padkit.rows.head import Head
from hf_padkit.rows.labels import Labeller
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS, stored
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES, Images, has_pixels
from hf_padkit.rows.ragged import Cell, is_nested, is_single, read_ragged
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tables import aligned_columns, listed_rows, rows_of
from hf_padkit.rows.tokenizing import Tokenizer
from hf_padkit.rows.windows.splitting import Splitter
from hf_padkit.tasks import CAUSAL_LM, SEQ2SEQ, task_named

if TYPE_CHECKING:
    from datasets import Dataset, Features, IterableDataset

_BATCH_ROWS, _BATCH_ROWS_WITH_IMAGES = 1000, 32
# The counts are stored with the rows, so that a result from the cache reports them too.
_NOTES = "__padkit_notes"
_OF_A_BRANCH = ("input_ids", "labels", LOSS_WEIGHTS)
# Only some chats have these columns. Arrow needs their types from the first batch on, and they go if no row has them.
_SOMETIMES = {
    name: np.float64 if name.endswith(LOSS_WEIGHTS) else np.int64 for name in (*sorted(BRANCH_COLUMNS), LOSS_WEIGHTS)
}
# Part of the cache's key. Raise it with any change to what a row is encoded as.
_FORMAT = 7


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
    overlap: int | None = None,
    add_eos: bool = False,
) -> Any:
    """Encodes raw rows, with their final `labels`. No row is dropped, and a warning counts those cut or unlabelled.

    Args:
        data: A Dataset, DatasetDict or IterableDataset, which gives one of the same kind, or a list of rows, a
            DataFrame or a dict of columns, which give a list. Rows hold a text, a pair, a prompt and its answer, a
            chat, tagged words, or a question with a span of its context. Other columns are kept.
        tokenizer: Or a processor, for images and speech. It is not changed.
        task: Needed where the shape does not tell, as for plain text that is to get a causal model's labels.
        max_length: Longer rows are cut on the tokenizer's truncation side, or with `overlap` split into windows.
        label_names: The classes or tags in the order of their numbers, where the data has them as text. By default
            the sorted names that occur.
        num_proc: The number of processes for a Dataset.
        columns: Your own name for each usual column, as in `{"prompt": "q", "completion": "a"}`.
        train_on: Which of a chat's assistant turns get labels: "all", or only the "last".
        overlap: The number of tokens that neighbouring windows have in common, which may be 0. With it, a text,
            tagged words or a question's context that is too long becomes several rows. Each has the number of its
            row in `row_index`, and each label counts once.
        add_eos: Ends each plain text with the EOS token, once.

    Returns:
        The rows in the same order, with `input_ids`, `attention_mask` and, where the rows tell, `labels`.

    Raises:
        PadkitError: For a row of no known shape, a preference row, a row that is marked as not to be learnt, or a
            chat whose answers cannot be found.

    Example:
        >>> [row] = encode([{"prompt": "2 + 2 =", "completion": " 4"}], tokenizer)
        >>> row["labels"]
        [-100, -100, -100, -100, 604, 50256]
    """
    reader = RowReader(tokenizer, task_named(task), columns=columns, add_eos=add_eos)
    if max_length is not None and (not isinstance(max_length, Integral) or max_length < 1):
        raise PadkitError(f"max_length is {max_length!r}. Use a whole number of at least 1, or None.")
    if overlap is not None:
        require_whole_number("overlap", overlap, least=0)
        if max_length is None or overlap >= max_length:
            raise PadkitError(f"overlap is {overlap}, so pass a larger max_length, which is the size of a window.")
    # Whoever holds a Dataset has imported the library, and nobody else should wait for it.
    datasets = sys.modules.get("datasets")
    in_splits = datasets is not None and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict)
    is_stream = datasets is not None and isinstance(data, datasets.IterableDataset | datasets.IterableDatasetDict)
    is_table = not is_stream and datasets is not None and isinstance(data, datasets.Dataset | datasets.DatasetDict)
    splits = dict(data) if in_splits else {"": data if is_stream or is_table else listed_rows(data)}
    found_names = _names_in(splits.values(), reader) if label_names is None and not is_stream else []
    label_names = found_names or label_names
    head = Head(label_ids={name: number for number, name in enumerate(() if label_names is None else label_names)})
    reader = replace(reader, head=head, chats=ChatSettings(train_on, from_arrow=is_table or is_stream))
    if max_length and overlap is not None:
        finisher = Finisher(reader, None, Splitter(reader, int(max_length), int(overlap)))
    else:
        finisher = Finisher(reader, Cutter(reader.tokenizer, max_length) if max_length else None)
    finisher, results = replace(finisher, keeps_class_names=bool(found_names)), {}
    for name, split in splits.items():
        if is_stream:
            results[name] = _encode_stream(split, finisher)
            continue
        results[name], notes = _encode_table(split, finisher, num_proc) if is_table else _encode_list(split, finisher)
        _report(notes, finisher, f" of {name}" if name else "")
    return type(data)(results) if in_splits else results[""]


class Note(IntFlag):
    NONE = 0
    CUT = 1
    NO_LABEL = 2
    ANSWER_SPLIT = 4
    LATER_WINDOW = 8
    """What there is to say of a row is noted at its first window."""


@dataclass(frozen=True)
class FinalRow:
    fields: Row
    notes: Note = Note.NONE


@dataclass(frozen=True)
class Finisher:
    reader: RowReader
    cutter: Cutter | None
    splitter: Splitter | None = None
    keeps_class_names: bool = False
    """Whether the rows say how their classes were numbered, since a model may have the same names in another order."""

    def finish(self, rows: Sequence[object], numbers: Sequence[int]) -> list[FinalRow]:
        raws = [self.reader.as_row(row, number) for row, number in zip(rows, numbers, strict=True)]
        if self.splitter:
            for raw, number in zip(raws, numbers, strict=True):
                self.splitter.require_splittable(raw, number)
        encoded = self.reader.read(rows, numbers)
        for row, number in zip(encoded, numbers, strict=True):
            if self.cutter and has_pixels(row) and len(row["input_ids"]) > self.cutter.limit:
                raise PadkitError(
                    f"Row {number} has pixels, so give max_length and truncation=True to the collator instead."
                )
        done = [self._finish_tree(*each) for each in zip(rows, raws, map(dict, encoded), numbers, strict=True)]
        class_names = list(self.reader.head.label_ids) if self.keeps_class_names else None
        for raw, final in zip(raws, done, strict=True):
            final.fields.update({LABEL_ORDER: class_names} if class_names else {})
            if self.reader.vision.is_on and "input_ids" not in raw:
                _store_images(final.fields)
            if "input_ids" in raw and "attention_mask" not in raw:
                final.fields.pop("attention_mask", None)  # only padded rows have gained one, and all need one schema
        if self.splitter is None:
            return done
        return [window for each in zip(raws, done, numbers, strict=True) for window in _windows(self.splitter, *each)]

    @property
    def batch_rows(self) -> int:
        return _BATCH_ROWS_WITH_IMAGES if self.reader.vision.is_on else _BATCH_ROWS

    def _finish_tree(self, given: object, raw: Row, row: Row, number: int) -> FinalRow:
        """Cut each branch by itself, and keep those that still teach something."""
        longest = max(len(row["input_ids"]), branch_lengths(row).max()) if has_branches(row) else 0
        if self.cutter is None or longest <= self.cutter.limit:
            return self._finish(given, raw, row, number)
        wholes = self.reader.vision.of_encoded_rows(each := each_branch(row, number), [number] * len(each), "")
        listed = (
            {
                name: cell.tolist() if name in _OF_A_BRANCH and hasattr(cell, "ndim") else cell
                for name, cell in whole.items()
            }
            for whole in wholes
        )
        cut = [self._finish(given, {"input_ids": ()}, whole, number) for whole in listed]
        *others, main = [final.fields for final in cut if Note.NO_LABEL not in final.notes] or [cut[-1].fields]
        counts = (len(images.sources) if isinstance(images := other.get(IMAGES), Images) else 0 for other in others)
        branches = [Branch.leaving(main["input_ids"], other, IGNORED, images=next(counts)) for other in others]
        row = with_branches(main | {"attention_mask": [1] * len(main["input_ids"])}, branches)
        return FinalRow(row, cut[-1].notes | Note.CUT if main is cut[-1].fields else Note.CUT)

    def _finish(self, given: object, raw: Row, row: Row, number: int) -> FinalRow:
        shape, task = self.reader.shape_of(raw), self.reader.task
        if not task.known and shape and shape.form == "translation":
            task = SEQ2SEQ
        labeller = Labeller(task, self.reader.head)
        _name_labels(row, labeller, number)
        if "input_ids" not in row or self._holds_choices(row, number):
            return FinalRow(row)
        if not task.known and _masks_in(row) and not is_single(row.get("labels", [])):
            labeller = replace(labeller, task=CAUSAL_LM)
        limit = self.cutter.limit if self.cutter else np.inf
        was_cut = len(row["input_ids"]) > limit
        if was_cut and shape and IMAGES not in row and self.reader.form_of(shape) in ("text", "extraction"):
            shorter = replace(self.reader, limit=int(limit)).read([given], [number])[0]
            row |= {name: cell for name, cell in shorter.items() if name in row and name != "labels"}
        if not (was_cut or labeller.task.is_causal or _has_label_ids(row) or _masks_in(row)):
            return FinalRow(row)
        table = _labelled_table(row, labeller, number)
        was_cut |= any(target.lengths[0] > limit for target in table.targets.values())
        if self.cutter and was_cut:
            table = _cut(row, table, self.cutter)
        notes = Note.CUT if was_cut else Note.NONE
        if table.labels is None:
            return FinalRow(row, notes)
        labels = table.targets["labels"].values if table.targets else table.tokens["labels"]
        row["labels"] = labels.tolist()
        has_no_label = (labels[table.labels == "causal" :] == IGNORED).all()
        return FinalRow(row, notes | Note.NO_LABEL if has_no_label else notes)

    def _holds_choices(self, row: Row, number: int) -> bool:
        if is_single(ids := row["input_ids"]):
            raise PadkitError(f"Row {number}: `input_ids` is {ids!r:.60}. Give it a list of ids, or filter it out.")
        if is_nested(ids) and self.cutter and max(map(len, ids)) > self.cutter.limit:
            raise PadkitError(
                f"Row {number}: `input_ids` holds choices longer than max_length, and encode does not cut choices. "
                "Give max_length and truncation=True to the collator instead."
            )
        return is_nested(ids)


def _windows(splitter: Splitter, raw: Row, whole: FinalRow, number: int) -> list[FinalRow]:
    (first, *later), splits_answer = splitter.split(raw, whole.fields, number)
    notes = whole.notes | Note.ANSWER_SPLIT if splits_answer else whole.notes
    return [FinalRow(first, notes), *(FinalRow(window, Note.LATER_WINDOW) for window in later)]


def _encode_list(rows: list[object], finisher: Finisher) -> tuple[list[Row], Sequence[int]]:
    numbers = range(len(rows))
    batches = (slice(start, start + _BATCH_ROWS) for start in numbers[::_BATCH_ROWS])
    done = [row for batch in batches for row in finisher.finish(rows[batch], numbers[batch])]
    return [row.fields for row in done], [row.notes for row in done]


def _encode_table(dataset: "Dataset", finisher: Finisher, num_proc: int | None) -> tuple["Dataset", Sequence[int]]:
    if len(dataset) == 0:
        return dataset, []
    style, reader = dataset.format["type"], finisher.reader
    if "input_ids" not in dataset.column_names and not reader.speech.extractor:
        # Here, since other processes would each say it, and the cache would not.
        first_rows = rows_of((dataset if style == "custom" else dataset.with_format(None))[:16])
        reader.warn_of_unread_text([reader.as_row(row, number) for number, row in enumerate(first_rows)])
    source = dataset if style == "custom" else dataset.with_format(None)
    has_images = reader.vision.is_on and "input_ids" not in dataset.column_names
    source = _with_image_files(source) if has_images else source
    # Arrow needs the same columns in every batch, and cannot infer the type of one that the first batch leaves empty.
    mixed, features = _first_rows_of_a_mixture(source, reader), None
    has_chats = getattr(reader.tokenizer, "chat_template", None) or reader.vision.template_options
    sometimes = [name for name in _SOMETIMES if has_chats and name not in dataset.column_names]
    if mixed or has_images:
        features = _features_of(source, finisher, sorted({0, *mixed}), source.column_names if mixed else [], sometimes)
    result = source.map(
        _encode_batch,
        batched=True,
        batch_size=finisher.batch_rows,
        features=features,
        with_indices=True,
        remove_columns=dataset.column_names,
        fn_kwargs={"finisher": finisher, "version": _FORMAT, "names": list(features or ()), "sometimes": sometimes},
        num_proc=num_proc,
        desc="Encoding",
    )
    result = result.with_format(None)
    notes = result.data.column(_NOTES).to_numpy()
    read = columns_read(reader.columns).intersection(result.column_names if mixed else ())
    used_up = [name for name in read if result.data.column(name).null_count == len(result)]
    used_up += [name for name in sometimes if not pc.max(pc.list_value_length(result.data.column(name))).as_py()]
    result = _with_class_names(result.remove_columns([_NOTES, *set(used_up)]), dataset, finisher.reader)
    return result if style == "custom" else result.with_format(style), notes


def _first_rows_of_a_mixture(dataset: "Dataset", reader: RowReader) -> list[int]:
    """Gives the first row that fills each column which others leave null, and the first that leaves it null."""
    if dataset.format["type"] == "custom":
        return []
    selected, numbers = selected_rows(dataset), []
    for name in columns_read(reader.columns).intersection(dataset.column_names):
        if (column := dataset.data.column(name)).null_count:
            is_null = np.array(column.is_null())[slice(None) if selected is None else selected.to_numpy()]
            numbers += [int(is_null.argmin()), int(is_null.argmax())]
    return numbers


def _features_of(
    dataset: "Dataset", finisher: Finisher, numbers: list[int], names: list[str], sometimes: list[str]
) -> "Features":
    """Gives the features of the result, going by these rows."""
    from datasets import Dataset, Features, Image, List

    sample = _encode_batch(dataset[numbers], numbers, finisher, _FORMAT, names, sometimes)
    known = {name: kind for name, kind in dataset.features.items() if name != "labels"}
    if finisher.reader.vision.is_on:
        known[IMAGES] = List(Image(decode=False))
    made = Dataset.from_dict({name: cells for name, cells in sample.items() if name not in known}).features
    return Features({name: known[name] if name in known else made[name] for name in sample})


def _with_image_files(dataset: "Dataset") -> "Dataset":
    """Leaves the images as they are stored."""
    from datasets import Image, List

    for name in dataset.features.keys() & IMAGE_COLUMNS if dataset.format["type"] != "custom" else ():
        if isinstance(kind := dataset.features[name], Image) or isinstance(getattr(kind, "feature", None), Image):
            dataset = dataset.cast_column(
                name, Image(decode=False) if isinstance(kind, Image) else List(Image(decode=False))
            )
    return dataset


def _store_images(row: Row) -> None:
    """Pixels and token types are made again for each batch."""
    images = row.get(IMAGES)
    for name in (*IMAGE_COLUMNS, *TOKEN_TYPES):
        row.pop(name, None)
    row[IMAGES] = [stored(source) for source in images.sources] if isinstance(images, Images) else []


def _encode_stream(dataset: "IterableDataset", finisher: Finisher) -> "IterableDataset":
    dataset = dataset.with_format(None)
    raw = dataset.column_names or list(next(iter(dataset), []))
    if may_mix_columns(dataset):
        # A batched map joins the sources' rows before it gives them the same columns, and fails. This one goes first.
        dataset = dataset.map()
    batches = {"batched": True, "batch_size": finisher.batch_rows, "with_indices": True}
    return dataset.map(_encode_and_report, fn_kwargs={"finisher": finisher}, remove_columns=raw, **batches)


def _encode_batch(
    batch: Row,
    numbers: list[int],
    finisher: Finisher,
    version: int,
    names: Sequence[str] = (),
    sometimes: Sequence[str] = (),
) -> Row:
    """A row gets a null for each of `names`, and each column of its batch mates, that it lacks."""
    done = finisher.finish(rows_of(batch), numbers)
    rows = [row.fields for row in done]
    found = dict.fromkeys([*names, *(name for row in rows for name in row)])
    typed = {name: [np.array(row.get(name, ()), _SOMETIMES[name]) for row in rows] for name in sometimes}
    return (
        {name: [row.get(name) for row in rows] for name in found} | typed | {_NOTES: [int(row.notes) for row in done]}
    )


def _encode_and_report(batch: Row, numbers: list[int], finisher: Finisher) -> Row:
    columns = _encode_batch(batch, numbers, finisher, _FORMAT)
    _report(columns.pop(_NOTES), finisher, " in a batch of the stream", numbers[0])
    return columns


def _label_column(row: object, reader: RowReader) -> str | None:
    """The column of classes or word tags, going by one row."""
    if not isinstance(row, Mapping) or reader.task.scores in ("vocabulary", "letters"):
        return None
    shape, named = reader.shape_of(reader.without_nulls(dict(row))), reader.columns or {}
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
    names = sorted(found, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name))
    if names:
        warnings.warn(
            f"The labels are text, and were numbered in this order: {names!r:.400}. Pass label_names, so that data "
            "which lacks one of them is numbered the same way. UnifiedCollator gives a model that knows these names "
            "its own numbers.",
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


def _report(notes: Sequence[int], finisher: Finisher, where: str, first: int = 0) -> None:
    of_rows = np.asarray(notes, dtype=np.int64)
    of_rows = of_rows[of_rows != Note.LATER_WINDOW]
    cut, no_label, split = (of_rows & int(note) > 0 for note in (Note.CUT, Note.NO_LABEL, Note.ANSWER_SPLIT))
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
    if np.any(split):
        findings.append(
            f"{np.sum(split):,} of {len(split):,} rows{where} have an answer that no window holds whole (the first is "
            f"row {first + np.argmax(split)}), so every window says that there is none. Raise overlap."
        )
    if findings:
        warnings.warn(" ".join(findings), PadkitWarning, stacklevel=3)


def _has_label_ids(row: Row) -> bool:
    return not is_single(labels := row.get("labels", 0)) and not isinstance(next(iter(labels), 0), str)


def _masks_in(row: Row) -> list[str]:
    return [name for name in LOSS_MASKS if not is_single(row.get(name))]


def _name_labels(row: Row, labeller: Labeller, number: int) -> None:
    if (name := label_name_in(row)) and not labeller.is_unwanted_class(name, label := row.pop(name)):
        if label is None:
            raise PadkitError(f"Row {number}: `{name}` is None. Fill it in, or filter the row out.")
        row["labels"] = labeller.class_of(label, name, number) if isinstance(label, str) else label


def _labelled_table(row: Row, labeller: Labeller, number: int) -> FieldTable:
    """Masks go into the labels here, so that they hold under any collator."""
    ids = read_ragged([row["input_ids"]], "input_ids", [number])
    table = FieldTable("input_ids", ids.lengths, [number], tokens={"input_ids": ids.values})
    table.images = [row[IMAGES]] if isinstance(row.get(IMAGES), Images) else []
    if "attention_mask" in row and 0 in row["attention_mask"]:
        table.tokens["attention_mask"] = read_aligned(table, [row["attention_mask"]], "attention_mask")
    if _has_label_ids(row):
        if labeller.task.labels_each_token and len(row["labels"]) != len(ids.values):
            raise PadkitError(f"Row {number}: `labels` is not as long as `input_ids`. Give it one for each token.")
        labeller.read_sequences(table, [row["labels"]], "labels")
    read_fields(table, [row], _masks_in(row), (), ())
    for name in SPENT_MASKS if labeller.task.is_causal else ():
        row.pop(name, None)
    if not is_single(row.get("labels", [])):
        labeller.finish(table)
    return table


def _cut(row: Row, table: FieldTable, cutter: Cutter) -> FieldTable:
    """Cuts the table, and with it the columns of `row` that have a value for each token."""
    table.tokens["places"] = np.arange(len(row["input_ids"]))
    table.fixed = {name: np.array([row[name]]) for name in SPAN_FIELDS if name in row}
    table = cutter.apply(table)
    for name, values in aligned_columns(row, but=("labels", IMAGES)).items():
        row[name] = [values[place] for place in table.tokens["places"].tolist()]
    row.update({name: position.item() for name, position in table.fixed.items()})
    return table
