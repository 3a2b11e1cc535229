"""Turns the shapes of rows into the lengths that they take in a batch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.sequence_keys import find_sequence_key, is_labelled_pair, is_sequence

_LENGTH_KEYS = ("length", "input_length")
_TARGET_KEYS = ("decoder_input_ids", "labels", "label", "label_ids")
_TWO_AXIS_KEYS = ("input_ids", "input_values", "input_features")


@dataclass(frozen=True)
class Columns:
    """Where the rows of one dataset keep what counts towards their length."""

    main: str | None = None
    """`None` for rows that are a bare sequence or a `(sequence, label)` pair."""
    target: str | None = None

    @classmethod
    def of(cls, row: Any, column: str | None) -> "Columns":
        if not isinstance(row, Mapping):
            if column is not None:
                raise PadkitError(f"column={column!r} needs rows that are dicts, but row 0 is a {type(row).__name__}.")
            return cls()
        if column is not None:
            return cls(column)
        main = find_sequence_key(row)
        if main not in _TWO_AXIS_KEYS:
            main = next((key for key in _LENGTH_KEYS if key in row), main)
        if main is None:
            raise PadkitError(
                f"Cannot tell the length of rows with the columns {list(row)}. Tokenize them first, for instance "
                "with encode(), or name a column of sequences or of lengths: sequence_lengths(data, column=...)."
            )
        targets = [key for key in _TARGET_KEYS if main == "input_ids" and key in row]
        return cls(main, targets[0] if targets else None)

    @property
    def has_second_axis(self) -> bool:
        return self.main in _TWO_AXIS_KEYS


@dataclass(frozen=True)
class Shapes:
    """One number per row in each array; 0 where a row has no such axis or no integer labels."""

    first_axis: Ints
    second_axis: Ints
    labels: Ints
    labels_are_flags: bool
    """Whether every label is 0 or 1, as in multi-label classification."""

    def parts(self, columns: Columns) -> Ints:
        first, second = self.first_axis, self.second_axis
        if second.any() and columns.main == "input_ids":
            # Multiple choice: every choice is padded to the longest, and every row to the most choices.
            return np.repeat(np.where(second > 0, second, first)[:, None], first[second > 0].max(), axis=1)
        if second.any():
            # Speech features are [frames, bins] for some models and [bins, frames] for others.
            frames_are_second = np.ptp(first) == 0 and (np.ptp(second) > 0 or second[0] > first[0])
            return (second if frames_are_second else first)[:, None]
        if self.labels.any() and (columns.target == "decoder_input_ids" or self._labels_are_targets()):
            return np.stack([first, self.labels], axis=1)
        return first[:, None]

    def _labels_are_targets(self) -> bool:
        per_token = ((self.labels == self.first_axis) | (self.labels == 0)).all()
        return not per_token and not (self.labels_are_flags and np.ptp(self.labels) == 0)


def measure_rows(rows: Iterable[Any], column: str | None, first_row: int = 0) -> Ints:
    """The part lengths of rows that have to be looked at one by one."""
    columns = Columns()
    measures: list[int] = []
    flags = True
    for number, row in enumerate(rows, first_row):
        if number == first_row:
            columns = Columns.of(row, column)
        value = _main_value(row, columns, number)
        length = _length(value, number, count_characters=column is not None)
        nested = columns.has_second_axis and length > 0 and is_sequence(value) and is_sequence(value[0])
        labels: Any = row.get(columns.target) if columns.target else None
        if not _holds_integers(labels):
            labels = ()
        flags = flags and all(label in (0, 1) for label in labels)
        measures += length, _second_axis(value) if nested else 0, len(labels)
    first, second, label_lengths = np.array(measures, dtype=np.int64).reshape(-1, 3).T
    return Shapes(first, second, label_lengths, flags).parts(columns)


def _main_value(row: Any, columns: Columns, number: int) -> Any:
    if columns.main is None:
        return row[0] if is_labelled_pair(row) else row
    if not isinstance(row, Mapping) or columns.main not in row:
        found = list(row) if isinstance(row, Mapping) else type(row).__name__
        raise PadkitError(f"Row {number} has no column {columns.main!r}, only {found}. Fix the row or the name.")
    return row[columns.main]


def _length(value: Any, number: int, *, count_characters: bool) -> int:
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


def _second_axis(value: Any) -> int:
    return int(value.shape[1]) if getattr(value, "ndim", 0) > 1 else max(map(len, value))


def _holds_integers(labels: Any) -> bool:
    if not is_sequence(labels) or not len(labels) or is_sequence(first := labels[0]):
        return False
    return isinstance(first.item() if hasattr(first, "ndim") else first, Integral)
