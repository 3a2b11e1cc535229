"""A batch sampler that groups rows of like length, and its place in an epoch."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from hf_padkit.compat.accelerate_internals import teach_accelerate
from hf_padkit.compat.pickling import PickledState, PickleFormat, pickled_as_part_of
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.planning.batches import Batches
from hf_padkit.planning.budget import Budget, Ints, require_whole_number
from hf_padkit.planning.epochs import UnevenRanksError, plan_epoch
from hf_padkit.rows.lengths import checked_lengths
from hf_padkit.sampling.draws import SamplerDraws
from hf_padkit.sampling.ranks import Ranks, limited_budget

_FORMAT = 1
_CHANGES = {
    "lengths": "the rows or their lengths have changed. Use the same data in the same order",
    "settings": "the sampler's settings have changed. Use the same batch_size, max_batch_tokens, padding_free, "
    "pad_to_multiple_of, shuffle, seed, drop_last and sampler",
    "draws": "sampler= draws other rows than it did then. Seed it as it was seeded",
}

Stretches = tuple[tuple[int, int], ...]


@dataclass
class EpochProgress:
    epoch: int = 0
    num_ranks: int = 1
    batches: int = 0
    """Batches done under this number of ranks, counted over all of them."""
    earlier: Stretches = ()
    """`(num_ranks, batches)` for each earlier stretch of this epoch. The rows that it left were planned anew."""
    began_at: int = 0
    """What `batches` was when the running pass began."""

    def continued_on(self, num_ranks: int, *, whole_steps: bool) -> "EpochProgress":
        if num_ranks == self.num_ranks and not (whole_steps and self.batches % num_ranks):
            return EpochProgress(self.epoch, num_ranks, self.batches, self.earlier, self.batches)
        finished = ((self.num_ranks, self.batches),) if self.batches else ()
        return EpochProgress(self.epoch, num_ranks, 0, self.earlier + finished)

    def to_state(self, fingerprint: Mapping[str, str]) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "fingerprint": dict(fingerprint),
            "epoch": self.epoch,
            "num_replicas": self.num_ranks,
            "batches": self.batches,
            "earlier": [list(stretch) for stretch in self.earlier],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "EpochProgress":
        found = state.get("format") if isinstance(state, Mapping) else None
        if found != _FORMAT:
            raise PadkitError(
                f"This sampler state has format {found!r}, and this version of padkit reads format {_FORMAT}. "
                "Pass what the sampler's state_dict() returned, or upgrade padkit."
            )
        if missing := cls().to_state({}).keys() - state.keys():
            raise PadkitError(f"This sampler state lacks {sorted(missing)}. Pass all that state_dict() returned.")
        earlier = tuple((num_ranks, batches) for num_ranks, batches in state["earlier"])
        return cls(state["epoch"], state["num_replicas"], state["batches"], earlier, state["batches"])


_PICKLED = PickleFormat(
    version=1,
    plain=("_parts", "_shuffle", "_seed", "_drop_last", "_drawn", "_resuming", "_epoch_is_unstarted"),
    records={"_budget": Budget, "_ranks": Ranks, "_progress": EpochProgress, "_draws": SamplerDraws},
    caches=("_planned", "_batch_counts", "_fixed_fingerprint"),
)


@pickled_as_part_of("hf_padkit")
class LengthGroupedBatchSampler(Sampler[list[int]]):
    """Yields batches of row numbers with little padding, for `DataLoader(batch_sampler=...)`.

    Each row comes once an epoch over all ranks, each rank gets the same number of batches in every epoch, and the
    order depends on `seed` and the epoch alone. The next epoch follows a finished one, unless `set_epoch` chooses.

    Args:
        data_or_lengths: Whatever `sequence_lengths` reads, or the lengths themselves.
        batch_size: The most rows in a batch.
        max_batch_tokens: The most positions in a batch, padding included. Give either limit, or both.
        padding_free: Count a batch as the sum of its lengths, and fill batches evenly.
        pad_to_multiple_of: What the collator rounds widths up to.
        shuffle: With False, the order is fixed and runs from long rows to short ones.
        seed: With the epoch, it decides the order.
        drop_last: Leave out a few rows of each epoch rather than yield short batches or fail to even out the ranks.
        sampler: Draws the rows to group, in place of every row once. Goes with `batch_size`.
        num_replicas: The number of ranks; by default that of the running process group.
        rank: Yield this rank's batches only. Without it, every rank's come in turn, as accelerate expects.

    Raises:
        PadkitError: For an empty row, a row over `max_batch_tokens`, or ranks that no split of the batches evens out.

    Example:
        >>> list(LengthGroupedBatchSampler([3, 90, 4, 80], batch_size=2, shuffle=False))
        [[1, 3], [2, 0]]
    """

    def __init__(
        self,
        data_or_lengths: object,
        *,
        batch_size: int | None = None,
        max_batch_tokens: int | None = None,
        padding_free: bool = False,
        pad_to_multiple_of: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if sampler is not None and max_batch_tokens is not None:
            raise PadkitError(
                "sampler= goes with batch_size alone: under max_batch_tokens the number of batches would change "
                "with each epoch's draw. Leave out one of the two."
            )
        require_whole_number("seed", seed, least=0, most=np.inf)
        self._budget = limited_budget(batch_size, max_batch_tokens, padding_free, pad_to_multiple_of)
        self._shuffle, self._seed, self._drop_last = shuffle, int(seed), drop_last
        self._ranks = Ranks.checked(num_replicas, rank)
        self._parts = checked_lengths(data_or_lengths)
        rows, num_ranks = len(self._parts), self._ranks.count
        self._draws = None if sampler is None else SamplerDraws.of(sampler, rows, self._seed, num_ranks)
        self._drawn: tuple[int, Ints] | None = None
        self._progress = EpochProgress()
        self._resuming = self._epoch_is_unstarted = False
        self._forget_plans()
        _introduce_to_accelerate()
        self._ranks.warn_if_nothing_shards(type(self).__name__)
        if not len(self):  # which plans an epoch, so that what cannot be met is raised here
            warnings.warn(
                "drop_last=True leaves no batch, as the rows do not fill one step. Pass drop_last=False.",
                PadkitWarning,
                stacklevel=2,
            )

    def __len__(self) -> int:
        count = self._ranks.count
        if count not in self._batch_counts:
            if self._draws is None:
                plan = self._plan(self._progress.epoch, count, ())
            else:  # only the number of draws matters, and asking for the length should not draw
                plan = self._plan_rows(np.zeros(self._draws.count, dtype=np.int64), 0, count)
            self._batch_counts[count] = len(plan)
        return self._batch_counts[count] // (1 if self._ranks.rank is None else count)

    def __iter__(self) -> Iterator[list[int]]:
        self._ranks.warn_if_nothing_shards(type(self).__name__)
        if not self._resuming:
            moves_on = self._progress.batches and not self._epoch_is_unstarted and self._is_done(self._progress)
            self._progress = EpochProgress(self._progress.epoch + bool(moves_on))
        return _BatchIterator(self._batches(), self._end_resuming)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch to yield. Setting the epoch of a loaded state keeps the place within it."""
        require_whole_number("epoch", epoch, least=0)
        if epoch == self._progress.epoch:
            self._epoch_is_unstarted = True
            return
        if self._resuming and (epoch < self._progress.epoch or not self._is_done(self._progress)):
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which is in epoch {self._progress.epoch}. To resume, "
                f"call set_epoch({self._progress.epoch}); after accelerator.prepare, call it on the data loader.",
                PadkitWarning,
                stacklevel=2,
            )
        self._progress, self._resuming, self._epoch_is_unstarted = EpochProgress(int(epoch)), False, True

    def state_dict(self, batches_done: int | None = None) -> dict[str, Any]:
        """The place in the epoch, as a few plain values.

        A loader with workers, or one prepared by accelerate, takes batches ahead of the training loop. There, pass
        as `batches_done` how many batches this process has trained on since its loop over the loader began.
        """
        progress = self._progress
        if batches_done is not None:
            require_whole_number("batches_done", batches_done, least=0)
            done = progress.began_at + batches_done * self._ranks.stride
            if done > progress.batches:
                handed_out = (progress.batches - progress.began_at) // self._ranks.stride
                raise PadkitError(
                    f"batches_done={batches_done}, but this pass has yielded {handed_out} batches. Count from the "
                    "start of the current loop over the loader."
                )
            progress = replace(progress, batches=done)
        return progress.to_state(self._fingerprint(progress.epoch))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass yield the rest of the saved epoch, also on another number of ranks."""
        progress = EpochProgress.from_state(state_dict)
        _require_same_fingerprint(state_dict, self._fixed_fingerprint)
        _require_same_fingerprint(state_dict, self._fingerprint(progress.epoch))
        # StatefulDataLoader loads its state only as a loop begins, which is after that loop's set_epoch.
        if self._epoch_is_unstarted and self._progress.epoch > progress.epoch and self._is_done(progress):
            return
        self._progress, self._resuming = progress, True

    @property
    def sampler(self) -> SimpleNamespace:
        """Where accelerate looks for `set_epoch` once it has wrapped a batch sampler."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def batch_size(self) -> int | None:
        """`None` tells accelerate that batches vary in size; given a number, it drops the short ones."""
        return None

    def _shard_over(self, num_processes: int) -> None:
        self._ranks.leave_sharding_to_accelerate(num_processes)

    def _most_rows(self) -> int | None:
        return self._budget.batch_size

    def __getstate__(self) -> PickledState:
        return _PICKLED.state_of(self)

    def __setstate__(self, state: PickledState) -> None:
        _PICKLED.restore(self, state)
        self._forget_plans()
        _introduce_to_accelerate()

    def _forget_plans(self) -> None:
        self._planned: tuple[tuple[int, int, Stretches], Batches] | None = None
        self._batch_counts: dict[int, int] = {}

    def _batches(self) -> Iterator[list[int]]:
        # A loader may ask for iterators that it never uses, so a loaded state is spent only by the first batch.
        count, rank = self._ranks.count, self._ranks.rank
        start = self._progress if self._resuming else EpochProgress(self._progress.epoch)
        start = start.continued_on(count, whole_steps=self._ranks.stride > 1)
        try:
            plan = self._plan(start.epoch, count, start.earlier)
        except UnevenRanksError as error:
            if not start.earlier:
                raise
            raise PadkitError(
                f"The rest of epoch {start.epoch} cannot give each of {count} ranks the same number of batches. "
                f"Finish it on {start.earlier[-1][0]} ranks, or go on with set_epoch({start.epoch + 1})."
            ) from error
        self._progress, self._resuming, self._epoch_is_unstarted = start, False, False
        stride = 1 if rank is None else count
        for batch in plan.take(slice(start.batches + (rank or 0), None, stride)):
            start.batches += stride
            yield batch

    def _plan(self, epoch: int, num_ranks: int, earlier: Stretches) -> Batches:
        key = epoch, num_ranks, earlier
        if self._planned is None or self._planned[0] != key:
            self._planned = None  # frees the last plan before the next is built
            rows = self._rows_drawn(epoch)
            for ranks_then, batches_done in earlier:
                rows = self._plan_rows(rows, epoch, ranks_then).take(slice(batches_done, None)).indices
            self._planned = key, self._plan_rows(rows, epoch, num_ranks)
        return self._planned[1]

    def _plan_rows(self, rows: Ints | None, epoch: int, num_ranks: int) -> Batches:
        plan = plan_epoch(
            self._parts if rows is None else self._parts[rows],
            self._budget,
            seed=self._seed,
            epoch=epoch,
            num_ranks=num_ranks,
            shuffle=self._shuffle,
            drop_last=self._drop_last,
        )
        return plan if rows is None else plan.renumbered(rows)

    def _rows_drawn(self, epoch: int) -> Ints | None:
        if self._draws is None:
            return None
        if self._drawn is None or self._drawn[0] != epoch:
            self._drawn = epoch, self._draws.of_epoch(epoch)
        return self._drawn[1]

    def _is_done(self, progress: EpochProgress) -> bool:
        return progress.batches >= len(self._plan(progress.epoch, progress.num_ranks, progress.earlier))

    def _end_resuming(self) -> None:
        self._resuming = False

    @cached_property
    def _fixed_fingerprint(self) -> dict[str, str]:
        settings = (*astuple(self._budget), self._shuffle, self._seed, self._drop_last, self._draws is not None)
        return {"lengths": _digest(self._parts), "settings": ",".join(str(int(value or 0)) for value in settings)}

    def _fingerprint(self, epoch: int) -> dict[str, str]:
        rows = self._rows_drawn(epoch)
        return self._fixed_fingerprint | ({} if rows is None else {"draws": _digest(rows)})


