"""Finds bad rows before a run. Whole columns are scanned for suspects, and the collator then judges those."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_padkit.compat.datasets_internals import selected_rows
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES, PER_TOKEN_FIELDS, SPAN_FIELDS, Rows
from hf_padkit.rows.ragged import Array
from hf_padkit.training.loading.loaders import fetch
from hf_padkit.training.step_planners import RowPlanner

_READ = (*INPUT_NAMES, *LABEL_NAMES, "attention_mask", "decoder_input_ids", *SPAN_FIELDS, *sorted(PER_TOKEN_FIELDS))
_SUSPECTS_OF_A_KIND = 4
_ROWS_AT_ONCE = 4096
# What Python reads of one column of a list in about a third of a second.
_MOST_LISTED_VALUES = 10_000_000
_MISSING, _SINGLE = -2, -1


class _ArrowColumn:
    def __init__(self, cells: pa.ChunkedArray, rows: Ints | slice) -> None:
        self._cells, self._rows = cells, rows
        if _holds_lists(cells.type):
            self._sizes = np.array(pc.list_value_length(cells).fill_null(_MISSING), dtype=np.int64)
        else:
            self._sizes = np.where(np.array(cells.is_null(), dtype=bool), _MISSING, _SINGLE)
        self.sizes = self._sizes[rows]

    def outside(self, count: float, ignored: float | None) -> Array:
        """Which rows hold a value that is missing, or neither `ignored` nor from 0 up to `count`."""
        found = np.zeros(len(self._sizes), dtype=bool)
        for first, chunk, values in self._chunks():
            if not values.max() < count or (values.min() < 0 and np.any((values < 0) & (values != ignored))):
                bad = np.flatnonzero(~((values >= 0) & (values < count)) & (values != ignored))
                found[first + _ends_of_rows(chunk).searchsorted(bad, "right")] = True
        return found[self._rows]

    def real_sizes(self, limit: float) -> Ints:
        """Of a mask: how many tokens of each row it lets through."""
        sizes = self._sizes.copy()
        for first, chunk, values in self._chunks():
            if not values.min():
                starts = np.append(0, _ends_of_rows(chunk)[:-1]).clip(max=len(values) - 1)
                sizes[first : first + len(chunk)] = np.add.reduceat(values, starts, dtype=np.int32)
        return sizes[self._rows]

    def _chunks(self) -> Iterator[tuple[int, pa.Array, Array]]:
        """Each chunk of numbers, with its first row and its values end to end."""
        first = 0
        # In pieces, so that a bad value costs a closer look at few rows.
        chunks = self._cells.chunks
        for chunk in (whole.slice(at, _ROWS_AT_ONCE) for whole in chunks for at in range(0, len(whole), _ROWS_AT_ONCE)):
            values = chunk
            while _holds_lists(values.type):
                values = values.flatten()
            if len(values) and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
                yield first, chunk, values.to_numpy(zero_copy_only=False)
            first += len(chunk)


def _holds_lists(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def _ends_of_rows(chunk: pa.Array) -> Ints:
    ends = np.arange(1, len(chunk) + 1)
    while _holds_lists(chunk.type):
        sizes = np.array(pc.list_value_length(chunk).fill_null(0))
        chunk, ends = chunk.flatten(), np.append(0, np.cumsum(sizes))[ends]
    return ends


class _ListedColumn:
    def __init__(self, rows: Sequence[Any], name: str) -> None:
        try:
            self._cells = list(map(itemgetter(name), rows))
        except (TypeError, LookupError):
            self._cells = [row.get(name) if isinstance(row, Mapping) else None for row in rows]
        try:
            self.sizes = np.fromiter(map(len, self._cells), np.int64, len(rows))
        except TypeError:
            self.sizes = np.array([_size_of(cell) for cell in self._cells])

    def outside(self, count: float, ignored: float | None) -> Array:
        found = np.zeros(len(self.sizes), dtype=bool)
        cells = self._cells[: np.cumsum(self.sizes.clip(min=1)).searchsorted(_MOST_LISTED_VALUES, "right")]
        with suppress(TypeError, ValueError):  # choices, names of classes and the like are left to the collator
            if hasattr(cells[0], "tolist"):
                cells = [cell.tolist() for cell in cells[: len(cells) if len(cells) < 10_000 else len(cells) // 10]]
            single = self.sizes[0] == _SINGLE
            values = set(cells if single else chain.from_iterable(cells))
            if bad := {value for value in values if value is None or (value != ignored and not 0 <= value < count)}:
                found[: len(cells)] = [cell in bad if single else not bad.isdisjoint(cell) for cell in cells]
        return found

    def real_sizes(self, limit: float) -> Ints:
        """Counted only where a row is too long or starts masked."""
        sizes = self.sizes.copy()
        with suppress(TypeError, LookupError, ValueError):
            starts = np.fromiter(map(itemgetter(0), self._cells), np.int64, len(sizes))
            doubtful = np.flatnonzero((sizes > limit) | (starts == 0))
            for at in doubtful[: np.cumsum(sizes[doubtful]).searchsorted(_MOST_LISTED_VALUES)].tolist():
                sizes[at] -= list.count(self._cells[at], 0)
        return sizes


def _size_of(cell: Any) -> int:
    if cell is None:
        return _MISSING
    return len(cell) if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0 else _SINGLE


def require_good_rows(rows: Rows, planner: RowPlanner) -> None:
    """Raises what the collator would raise later. Raw text, streams and transforms cannot be read cheaply."""
    columns = _columns_of(rows)
    if planner.columns:
        columns = planner.columns(columns)
    if any(name in columns for name in INPUT_NAMES):
        kinds = [np.flatnonzero(flags)[:_SUSPECTS_OF_A_KIND] for flags in _suspects(columns, planner)]
        for number in np.unique(np.concatenate(kinds)).tolist():
            planner.prepare(fetch(rows, pair := sorted({0, number})), pair)


def _columns_of(rows: Rows) -> dict[str, _ArrowColumn | _ListedColumn]:
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping):
        return {name: _ListedColumn(rows, name) for name in _READ if name in rows[0]}
    if not isinstance(rows, datasets.Dataset) or rows.format["type"] == "custom" or not len(rows):
        return {}
    table, selected = rows.data.table, selected_rows(rows)
    table = table.select([name for name in _READ if name in table.column_names])
    if selected is not None and len(selected) <= 1000 < len(table):  # a few rows of what may be a huge table
        table, selected = pa.concat_tables([table.slice(at, 1) for at in selected.to_pylist()]), None
    numbers = slice(None) if selected is None else selected.to_numpy()
    plain = (name for name in table.column_names if not isinstance(table[name].type, pa.BaseExtensionType))
    return {name: _ArrowColumn(table[name], numbers) for name in plain}


def _suspects(columns: dict[str, _ArrowColumn | _ListedColumn], planner: RowPlanner) -> Iterator[Array]:
    """For each kind of fault, the rows that may have it."""
    collation = planner.collation
    sizes = next(columns[name].sizes for name in INPUT_NAMES if name in columns)
    limit = np.inf if collation.truncation else collation.cut_at or np.inf
    for name, column in columns.items():
        yield (column.sizes == _MISSING) | (column.sizes == 0)
        yield (column.sizes == _SINGLE) != (column.sizes[0] == _SINGLE)
        yield (column.sizes >= 0) & (column.sizes != sizes)
        yield (column.sizes != column.sizes[0]) & (np.mean(column.sizes == column.sizes[0]) > 0.5)
        yield column.sizes > limit
        if name in ("input_ids", "decoder_input_ids"):
            yield column.outside(planner.rules.vocab_size or np.inf, None)
        elif name in LABEL_NAMES:
            count = np.inf if collation.head.wants_floats else collation.head.label_count or np.inf
            yield column.outside(count, collation.label_pad_token_id)
        elif name == "attention_mask":
            real = column.real_sizes(limit)
            yield (real == 0) | (real > limit)
