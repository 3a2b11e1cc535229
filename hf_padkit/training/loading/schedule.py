"""Which rows each optimizer step holds, and which of them are this process's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from hf_padkit.planning.budget import Ints
from hf_padkit.planning.splitting import balance_across_ranks
from hf_padkit.sampling.draws import seeded_generators

_Item = TypeVar("_Item")
Groups = list[list[int]]


@dataclass(frozen=True)
class Share:
    """One process's rows in one step. Rows of different groups never share a pass."""

    groups: Groups
    epoch: int
    idle: bool = False
    """It has no rows. `groups` then holds another's row, to be run without weight so that nobody waits."""
    stock_batches: Groups = field(default_factory=list)
    """The whole step, as the stock Trainer would batch it."""


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    size: int
    accumulation: int

    def share(self, batches: Groups, epoch: int, lengths: Ints | None = None, *, merge: bool = False) -> Share:
        """This process's part of a step's batches: balanced by the rows' `lengths`, or else taken in turn."""
        if lengths is not None:
            rows = np.concatenate(batches)
            groups = [rows[balance_across_ranks(lengths, self.size)[self.rank]].tolist()]
        else:
            groups = batches[self.rank :: self.size]
            groups = [[row for group in groups for row in group]] if merge else groups
        groups = [group for group in groups if group]
        return Share(groups or [batches[0][:1]], epoch, idle=not groups, stock_batches=batches)


@dataclass
class Schedule:
    """A batch sampler of shares. Trainer counts one item per accumulation slot, so a step's last slot holds it all."""

    source: Any
    """A sampler of rows, or of batches where `batch_size` is None."""
    batch_size: int | None
    processes: ProcessGroup
    drop_last: bool
    seed: int
    regroups: bool
    lengths: Ints | None
    steps_done: Callable[[], int]
    epoch: int | None = None
    _epochs_drawn: int = 0
    _slots: int = field(init=False)

    def __post_init__(self) -> None:
        with seeded_generators(self.seed):
            count = len(self.source) if hasattr(self.source, "__len__") else sum(1 for _ in self.source)
        per_slot = self.processes.size * (self.batch_size or 1)
        self._slots = count // per_slot if self.drop_last else -(-count // per_slot)

    def __len__(self) -> int:
        return self._slots

    def __iter__(self) -> Iterator[Share | None]:
        accumulation, size = self.processes.accumulation, self.processes.size
        steps = -(-self._slots // accumulation)
        # Older Trainers lose `set_epoch` when they skip into an epoch.
        epoch = self.steps_done() // max(1, steps) if self.epoch is None else self.epoch
        batches = self._batches(epoch)
        if self.drop_last:
            batches = [batch for batch in batches if self.batch_size in (None, len(batch))]
            batches = batches[: len(batches) // size * size]
        edges = list(range(0, len(batches), accumulation * size))
        if len(edges) != steps:
            # Trainer reads the length once. A sampler that yields another number of batches is spread over it.
            edges = [len(batches) * step // steps for step in range(steps)]
        for step, (first, end) in enumerate(zip(edges, [*edges[1:], len(batches)], strict=True)):
            yield from [None] * (min(accumulation, self._slots - step * accumulation) - 1)
            if first == end:
                yield Share([batches[0][:1]], epoch, idle=True)
                continue
            own = batches[first:end]
            lengths = self.lengths[np.concatenate(own)] if self.lengths is not None else None
            yield self.processes.share(own, epoch, lengths, merge=self.regroups)

    def _batches(self, epoch: int) -> Groups:
        parts = (self.source, getattr(self.source, "sampler", self.source))
        setter = next((part.set_epoch for part in parts if hasattr(part, "set_epoch")), None)
        if setter is not None:
            setter(epoch)
        # A sampler with a generator of its own must draw the epochs that a resumed run has skipped.
        for number in range(epoch if setter else min(self._epochs_drawn, epoch), epoch + 1):
            with seeded_generators(self.seed + number):
                drawn = list(self.source)
        self._epochs_drawn = epoch + 1
        if self.batch_size is None:
            return [[int(row) for row in batch] for batch in drawn]
        return list(batched((int(row) for row in drawn), self.batch_size))


def batched(rows: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, size)):
        yield batch


def is_one_ranks(sampler: object) -> bool:
    """Whether a sampler already yields the share of one process."""
    parts = (sampler, getattr(sampler, "sampler", None), getattr(sampler, "_ranks", None))
    return any(getattr(part, "rank", None) is not None for part in parts)
