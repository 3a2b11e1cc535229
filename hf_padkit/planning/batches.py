"""Many batches in a few flat arrays, so that millions of them cost no Python objects."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from hf_padkit.planning.budget import Budget, Ints, work

# Work on this many rows at a time stays in the processor's cache.
_BLOCK_ROWS = 1 << 15


@dataclass(frozen=True)
class Batches:
    """A sequence of batches, each a list of row numbers. Batch `b` is the `sizes[b]` of `pool` from `starts[b]`.

    Reordering touches `starts` and `sizes` alone, so a rank never gathers the rows of other ranks.
    """

    pool: Ints
    sizes: Ints
    moved_starts: Ints | None = None
    """`None` while the batches follow one another in `pool`."""
    numbering: Ints | None = None
    """The row that each number in `pool` stands for, when only some rows were planned."""

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.sizes) - self.sizes if self.moved_starts is None else self.moved_starts

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[list[int]]:
        # With no Python frame per batch, which counts in an epoch of millions of rows.
        return chain.from_iterable(
            map(indices.tolist().__getitem__, starmap(slice, pairwise(bounds.tolist())))
            for indices, bounds in self._blocks()
        )

    @property
    def indices(self) -> Ints:
        """The rows of all batches, joined."""
        return np.concatenate([self.pool[:0], *(indices for indices, _ in self._blocks())])

    def take(self, numbers: Ints | slice) -> "Batches":
        """The batches with these numbers, in that order."""
        return replace(self, moved_starts=self.starts[numbers], sizes=self.sizes[numbers])

    def renumbered(self, rows: Ints) -> "Batches":
        """With `rows[i]` in place of each row number `i`."""
        return replace(self, numbering=rows if self.numbering is None else rows[self.numbering])

    def costs(self, parts: Ints, budget: Budget) -> tuple[Ints, NDArray[np.float64]]:
        """The positions that each batch holds, and the work that it takes."""
        # Lengths are read in no order, which is far quicker from a small array and with no bounds error to raise.
        columns = [column.astype(np.min_scalar_type(column.max(initial=0))) for column in parts.T]
        positions, works, done = np.zeros(len(self), dtype=np.int64), np.zeros(len(self)), 0
        for indices, bounds in self._blocks():
            block = slice(done, done := done + len(bounds) - 1)
            for column in columns:
                lengths = column.take(indices, mode="wrap").astype(np.int64)
                if budget.padding_free:
                    positions[block] += budget.rounded(np.add.reduceat(lengths, bounds[:-1]))
                    works[block] += np.add.reduceat(work(lengths), bounds[:-1])
                else:
                    widths = budget.rounded(np.maximum.reduceat(lengths, bounds[:-1]))
                    positions[block] += widths * self.sizes[block]
                    works[block] += work(widths) * self.sizes[block]
        return positions, works

    def pieces_to_reach(self, count: int, costs: NDArray[np.float64]) -> Ints:
        """Into how many pieces to cut each batch, the costliest first, for `count` in all. The rows must allow it."""
        extra = count - len(self)
        divisible = np.flatnonzero(self.sizes > 1)
        costliest = divisible[np.argsort(-costs[divisible], kind="stable")[:extra]]
        heap = [(-costs[number], number) for number in costliest.tolist()]
        pieces = np.ones(len(self), dtype=np.int64)
        for _ in range(extra):
            _, number = heapq.heappop(heap)
            pieces[number] += 1
            if pieces[number] < self.sizes[number]:
                heapq.heappush(heap, (-costs[number] / pieces[number], number))
        return pieces

    def split(self, pieces: Ints) -> "Batches":
        """Cuts batch `b` into `pieces[b]` of about equal size."""
        place = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        whole, count = np.repeat(self.sizes, pieces), np.repeat(pieces, pieces)
        first, stop = whole * place // count, whole * (place + 1) // count
        return replace(self, moved_starts=np.repeat(self.starts, pieces) + first, sizes=stop - first)

    def _blocks(self) -> Iterator[tuple[Ints, Ints]]:
        """The joined rows of some batches at a time, with the bounds between those batches."""
        step = max(1, _BLOCK_ROWS * len(self) // max(1, int(self.sizes.sum())))
        for first in range(0, len(self), step):
            starts, sizes = self.starts[first : first + step], self.sizes[first : first + step]
            bounds = np.concatenate([[0], np.cumsum(sizes)])
            indices = self.pool[np.repeat(starts - bounds[:-1], sizes) + np.arange(bounds[-1])]
            yield indices if self.numbering is None else self.numbering[indices], bounds


def sizes_of_full_batches(count: int, batch_size: int) -> Ints:
    """Sizes that add up to `count`. The short batch, if there is one, is the first."""
    full, rest = divmod(count, batch_size)
    sizes = np.full(full + (rest > 0), batch_size, dtype=np.int64)
    sizes[: int(rest > 0)] = rest
    return sizes
