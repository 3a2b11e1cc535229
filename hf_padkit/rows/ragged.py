"""One field of many rows, read into one flat array."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints

Array = npt.NDArray[Any]
Cell = Any
"""One field of one row, not yet checked: a number, a text, a list, an array or a tensor."""


@dataclass(frozen=True)
class Ragged:
    """`[[5, 6, 7], [8]]` as the values `[5, 6, 7, 8]` and the lengths `[3, 1]`."""

    values: Array
    lengths: Ints

    @property
    def holds_integers(self) -> bool:
        return self.values.dtype.kind == "i"

    def rows(self) -> list[Array]:
        ends = np.cumsum(self.lengths).tolist()
        return [self.values[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def row_of(self, index: int | np.integer) -> int:
        return int(np.searchsorted(np.cumsum(self.lengths), index, side="right"))


def join(arrays: Sequence[Array]) -> Ragged:
    return Ragged(np.concatenate(arrays), np.array([len(array) for array in arrays], dtype=np.int64))


def read_ragged(cells: Sequence[Cell], name: str, numbers: Sequence[int]) -> Ragged:
    """Reads lists, arrays and tensors into a new array: integers as int64, doubles as float32."""
    try:
        # The quickest way from Python's integers to an array, and one that refuses floats, strings and None.
        lengths = list(map(list.__len__, cells))
        packed = bytearray().join([pack(*cell) for pack, cell in zip(map(_packer, lengths), cells, strict=True)])
    except (TypeError, struct.error):
        pass
    else:
        return Ragged(np.frombuffer(packed, dtype=np.int64), np.array(lengths, dtype=np.int64))
    arrays = [as_array(cell, name, number) for cell, number in zip(cells, numbers, strict=True)]
    filled = [array for array in arrays if array.size] or arrays
    for array, number in zip(arrays, numbers, strict=True):
        if array.ndim == 0:
            raise PadkitError(f"Row {number}: `{name}` is the single number {array}. Give it a list, one per token.")
        if array.size and array.shape[1:] != filled[0].shape[1:]:
            raise _shape_error(name, number, array, filled[0])
    values = np.concatenate(filled, dtype=_common_type(filled), casting="unsafe")
    return Ragged(values, np.array([len(array) for array in arrays], dtype=np.int64))


def read_stacked(cells: Sequence[Cell], name: str, numbers: Sequence[int]) -> Array:
    """Reads values of one shape into an array with a row for each."""
    arrays = [as_array(cell, name, number) for cell, number in zip(cells, numbers, strict=True)]
    for array, number in zip(arrays, numbers, strict=True):
        if array.shape != arrays[0].shape:
            raise _shape_error(name, number, array, arrays[0])
    return np.array(arrays, dtype=_common_type(arrays))


def as_array(cell: Cell, name: str, number: int) -> Array:
    array = numbers_in(cell)
    if array is None:
        holds_none = cell is None or (isinstance(cell, list) and any(value is None for value in cell))
        fix = "Fill it in, or filter the row out." if holds_none else "Give it numbers, in lists of one shape."
        raise PadkitError(f"Row {number}: `{name}` is {cell!r:.60}. {fix}")
    return array


def numbers_in(cell: Cell) -> Array | None:
    """`cell` as an array, or None where it holds anything but numbers in one shape."""
    if hasattr(cell, "detach"):
        # NumPy has no bfloat16.
        cell = (cell.float() if cell.is_floating_point() and "bfloat" in str(cell.dtype) else cell).numpy(force=True)
    elif isinstance(cell, np.ndarray) and cell.dtype == object:
        cell = cell.tolist()
    try:
        array = np.asarray(cell)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def is_single(cell: Cell) -> bool:
    """Whether `cell` is one value rather than a sequence."""
    return isinstance(cell, str) or not hasattr(cell, "__len__") or getattr(cell, "ndim", 1) == 0


def is_nested(cell: Cell) -> bool:
    return not is_single(cell) and not isinstance(cell, Mapping) and len(cell) > 0 and not is_single(next(iter(cell)))


@lru_cache(maxsize=4096)
def _packer(length: int) -> Callable[..., bytes]:
    return struct.Struct(f"{length}q").pack


def _common_type(arrays: Sequence[Array]) -> np.dtype:
    types = {array.dtype for array in arrays}
    if all(kind.kind != "f" for kind in types):
        return np.dtype(np.int64)
    return np.dtype(np.float16 if types == {np.dtype(np.float16)} else np.float32)


def _shape_error(name: str, number: int, array: Array, other: Array) -> PadkitError:
    return PadkitError(
        f"Row {number}: `{name}` has the shape {list(array.shape)}, but an earlier row has {list(other.shape)}. "
        "Give it one shape in every row."
    )
