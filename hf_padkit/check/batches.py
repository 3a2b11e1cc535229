"""A batch with the place of each example in it, and the search for those places. No layout code is used."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hf_padkit.layout.record import Kind
from hf_padkit.rows.fields import IGNORED

Array = npt.NDArray[Any]
Fields = Mapping[str, Any]
"""A row, or a batch as the model's keyword arguments."""
Setting = Callable[[], AbstractContextManager[object]]
LABEL_FIELDS = ("labels", "label", "shift_labels", "start_positions", "end_positions")


class Span(NamedTuple):
    member: int
    """Which of the subject's examples it is."""
    row: int
    start: int
    length: int
    target_start: int = 0

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True, eq=False)
class PlacedBatch:
    """What the model is passed, and the place of each example in it."""

    inputs: Any
    spans: list[Span]
    shape: tuple[int, int]
    setting: Setting = nullcontext
    """What must hold while the model runs it."""

    @property
    def members(self) -> list[int]:
        return [span.member for span in self.spans]

    @property
    def kind(self) -> Kind:
        if len({span.row for span in self.spans}) < len(self.spans):
            return "flat"
        return "left" if any(span.start for span in self.spans) else "right"

    @property
    def lengths(self) -> list[int]:
        return [span.length for span in self.spans]

    @property
    def by_length(self) -> list[Span]:
        return sorted(self.spans, key=lambda span: span.length)

    @property
    def by_place(self) -> list[Span]:
        return sorted(self.spans, key=lambda span: (span.row, span.start))

    @property
    def in_order(self) -> bool:
        return self.spans == self.by_place

    @property
    def real(self) -> torch.Tensor:
        real = torch.zeros(self.shape, dtype=torch.bool)
        for span in self.spans:
            real[span.row, span.columns] = True
        return real

    def positions(self, first: int) -> torch.Tensor:
        positions = torch.zeros(self.shape, dtype=torch.int64)
        for span in self.spans:
            positions[span.row, span.columns] = torch.arange(span.length) + first
        return positions

    def changed(self, **fields: object) -> Self:
        """The same batch with other fields. None removes one."""
        return replace(self, inputs={name: cell for name, cell in (self.inputs | fields).items() if cell is not None})

    def without_labels(self) -> Self:
        return self.changed(**dict.fromkeys(LABEL_FIELDS))


def padded(cells: Sequence[Array], fill: float, *, left: bool = False, axis: int = -1) -> torch.Tensor:
    if np.ndim(cells[0]) == 0:
        return torch.tensor(np.stack(cells))
    width, rows = max(cell.shape[axis] for cell in cells), []
    for cell in cells:
        margins, missing = [(0, 0)] * cell.ndim, width - cell.shape[axis]
        margins[axis] = (missing, 0) if left else (0, missing)
        rows.append(np.pad(cell, margins, constant_values=fill))
    return torch.tensor(np.stack(rows))


def piece_of(output: torch.Tensor, span: Span, batch: PlacedBatch, alone: torch.Tensor) -> torch.Tensor:
    """One example's part of a batch's output, by the shape that it has alone."""
    row = output[span.row]
    if row.shape == alone.shape or row.ndim != alone.ndim:
        return row
    targets = batch.inputs.get("decoder_input_ids") if isinstance(batch.inputs, dict) else None
    if targets is not None and len(row) == targets.shape[1]:
        return row[span.target_start : span.target_start + len(alone)]
    for axis, (size, length) in enumerate(zip(row.shape, alone.shape, strict=True)):
        if size > length:
            start = span.start if size == batch.shape[1] else size - length if span.start else 0
            row = row.narrow(axis, min(start, size - length), length)
    return row


def mask_of(inputs: Fields, shape: Sequence[int]) -> Array | None:
    """Return the batch's attention mask, if it has one entry for each position."""
    mask = inputs.get("attention_mask")
    return mask.numpy() if isinstance(mask, torch.Tensor) and mask.shape == tuple(shape) else None


def find_rows(rows: Mapping[int, Array], inputs: Fields) -> list[Span] | None:
    """Return where each row's tokens lie in a batch, without trusting its mask. None unless all are there."""
    ids, labels = inputs["input_ids"], inputs.get("labels")
    spans = _find_rows(ids.numpy(), mask := mask_of(inputs, ids.shape), rows)
    if spans is None and isinstance(labels, torch.Tensor) and labels.shape == ids.shape:
        # The tokens that masked language modelling has hidden are in the labels.
        return _find_rows(torch.where(labels == IGNORED, ids, labels).numpy(), mask, rows)
    return spans


def _find_rows(ids: Array, mask: Array | None, rows: Mapping[int, Array]) -> list[Span] | None:
    taken, spans = np.zeros(ids.shape, dtype=np.bool_), {}
    flat = len(ids) < len(rows)
    offsets = dict(zip(rows, np.cumsum([0, *map(len, rows.values())]).tolist(), strict=False))
    # Longest first, since a short row may also occur inside a long one.
    for place, member in sorted(enumerate(rows), key=lambda pair: -len(rows[pair[1]])):
        length = len(rows[member])
        if length > ids.shape[1]:
            return None
        matches = (sliding_window_view(ids, length, axis=1) == rows[member]).all(-1)
        matches &= ~sliding_window_view(taken, length, axis=1).any(-1)
        if not (found := [Span(member, row, start, length) for row, start in np.argwhere(matches).tolist()]):
            return None
        row, start = (0, offsets[member]) if flat else (place, 0)
        # The likeliest match is in its own row, under the mask, and where one side's padding would put it.
        masked = [mask is not None and not mask[span.row, span.columns].all() for span in found]
        doubts = [
            (span.row != row, hidden, span.start != start, span.columns.stop != ids.shape[1])
            for span, hidden in zip(found, masked, strict=True)
        ]
        span = spans[member] = found[doubts.index(min(doubts))]
        taken[span.row, span.columns if flat else slice(None)] = True
    return [spans[member] for member in rows]
