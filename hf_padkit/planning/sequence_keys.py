"""Finds the sequence in a row, so that the samplers and the recurrent collator agree on it."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import TypeGuard

SEQUENCE_KEYS = (
    "input_ids",
    "input_values",
    "input_features",
    "inputs_embeds",
    "inputs",
    "input",
    "sequence",
    "values",
    "features",
    "x",
)
LABEL_KEYS = ("labels", "label", "label_ids", "targets", "target", "tags", "y")


def is_sequence(value: object) -> bool:
    """Whether this is a list, a tuple, or an array or tensor with at least one axis."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def is_labelled_pair(row: object) -> TypeGuard[Sequence[object]]:
    """Whether a row is `(sequence, label)` or `(sequence,)`, as opposed to a bare sequence."""
    if isinstance(row, tuple):
        return len(row) > 0 and is_sequence(row[0])
    return isinstance(row, list) and len(row) == 2 and is_sequence(row[0]) and not is_sequence(row[1])


def find_sequence_key(row: Mapping[str, object]) -> str | None:
    """A well-known key, or else the only key that holds a sequence of numbers and is no label."""
    for key in SEQUENCE_KEYS:
        if key in row and not isinstance(row[key], str):
            return key
    candidates = [key for key, value in row.items() if key not in LABEL_KEYS and _holds_numbers(value)]
    return candidates[0] if len(candidates) == 1 else None


def _holds_numbers(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return is_sequence(value) and getattr(getattr(value, "dtype", None), "kind", "f") not in "OSU"
    return not value or isinstance(value[0], Number) or hasattr(value[0], "ndim") or _holds_numbers(value[0])
