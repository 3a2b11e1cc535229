"""The one rule for whether a fast path gives the results of the plain one, up to rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

Results = Sequence[torch.Tensor]
ROUNDING_UNITS_IN_FLOAT32 = 100


def largest_gap(ours: Results, theirs: Results) -> float:
    """The largest difference between two lists of results. Infinite where shapes differ or one holds NaN."""
    if [one.shape for one in ours] != [one.shape for one in theirs]:
        return np.inf
    gaps = (torch.where(one == other, 0, one.float() - other.float()) for one, other in zip(ours, theirs, strict=True))
    return max(float(gap.abs_().nan_to_num_(np.inf).max()) for gap in gaps)


@dataclass
class Reference:
    """What the plain path gives. Its noise is how far one rounding unit moves that, at the inputs or the outputs."""

    results: Results
    rounding: float
    """The rounding unit of the precision in which the model computes."""
    perturbed: Callable[[], Results] | None = None
    """The plain path again, with the embeddings moved by one unit. It runs only where a gap needs explaining."""
    least_size: float = 0

    def agrees(self, ours: Results) -> bool:
        return self.explains(largest_gap(ours, self.results))

    def explains(self, gap: float, *, same_shapes: bool = False) -> bool:
        """Whether rounding can cause this gap. Two passes of the same shapes round almost alike."""
        # Almost, since a mixture of experts rounds differently when other tokens are routed elsewhere.
        in_float32, in_half = (8, 2) if same_shapes else (ROUNDING_UNITS_IN_FLOAT32, 6)
        noise = gap / (in_float32 if self.rounding < 1e-6 else in_half)
        return noise <= self.rounding * self._size or (noise < np.inf and noise <= self._moved)

    @cached_property
    def _size(self) -> float:
        # Masked logits hold a huge constant, which says nothing about the size of the others.
        sizes = (result.abs() for result in self.results)
        return max(self.least_size, *(float(torch.where(size < 1e8, size, 0).max()) for size in sizes))

    @cached_property
    def _moved(self) -> float:
        return largest_gap(self.perturbed(), self.results) if self.perturbed else 0
