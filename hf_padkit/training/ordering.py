"""Builds the training loader: the order in which rows are visited, as Trainer's arguments ask for it."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, RandomSampler
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from hf_padkit.compat.datasets_internals import is_split_by_node
from hf_padkit.compat.trainer_internals import stock_sampler_of, train_batch_size_of
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.passes.planner import Planner
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.lengths import part_lengths
from hf_padkit.sampling.sampler import LengthGroupedBatchSampler
from hf_padkit.training.loaders import IndexedLoader, StreamLoader, fetch, is_stream
from hf_padkit.training.schedule import Schedule, Team, batched, is_one_ranks
from hf_padkit.training.setup import Setup

_ROWS_ENCODED_AT_ONCE = 1000


def training_loader(trainer: Trainer, setup: Setup) -> DataLoader[object]:
    args = trainer.args
    team = Team(args.process_index, args.world_size, args.gradient_accumulation_steps)
    batch_size = train_batch_size_of(trainer) // (team.size if trainer.accelerator.split_batches else 1)
    workers = {
        "num_workers": args.dataloader_num_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        "worker_init_fn": partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
        # Its own, so that starting an epoch draws nothing from the generator that dropout uses.
        "generator": torch.Generator().manual_seed(args.seed + args.process_index),
    }
    if is_stream(setup.rows):
        return _stream_loader(trainer, setup, team, batch_size, workers)

    regroups, lengths = isinstance(setup.planner, Planner), None
    seed = torch.initial_seed() if args.data_seed is None else args.data_seed
    seed = gather_object([seed])[0] if team.size > 1 else seed
    source, source_batch_size = trainer.batch_sampler, None
    if source is not None:
        regroups = False
    elif args.train_sampling_strategy == "group_by_length":
        lengths = _lengths(trainer, setup)
        source = _EvenSlots(
            LengthGroupedBatchSampler(lengths, batch_size=batch_size * team.size, seed=seed, num_replicas=1, rank=0)
        )
        source_batch_size = batch_size
    else:
        source = stock_sampler_of(trainer, setup.rows)
        source_batch_size = None if args.train_sampling_strategy == "batch_rebalance" else batch_size
        if type(source) is RandomSampler:  # as accelerate would replace it
            options = {"replacement": source.replacement, "num_samples": source.num_samples, "data_seed": seed}
            source = SeedableRandomSampler(data_source=source.data_source, generator=source.generator, **options)
    if is_one_ranks(source):
        team = Team(0, 1, team.accumulation)
    if regroups and team.size > 1 and lengths is None:
        lengths = _lengths(trainer, setup)
    schedule = Schedule(
        source=source,
        batch_size=source_batch_size,
        team=team,
        drop_last=args.dataloader_drop_last and trainer.batch_sampler is None,
        seed=seed,
        regroups=regroups,
        lengths=lengths if regroups and team.size > 1 else None,
        steps_done=lambda: int(trainer.state.global_step),
    )
    if not len(schedule):
        raise PadkitError(f"train_dataset has {len(setup.rows)} rows, which fill no step. Add rows, or keep the last.")
    if args.world_size > 1 and len(set(counts := gather_object([len(schedule)]))) > 1:
        raise PadkitError(
            f"The processes' samplers yield {counts} batches, so some would wait for ever. Pass a sampler that "
            "yields every rank's batches, such as LengthGroupedBatchSampler."
        )
    persistent = args.dataloader_persistent_workers
    return IndexedLoader(setup.rows, setup.planner, schedule, persistent_workers=persistent, **workers)


def _stream_loader(
    trainer: Trainer, setup: Setup, team: Team, batch_size: int, workers: Mapping[str, object]
) -> StreamLoader:
    if trainer.batch_sampler is not None:
        raise PadkitError("A batch_sampler needs rows that can be indexed. For a stream, use LengthGroupedStream.")
    if trainer.args.train_sampling_strategy in ("group_by_length", "batch_rebalance"):
        message = "train_sampling_strategy does not apply to a stream. To group one, wrap it in LengthGroupedStream."
        warnings.warn(message, PadkitWarning, stacklevel=2)
    if team.size > 1 and (is_split_by_node(setup.rows) or is_one_ranks(setup.rows)):
        raise PadkitError(
            "train_dataset is already split between the processes, and PadkitTrainer would split it again. Pass the "
            "whole stream, without split_dataset_by_node or rank=."
        )
    return StreamLoader(setup.rows, setup.planner, team, batch_size, trainer.args.dataloader_drop_last, **workers)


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
    chunks = batched(range(len(rows)), _ROWS_ENCODED_AT_ONCE)
    return np.concatenate([planner.lengths(fetch(rows, ids), ids) for ids in chunks])
