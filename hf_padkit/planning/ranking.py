"""Sorts examples by length with a bounded amount of chance."""

from dataclasses import dataclass

import numpy as np

from hf_padkit.planning.budget import Ints

_BLOCK = 1 << 16


@dataclass(frozen=True)
class Ranking:
    """The distinct lengths, longest first, and the places that each takes in the sorted order."""

    values: Ints
    stops: Ints
    """The examples of `values[v]` take the places from `stops[v - 1]` up to `stops[v]`."""
    value_of: np.ndarray
    """For each example, where its length is in `values`."""

    @classmethod
    def of(cls, lengths: Ints) -> "Ranking":
        if lengths.max() > 16 * len(lengths):
            values, value_of, counts = np.unique(-lengths, return_inverse=True, return_counts=True)
            return cls(-values, np.cumsum(counts), value_of)
        counts = np.bincount(lengths)
        values = np.flatnonzero(counts)[::-1]
        table = np.zeros(len(counts), dtype=np.min_scalar_type(len(values)))
        table[values] = np.arange(len(values))
        return cls(values, np.cumsum(counts[values]), table[lengths])

    @property
    def starts(self) -> Ints:
        return np.concatenate([[0], self.stops[:-1]])

    def lengths_at(self, places: Ints) -> Ints:
        return self.values[self.stops.searchsorted(places, "right")]

    def first_place_within(self, factor: float) -> Ints:
        """For each value, the first place of an example that is at most `factor` times as long."""
        return self.starts[np.searchsorted(-self.values, -self.values * factor)]

    def order(self, rng: np.random.Generator | None, earliest: Ints | None = None) -> Ints:
        """The examples, longest first. With `rng`, each draws its place between `earliest` and its value's stop.

        Whatever is drawn, the example that lands on a place of `values[v]` is no longer than the one that a plain
        sort puts at `earliest[v]`. That is what lets batch sizes be fixed before the draw.
        """
        count = len(self.value_of)
        # The draw and the row number share one integer, as sorting values is far quicker than argsort.
        row_bits = count.bit_length()
        resolution = 1 << min(62 - 2 * row_bits, 20)
        lowest = (self.starts if earliest is None else earliest) * resolution
        spans = (self.stops * resolution - lowest).astype(np.float64)
        keys = np.empty(count, dtype=np.int64)
        for first in range(0, count, _BLOCK):
            value = self.value_of[first : first + _BLOCK].astype(np.intp)
            drawn = lowest[value]
            if rng is not None:
                drawn += (rng.random(len(value)) * spans[value]).astype(np.int64)
            keys[first : first + _BLOCK] = drawn << row_bits | np.arange(first, first + len(value))
        keys.sort()
        keys &= (1 << row_bits) - 1
        return keys
