"""Draws an epoch's indices from a user's sampler, alike in every process and on every run."""

import random
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints


class Draws:
    def __init__(self, sampler: Any, row_count: int, seed: int) -> None:
        if not isinstance(sampler, Sized) or not len(sampler):
            raise PadkitError(
                "sampler= needs a length of at least 1, since len() must be known. Pass a list or Sampler."
            )
        self._sampler: Any = sampler
        self._count, self._row_count, self._seed = len(sampler), row_count, seed
        generator = getattr(sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else None
        # The state of the sampler's own generator before each epoch, so that any epoch can be drawn again.
        self._states = [] if self._generator is None else [self._generator.get_state()]

    def __len__(self) -> int:
        return self._count

    @property
    def is_sharded(self) -> bool:
        return isinstance(self._sampler, DistributedSampler) and self._sampler.num_replicas > 1

    def of_epoch(self, epoch: int) -> Ints:
        if self._generator is None:
            return self._draw(epoch)
        for current in range(min(epoch, len(self._states) - 1), epoch + 1):
            self._generator.set_state(self._states[current])
            drawn = self._draw(current)
            self._states[current + 1 : current + 2] = [self._generator.get_state()]
        return drawn

    def _draw(self, epoch: int) -> Ints:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        with _global_generators_seeded(int(np.random.SeedSequence([self._seed, epoch]).generate_state(1)[0])):
            drawn = np.array(list(self._sampler))
        if drawn.shape != (self._count,) or drawn.dtype.kind not in "iu":
            raise PadkitError(
                f"sampler= must yield {self._count} row numbers in every epoch, as its len() said, but in epoch "
                f"{epoch} it gave {drawn.dtype} values of shape {drawn.shape}."
            )
        if len(bad := drawn[(drawn < 0) | (drawn >= self._row_count)]):
            raise PadkitError(f"sampler= drew row {bad[0]} of {self._row_count} rows. Build it for the same data.")
        return drawn.astype(np.int64)


@contextmanager
def _global_generators_seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
