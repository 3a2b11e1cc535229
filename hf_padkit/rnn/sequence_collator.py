"""Pads sequences of different lengths into one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from hf_padkit.compat.pickling import PickledState, PickleFormat, pickled_as_part_of
from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.planning.sequence_keys import LABEL_KEYS, find_sequence_key, is_labelled_pair
from hf_padkit.rows.tables import holds_columns, listed_rows


@pickled_as_part_of("hf_padkit.rnn")
class SequenceBatch(NamedTuple):
    """What `SequenceCollator` returns: a named tuple whose rows are in the order given.

    Attributes:
        inputs: `[batch, steps, ...]`, padded on the right, or a `PackedSequence`.
        lengths: The real steps of each row. They stay on the CPU, where packing needs them.
        mask: `[batch, steps]`, true on real steps.
        labels: One for each row, or for each step, or None.

    Example:
        >>> SequenceCollator()([[4, 7], [9]]).mask.tolist()
        [[True, True], [True, False]]
    """

    inputs: Tensor | PackedSequence
    """`[batch, steps, ...]`, or packed."""
    lengths: Tensor
    mask: Tensor
    """`[batch, steps]`, true on real steps."""
    labels: Tensor | None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SequenceBatch":
        """The batch on another device, but for `lengths`."""
        labels = None if self.labels is None else self.labels.to(device, non_blocking=non_blocking)
        inputs = self.inputs.to(device, non_blocking=non_blocking)  # type: ignore[arg-type]
        return SequenceBatch(inputs, self.lengths, self.mask.to(device, non_blocking=non_blocking), labels)

    def pin_memory(self) -> "SequenceBatch":
        labels = None if self.labels is None else self.labels.pin_memory()
        return SequenceBatch(self.inputs.pin_memory(), self.lengths, self.mask.pin_memory(), labels)


@pickled_as_part_of("hf_padkit.rnn")
@dataclass(frozen=True, kw_only=True)
class SequenceCollator:
    """A `collate_fn` for rows of `sequence`, `(sequence, label)` or dicts, where a sequence is `[T]` or `[T, ...]`.

    Args:
        pad_value, label_pad_value: What fills the inputs, and the labels that have one entry for each step.
        per_step_labels: Whether labels have one entry for each step. By default they do when they are as long as
            their sequence in every row of the batch.
        padding: `"longest"`, or `"max_length"` for a fixed width.
        max_length, truncation: A longer sequence is an error unless `truncation` is set, which keeps its first steps.
        packed: Give the inputs as a `PackedSequence`. Everything else stays padded and in order.
        sequence_key, label_key: Where dict rows keep the two, if not under the usual names.

    Returns:
        When it is called with a list of rows, a `SequenceBatch`.

    Raises:
        PadkitError: For an empty or overlong sequence, another feature size, or labels that are out of step.

    Example:
        >>> batch = SequenceCollator()([([4, 7], 0), ([9], 1)])
        >>> batch.inputs.tolist(), batch.labels.tolist()
        ([[4, 7], [9, 0]], [0, 1])
    """

    pad_value: float = 0
    label_pad_value: float = -100
    per_step_labels: bool | None = None
    padding: Literal["longest", "max_length"] = "longest"
    max_length: int | None = None
    truncation: bool = False
    packed: bool = False
    sequence_key: str | None = None
    label_key: str | None = None

    def __post_init__(self) -> None:
        if self.padding not in ("longest", "max_length"):
            raise PadkitError(f"padding must be 'longest' or 'max_length', but is {self.padding!r}.")
        if self.max_length is not None:
            require_whole_number("max_length", self.max_length, least=1)
        elif self.truncation or self.padding == "max_length":
            raise PadkitError("truncation=True and padding='max_length' need a length. Pass max_length.")

    def __call__(self, rows: Sequence[object]) -> SequenceBatch:
        rows = listed_rows(rows) if holds_columns(rows) else rows
        if not len(rows):
            raise PadkitError("The batch has no rows. Pass at least one.")
        pairs = [_take_apart(row, number, self.sequence_key, self.label_key) for number, row in enumerate(rows)]
        sequences = _as_tensors([sequence for sequence, _ in pairs], "sequence")
        self._check(sequences)
        lengths = torch.tensor([len(sequence[: self.max_length]) for sequence in sequences], device="cpu")
        width = self.max_length if self.max_length and self.padding == "max_length" else int(lengths.max())
        mask = (torch.arange(width, device="cpu") < lengths[:, None]).to(sequences[0].device)
        inputs = _pad(sequences, width, self.pad_value, "pad_value")
        labels = self._labels([label for _, label in pairs], [len(sequence) for sequence in sequences], width)
        if self.packed:
            packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
            return SequenceBatch(packed, lengths, mask, labels)
        return SequenceBatch(inputs, lengths, mask, labels)

    def __getstate__(self) -> PickledState:
        return _PICKLED.state_of(self)

    def __setstate__(self, state: PickledState) -> None:
        _PICKLED.restore(self, state)

    def _check(self, sequences: list[Tensor]) -> None:
        for number, sequence in enumerate(sequences):
            if sequence.ndim == 0:
                raise PadkitError(f"Row {number} of the batch is a single number. Pass a sequence of steps.")
            if len(sequence) == 0:
                raise PadkitError(f"Row {number} of the batch has length 0. Filter out empty sequences.")
            if self.max_length and len(sequence) > self.max_length and not self.truncation:
                raise PadkitError(
                    f"Row {number} of the batch has {len(sequence)} steps, more than max_length={self.max_length}. "
                    "Pass truncation=True to cut it, or raise max_length."
                )
        fix = "Give every step the same features, with time as the first axis."
        _require_one_shape(sequences, "steps of shape", fix, from_axis=1)

    def _labels(self, values: list[object], lengths: list[int], width: int) -> Tensor | None:
        if all(value is None for value in values):
            return None
        labels = _as_tensors(values, "label")
        unaligned = [number for number, label in enumerate(labels) if label.shape[:1] != (lengths[number],)]
        per_step = self.per_step_labels
        if per_step is None:
            per_step = not unaligned or len({label.shape for label in labels}) > 1
        if not per_step:
            _require_one_shape(labels, "a label of shape", "Give all labels one shape.", from_axis=0)
            return torch.stack(labels)
        if unaligned:
            number = unaligned[0]
            raise PadkitError(
                f"Row {number} of the batch has {lengths[number]} steps but labels of shape "
                f"{tuple(labels[number].shape)}. Give one label for each step, or labels of one shape in every row."
            )
        _require_one_shape(labels, "step labels of shape", "Give every step's label one shape.", from_axis=1)
        if not _can_hold(labels[0].dtype, self.label_pad_value) and _can_hold(torch.int64, self.label_pad_value):
            labels = [label.long() for label in labels]  # bool and uint8 have no -100
        return _pad(labels, width, self.label_pad_value, "label_pad_value")


_PICKLED = PickleFormat(version=1, plain=[field.name for field in fields(SequenceCollator)])


def _pad(rows: list[Tensor], width: int, value: float, option: str) -> Tensor:
    first = rows[0]
    if not _can_hold(first.dtype, value):
        raise PadkitError(f"{option}={value!r} does not fit the rows' dtype {first.dtype}. Change one of the two.")
    padded = first.new_full((len(rows), width, *first.shape[1:]), value)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row[:width]
    return padded


def _can_hold(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    if dtype == torch.bool:
        return value in (0, 1)
    return value % 1 == 0 and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _take_apart(row: object, number: int, sequence_key: str | None, label_key: str | None) -> tuple[object, object]:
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


def _as_tensors(values: Sequence[object], what: str) -> list[Tensor]:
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


def _require_one_shape(tensors: Sequence[Tensor], what: str, fix: str, *, from_axis: int) -> None:
    expected = tuple(tensors[0].shape[from_axis:])
    for number, tensor in enumerate(tensors):
        if (shape := tuple(tensor.shape[from_axis:])) != expected:
            raise PadkitError(f"Row {number} of the batch has {what} {shape}, but row 0 has {expected}. {fix}")


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return torch.stack(list(value))
    tensor = torch.from_numpy(np.array(value, order="C"))
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() and _is_plain_python(value) else tensor


def _is_plain_python(value: object) -> bool:
    """Python's floats have no dtype to keep, so they get torch's default."""
    if isinstance(value, list | tuple):
        return not value or _is_plain_python(value[0])
    return not hasattr(value, "dtype")
