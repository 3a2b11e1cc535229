"""Reads the rows of a batch into tensors that can be stacked, or says which row cannot."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_padkit.errors import PadkitError
from hf_padkit.planning.sequence_keys import LABEL_KEYS, find_sequence_key, is_labelled_pair


def take_apart(row: Any, number: int, sequence_key: str | None, label_key: str | None) -> tuple[Any, Any]:
    """A row's sequence, and its label or `None`."""
    if isinstance(row, Mapping):
        sequence_key = sequence_key or find_sequence_key({key: row[key] for key in row if key != label_key})
        if sequence_key not in row or (label_key is not None and label_key not in row):
            raise PadkitError(
                f"Row {number} of the batch has the keys {list(row)}. Say which hold the sequence and the label: "
                "SequenceCollator(sequence_key=..., label_key=...)."
            )
        label_keys = [label_key] if label_key else [key for key in LABEL_KEYS if key in row and key != sequence_key]
        return row[sequence_key], row[label_keys[0]] if label_keys else None
    if not is_labelled_pair(row):
        return row, None
    if len(row) > 2:
        raise PadkitError(
            f"Row {number} of the batch is a tuple of {len(row)} items. Pass (sequence, label), a dict, or the bare "
            "sequence as a list."
        )
    return row[0], row[1] if len(row) == 2 else None


def as_tensors(values: Sequence[Any], what: str) -> list[Tensor]:
    """One tensor for each row, all of the one dtype that holds them."""
    tensors = []
    for number, value in enumerate(values):
        try:
            tensors.append(_as_tensor(value))
        except (TypeError, ValueError, RuntimeError) as error:
            raise PadkitError(
                f"The {what} in row {number} of the batch is {value!r:.60}, which is no regular array of numbers. "
                f"Give every row a {what}, every step the same size, and ids in place of text."
            ) from error
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    return [tensor.to(dtype) for tensor in tensors]


def require_one_shape(tensors: Sequence[Tensor], what: str, fix: str, *, from_axis: int) -> None:
    expected = tuple(tensors[0].shape[from_axis:])
    for number, tensor in enumerate(tensors):
        if (shape := tuple(tensor.shape[from_axis:])) != expected:
            raise PadkitError(f"Row {number} of the batch has {what} {shape}, but row 0 has {expected}. {fix}")


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return torch.stack(list(value))
    tensor = torch.from_numpy(np.array(value, order="C"))
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() and _is_plain_python(value) else tensor


def _is_plain_python(value: Any) -> bool:
    """Python's floats have no dtype to keep, so they get torch's default."""
    if isinstance(value, list | tuple):
        return not value or _is_plain_python(value[0])
    return not hasattr(value, "dtype")
