"""Groups the rows of a stream by length within a bounded buffer."""

import math
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, astuple, dataclass
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from hf_padkit.compat.datasets_internals import is_split_by_node
from hf_padkit.compat.pickling import PickledState, PickleFormat, pickled_as_part_of
from hf_padkit.compat.torch_internals import read_as_if_outside_a_worker
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.planning.budget import Budget, Ints, require_whole_number
from hf_padkit.planning.epochs import UnevenRanksError, plan_epoch, require_each_to_fit
from hf_padkit.rows.lengths import measure_rows, require_nonempty_rows
from hf_padkit.rows.tables import holds_columns, listed_rows
from hf_padkit.sampling.ranks import Ranks, limited_budget

_PICKLED = PickleFormat(
    version=1,
    plain=("_source", "_buffer_size", "_seed", "_column", "_sharded_by_worker", "_epoch", "_was_read"),
    records={"_budget": Budget, "_ranks": Ranks},
    caches=("_place", "_read_by_workers", "_epoch_was_chosen"),
)
_STATE_FORMAT = 1


@dataclass
class _Place:
    """How far one pass has come. All else follows from the source and the settings."""

    batches: int = 0
    lengths: int = 0
    """A checksum of the lengths of the rows read so far."""
    worker: str = ""
    finished: bool = False


