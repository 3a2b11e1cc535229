"""What samplers and streams share: the limits on a batch, and the ranks that they yield batches for."""

import warnings
from dataclasses import dataclass

import torch.distributed

from hf_padkit.compat.accelerate_internals import shared_states
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.planning.budget import Budget, require_whole_number


@dataclass
class Ranks:
    num_replicas: int | None
    rank: int | None
    """`None` for every rank's batches in turn."""
    warned: bool = False
    sharded_over: int = 1

    @classmethod
    def checked(cls, num_replicas: int | None, rank: int | None) -> "Ranks":
        """Unpickling skips this, since it may come before the process group."""
        ranks = cls(num_replicas, rank)
        if num_replicas is not None:
            require_whole_number("num_replicas", num_replicas, least=1)
        if rank is not None:
            require_whole_number("rank", rank, least=0)
            if rank >= ranks.count:
                raise PadkitError(
                    f"rank={rank} does not exist among {ranks.count} ranks. Pass num_replicas, or start the "
                    "process group first."
                )
        return ranks

    @property
    def count(self) -> int:
        """Looked up at each use, since the process group may start after the sampler is built."""
        return int(self.num_replicas or _world_size())

    @property
    def stride(self) -> int:
        """How many batches all processes get for each that this one gets."""
        return self.sharded_over if self.rank is None else self.count

    def warn_if_nothing_shards(self, owner: str) -> None:
        if self.rank is None and self.count > 1 and _world_size() > 1 and not (self.warned or any(shared_states())):
            self.warned = True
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
        self.sharded_over = num_processes


def limited_budget(batch_size: int | None, max_tokens: int | None, padding_free: bool, multiple: int | None) -> Budget:
    if batch_size is None and max_tokens is None:
        raise PadkitError("Pass batch_size, max_batch_tokens or both, to say how large a batch may be.")
    return Budget(batch_size, max_tokens, padding_free, multiple)


def _world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1
