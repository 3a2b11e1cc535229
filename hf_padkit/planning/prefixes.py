"""Finds the beginnings that examples share, and puts examples that share into one pass."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hf_padkit.planning.budget import Ints

KEYS_PER_POSITION = 4
"""The most keys that a backward pass keeps for a tree's branches, for each position of the budget."""


def alphabetical_order(sequences: Sequence[Ints], classes: Ints | None = None) -> Ints:
    """In this order, each sequence shares at least as much with the one before it as with any earlier one."""
    keys = [(0 if classes is None else classes[at], ids.tobytes()) for at, ids in enumerate(sequences)]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.int64)


def shared_lengths(sequences: Sequence[Ints]) -> Ints:
    """How many first tokens each sequence has in common with the one before it."""
    shared = np.zeros(len(sequences), dtype=np.int64)
    for at, (before, own) in enumerate(pairwise(sequences), 1):
        if before[0] == own[0]:
            size = min(len(before), len(own))
            differs = before[:size] != own[:size]
            shared[at] = differs.argmax() if differs.any() else size
    return shared


def shared_fraction(sequences: Sequence[Ints]) -> float:
    """The share of all tokens that a prefix tree would spare."""
    ordered = [sequences[at] for at in alphabetical_order(sequences)]
    return float(shared_lengths(ordered).sum() / max(1, sum(map(len, sequences))))


def split_sharing(
    sequences: Sequence[Ints], most_positions: int, classes: Ints | None = None, *, keeps_keys: bool = False
) -> list[Ints]:
    """Makes passes of at most so many distinct positions. A sequence that is longer gets its own.

    With `keeps_keys`, each branch's copy of its ancestors' keys stays until the backward pass, and is limited too.
    """
    order = alphabetical_order(sequences, classes)
    shared = shared_lengths([sequences[at] for at in order])
    lengths = np.array([len(sequences[at]) for at in order], dtype=np.int64)
    through, keys_through = np.cumsum(lengths - shared), np.cumsum(np.where(lengths > shared, lengths, 0))
    class_ends = np.append(np.flatnonzero(np.diff(classes[order])) + 1 if classes is not None else [], len(order))
    passes, start = [], 0
    while start < len(order):
        before = through[start] - lengths[start]  # a pass's first sequence shares with none
        last = int(class_ends[class_ends.searchsorted(start, "right")])
        stop = int(through.searchsorted(before + most_positions, "right"))
        if keeps_keys:
            most_keys = keys_through[start] - lengths[start] + KEYS_PER_POSITION * most_positions
            stop = min(stop, int(keys_through.searchsorted(most_keys)))
        stop = int(np.clip(stop, start + 1, last))
        if stop < last:
            # What a cut goes through is computed twice, so take the latest of the cheapest cuts in the second half.
            stop -= int(shared[(start + stop + 1) // 2 : stop + 1][::-1].argmin())
        passes.append(order[start:stop])
        start = stop
    return passes
