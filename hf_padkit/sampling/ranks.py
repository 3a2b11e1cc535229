"""Which ranks a sampler or a stream yields batches for."""

import sys
import warnings
from dataclasses import dataclass

import torch.distributed

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.planning.budget import require_whole_number


@dataclass
class Ranks:
    num_replicas: int | None
    rank: int | None
    """`None` for every rank's batches in turn."""
    _warned: bool = False
    _sharded_over: int = 1

    def __post_init__(self) -> None:
        if self.num_replicas is not None:
            require_whole_number("num_replicas", self.num_replicas, least=1)
        if self.rank is not None:
            require_whole_number("rank", self.rank, least=0)
            if self.rank >= self.count:
                raise PadkitError(
                    f"rank={self.rank} does not exist among {self.count} ranks. Pass num_replicas, or start the "
                    "process group first."
                )

    @property
    def count(self) -> int:
        """Looked up at each use, since the process group may start after the sampler is built."""
        return int(self.num_replicas or _world_size())

    @property
    def stride(self) -> int:
        """How many batches all processes get for each that this one gets."""
        return self._sharded_over if self.rank is None else self.count

    def warn_if_nothing_shards(self, owner: str) -> None:
        if self.rank is None and self.count > 1 and _world_size() > 1 and not (self._warned or _accelerate_runs()):
            self._warned = True
            warnings.warn(
                f"A process group is running without accelerate, and {owner} has no rank, so every process gets "
                "every batch. Pass rank=torch.distributed.get_rank().",
                PadkitWarning,
                stacklevel=3,
            )

    def leave_sharding_to_accelerate(self, num_processes: int) -> None:
        if self.num_replicas is not None and self.num_replicas % num_processes:
            raise PadkitError(
                f"The sampler has num_replicas={self.num_replicas}, but accelerate deals its batches to "
                f"{num_processes} processes, so some would repeat. Leave out num_replicas."
            )
        self.num_replicas, self.rank = self.num_replicas or num_processes, None
        self._sharded_over = num_processes


def processes_sharded_over(reader: object) -> int | None:
    """The process count of accelerate's sharding wrapper, or `None` if `reader` is something else."""
    loaders = sys.modules.get("accelerate.data_loader")
    return getattr(reader, "num_processes", None) if loaders and isinstance(reader, loaders.BatchSamplerShard) else None


def _world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1


def _accelerate_runs() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.PartialState._shared_state)
