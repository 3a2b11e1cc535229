"""How far a sampler is through an epoch, and the stored form of that."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints

_FORMAT = 1
_CHANGES = {
    "lengths": "the rows or their lengths have changed. Use the same data in the same order",
    "settings": "the sampler's settings have changed. Use the same batch_size, max_batch_tokens, padding_free, "
    "pad_to_multiple_of, shuffle, seed, drop_last and sampler",
    "draws": "sampler= draws other rows than it did then. Seed it as it was seeded",
}

Stretches = tuple[tuple[int, int], ...]


@dataclass
class Progress:
    epoch: int = 0
    num_ranks: int = 1
    batches: int = 0
    """Batches done under this number of ranks, counted over all of them."""
    earlier: Stretches = ()
    """`(num_ranks, batches)` for each earlier stretch of this epoch. The rows that it left were planned anew."""
    began_at: int = 0
    """What `batches` was when the running pass began."""

    def continued_on(self, num_ranks: int, *, whole_steps: bool) -> "Progress":
        if num_ranks == self.num_ranks and not (whole_steps and self.batches % num_ranks):
            return Progress(self.epoch, num_ranks, self.batches, self.earlier, self.batches)
        finished = ((self.num_ranks, self.batches),) if self.batches else ()
        return Progress(self.epoch, num_ranks, 0, self.earlier + finished)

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
    def from_state(cls, state: Mapping[str, Any]) -> "Progress":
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


class Pass(Iterator[list[int]]):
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


def require_same_fingerprint(state: Mapping[str, Any], fingerprint: Mapping[str, str]) -> None:
    for name, value in fingerprint.items():
        if state["fingerprint"].get(name) != value:
            raise PadkitError(f"Cannot resume from this state: {_CHANGES[name]}, or start anew without the state.")


def digest(numbers: Ints) -> str:
    return hashlib.sha256(np.ascontiguousarray(numbers, dtype="<i8").data).hexdigest()[:16]
