"""Deals one step's examples to ranks."""

import heapq

import numpy as np
from numpy.typing import ArrayLike

from hf_padkit.planning.budget import Ints, as_parts, work


def deal_examples(lengths: ArrayLike, num_ranks: int) -> list[Ints]:
    """Each rank's indices, ascending, at about equal cost. A rank is empty only if the examples are too few."""
    costs = work(as_parts(lengths)).sum(axis=1)
    hands: list[list[int]] = [[] for _ in range(num_ranks)]
    idlest = [(0.0, 0, rank) for rank in range(num_ranks)]
    for index in np.argsort(-costs, kind="stable").tolist():
        load, held, rank = idlest[0]
        hands[rank].append(index)
        heapq.heapreplace(idlest, (load + float(costs[index]), held + 1, rank))
    return [np.array(sorted(hand), dtype=np.int64) for hand in hands]
