"""Groups an epoch's examples into padded batches. The batch sizes never depend on chance; the members do."""

import math

import numpy as np

from hf_padkit.planning.batches import Batches, sizes_of_full_batches
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.ranking import Ranking

# An example may trade places with those that are this much longer, at the price of a little more padding.
_NEAR = 1.01
# Where lengths are sparse it may still move up a place or so, unless the example there is much longer.
_FAR = 1.25
# A cap makes the batches of sparse, long examples small, and strips are sparser still. Both need more room to move.
_PLACES_UNDER_A_CAP = 3
_PLACES_IN_A_STRIP = 4


def group_padded(parts: Ints, budget: Budget, rng: np.random.Generator | None) -> Batches:
    """Batches of examples of like length that fit the budget once padded."""
    widths = budget.rounded(parts)
    places = 1 if budget.max_tokens is None else _PLACES_UNDER_A_CAP
    if widths.shape[1] == 1:
        return _group(widths[:, 0], budget, rng, places)
    if (widths == widths[:, :1]).all():
        return _group(widths.sum(axis=1), budget, rng, places)
    return _group_in_strips(widths, budget, rng)


def _group(widths: Ints, budget: Budget, rng: np.random.Generator | None, places: int, other_parts: int = 0) -> Batches:
    ranking = Ranking.of(widths)
    earliest = ranking.starts
    if rng is not None:
        a_few_places = np.maximum(earliest - places, ranking.first_place_within(_FAR))
        earliest = np.minimum(ranking.first_place_within(_NEAR), a_few_places)
    most_rows = budget.rows_at(ranking.lengths_at(earliest) + other_parts)
    return Batches(ranking.order(rng, earliest), _sizes(most_rows, ranking.stops))


def _sizes(most_rows: Ints, stops: Ints) -> Ints:
    """Cuts the sorted order, where a batch that starts before `stops[v]` may have `most_rows[v]` rows."""
    count = int(stops[-1])
    if most_rows[0] == most_rows[-1]:
        return sizes_of_full_batches(count, int(most_rows[0]))
    last_of_run = np.append(np.diff(most_rows) > 0, True)
    rows, repeats, place = most_rows[last_of_run], [], 0
    for size, stop in zip(rows.tolist(), stops[last_of_run].tolist(), strict=True):
        repeats.append(max(0, -((place - stop) // size)))
        place += size * repeats[-1]
    sizes = np.repeat(rows, repeats)
    sizes[-1] -= place - count
    return sizes


def _group_in_strips(widths: Ints, budget: Budget, rng: np.random.Generator | None) -> Batches:
    """No one order sorts two parts. So cut strips along the part that varies less, and sort each by the other."""
    spreads = [float(column.std()) for column in widths.T]
    main = int(np.argmax(spreads))
    others = np.delete(widths, main, axis=1)
    # Under a cap, other members would give a strip another number of batches.
    order = Ranking.of(others.sum(axis=1)).order(rng if budget.max_tokens is None else None)
    rows = min(int(budget.rows_at(np.array(widths.sum() // len(widths)))), len(widths))
    batch_count = -(-len(widths) // rows)
    strip_count = math.sqrt(batch_count * (sum(spreads) - spreads[main]) / max(spreads[main], 1))
    strip_sizes = sizes_of_full_batches(len(widths), rows * math.ceil(batch_count / max(strip_count, 1)))
    indices, sizes = [], []
    for strip in np.split(order, np.cumsum(strip_sizes)[:-1]):
        other_parts = int(others[strip].max(axis=0).sum())
        batches = _group(widths[strip, main], budget, rng, _PLACES_IN_A_STRIP, other_parts)
        indices.append(strip[batches.pool])
        sizes.append(batches.sizes)
    return Batches(np.concatenate(indices), np.concatenate(sizes))
