"""The data loaders that Trainer's loop iterates. Each item is an empty accumulation slot or a whole step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from hf_padkit.compat.torch_internals import tree_map_only
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.fields import Row, Rows
from hf_padkit.sampling.stream import LengthGroupedStream
from hf_padkit.training.loading.schedule import ProcessGroup, Schedule, Share, batched
from hf_padkit.training.step_planners import RowPlanner, StepPlanner


@dataclass(frozen=True)
class Step:
    """What this process computes for one optimizer step. An empty slot has no passes."""

    passes: Sequence[Pass] = ()
    idle: bool = False
    stock_widths: Mapping[int, Ints] | None = None
    """NEFTune needs to know, by row number, how wide the row's stock batch is."""
    stock_batches: Sequence[Sequence[int]] = ()
    """The stock Trainer would batch the rows of all processes like this."""

    def pin_memory(self) -> "Step":
        """DataLoader calls this."""

        def pinned(one: Pass) -> Pass:
            return replace(one, inputs=tree_map_only(torch.Tensor, lambda tensor: tensor.pin_memory(), one.inputs))

        return replace(self, passes=[pinned(one) for one in self.passes])


def worker_options(args: TrainingArguments) -> Row:
    """What every DataLoader that reads the user's rows is given."""
    return {
        "num_workers": args.dataloader_num_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        "worker_init_fn": partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
        # Its own, so that starting an epoch draws nothing from the generator that dropout uses.
        "generator": torch.Generator().manual_seed(args.seed + args.process_index),
    }


def fetch(dataset: Rows, numbers: Sequence[int]) -> list[object]:
    read_many = getattr(dataset, "__getitems__", None)
    return list(read_many(list(numbers))) if read_many else [dataset[number] for number in numbers]


def is_stream(dataset: Rows) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def unchanged(item: object) -> object:
    return item


def _step(planner: StepPlanner, share: Share, rows_of: Callable[[list[int]], list[object]]) -> Step:
    passes = [one for group in share.groups for one in planner.passes(rows_of(group), group, share.epoch)]
    widths: dict[int, Ints] = {}
    if isinstance(planner, RowPlanner) and planner.neftune:
        for batch in share.stock_batches:
            widths |= dict.fromkeys(batch, planner.stock_width.of(planner.lengths(rows_of(batch), batch)))
    return Step(passes, share.idle, widths or None, share.stock_batches)


@dataclass(frozen=True)
class IndexedSteps(Dataset[Step]):
    rows: Rows
    planner: StepPlanner

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, share: Share | None) -> Step:
        return Step() if share is None else _step(self.planner, share, lambda numbers: fetch(self.rows, numbers))


class TrainingLoader(DataLoader[object]):
    """Iterates steps for Trainer's loop, or with `collate_fn=only_batch` ordinary batches for anyone else."""

    total_batch_size: int | None = None
    steps: "Callable[[], TrainingLoader] | None" = None
    """Of a loader of batches: makes the loader of whole steps over the same rows."""
    device: torch.device | None = None

    def __iter__(self) -> Any:
        items = super().__iter__()
        return items if self.device is None else (send_to_device(batch, self.device) for batch in items)


def only_batch(step: Step) -> Batch:
    return step.passes[0].inputs


class IndexedLoader(TrainingLoader):
    def __init__(self, rows: Rows, planner: StepPlanner, schedule: Schedule, **options: Any) -> None:
        self._schedule = schedule
        shares: Any = schedule
        super().__init__(IndexedSteps(rows, planner), batch_sampler=shares, **options)

    def set_epoch(self, epoch: int) -> None:
        self._schedule.epoch = epoch


@dataclass(eq=False)
class StreamedSteps(IterableDataset[Step]):
    """Every process reads the whole stream, so all see the same steps and end together."""

    rows: Rows
    planner_for: Callable[[list[object], list[int]], StepPlanner]
    """It is shown each step's rows, since a stream may not bear being read ahead for measuring the loss."""
    processes: ProcessGroup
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
            for batches in batched(self._batches(epoch), self.processes.accumulation * self.processes.size):
                rows = {next(numbers): row for batch in batches for row in batch}
                if self.drop_last:
                    batches = batches[: len(batches) // self.processes.size * self.processes.size]
                if batches and skipped < self.steps_to_skip:
                    skipped += 1
                elif batches:
                    yield from [Step()] * (self.processes.accumulation - 1)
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
        held = [number for group in groups for number in group]
        planner = self.planner_for([rows[number] for number in held], held)
        regroups, lengths = planner.regroups and not isinstance(self.rows, LengthGroupedStream), None
        if regroups and self.processes.size > 1 and isinstance(planner, RowPlanner):
            lengths = planner.lengths([rows[number] for number in held], held)
        share = self.processes.share(groups, epoch, lengths, merge=regroups)
        return _step(planner, share, lambda group: [rows[number] for number in group])


class StreamLoader(TrainingLoader):
    def __init__(self, steps: StreamedSteps, **options: Any) -> None:
        self._steps = steps
        super().__init__(steps, batch_size=None, generator=steps.worker_options["generator"], **options)

    def __len__(self) -> int:
        """Raises TypeError for a stream of unknown length, which is how Trainer asks."""
        steps = self._steps
        per_slot = steps.batch_size * steps.processes.size
        slots = len(steps.rows) // per_slot if steps.drop_last else -(-len(steps.rows) // per_slot)
        return -(-slots // steps.processes.accumulation) * steps.processes.accumulation

    def set_epoch(self, epoch: int) -> None:
        self._steps.epoch = epoch

    def skip(self, slots: int) -> None:
        self._steps.steps_to_skip = slots // self._steps.processes.accumulation


class EvaluationLoader(DataLoader[object]):
    """Iterates like any loader, in input order. PadkitTrainer takes just its dataset, and regroups the rows."""

    total_batch_size: int
