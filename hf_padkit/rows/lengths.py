"""How long each row is in a batch, by the quickest route that the data allows."""

import sys
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm.auto import tqdm

from hf_padkit.compat.datasets_internals import selected_rows
from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.sequence_keys import find_sequence_key, is_labelled_pair, is_sequence
from hf_padkit.rows.branches import SPANS, branch_lengths, has_branches
from hf_padkit.rows.field_table import Schema
from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES
from hf_padkit.rows.ragged import Cell
from hf_padkit.rows.tables import holds_columns, listed_rows

if TYPE_CHECKING:
    from datasets import Dataset

_LENGTH_KEYS = ("length", "input_length")
_TARGET_KEYS = ("decoder_input_ids", *LABEL_NAMES)


def sequence_lengths(data: object, column: str | None = None) -> Ints:
    """The length of each row: tokens, frames or samples. For seq2seq it is source plus target.

    For a chat with branches it is the sum of their lengths, which is what the collator's batch holds.

    Args:
        data: A `datasets.Dataset`, a torch dataset or a list. A row is a dict, a sequence or `(sequence, label)`.
        column: A column of sequences or of lengths. Nothing else is counted then.

    Returns:
        A NumPy array with one integer for each row.

    Raises:
        PadkitError: For rows whose length cannot be told, such as raw texts. Call `encode` first.

    Example:
        >>> sequence_lengths([{"input_ids": [5, 6, 7]}, {"input_ids": [8]}])
        array([3, 1])
    """
    lengths: Ints = part_lengths(data, column).sum(axis=1)
    return lengths


def part_lengths(data: Cell, column: str | None = None) -> Ints:
    """Lengths as `[rows, parts]`, for parts that are padded separately: source and target, or each choice."""
    # An object of the `datasets` library can only exist once that slow import has happened.
    if datasets := sys.modules.get("datasets"):
        if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
            raise PadkitError(f"This holds the splits {list(data)}. Pass one of them, as in data['train'].")
        if isinstance(data, datasets.Column) and isinstance(data.source, datasets.Dataset):
            data, column = data.source, data.column_name
        if isinstance(data, datasets.Dataset) and len(data):
            if (parts := _read_from_arrow(data, column)) is not None:
                return parts
            if data.format["type"] != "custom":
                data = data.with_format(None)
    if holds_columns(data):
        data = listed_rows(data)
    if column is None and (lengths := _as_lengths(data)) is not None:
        return lengths[:, None]
    if not isinstance(data, Sized) or not hasattr(data, "__getitem__") or _is_stream(data) or isinstance(data, str):
        raise PadkitError(
            f"A {type(data).__name__} has no rows to index. Pass a dataset or a list, or group a stream with "
            "LengthGroupedStream."
        )
    delay = 1 if isinstance(data, list | tuple) else 0  # rows in memory are usually done before a bar could be read
    with tqdm(range(len(data)), desc="Measuring lengths", unit=" rows", leave=False, delay=delay) as numbers:
        return measure_rows((data[number] for number in numbers), column)


def checked_lengths(data_or_lengths: object) -> Ints:
    """Part lengths that a sampler can plan with. An integer array of two axes is taken as part lengths itself."""
    if isinstance(data_or_lengths, np.ndarray) and data_or_lengths.ndim == 2 and data_or_lengths.dtype.kind in "iu":
        parts: Ints = data_or_lengths.astype(np.int64)
    else:
        parts = part_lengths(data_or_lengths)
    if not parts.size:
        raise PadkitError("There are no rows to batch. Pass a dataset or lengths with at least one row.")
    require_nonempty_rows(parts)
    return parts


def require_nonempty_rows(parts: Ints, first_row: int = 0) -> None:
    if parts.min() < 1 and len(bad := np.flatnonzero((parts[:, 0] < 1) | (parts < 0).any(axis=1))):
        raise PadkitError(
            f"Row {first_row + bad[0]} has length {parts[bad[0]].min()}, but every row needs a length of at least 1. "
            "Filter out empty rows."
        )


def _as_lengths(data: Cell) -> Ints | None:
    """The quick route for valid lengths. Anything else is scanned, which names the row that is wrong."""
    if isinstance(data, list | tuple | range):
        if not data or set(map(type, data)) != {int} or max(data) >= 2**53:
            return None
        array = np.fromiter(data, dtype=np.int64, count=len(data))
    elif getattr(data, "ndim", None) == 1:
        array = np.asarray(data.cpu() if hasattr(data, "cpu") else data)
    else:
        return None
    return array.astype(np.int64) if array.dtype.kind in "iu" and array.min(initial=0) >= 0 else None


