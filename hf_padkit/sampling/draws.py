"""Draws an epoch's indices from a user's sampler, alike in every process and on every run."""

import random
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints


@dataclass
class SamplerDraws:
    sampler: Iterable[int]
    count: int
    row_count: int
    seed: int
    states: list[torch.Tensor]
    """The state of the sampler's own generator before each epoch, so that any epoch can be drawn again."""
    generator: torch.Generator | None

    @classmethod
    def of(cls, sampler: Iterable[int], row_count: int, seed: int, num_ranks: int) -> "SamplerDraws":
        if not isinstance(sampler, Sized) or not len(sampler):
            raise PadkitError(
                "sampler= needs a length of at least 1, since len() must be known. Pass a list or Sampler."
            )
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 and num_ranks > 1:
            raise PadkitError("A DistributedSampler as sampler= would shard the rows twice. Pass rank= alone.")
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            return cls(sampler, len(sampler), row_count, seed, [generator.get_state()], generator)
        return cls(sampler, len(sampler), row_count, seed, [], None)

    def of_epoch(self, epoch: int) -> Ints:
        if self.generator is None:
            return self._draw(epoch)
        for current in range(min(epoch, len(self.states) - 1), epoch + 1):
            self.generator.set_state(self.states[current])
            drawn = self._draw(current)
            self.states[current + 1 : current + 2] = [self.generator.get_state()]
        return drawn

    def _draw(self, epoch: int) -> Ints:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        with seeded_generators(int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0])):
            drawn = _weighted_draw(self.sampler) if _can_draw_for(self.sampler) else np.array(list(self.sampler))
        if drawn.shape != (self.count,) or drawn.dtype.kind not in "iu":
            raise PadkitError(
                f"sampler= must yield {self.count} row numbers in every epoch, as its len() said, but in epoch "
                f"{epoch} it gave {drawn.dtype} values of shape {drawn.shape}."
            )
        if len(bad := drawn[(drawn < 0) | (drawn >= self.row_count)]):
            raise PadkitError(f"sampler= drew row {bad[0]} of {self.row_count} rows. Build it for the same data.")
        return drawn.astype(np.int64)


def _can_draw_for(sampler: object) -> bool:
    if type(sampler) is not WeightedRandomSampler or not sampler.replacement or not sampler.weights.is_cpu:
        return False
    weights = sampler.weights.numpy()
    return bool(weights.dtype == np.float64 and weights.min() >= 0 and 0 < weights.sum() < np.inf and _draws_as_torch())


@cache
def _draws_as_torch() -> bool:
    weights = [float(number % 7) ** 9 for number in range(300)]
    ours, theirs = (WeightedRandomSampler(weights, 999, generator=torch.Generator().manual_seed(0)) for _ in range(2))
    return all(_weighted_draw(ours).tolist() == list(theirs) for _ in range(2))


def _weighted_draw(sampler: Any) -> Ints:
    """What the sampler would yield. Its binary search misses the cache at each step, so this starts from a table."""
    bounds = sampler.weights.numpy().cumsum()
    bounds /= bounds[-1]
    points = torch.rand(sampler.num_samples, dtype=torch.float64, generator=sampler.generator).numpy()
    size = 1 << (len(bounds) - 1).bit_length()  # a power of two, so that no product is rounded
    table = np.append(0, np.bincount((bounds * size).astype(np.int64), minlength=size).cumsum())
    drawn: Ints = table[(points * size).astype(np.int64)]
    short = np.flatnonzero(bounds[drawn] < points)
    for _ in range(4):
        drawn[short] += 1
        short = short[bounds[drawn[short]] < points[short]]
    drawn[short] = bounds.searchsorted(points[short])
    return drawn


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's CPU generators with any whole number from 0 up, and then restores them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(int(seed))
        np.random.seed(int(seed) % 2**32)
        torch.default_generator.manual_seed(int(seed) % 2**64)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
