"""Seeds for masking that differ between DataLoader workers, epochs and ranks, yet repeat from run to run."""

import os
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_MOST_WORKERS = 1024


class MaskSeeds:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        # Every epoch starts new workers from the same copy of the collator. Only shared memory can tell them so.
        self._starts = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()
        self._worker: int | None = None
        self._random = self._generator(0, 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._starts.share_memory_()

    def draw(self, count: int) -> list[int]:
        worker = get_worker_info()
        if worker is not None and worker.id != self._worker:
            self._worker, slot = worker.id, worker.id % _MOST_WORKERS
            self._starts[slot] += 1
            self._random = self._generator(worker.id + 1, int(self._starts[slot]))
        seeds: list[int] = self._random.integers(2**62, size=count).tolist()
        return seeds

    def _generator(self, worker: int, start: int) -> np.random.Generator:
        return np.random.default_rng([self._seed % 2**64, int(os.environ.get("RANK", 0)), worker, start])