def _is_stream(data: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data is not None and isinstance(data, torch_data.IterableDataset)


@dataclass(frozen=True)
class LengthColumns:
    """Where the rows of one dataset keep what counts towards their length."""

    main: str | None = None
    """`None` for rows that are a bare sequence or a `(sequence, label)` pair."""
    target: str | None = None
    surely_a_target: bool = False
    """Otherwise the lengths of all rows must tell whether `target` is padded on its own."""
    frames_last: bool | None = None
    """Of speech features, where it is known."""

    @classmethod
    def of(cls, row: Cell, column: str | None) -> "LengthColumns":
        if not isinstance(row, Mapping):
            if column is not None:
                raise PadkitError(f"column={column!r} needs rows that are dicts, but row 0 is a {type(row).__name__}.")
            return cls()
        if column is not None:
            return cls(column)
        filled = {name: cell for name, cell in row.items() if cell is not None}
        main = find_sequence_key(filled) or next((name for name in INPUT_NAMES if name in row), None)
        if main not in INPUT_NAMES:
            main = next((key for key in _LENGTH_KEYS if key in filled), main)
        if main is None:
            raise PadkitError(
                f"Cannot tell the length of rows with the columns {list(row)}. Tokenize them first, for instance "
                "with encode(), or name a column of sequences or of lengths: sequence_lengths(data, column=...)."
            )
        targets = [key for key in _TARGET_KEYS if main == "input_ids" and key in row]
        return cls(main, targets[0] if targets else None, targets[:1] == ["decoder_input_ids"])

    @classmethod
    def of_schema(cls, schema: Schema, *, has_decoder: bool) -> "LengthColumns":
        """For rows that padkit has prepared itself, nothing needs to be guessed."""
        target = next((name for name in _TARGET_KEYS if has_decoder and name in schema.targets), None)
        return cls(schema.input_name, target, target is not None, frames_last=not schema.tokens)

    @property
    def has_second_axis(self) -> bool:
        return self.main in INPUT_NAMES


@dataclass(frozen=True)
class Extents:
    """One number per row in each array; 0 where a row has no such axis or no integer labels."""

    first_axis: Ints
    second_axis: Ints
    labels: Ints
    labels_are_flags: bool
    """Whether every label is 0 or 1, as in multi-label classification."""

    def parts(self, columns: LengthColumns) -> Ints:
        first, second = self.first_axis, self.second_axis
        if second.any() and columns.main == "input_ids":
            # Multiple choice: every choice is padded to the longest, and every row to the most choices.
            return np.repeat(np.where(second > 0, second, first)[:, None], first[second > 0].max(), axis=1)
        if second.any():
            # Speech features are [frames, bins] for some models and [bins, frames] for others.
            if (frames_last := columns.frames_last) is None:
                frames_last = bool(np.ptp(first) == 0 and (np.ptp(second) > 0 or second[0] > first[0]))
            return (second if frames_last else first)[:, None]
        if columns.surely_a_target or self._labels_are_targets():
            return np.stack([first, self.labels], axis=1)
        return first[:, None]

    def _labels_are_targets(self) -> bool:
        per_token = ((self.labels == self.first_axis) | (self.labels == 0)).all()
        return not per_token and not (self.labels_are_flags and np.ptp(self.labels) == 0)


def measure_rows(rows: Iterable[Cell], column: str | LengthColumns | None, first_row: int = 0) -> Ints:
    """The part lengths of rows that have to be looked at one by one."""
    columns = LengthColumns()
    measures: list[int] = []
    flags = True
    for number, row in enumerate(rows, first_row):
        if number == first_row:
            columns = column if isinstance(column, LengthColumns) else LengthColumns.of(row, column)
        value = _main_value(row, columns, number)
        length = _length(value, number, count_characters=isinstance(column, str))
        if columns.main == "input_ids" and has_branches(row):
            measures += length + int(branch_lengths(row).sum()), 0, 0
            continue
        nested = columns.has_second_axis and length > 0 and is_sequence(value) and is_sequence(value[0])
        labels: Cell = row.get(columns.target) if columns.target else None
        if not _holds_integers(labels):
            labels = ()
        flags = flags and all(label in (0, 1) for label in labels)
        measures += length, _second_axis(value) if nested else 0, len(labels)
    first, second, label_lengths = np.array(measures, dtype=np.int64).reshape(-1, 3).T
    return Extents(first, second, label_lengths, flags).parts(columns)


def _main_value(row: Cell, columns: LengthColumns, number: int) -> Cell:
    if columns.main is None:
        return row[0] if is_labelled_pair(row) else row
    if not isinstance(row, Mapping) or columns.main not in row:
        found = list(row) if isinstance(row, Mapping) else type(row).__name__
        raise PadkitError(f"Row {number} has no column {columns.main!r}, only {found}. Fix the row or the name.")
    return row[columns.main]


def _length(value: Cell, number: int, *, count_characters: bool) -> int:
    if is_sequence(value) or (count_characters and isinstance(value, str)):
        return len(value)
    if isinstance(value, str):
        raise PadkitError(f"Row {number} is text, which has no length in tokens yet. Tokenize it first.")
    scalar = value.item() if hasattr(value, "ndim") else value
    if isinstance(scalar, int | float) and not isinstance(scalar, bool) and 0 <= scalar < 2**53 and scalar % 1 == 0:
        return int(scalar)
    raise PadkitError(
        f"Row {number} is {scalar!r:.60}, which is neither a sequence nor a length (a whole number, not negative). "
        "Fix the row or filter it out."
    )


def _second_axis(value: Cell) -> int:
    return int(value.shape[1]) if getattr(value, "ndim", 0) > 1 else max(map(len, value))


def _holds_integers(labels: Cell) -> bool:
    if not is_sequence(labels) or not len(labels) or is_sequence(first := labels[0]):
        return False
    return isinstance(first.item() if hasattr(first, "ndim") else first, Integral)


def _read_from_arrow(dataset: "Dataset", column: str | None) -> Ints | None:
    """The part lengths from Arrow's offsets, without decoding a row. `None` when only the rows themselves can tell."""
    table = dataset.data.table
    rows = slice(None) if (selected := selected_rows(dataset)) is None else selected.to_numpy()
    columns = LengthColumns(column)
    if _is_plain(dataset):
        columns = LengthColumns.of({name: _specimen(table[name].type) for name in _shown(dataset)}, column)
    if columns.main not in table.column_names:
        return None
    main = _storage(table[columns.main])
    if pa.types.is_integer(main.type):
        lengths = _numbers(main)[rows]
    elif _is_plain(dataset) and _is_list(main.type):
        lengths = _numbers(pc.list_value_length(main))[rows]
    else:
        return None
    if len(bad := np.flatnonzero(lengths < 0)):
        raise PadkitError(
            f"Row {bad[0]} has a missing value or a negative length in {columns.main!r}. Fix the row or filter it out."
        )
    if not _is_plain(dataset) and _transform_changes(dataset, columns.main, lengths):
        return None
    second_axis = labels = np.zeros_like(lengths)
    if columns.has_second_axis and _is_list(main.type) and _is_list(main.type.value_type):
        second_axis = np.concatenate([_longest_inner(chunk) for chunk in main.chunks])[rows]
    flags = False
    target = table[columns.target] if columns.target else None
    if target is not None and _is_list(target.type) and pa.types.is_integer(target.type.value_type):
        labels = _numbers(pc.list_value_length(target))[rows].clip(min=0)
        flags = bool(np.ptp(labels) == 0) and _holds_only_flags(target)
    parts = Extents(lengths, second_axis, labels, flags).parts(columns)
    if columns.main == "input_ids" and SPANS in table.column_names:
        parts[:, 0] += np.array([branch_lengths({SPANS: spans}).sum() for spans in table[SPANS].to_pylist()])[rows]
    return parts


def _is_plain(dataset: "Dataset") -> bool:
    return bool(dataset.format["type"] != "custom")


def _shown(dataset: "Dataset") -> list[str]:
    shown: list[str] = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    return shown


def _transform_changes(dataset: "Dataset", column: str | None, stored: Ints) -> bool:
    """A transform usually drops a length column or passes it on. The extremes show whether it rewrites it."""
    probes = {0, int(stored.argmin()), int(stored.argmax())}
    return any(not np.array_equal(dataset[row].get(column, stored[row]), stored[row]) for row in probes)


def _specimen(kind: pa.DataType) -> object:
    """A stand-in for a value of this Arrow type, which is enough to choose among columns."""
    kind = getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return [_specimen(kind.value_type)]
    return 0 if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind) else ""


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _storage(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_extension = isinstance(column.type, pa.BaseExtensionType)
    return pa.chunked_array([chunk.storage for chunk in column.chunks]) if is_extension else column


def _numbers(column: pa.ChunkedArray) -> Ints:
    """As NumPy, with -1 for a missing value."""
    return np.array(column.cast(pa.int64()).fill_null(-1) if column.null_count else column, dtype=np.int64)


def _longest_inner(chunk: pa.Array) -> Ints:
    counts = _numbers(pc.list_value_length(chunk)).clip(min=0)
    inner = np.append(_numbers(pc.list_value_length(chunk.flatten())), 0)
    return np.where(counts > 0, np.maximum.reduceat(inner, np.cumsum(counts) - counts), 0)


def _holds_only_flags(column: pa.ChunkedArray) -> bool:
    return all(set(pc.unique(chunk.flatten()).to_pylist()) <= {0, 1} for chunk in column.chunks)
