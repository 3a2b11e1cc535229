"""Builds the training loader: the order in which rows are visited, as Trainer's arguments ask for it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import gather_object
from torch.utils.data import RandomSampler
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from hf_padkit.compat.datasets_internals import is_split_by_node
from hf_padkit.compat.trainer_internals import PRIVATE_HOOKS, stock_sampler_of, train_batch_size_of
from hf_padkit.engine.planner import Planner
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.fields import Row
from hf_padkit.rows.lengths import part_lengths
from hf_padkit.sampling.sampler import LengthGroupedBatchSampler
from hf_padkit.training.loading.loaders import (
    IndexedLoader,
    StreamedSteps,
    StreamLoader,
    TrainingLoader,
    fetch,
    is_stream,
    only_batch,
    unchanged,
    worker_options,
)
from hf_padkit.training.loading.schedule import ProcessGroup, Schedule, batched, is_one_ranks
from hf_padkit.training.overrides import overrides_of
from hf_padkit.training.run_plan import Setup

_ROWS_ENCODED_AT_ONCE, _ROWS_WITH_IMAGES_AT_ONCE = 1000, 32
_MARK = "PadkitLengthGrouping"
_MakeLoader = Callable[[bool, Row], TrainingLoader]


def training_loader(trainer: Trainer, setup: Setup) -> TrainingLoader:
    """A loader of ordinary batches, whose `steps` makes the one for Trainer's loop."""
    args = trainer.args
    processes = ProcessGroup(args.process_index, args.world_size, args.gradient_accumulation_steps)
    batch_size = train_batch_size_of(trainer) // (processes.size if trainer.accelerator.split_batches else 1)
    make = (_stream_loaders if is_stream(setup.rows) else _indexed_loaders)(trainer, setup, processes, batch_size)

    def loader(of_steps: bool) -> TrainingLoader:
        made = make(
            of_steps, {"pin_memory": args.dataloader_pin_memory, "collate_fn": unchanged if of_steps else only_batch}
        )
        rows = batch_size if trainer.batch_sampler is None else getattr(trainer.batch_sampler, "batch_size", None)
        made.total_batch_size = rows and rows * processes.size
        return made

    batches = loader(False)
    batches.steps, batches.device = partial(loader, True), args.device
    return batches


def groups_by_length(trainer: Trainer) -> bool:
    """Whether padkit's sampler stands in for the stock one."""
    own_order = trainer.batch_sampler is not None or overrides_of(trainer, PRIVATE_HOOKS.train_sampler)
    return trainer.args.train_sampling_strategy == "group_by_length" and not own_order


