"""Many batches in two flat arrays, so that millions of them cost no Python objects."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hf_padkit.planning.budget import Budget, Ints, work

# Work on this many batches at a time stays in the processor's cache.
_BLOCK = 4096


@dataclass(frozen=True)
class Batches:
    """A sequence of batches, each a list of row numbers: `indices` cut into runs of `sizes`."""

    indices: Ints
    sizes: Ints

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[list[int]]:
        for indices, bounds in self._blocks():
            rows = indices.tolist()
            yield from [rows[start:stop] for start, stop in pairwise(bounds.tolist())]

    def take(self, numbers: Ints | slice) -> "Batches":
        """The batches with these numbers, in that order."""
        sizes = self.sizes[numbers]
        starts = (np.cumsum(self.sizes) - self.sizes)[numbers]
        indices = np.empty(sizes.sum(), dtype=np.int64)
        done = 0
        for first in range(0, len(sizes), _BLOCK):
            block = sizes[first : first + _BLOCK]
            ends = np.cumsum(block)
            sources = np.repeat(starts[first : first + _BLOCK] - (ends - block), block) + np.arange(ends[-1])
            indices[done : done + len(sources)] = self.indices[sources]
            done += len(sources)
        return Batches(indices, sizes)

    def costs(self, parts: Ints, budget: Budget) -> tuple[Ints, NDArray[np.float64]]:
        """The positions that each batch holds, and the work that it takes."""
        compact = parts.astype(np.min_scalar_type(parts.max(initial=0)))  # small enough to be read from the cache
        positions, works = [np.zeros(0, dtype=np.int64)], [np.zeros(0)]
        for indices, bounds in self._blocks():
            lengths, starts = compact.take(indices, axis=0).astype(np.int64), bounds[:-1]
            if budget.padding_free:
                positions.append(budget.rounded(np.add.reduceat(lengths, starts)).sum(axis=1))
                works.append(np.add.reduceat(work(lengths), starts).sum(axis=1))
            else:
                widths = budget.rounded(np.maximum.reduceat(lengths, starts))
                positions.append(widths.sum(axis=1) * np.diff(bounds))
                works.append(work(widths).sum(axis=1) * np.diff(bounds))
        return np.concatenate(positions), np.concatenate(works)

    def split_to(self, count: int, costs: NDArray[np.float64]) -> "Batches":
        """Cuts the costliest batches into equal pieces until there are `count`, which the rows must allow."""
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
        place = np.arange(count) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        return Batches(self.indices, (np.repeat(self.sizes, pieces) + place) // np.repeat(pieces, pieces))

    def _blocks(self) -> Iterator[tuple[Ints, Ints]]:
        bounds = np.concatenate([[0], np.cumsum(self.sizes)])
        for first in range(0, len(self), _BLOCK):
            block = bounds[first : first + _BLOCK + 1]
            yield self.indices[block[0] : block[-1]], block - block[0]


def sizes_of_full_batches(count: int, batch_size: int) -> Ints:
    """Sizes that add up to `count`. The short batch, if there is one, is the first."""
    full, rest = divmod(count, batch_size)
    sizes = np.full(full + (rest > 0), batch_size, dtype=np.int64)
    sizes[: int(rest > 0)] = rest
    return sizes
