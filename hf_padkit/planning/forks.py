"""Cuts sequences that begin alike at the places where they fork, and bounds the batches that hold them padded."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from hf_padkit.planning.budget import Ints

# Beyond this, what mixes tokens would spend most of its time on padding.
_MOST_PADDED_PER_REAL = 2


@dataclass
class Fork:
    """A run of neighbouring sequences that have their tokens up to `end` in common."""

    first: int
    end: int
    forks: list["Fork"] = field(default_factory=list)
    leaves: list[int] = field(default_factory=list)
    """These sequences go on from `end` by themselves."""


def forks_of(lengths: Ints, shared: Ints, least_saving: int) -> Fork:
    """`shared` is what each sequence has in common with the one before. A fork must save `least_saving` tokens."""
    root = Fork(0, 0)
    waiting = [(root, 0, len(lengths), 0)]  # deep trees would overflow the call stack
    while waiting:
        parent, first, stop, depth = waiting.pop()
        cuts = [first, *(first + 1 + np.flatnonzero(shared[first + 1 : stop] <= depth)).tolist(), stop]
        for start, end in pairwise(cuts):
            if end - start == 1:
                parent.leaves += [start] * int(lengths[start] > parent.end)
                continue
            common, owner = int(shared[start + 1 : end].min()), parent
            if (common - parent.end) * (end - start - 1) >= least_saving:
                parent.forks.append(owner := Fork(start, common))
            waiting.append((owner, start, end, common))
    return root


def split_to_fit_padded(group: Ints, shared: Ints, lengths: Ints, most_positions: int) -> list[Ints]:
    """Cuts a group in alphabetical order until each part, padded, fits and is not mostly padding.

    `shared` and `lengths` have an entry for each member. What a cut goes through is computed twice.
    """
    padded = len(group) * int(lengths.max(0).sum())
    is_mostly_padding = padded > _MOST_PADDED_PER_REAL * lengths.sum() and padded > most_positions // 8
    if len(group) == 1 or (padded <= most_positions and not is_mostly_padding):
        return [group]
    candidates = np.arange(max(1, len(group) // 4), len(group) - len(group) // 4)
    cut = int(candidates[np.lexsort((abs(2 * candidates - len(group)), shared[candidates]))[0]])
    parts = (slice(cut), slice(cut, None))
    return [
        one for part in parts for one in split_to_fit_padded(group[part], shared[part], lengths[part], most_positions)
    ]
