"""Finds how long each row of a dataset is, by the quickest route that the dataset allows."""

import sys
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.row_lengths import measure_rows


def sequence_lengths(data: Any, column: str | None = None) -> Ints:
    """The length of each row: tokens, frames or samples. For seq2seq it is source plus target.

    `data` is a `datasets.Dataset`, a torch dataset or a list. A row is a dict, a sequence or `(sequence, label)`.
    `column` names a column of sequences or of lengths, and then nothing else is counted.
    """
    lengths: Ints = part_lengths(data, column).sum(axis=1)
    return lengths


def part_lengths(data: Any, column: str | None = None) -> Ints:
    """Lengths as `[rows, parts]`, for parts that are padded separately: source and target, or each choice."""
    # An object of the `datasets` library can only exist once that slow import has happened.
    if datasets := sys.modules.get("datasets"):
        if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
            raise PadkitError(f"This holds the splits {list(data)}. Pass one of them, as in data['train'].")
        if isinstance(data, datasets.Column) and isinstance(data.source, datasets.Dataset):
            data, column = data.source, data.column_name
        if isinstance(data, datasets.Dataset) and len(data):
            from hf_padkit.rows.arrow_lengths import read_lengths

            if (parts := read_lengths(data, column)) is not None:
                return parts
            if data.format["type"] != "custom":
                data = data.with_format(None)
    if isinstance(data, Mapping):
        data = _rows_of_columns(data)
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


def checked_lengths(data_or_lengths: Any) -> Ints:
    """Part lengths that a sampler can plan with. An integer array of two axes is taken as part lengths itself."""
    is_parts = isinstance(data_or_lengths, np.ndarray) and data_or_lengths.ndim == 2
    if is_parts and data_or_lengths.dtype.kind in "iu":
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


def _as_lengths(data: Any) -> Ints | None:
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


def _rows_of_columns(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What a tokenizer returns for a list of texts."""
    if len({len(values) if isinstance(values, Sized) else None for values in columns.values()} | {None}) != 2:
        raise PadkitError(f"The columns {list(columns)} must be lists of one length. Or pass a list of rows.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _is_stream(data: Any) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data is not None and isinstance(data, torch_data.IterableDataset)
