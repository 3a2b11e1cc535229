"""Finds the beginnings that examples share, and puts examples that share into one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from hf_padkit.planning.budget import Ints

# Beyond this, what mixes tokens would spend most of its time on padding.
_MOST_PADDED_PER_REAL = 2
# A token costs about this many padded positions of what mixes tokens.
_TOKEN_OVER_MIXER_COST = 8
# A cut leaves passes of unequal size only to spare this share of a pass.
_WORTH_AN_UNEVEN_CUT = 1 / 32


def alphabetical_order(sequences: Sequence[Ints], classes: Ints | None = None) -> Ints:
    """In this order, each sequence shares at least as much with the one before it as with any earlier one."""
    keys = [(0 if classes is None else classes[at], ids.tobytes()) for at, ids in enumerate(sequences)]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.int64)


def shared_lengths(sequences: Sequence[Ints]) -> Ints:
    """How many first tokens each sequence has in common with the one before it."""
    shared = np.zeros(len(sequences), dtype=np.int64)
    for at, (before, sequence) in enumerate(pairwise(sequences), 1):
        if (size := min(len(before), len(sequence))) and before[0] == sequence[0]:
            differs = before[:size] != sequence[:size]
            shared[at] = differs.argmax() if differs.any() else size
    return shared


def shared_fraction(sequences: Sequence[Ints]) -> float:
    """The share of all tokens that a prefix tree would spare."""
    total = sum(map(len, sequences))
    return (total - distinct_tokens(sequences)) / max(1, total)


def distinct_tokens(sequences: Sequence[Ints]) -> int:
    ordered = [sequences[at] for at in alphabetical_order(sequences)]
    return sum(map(len, sequences)) - int(shared_lengths(ordered).sum())


def common_prefix(sequences: Sequence[Ints]) -> Ints:
    return sequences[0][: shared_lengths(sequences)[1:].min(initial=len(sequences[0]))]


ForkCost = Callable[[Ints], float]
"""The tokens that a fork must save to pay, as a function of the lengths of its branches."""


@dataclass
class Fork:
    """Sequences that have their tokens up to `end` in common. They are named by their places in the given list."""

    first: int
    end: int
    forks: list["Fork"] = field(default_factory=list)
    leaves: list[int] = field(default_factory=list)
    """The sequences that go on from `end` by themselves, or end there."""


def forks_of(sequences: Sequence[Ints], cost: ForkCost, start: int = 0) -> Fork:
    """Return the tree of the forks that pay. Its root ends at `start`, up to which all sequences must be equal."""
    order = alphabetical_order(sequences).tolist()
    lengths, shared = np.array([len(sequences[at]) for at in order]), shared_lengths([sequences[at] for at in order])
    root = Fork(0, start)
    waiting = [(root, 0, len(order), start)]  # deep trees would overflow the call stack
    while waiting:
        parent, first, stop, depth = waiting.pop()
        cuts = [first, *(first + 1 + np.flatnonzero(shared[first + 1 : stop] <= depth)).tolist(), stop]
        for left, right in pairwise(cuts):
            if right - left == 1:
                parent.leaves.append(order[left])
                continue
            common, owner = int(shared[left + 1 : right].min()), parent
            if (common - parent.end) * (right - left - 1) >= cost(lengths[left:right] - common):
                parent.forks.append(owner := Fork(order[left], common))
            waiting.append((owner, left, right, common))
    return root


def split_sharing(sequences: Sequence[Ints], most_positions: int, classes: Ints | None = None) -> list[Ints]:
    """Make passes of at most so many distinct positions. A sequence that is longer gets its own."""
    order = alphabetical_order(sequences, classes)
    shared = shared_lengths([sequences[at] for at in order])
    lengths = np.array([len(sequences[at]) for at in order], dtype=np.int64)
    through = np.cumsum(lengths - shared)
    class_ends = np.append(np.flatnonzero(np.diff(classes[order])) + 1 if classes is not None else [], len(order))
    passes, start = [], 0
    while start < len(order):
        before = through[start] - lengths[start]  # a pass's first sequence shares with none
        last = int(class_ends[class_ends.searchsorted(start, "right")])
        stop = int(through.searchsorted(before + most_positions, "right"))
        stop = int(np.clip(stop, start + 1, last))
        if stop < last:
            # What a cut goes through is computed twice, so take the latest of the cheapest cuts in the second half.
            stop -= int(shared[(start + stop + 1) // 2 : stop + 1][::-1].argmin())
            earlier = stop - int(shared[start + 1 : stop + 1][::-1].argmin())
            stop = earlier if shared[stop] - shared[earlier] > most_positions * _WORTH_AN_UNEVEN_CUT else stop
        passes.append(order[start:stop])
        start = stop
    return passes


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
    cheapest = 1 + int(shared[1:].argmin())
    cut = cheapest if shared[cut] - shared[cheapest] > lengths.max() * _WORTH_AN_UNEVEN_CUT * 4 else cut
    if padded <= most_positions and shared[cut] * _TOKEN_OVER_MIXER_COST > (padded - lengths.sum()) / 2:
        return [group]
    parts = (slice(cut), slice(cut, None))
    return [
        fit for part in parts for fit in split_to_fit_padded(group[part], shared[part], lengths[part], most_positions)
    ]
