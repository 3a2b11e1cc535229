"""Splits a set of examples into the batches that compute it most cheaply, and balances it across ranks."""

import heapq
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from hf_padkit.planning.budget import Budget, Ints, as_parts, work
from hf_padkit.planning.packing import fill_evenly

# The exact search is quadratic in the number of examples.
_EXACT_UP_TO = 1024


def split_cheapest(
    lengths: ArrayLike, budget: Budget, *, pass_cost: float, classes: ArrayLike | None = None
) -> list[Ints]:
    """Batches of indices, costliest first, that minimise positions held plus `pass_cost` for each batch.

    Examples whose `classes` values differ never share a batch. One that is over the budget gets its own.
    """
    parts = as_parts(lengths)
    if not len(parts):
        return []
    batches: list[Ints] = []
    for members in _members_of_each_class(classes, len(parts)):
        order = members[np.argsort(-parts[members].sum(axis=1), kind="stable")]
        if budget.padding_free:
            rows = fill_evenly(parts[order].sum(axis=1), budget.room(parts.shape[1]), budget.max_rows)
            batches += [order[row] for row in rows]
        else:
            find_cuts = _exact_cuts if len(order) <= _EXACT_UP_TO else _greedy_cuts
            cuts = find_cuts(budget.rounded(parts[order]), budget, pass_cost)
            batches += [order[start:stop] for start, stop in pairwise(cuts)]
    return sorted(batches, key=lambda batch: -budget.positions(parts[batch]))


def split_further(batches: list[Ints], lengths: ArrayLike, count: int) -> list[Ints]:
    """Halves the costliest batches until there are `count`, or only single examples. Costliest first."""
    parts = as_parts(lengths)
    padded = Budget()

    def entry(batch: Ints) -> tuple[bool, int, list[int]]:
        return len(batch) < 2, -padded.positions(parts[batch]), batch.tolist()

    heap = [entry(np.asarray(batch)) for batch in batches]
    heapq.heapify(heap)
    while heap and len(heap) < count and not heap[0][0]:
        batch = np.array(heapq.heappop(heap)[2], dtype=np.int64)
        totals = parts[batch].sum(axis=1)
        order = np.argsort(-totals, kind="stable")
        running = np.cumsum(totals[order])
        cut = 1 + int(np.abs(2 * running[:-1] - running[-1]).argmin())
        heapq.heappush(heap, entry(batch[order[:cut]]))
        heapq.heappush(heap, entry(batch[order[cut:]]))
    return [np.array(batch, dtype=np.int64) for _, _, batch in sorted(heap, key=lambda item: item[1:])]


def _members_of_each_class(classes: ArrayLike | None, count: int) -> list[Ints]:
    if classes is None:
        return [np.arange(count)]
    values = np.asarray(classes)
    labels = np.unique(values, axis=0 if values.ndim > 1 else None, return_inverse=True)[1].reshape(count)
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _prefix_positions(widths: Ints, budget: Budget) -> Ints:
    """The positions held by the first 1, 2, ... of these rows, for as long as they fit into one batch."""
    held: Ints = np.maximum.accumulate(widths).sum(axis=1) * np.arange(1, len(widths) + 1)
    return held if budget.max_tokens is None else held[: max(1, int(held.searchsorted(budget.max_tokens, "right")))]


def _exact_cuts(widths: Ints, budget: Budget, pass_cost: float) -> list[int]:
    count = len(widths)
    most_rows = budget.rows_at(widths.sum(axis=1)).tolist()
    cheapest_from = np.zeros(count + 1)
    stop_of = [count] * count
    for start in reversed(range(count)):
        held = _prefix_positions(widths[start : start + most_rows[start]], budget)
        costs = held + cheapest_from[start + 1 : start + 1 + len(held)]
        rows = _last_argmin(costs) + 1
        cheapest_from[start], stop_of[start] = costs[rows - 1] + pass_cost, start + rows
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(stop_of[cuts[-1]])
    return cuts


def _greedy_cuts(widths: Ints, budget: Budget, pass_cost: float) -> list[int]:
    """Ends each batch where its padding and its pass cost the least per example."""
    totals = widths.sum(axis=1)
    real = np.concatenate([[0], np.cumsum(totals)])
    most_rows = budget.rows_at(totals)
    cuts, window = [0], 64
    while (start := cuts[-1]) < len(widths):
        held = _prefix_positions(widths[start : start + min(window, most_rows[start])], budget)
        padding = held - (real[start + 1 : start + 1 + len(held)] - real[start])
        rows = _last_argmin((padding + pass_cost) / np.arange(1, len(held) + 1)) + 1
        if len(held) == window and 2 * rows > window:
            window *= 2  # the best end may lie beyond what was looked at
        else:
            cuts.append(start + rows)
            window = max(64, 2 * rows)
    return cuts


def _last_argmin(values: np.ndarray) -> int:
    return len(values) - 1 - int(values[::-1].argmin())


def balance_across_ranks(lengths: ArrayLike, num_ranks: int) -> list[Ints]:
    """Each rank's indices, ascending, at about equal cost. A rank is empty only if the examples are too few."""
    costs = work(as_parts(lengths)).sum(axis=1)
    shares: list[list[int]] = [[] for _ in range(num_ranks)]
    least_loaded = [(0.0, 0, rank) for rank in range(num_ranks)]
    for index in np.argsort(-costs, kind="stable").tolist():
        load, held, rank = least_loaded[0]
        shares[rank].append(index)
        heapq.heapreplace(least_loaded, (load + float(costs[index]), held + 1, rank))
    return [np.array(sorted(share), dtype=np.int64) for share in shares]