@pickled_as_part_of("hf_padkit")
class LengthGroupedStream(IterableDataset[list[Any]]):
    """Yields batches, each a list of rows of like length, for `DataLoader(stream, batch_size=None, collate_fn=...)`.

    Every rank reads the whole stream and plans the same steps, which gives each the same number of batches without
    any communication. So `iterable` must yield the same rows in the same order in every process.

    Args:
        iterable: The rows, such as a `datasets.IterableDataset` or a generator.
        buffer_size: The most rows held at once, in each worker.
        column: A column of sequences or lengths, where the rows do not make it plain.
        sharded_by_worker: Whether `iterable` already gives each DataLoader worker other rows. By default, that is
            assumed of a `datasets.IterableDataset` alone.
        batch_size, max_batch_tokens, padding_free, pad_to_multiple_of: As for `LengthGroupedBatchSampler`.
        seed, num_replicas, rank: As for `LengthGroupedBatchSampler`.

    Raises:
        PadkitError: For an empty row, or a row over `max_batch_tokens`.

    Example:
        >>> rows = ({"input_ids": [7] * length} for length in (3, 90, 4, 80))
        >>> batches = LengthGroupedStream(rows, batch_size=2)
        >>> sorted(sorted(len(row["input_ids"]) for row in batch) for batch in batches)
        [[3, 4], [80, 90]]
    """

    _loaded: dict[str, Any] | None = None
    """The place where the next pass begins. Pickles hold it only while there is one."""
    _epoch_was_chosen = False
    """Whether `set_epoch` has been called since the last pass began."""

    def __init__(
        self,
        iterable: Iterable[object],
        *,
        batch_size: int | None = None,
        max_batch_tokens: int | None = None,
        buffer_size: int = 10_000,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        padding_free: bool = False,
        pad_to_multiple_of: int | None = None,
        column: str | None = None,
        sharded_by_worker: bool | None = None,
    ) -> None:
        require_whole_number("buffer_size", buffer_size, least=1)
        require_whole_number("seed", seed, least=0, most=math.inf)
        datasets = sys.modules.get("datasets")
        is_hub_stream = datasets is not None and isinstance(iterable, datasets.IterableDataset)
        if is_hub_stream and is_split_by_node(iterable):
            num_replicas, rank = 1, 0  # split_dataset_by_node has left only this rank's rows
        self._source = listed_rows(iterable) if holds_columns(iterable) else iterable
        self._budget = limited_budget(batch_size, max_batch_tokens, padding_free, pad_to_multiple_of)
        self._buffer_size, self._seed, self._column = buffer_size, seed, column
        self._sharded_by_worker = is_hub_stream if sharded_by_worker is None else sharded_by_worker
        self._ranks = Ranks.checked(num_replicas, rank)
        self._ranks.warn_if_nothing_shards(type(self).__name__)
        # Shared, so that set_epoch reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._was_read = False
        self._start_counting()

    def set_epoch(self, epoch: int) -> None:
        """Gives the next pass another order, and passes the epoch on to a source that takes one."""
        require_whole_number("epoch", epoch, least=0)
        if epoch != int(self._epoch):
            self._place = _Place()
            vars(self).pop("_loaded", None)
        self._epoch.fill_(epoch)
        self._epoch_was_chosen = True
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place in the epoch, as a few plain values. It holds no rows."""
        if self._read_by_workers and get_worker_info() is None:
            raise PadkitError(
                "DataLoader workers read copies of this stream, so it does not know how far they are. Take the "
                "state from torchdata's StatefulDataLoader, or use num_workers=0."
            )
        place = self._loaded or asdict(self._place)
        return {"format": _STATE_FORMAT, "settings": self._settings(), "epoch": int(self._epoch), **place}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass yield the rest of the saved epoch. It reads the source again from its start."""
        found = state_dict.get("format") if isinstance(state_dict, Mapping) else None
        if found != _STATE_FORMAT:
            raise PadkitError(
                f"This stream state has format {found!r}, and this version of padkit reads format {_STATE_FORMAT}. "
                "Pass what the stream's state_dict() returned, or upgrade padkit."
            )
        if missing := {"settings", "epoch", *asdict(_Place())} - state_dict.keys():
            raise PadkitError(f"This stream state lacks {sorted(missing)}. Pass all that state_dict() returned.")
        if state_dict["settings"] != self._settings():
            raise PadkitError(
                "Cannot resume from this state: the stream's settings have changed. Use the same batch_size, "
                "max_batch_tokens, padding_free, pad_to_multiple_of, buffer_size, seed and num_replicas."
            )
        # StatefulDataLoader loads its state only as a loop begins, which is after that loop's set_epoch.
        if not (state_dict["finished"] and int(self._epoch) > state_dict["epoch"]):
            self.set_epoch(state_dict["epoch"])
            self._loaded = {name: state_dict[name] for name in asdict(_Place())}

    def __getstate__(self) -> PickledState:
        # A spawned worker has no process group to ask for the number of ranks.
        return _PICKLED.state_of(self, _ranks=Ranks(self._ranks.count, self._ranks.rank))

    def __setstate__(self, state: PickledState) -> None:
        _PICKLED.restore(self, state)
        if not self._epoch.is_shared():
            self._epoch.share_memory_()
        self._start_counting()

    def __iter__(self) -> Iterator[list[Any]]:
        # A worker cannot know whether the others, and those of other ranks, have finished too.
        if self._place.finished and not self._epoch_was_chosen and get_worker_info() is None:
            self._move_to_the_next_epoch()
        self._epoch_was_chosen = False
        # Taken at once, since StatefulDataLoader throws the iterator of a finished epoch away unread.
        self._place = _Place(**vars(self).pop("_loaded", {}))
        return self._batches_from(self._place)

    def _move_to_the_next_epoch(self) -> None:
        epoch = int(self._epoch)
        if getattr(self._source, "epoch", epoch) == epoch:
            self.set_epoch(epoch + 1)
        else:  # the caller sets the source's epoch
            self._epoch.fill_(epoch + 1)

    def _start_counting(self) -> None:
        self._place, self._read_by_workers = _Place(), torch.zeros((), dtype=torch.bool).share_memory_()

    def _settings(self) -> str:
        settings = (*astuple(self._budget), self._buffer_size, self._seed, self._ranks.count, self._sharded_by_worker)
        return ",".join(str(int(value or 0)) for value in settings)

    def _batches_from(self, place: _Place) -> Iterator[list[Any]]:
        worker = get_worker_info()
        self._read_by_workers.fill_(worker is not None)
        now = _Place(worker="the main process" if worker is None else f"worker {worker.id} of {worker.num_workers}")
        if place.batches and place.worker != now.worker:
            raise PadkitError(
                f"Cannot resume from this state: it is that of {place.worker}, and {now.worker} reads the stream "
                "now. Use the same num_workers."
            )
        batches = self._batches(now)
        now.batches = sum(1 for _ in islice(batches, place.batches))
        if not place.finished and (now.batches, now.lengths) != (place.batches, place.lengths):
            raise PadkitError(
                "Cannot resume from this state: the source yields other rows than it did then. Give it the same "
                "rows in the same order, from their start."
            )
        for batch in batches:
            place.batches, place.lengths, place.worker = place.batches + 1, now.lengths, now.worker
            yield batch
        place.finished = True

    def _batches(self, place: _Place) -> Iterator[list[Any]]:
        self._ranks.warn_if_nothing_shards(type(self).__name__)
        if self._was_read and isinstance(self._source, Iterator):
            raise PadkitError(
                "This stream's source is an iterator, which an earlier pass has used up. For several epochs, pass "
                "an object that starts anew at each iter(), such as an IterableDataset."
            )
        self._was_read = True
        worker = get_worker_info()
        if worker is None or self._sharded_by_worker:
            steps = self._steps(iter(self._source), 0 if worker is None else worker.id, place)
        else:
            # Nothing tells whether the source would otherwise shard itself.
            steps = self._steps(read_as_if_outside_a_worker(self._source), 0, place)
            steps = islice(steps, worker.id, None, worker.num_workers)
        rank = self._ranks.rank
        for step in steps:
            yield from step if rank is None else step[rank : rank + 1]

    def _steps(self, source: Iterator[object], shard: int, place: _Place) -> Iterator[list[list[object]]]:
        num_ranks = self._ranks.count
        # Holding back a row for each rank leaves the last buffer enough to even them out.
        reserve = num_ranks if num_ranks > 1 else 0
        capacity = max(self._buffer_size, 2 * reserve)
        rows: list[object] = []
        rows_read = 0
        for number in count():
            held = len(rows)
            rows += islice(source, capacity - held)
            if not rows:
                return
            # Rows that were held back passed these checks before, so only new rows can be named.
            parts = measure_rows(rows, self._column, first_row=rows_read - held)
            require_nonempty_rows(parts, rows_read - held)
            require_each_to_fit(parts, self._budget, rows_read - held)
            place.lengths = zlib.crc32(parts.astype("<i8").tobytes(), place.lengths)
            rows_read += len(rows) - held
            is_last = len(rows) < capacity
            ready = len(rows) if is_last else self._whole_steps(len(rows) - reserve)
            batches = self._plan(parts[:ready], (self._seed, shard, number), is_last=is_last)
            for first in range(0, len(batches), num_ranks):
                yield [[rows[index] for index in batch] for batch in batches[first : first + num_ranks]]
            if is_last:
                return
            sent = {index for batch in batches for index in batch}
            rows = [row for index, row in enumerate(rows) if index not in sent]

    def _whole_steps(self, row_count: int) -> int:
        step = self._budget.max_rows * self._ranks.count
        return row_count // step * step or row_count

    def _plan(self, parts: Ints, seed: tuple[int, ...], *, is_last: bool) -> list[list[int]]:
        def plan(row_count: int, num_ranks: int) -> list[list[int]]:
            epoch = int(self._epoch)
            return list(plan_epoch(parts[:row_count], self._budget, seed=seed, epoch=epoch, num_ranks=num_ranks))

        num_ranks = self._ranks.count
        try:
            return plan(len(parts), num_ranks)
        except UnevenRanksError:
            even = len(parts) // num_ranks * num_ranks  # so many rows can always go one to a batch
            if not is_last:
                return plan(even, num_ranks)
            warnings.warn(
                f"The stream's last rows cannot give each of {num_ranks} ranks the same number of batches, so some "
                "ranks get one fewer. Allow larger batches, or train inside DistributedDataParallel.join().",
                PadkitWarning,
                stacklevel=2,
            )
            return plan(even, num_ranks) + [[index] for index in range(even, len(parts))]
