"""Moves the rows of a caller's padded batch into another layout, and the model's outputs back."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt
import torch

from hf_padkit.layout.record import Layout
from hf_padkit.planning.budget import Ints


@dataclass(frozen=True)
class Origin:
    """It says where the tokens of a batch of documents sat in the caller's packed rows, which have this shape."""

    slots: Ints
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Relayout:
    real: npt.NDArray[np.bool_]
    """The caller's mask."""
    rows: Ints
    """The caller's rows that the layout holds, in its order."""
    layout: Layout
    origin: Origin | None = None
    """With it, outputs go back to the packed rows."""

    def forth(self, values: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """From `[rows, tokens, ...]` as the caller has it."""
        return _moved(values.flatten(0, 1), self._callers_slots, self.layout.slots, self.layout.shape, fill)

    def forth_on_each_axis(self, positions: torch.Tensor) -> torch.Tensor:
        """From `[rows, tokens]`, or from `[axes, rows, tokens]`."""
        return self.forth(positions) if positions.ndim == 2 else torch.stack([self.forth(axis) for axis in positions])

    def back(self, output: object) -> object:
        """One tensor of the model's output in the caller's shape, with zeros wherever these rows have no token."""
        if not isinstance(output, torch.Tensor) or output.ndim == 0:
            return output
        slots, shape = self._callers_slots, self.real.shape
        if self.origin:
            slots, shape = self.origin.slots.ravel()[slots], self.origin.shape
        if output.ndim > 2 and output.shape[:2] == self.layout.shape:
            return _moved(output.flatten(0, 1), self.layout.slots, slots, shape)
        if len(output) == len(self.rows) != np.prod(self.layout.shape):
            # A packed row has no one pooled output.
            return None if self.origin else _moved(output, np.arange(len(output)), self.rows, shape[:1])
        if len(output) == np.prod(self.layout.shape):  # router logits come with their rows end to end
            return _moved(output, self.layout.slots, slots, (int(np.prod(shape)),))
        return output

    def back_from_second_column(self, output: torch.Tensor) -> torch.Tensor:
        """As `back`, for values that the first column lacks, such as TRL's log-probability of each next token."""
        whole = torch.cat([torch.zeros_like(output[:, :1]), output], 1)
        return _moved(whole.flatten(0, 1), self.layout.slots, self._callers_slots, self.real.shape)[:, 1:]

    def padded_on_the_right(self, states: torch.Tensor) -> torch.Tensor:
        """From the layout, for a module that reads each row's first column."""
        right = Layout.of("right", self.layout.lengths)
        return _moved(states.flatten(0, 1), self.layout.slots, right.slots, right.shape)

    @cached_property
    def _callers_slots(self) -> Ints:
        rows, columns = self.real[self.rows].nonzero()
        return np.ravel_multi_index((self.rows[rows], columns), self.real.shape)


def _moved(values: torch.Tensor, sources: Ints, places: Ints, shape: tuple[int, ...], fill: float = 0) -> torch.Tensor:
    here, there = (torch.as_tensor(index, device=values.device) for index in (places, sources))
    moved = values.new_full((int(np.prod(shape)), *values.shape[1:]), fill)
    return moved.index_copy_(0, here, values.index_select(0, there)).view(*shape, *values.shape[1:])
