"""Where each real step of a padded batch sits once the padding is gone."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Steps:
    """The order of a `PackedSequence`: by time, and within one time by row, longest row first.

    For rows a, b and c of lengths 1, 4 and 2 that is `b0 c0 a0 | b1 c1 | b2 b3`. Between two bars the same rows are
    running, so each such stretch is a dense `[steps, rows, features]` block as it lies.
    """

    rows: Tensor
    """The row numbers, longest first."""
    lengths: Tensor
    """Their lengths, in that order."""
    running: Tensor
    """How many rows are running at each time."""
    time: Tensor
    place: Tensor
    """With `time`, for each step, its row's place in `rows`."""
    width: int

    @classmethod
    def of(cls, lengths: Tensor, width: int) -> "Steps":
        lengths, rows = lengths.sort(descending=True, stable=True)
        is_real = torch.arange(int(lengths[0]), device="cpu")[:, None] < lengths
        time, place = is_real.nonzero(as_tuple=True)
        return cls(rows, lengths, is_real.sum(dim=1), time, place, width)

    def gather(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._padded_positions(padded.device))

    def scatter(self, flat: Tensor) -> Tensor:
        """The inverse of `gather`, with zeros on the padding."""
        padded = flat.new_zeros(len(self.rows) * self.width, flat.shape[1])
        return padded.index_copy_(0, self._padded_positions(flat.device), flat).view(len(self.rows), self.width, -1)

    def mirror(self) -> Tensor:
        """The permutation that reverses each row within its own length. It is its own inverse."""
        starts = self.running.cumsum(0) - self.running
        return starts[self.lengths[self.place] - 1 - self.time] + self.place

    def stretches(self) -> list[tuple[int, int]]:
        """The number of steps and of rows in each stretch."""
        rows, steps = self.running.unique_consecutive(return_counts=True)
        return list(zip(steps.tolist(), rows.tolist(), strict=True))

    def _padded_positions(self, device: torch.device) -> Tensor:
        return (self.rows[self.place] * self.width + self.time).to(device)
