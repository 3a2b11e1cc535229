"""The data loaders that Trainer's loop iterates. Each item is an empty accumulation slot or a whole step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Kind, Layout
from hf_padkit.passes.planner import Pass, Planner
from hf_padkit.rows.fields import Row
from hf_padkit.sampling.stream import LengthGroupedStream
from hf_padkit.training.schedule import Schedule, Share, Team, batched

Rows = Any
"""A Dataset, a list, a stream, or whatever else a Trainer is given."""


@dataclass(frozen=True)
class ForeignPlanner:
    """Calls a collator that padkit does not know on the batches that the stock Trainer would give it."""

    collate: Callable[[list[object]], Batch]
    batch_size: int | None
    """None keeps each group of rows in one batch."""
    input_name: str

    def passes(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        size = self.batch_size or len(rows)
        spans = (slice(first, first + size) for first in range(0, len(rows), size))
        return [self._pass(dict(self.collate(list(rows[span]))), list(numbers[span])) for span in spans]

    def _pass(self, inputs: Batch, numbers: list[int]) -> Pass:
        mask, layout = inputs.get("attention_mask"), _recognise_layout(inputs, len(numbers))
        if isinstance(mask, torch.Tensor) and mask.ndim <= 3:
            return Pass(numbers, mask.numel(), int(mask.count_nonzero()), inputs, layout)
        positions = int(np.prod(np.shape(inputs.get(self.input_name, ()))[:2]))
        return Pass(numbers, positions, positions, inputs, layout)


def _recognise_layout(inputs: Batch, rows: int) -> Layout | None:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == rows:
        real = (mask != 0).cpu().numpy()
        side: Kind = "right" if real[:, 0].all() else "left"
        layout = Layout.of(side, real.sum(1), width=real.shape[1])
        return layout if np.array_equal(layout.real, real) else None
    if mask is None and isinstance(positions, torch.Tensor) and positions.shape[:-1] == (1,):
        starts = (positions[0] == positions[0, 0]).nonzero().flatten().tolist()
        return Layout.of("flat", np.diff([*starts, positions.shape[1]])) if len(starts) == rows else None
    return None


@dataclass(frozen=True)
class Step:
    """What this process computes for one optimizer step. An empty slot has no passes."""

    passes: Sequence[Pass] = ()
    idle: bool = False


def fetch(dataset: Rows, numbers: Sequence[int]) -> list[object]:
    read_many = getattr(dataset, "__getitems__", None)
    return list(read_many(list(numbers))) if read_many else [dataset[number] for number in numbers]


def is_stream(dataset: Rows) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def unchanged(item: object) -> object:
    return item


def _step(planner: Planner | ForeignPlanner, share: Share, rows_of: Callable[[list[int]], list[object]]) -> Step:
    passes = [one for group in share.groups for one in planner.passes(rows_of(group), group, share.epoch)]
    return Step(passes, share.idle)


@dataclass(frozen=True)
class _IndexedSteps(Dataset[Step]):
    rows: Rows
    planner: Planner | ForeignPlanner

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, share: Share | None) -> Step:
        return Step() if share is None else _step(self.planner, share, lambda numbers: fetch(self.rows, numbers))


class IndexedLoader(DataLoader[object]):
    def __init__(
        self, rows: Rows, planner: Planner | ForeignPlanner, schedule: Schedule, **worker_options: Any
    ) -> None:
        self._schedule = schedule
        shares: Any = schedule
        super().__init__(_IndexedSteps(rows, planner), batch_sampler=shares, collate_fn=unchanged, **worker_options)

    def set_epoch(self, epoch: int) -> None:
        self._schedule.epoch = epoch


@dataclass(eq=False)
class _StreamedSteps(IterableDataset[Step]):
    """Every process reads the whole stream, so all see the same steps and end together."""

    rows: Rows
    planner: Planner | ForeignPlanner
    team: Team
    batch_size: int
    drop_last: bool
    worker_options: Row
    epoch: int = 0
    steps_to_skip: int = 0
    _epochs_skipped: int = 0

    def __iter__(self) -> Iterator[Step]:
        while True:
            epoch, yielded, skipped = self.epoch + self._epochs_skipped, 0, 0
            numbers = count()
            for batches in batched(self._batches(epoch), self.team.accumulation * self.team.size):
                rows = {next(numbers): row for batch in batches for row in batch}
                if self.drop_last:
                    batches = batches[: len(batches) // self.team.size * self.team.size]
                if batches and skipped < self.steps_to_skip:
                    skipped += 1
                elif batches:
                    yield from [Step()] * (self.team.accumulation - 1)
                    yield self._share_of(batches, rows, epoch)
                    yielded += 1
            # Trainer cannot know how long a stream is, so it asks to skip all earlier steps in the first epoch.
            self.steps_to_skip -= skipped
            if yielded or not self.steps_to_skip or not skipped:
                return
            self._epochs_skipped += 1

    def _batches(self, epoch: int) -> Iterator[list[object]]:
        if hasattr(self.rows, "set_epoch"):
            self.rows.set_epoch(epoch)
        if isinstance(self.rows, LengthGroupedStream):
            return iter(DataLoader(self.rows, batch_size=None, collate_fn=unchanged, **self.worker_options))
        if not isinstance(self.rows, IterableDataset):
            raise PadkitError("train_dataset can be neither indexed nor streamed. Wrap it in an IterableDataset.")
        options: Row = self.worker_options | {"drop_last": self.drop_last}
        return iter(DataLoader(self.rows, batch_size=self.batch_size, collate_fn=unchanged, **options))

    def _share_of(self, batches: list[list[object]], rows: dict[int, object], epoch: int) -> Step:
        numbers = iter(rows)
        groups = [[next(numbers) for _ in batch] for batch in batches]
        regroups, lengths = not isinstance(self.rows, LengthGroupedStream), None
        if regroups and self.team.size > 1 and isinstance(self.planner, Planner):
            held = [number for group in groups for number in group]
            lengths = self.planner.lengths([rows[number] for number in held], held)
        share = self.team.share(groups, epoch, lengths, merge=regroups and isinstance(self.planner, Planner))
        return _step(self.planner, share, lambda group: [rows[number] for number in group])


class StreamLoader(DataLoader[object]):
    def __init__(
        self,
        rows: Rows,
        planner: Planner | ForeignPlanner,
        team: Team,
        batch_size: int,
        drop_last: bool,
        **worker_options: Any,
    ) -> None:
        self._steps = _StreamedSteps(rows, planner, team, batch_size, drop_last, worker_options)
        generator = worker_options["generator"]
        super().__init__(self._steps, batch_size=None, collate_fn=unchanged, generator=generator)

    def __len__(self) -> int:
        """Raises TypeError for a stream of unknown length, which is how Trainer asks."""
        steps = self._steps
        per_slot = steps.batch_size * steps.team.size
        slots = len(steps.rows) // per_slot if steps.drop_last else -(-len(steps.rows) // per_slot)
        return -(-slots // steps.team.accumulation) * steps.team.accumulation

    def set_epoch(self, epoch: int) -> None:
        self._steps.epoch = epoch

    def skip(self, slots: int) -> None:
        self._steps.steps_to_skip = slots // self._steps.team.accumulation


class EvaluationLoader(DataLoader[object]):
    """Iterates like any loader, in input order. PadkitTrainer takes just its dataset, and regroups the rows."""