class _BatchIterator(Iterator[list[int]]):
    """One pass over a sampler's batches. The sampler holds the state; this only tells it of a restore.

    When StatefulDataLoader restores a finished epoch, it throws the restored iterator away unread and asks for
    another, which must then be a whole epoch and not the empty rest of the last.
    """

    def __init__(self, batches: Iterator[list[int]], on_restore_exhausted: Callable[[], None]) -> None:
        self._batches, self._on_restore_exhausted = batches, on_restore_exhausted
        self._exhausted = False

    def __next__(self) -> list[int]:
        try:
            return next(self._batches)
        except StopIteration:
            self._exhausted = True
            raise

    def state_dict(self) -> dict[str, bool]:
        return {"exhausted": self._exhausted}

    def load_state_dict(self, state_dict: Mapping[str, bool]) -> None:
        if state_dict["exhausted"]:
            self._on_restore_exhausted()


def _require_same_fingerprint(state: Mapping[str, Any], fingerprint: Mapping[str, str]) -> None:
    for name, value in fingerprint.items():
        if state["fingerprint"].get(name) != value:
            raise PadkitError(f"Cannot resume from this state: {_CHANGES[name]}, or start anew without the state.")


def _digest(numbers: Ints) -> str:
    return hashlib.sha256(np.ascontiguousarray(numbers, dtype="<i8").data).hexdigest()[:16]


def _introduce_to_accelerate() -> None:
    kind = LengthGroupedBatchSampler
    teach_accelerate(kind, kind._shard_over, kind._most_rows)