class OrderMark(TrainerCallback):  # type: ignore[misc]
    """Notes in the state that padkit's sampler ordered the rows, since no other's epoch can be finished by it."""

    steps_per_epoch: int | None = None
    """None where the order is the stock one."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if not self.steps_per_epoch or not state.global_step % self.steps_per_epoch or args.ignore_data_skip:
            return
        marked = state.stateful_callbacks.get(_MARK, {}).get("step") == state.global_step
        # Release 0.1.0 left no mark, but its logs tell.
        logs = [entry for entry in state.log_history if "loss" in entry]
        if not (marked or (logs and "padding_fraction" in logs[-1])):
            raise PadkitError(
                f"The checkpoint at step {state.global_step} lies within an epoch that the stock Trainer seems to "
                "have begun. Its group_by_length orders the rows differently, so some would repeat and others be "
                "lost. Finish the epoch with the stock Trainer, or pass ignore_data_skip=True to begin it anew."
            )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if self.steps_per_epoch:
            state.stateful_callbacks[_MARK] = {"step": state.global_step}


def _workers(args: TrainingArguments, *, may_overtake: bool) -> Row:
    in_order = getattr(args, "dataloader_in_order", True) or not may_overtake
    return worker_options(args) | ({} if in_order else {"in_order": False})


def _indexed_loaders(trainer: Trainer, setup: Setup, processes: ProcessGroup, batch_size: int) -> _MakeLoader:
    args, regroups, lengths = trainer.args, setup.planner.regroups, None
    seed = torch.initial_seed() if args.data_seed is None else args.data_seed
    seed = gather_object([seed])[0] if processes.size > 1 else seed
    source, source_batch_size = trainer.batch_sampler, None
    if source is not None:
        regroups = False
    elif groups_by_length(trainer):
        lengths = _lengths(trainer, setup)
        source = _EvenSlots(
            LengthGroupedBatchSampler(
                lengths, batch_size=batch_size * processes.size, seed=seed, num_replicas=1, rank=0
            )
        )
        source_batch_size = batch_size
    else:
        source = stock_sampler_of(trainer, setup.rows)
        source_batch_size = None if type(source).__name__ == "BatchRebalanceSampler" else batch_size
        source = range(len(setup.rows)) if source is None else source
        if type(source) is RandomSampler:  # as accelerate would replace it
            options = {"replacement": source.replacement, "num_samples": source.num_samples, "data_seed": seed}
            source = SeedableRandomSampler(data_source=source.data_source, generator=source.generator, **options)
    if is_one_ranks(source):
        processes = ProcessGroup(0, 1, processes.accumulation)
    if regroups and processes.size > 1 and lengths is None:
        lengths = _lengths(trainer, setup)
    schedule = Schedule(
        source=source,
        batch_size=source_batch_size,
        processes=processes,
        drop_last=args.dataloader_drop_last and trainer.batch_sampler is None,
        seed=seed,
        regroups=regroups,
        lengths=lengths if regroups and processes.size > 1 else None,
        steps_done=lambda: int(trainer.state.global_step),
    )
    if not len(schedule):
        raise PadkitError(f"train_dataset has {len(setup.rows)} rows, which fill no step. Add rows, or keep the last.")
    if args.world_size > 1 and len(set(counts := gather_object([len(schedule)]))) > 1:
        raise PadkitError(
            f"The processes' samplers yield {counts} batches, so some would wait for ever. Pass a sampler that "
            "yields every rank's batches, such as LengthGroupedBatchSampler."
        )

    def make(of_steps: bool, options: Row) -> TrainingLoader:
        options |= _workers(args, may_overtake=True) | {"persistent_workers": args.dataloader_persistent_workers}
        if of_steps:
            return IndexedLoader(setup.rows, setup.planner, schedule, **options)
        batches = replace(schedule, processes=replace(processes, accumulation=1), regroups=False, lengths=None)
        batches.steps_done = lambda: (
            trainer.state.global_step // -(-len(schedule) // processes.accumulation) * len(schedule)
        )
        return IndexedLoader(setup.rows, setup.planner.keeping_batches(), batches, **options)

    return make


def _stream_loaders(trainer: Trainer, setup: Setup, processes: ProcessGroup, batch_size: int) -> _MakeLoader:
    if trainer.batch_sampler is not None:
        raise PadkitError("A batch_sampler needs rows that can be indexed. For a stream, use LengthGroupedStream.")
    if trainer.args.train_sampling_strategy in ("group_by_length", "batch_rebalance"):
        message = "train_sampling_strategy does not apply to a stream. To group one, wrap it in LengthGroupedStream."
        warnings.warn(message, PadkitWarning, stacklevel=2)
    if processes.size > 1 and (is_split_by_node(setup.rows) or is_one_ranks(setup.rows)):
        raise PadkitError(
            "train_dataset is already split between the processes, and PadkitTrainer would split it again. Pass the "
            "whole stream, without split_dataset_by_node or rank=."
        )

    def make(of_steps: bool, options: Row) -> TrainingLoader:
        steps = StreamedSteps(
            setup.rows,
            setup.planner_for if of_steps else lambda *_: (setup.source or setup.planner).keeping_batches(),
            processes if of_steps else replace(processes, accumulation=1),
            batch_size,
            trainer.args.dataloader_drop_last,
            _workers(trainer.args, may_overtake=processes.size == 1),  # several processes must see one order
        )
        return StreamLoader(steps, **options)

    return make


class _EvenSlots:
    """The rows of a length-grouped sampler in order, with short batches last so that no group straddles two."""

    def __init__(self, sampler: LengthGroupedBatchSampler) -> None:
        self._batches = sampler
        self.set_epoch = sampler.set_epoch

    def __iter__(self) -> Iterator[int]:
        return (row for batch in sorted(self._batches, key=len, reverse=True) for row in batch)


def _lengths(trainer: Trainer, setup: Setup) -> Ints:
    rows, column = setup.rows, trainer.args.length_column_name
    planner = setup.planner
    if column in (getattr(rows, "column_names", None) or ()):
        return part_lengths(rows, column)
    first = fetch(rows, [0])[0]
    if not isinstance(planner, Planner) or not isinstance(first, Mapping) or setup.rules.input_name in first:
        return part_lengths(rows)
    chunks = batched(range(len(rows)), _ROWS_WITH_IMAGES_AT_ONCE if setup.sees_images else _ROWS_ENCODED_AT_ONCE)
    return np.concatenate([planner.lengths(fetch(rows, ids), ids) for ids in chunks])
