"""Fills padding-free batches evenly. Their number never depends on chance; their members do."""

import heapq
import math
from itertools import chain

import numpy as np

from hf_padkit.planning.batches import Batches, sizes_of_full_batches
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.ranking import Ranking

# Packing goes example by example. Larger data is packed as copies of one pattern of at least this size.
_PATTERN_EXAMPLES = 32_768
_PATTERN_BATCHES = 256
_LARGEST_PATTERN = 262_144


def fill_evenly(descending: Ints, room: int, max_rows: int, multiple_of: int = 1) -> list[list[int]]:
    """Puts each length into the emptiest of as few batches as it finds room in. One over `room` stays alone."""
    lengths = descending.tolist()
    count = max(-(-int(np.minimum(descending, room).sum()) // max(room, 1)), -(-len(lengths) // max_rows))
    # Batches that were opened late stay light. Starting over with them open evens that out.
    for _ in range(3):
        count = min(-(-count // multiple_of) * multiple_of, len(lengths))
        batches: list[list[int]] = [[] for _ in range(count)]
        emptiest = [(0, number) for number in range(count)]
        for index, length in enumerate(lengths):
            if emptiest and (emptiest[0][0] + length <= room or not batches[emptiest[0][1]]):
                load, number = heapq.heappop(emptiest)
            else:
                load, number = 0, len(batches)
                batches.append([])
            batches[number].append(index)
            if len(batches[number]) < max_rows:
                heapq.heappush(emptiest, (load + length, number))
        if len(batches) == count:
            break
        count = len(batches)
    return [batch for batch in batches if batch]


def group_padding_free(parts: Ints, budget: Budget, num_ranks: int, rng: np.random.Generator | None) -> Batches:
    """Batches of about equal cost whose lengths add up to no more than the cap."""
    lengths = parts[:, 0] if parts.shape[1] == 1 else parts.sum(axis=1)
    count, room = len(lengths), budget.room(parts.shape[1])
    if count > _PATTERN_EXAMPLES and budget.max_rows * int(lengths.max()) <= room:
        # Any rows fit together, and among so many batches each finds others of its cost.
        order = Ranking.of(np.zeros_like(lengths)).order(rng)
        return Batches(order, sizes_of_full_batches(count, budget.max_rows))
    ranking = Ranking.of(lengths)
    rows_per_batch = min(budget.max_rows, math.ceil(room / max(lengths.mean(), 1)))
    pattern_size = min(max(_PATTERN_EXAMPLES, _PATTERN_BATCHES * rows_per_batch), _LARGEST_PATTERN)
    copies = _copies_to_suit(num_ranks, max(1, count // pattern_size))
    # Each slot of the pattern stands for `copies` neighbours in the sorted order, and is as long as their longest.
    slots = ranking.lengths_at(np.arange(0, count, copies))
    pattern = fill_evenly(slots, room, budget.max_rows, 1 if num_ranks % copies else num_ranks // copies)
    if rng is not None and copies == 1:
        _trade_neighbours(pattern, slots, room, rng)
    return _stamp(pattern, ranking.order(rng), copies, rng)


def _copies_to_suit(num_ranks: int, wanted: int) -> int:
    """A multiple or a divisor of the ranks, if one is near, so that no batch has to be split to even them out."""
    if wanted >= num_ranks:
        return wanted // num_ranks * num_ranks
    return next((copies for copies in range(wanted, wanted // 3, -1) if num_ranks % copies == 0), wanted)


def _trade_neighbours(pattern: list[list[int]], slots: Ints, room: int, rng: np.random.Generator) -> None:
    """Varies the batches that shuffling equal lengths would not, by trading examples of neighbouring lengths."""
    _, value_of, counts = np.unique(slots, return_inverse=True, return_counts=True)
    duplicates, lengths = (counts[value_of] - 1).tolist(), slots.tolist()
    loads = [sum(lengths[slot] for slot in batch) for batch in pattern]
    batch_of = {slot: number for number, batch in enumerate(pattern) for slot in batch}
    settled = [slot for batch in pattern if sum(duplicates[slot] for slot in batch) < 8 for slot in batch]
    for slot, step in zip(settled, rng.integers(-2, 3, len(settled)).tolist(), strict=True):
        other = min(max(slot + step, 0), len(lengths) - 1)
        here, there, gain = batch_of[slot], batch_of[other], lengths[other] - lengths[slot]
        if here != there and max(loads[here] + gain, loads[there] - gain) <= room and 4 * abs(gain) <= loads[here]:
            pattern[here][pattern[here].index(slot)] = other
            pattern[there][pattern[there].index(other)] = slot
            batch_of[slot], batch_of[other] = there, here
            loads[here] += gain
            loads[there] -= gain


def _stamp(pattern: list[list[int]], order: Ints, copies: int, rng: np.random.Generator | None) -> Batches:
    slots = np.fromiter(chain.from_iterable(pattern), dtype=np.int64)
    sizes = np.array([len(batch) for batch in pattern])
    starts = np.cumsum(sizes) - sizes
    turns = np.zeros_like(slots) if rng is None else rng.integers(copies, size=len(slots))
    indices = np.empty_like(order)
    all_sizes, done = [], 0
    for copy in range(copies):
        places = slots * copies + (turns + copy) % copies
        exists = places < len(order)  # the last slot may stand for fewer examples
        members = order[places[exists]]
        indices[done : done + len(members)] = members
        done += len(members)
        all_sizes.append(np.add.reduceat(exists, starts, dtype=np.int64))
    sizes = np.concatenate(all_sizes)
    return Batches(indices, sizes[sizes > 0])
