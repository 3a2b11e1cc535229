"""Reads the lengths of a `datasets.Dataset` from Arrow's offsets, without decoding its rows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.row_lengths import Columns, Shapes


def read_lengths(dataset: Any, column: str | None) -> Ints | None:
    """The part lengths, or `None` when only the rows themselves can tell."""
    table = dataset.data.table
    # `select`, `shuffle` and `filter` leave the table alone and record row numbers, which have no public accessor.
    rows = slice(None) if dataset._indices is None else dataset._indices.column(0).to_numpy()
    columns = Columns(column)
    if _is_plain(dataset):
        columns = Columns.of({name: _specimen(table[name].type) for name in _shown(dataset)}, column)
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
    return Shapes(lengths, second_axis, labels, flags).parts(columns)


def _is_plain(dataset: Any) -> bool:
    return bool(dataset.format["type"] != "custom")


def _shown(dataset: Any) -> list[str]:
    shown: list[str] = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    return shown


def _transform_changes(dataset: Any, column: str | None, stored: Ints) -> bool:
    """A transform usually drops a length column or passes it on. The extremes show whether it rewrites it."""
    probes = {0, int(stored.argmin()), int(stored.argmax())}
    return any(not np.array_equal(dataset[row].get(column, stored[row]), stored[row]) for row in probes)


def _specimen(kind: Any) -> Any:
    """A stand-in for a value of this Arrow type, which is enough to choose among columns."""
    kind = getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return [_specimen(kind.value_type)]
    return 0 if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind) else ""


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _storage(column: Any) -> Any:
    is_extension = isinstance(column.type, pa.BaseExtensionType)
    return pa.chunked_array([chunk.storage for chunk in column.chunks]) if is_extension else column


def _numbers(column: Any) -> Ints:
    """As NumPy, with -1 for a missing value."""
    return np.array(column.cast(pa.int64()).fill_null(-1) if column.null_count else column, dtype=np.int64)


def _longest_inner(chunk: Any) -> Ints:
    counts = _numbers(pc.list_value_length(chunk)).clip(min=0)
    inner = np.append(_numbers(pc.list_value_length(chunk.flatten())), 0)
    return np.where(counts > 0, np.maximum.reduceat(inner, np.cumsum(counts) - counts), 0)


def _holds_only_flags(column: Any) -> bool:
    return all(set(pc.unique(chunk.flatten()).to_pylist()) <= {0, 1} for chunk in column.chunks)
