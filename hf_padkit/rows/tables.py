"""Rows out of whatever holds them: a list, a DataFrame or a dict of columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import INPUT_NAMES, PER_TOKEN_FIELDS, Row
from hf_padkit.rows.ragged import Cell, is_nested, is_single, numbers_in

_ALIGNED = {"input_ids", "attention_mask", "offset_mapping", "word_ids", *PER_TOKEN_FIELDS}


def holds_columns(data: object) -> bool:
    """Whether iterating would give the names of columns, as a DataFrame and a dict do."""
    return isinstance(data, Mapping) or (
        hasattr(data, "columns") and hasattr(data, "to_dict") and not hasattr(data, "features")
    )


def is_a_table(data: object, names: Collection[str]) -> bool:
    """As `holds_columns`, where a dict may also hold rows by their numbers, or sets of rows by their names."""
    if not isinstance(data, Mapping):
        return holds_columns(data)
    cells = (data[name] for name in data if name in names or name in INPUT_NAMES)
    arrays = (column for column in cells if isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0)
    return any(not holds_columns(column) and len(column) and not isinstance(column[0], Mapping) for column in arrays)


def refuse_batches(data: object) -> None:
    """The rows of a batch would be read as the parts of one row."""
    if getattr(data, "batch_sampler", None) is not None and hasattr(data, "collate_fn"):
        raise PadkitError(
            "This is a DataLoader, which gives batches. Pass its rows, loader.dataset: padkit batches them."
        )


def listed_rows(data: Cell) -> list[object]:
    if isinstance(data, str):
        raise PadkitError("This is one string. Pass a list of rows, even for one: [text].")
    refuse_batches(data)
    if not holds_columns(data):
        return list(data)
    if not isinstance(data, Mapping):
        if len(set(data.columns)) < len(data.columns):
            raise PadkitError(f"The columns {list(data.columns)} repeat a name. Rename or drop one.")
        data = {name: [_as_in_a_list(cell) for cell in data[name].to_list()] for name in data.columns}
    columns = list(data.values())
    inputs = next((data[name] for name in INPUT_NAMES if name in data), None)
    one_row = inputs is not None and not is_single(inputs) and len(inputs) > 0 and not is_nested(inputs)
    if one_row or any(is_single(one) or isinstance(one, Mapping) for one in columns) or len(set(map(len, columns))) > 1:
        raise PadkitError(f"{list(data)} are no columns of one length. Pass a list of rows, even for one row: [row].")
    return list(rows_of(data))


def rows_of(columns: Mapping[str, Iterable[object]]) -> list[Row]:
    names = list(columns.keys())
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def aligned_columns(row: Row, *, but: Collection[str]) -> dict[str, list[Cell]]:
    """Gives the columns of an encoded row that have a value for each token, as lists."""
    length = len(row["input_ids"])
    as_long = {
        name: cell for name, cell in row.items() if name not in but and not is_single(cell) and len(cell) == length
    }
    return {
        name: cell.tolist() if hasattr(cell, "tolist") else list(cell)
        for name, cell in as_long.items()
        if name in _ALIGNED or numbers_in(cell) is not None
    }


def texts_in(cell: object) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, Mapping | list | tuple):
        for item in cell.values() if isinstance(cell, Mapping) else cell:
            yield from texts_in(item)


def _as_in_a_list(cell: Cell) -> object:
    """pandas writes a missing value as NaN or NA, and reads Parquet's lists as arrays of objects."""
    if isinstance(cell, dict):
        return {key: _as_in_a_list(value) for key, value in cell.items()}
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return [_as_in_a_list(value) for value in cell]
    return None if type(cell).__name__ == "NAType" or (isinstance(cell, float) and cell != cell) else cell
