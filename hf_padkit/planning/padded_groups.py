"""Divides the sequences of one pass into a few groups, each of which attention computes as one padded batch."""

import numpy as np
import numpy.typing as npt

from hf_padkit.planning.budget import Ints

MOST_GROUPS = 4
# Gathering a key takes about as long as scoring it against this many queries.
_QUERIES_PER_GATHER = 64
# One more call takes about as long as this many scores of each head.
_SCORES_PER_CALL = 1 << 17


def padded_groups(queries: Ints, keys: Ints, kinds: npt.NDArray[np.bool_]) -> list[Ints]:
    """Cuts groups in two while that spares more than a call costs. Sequences of the two kinds never share a group."""
    groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    while len(groups) < MOST_GROUPS:
        cuts = [
            (*_best_cut(group[np.argsort(sizes[group], kind="stable")], queries, keys), number)
            for number, group in enumerate(groups)
            for sizes in (queries, keys)
        ]
        saving, halves, number = max(cuts, key=lambda cut: cut[0])
        if saving <= _SCORES_PER_CALL:
            break
        groups[number : number + 1] = halves
    return groups


def _best_cut(members: Ints, queries: Ints, keys: Ints) -> tuple[int, list[Ints]]:
    def costs_of_the_first(order: Ints) -> Ints:
        most_queries, most_keys = np.maximum.accumulate(queries[order]), np.maximum.accumulate(keys[order])
        return np.append(0, np.arange(1, len(order) + 1) * most_keys * (most_queries + _QUERIES_PER_GATHER))

    costs = costs_of_the_first(members) + costs_of_the_first(members[::-1])[::-1]
    cut = int(costs.argmin())
    return int(costs[0] - costs[cut]), [members[:cut], members[cut:]]
