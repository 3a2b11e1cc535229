"""The one store of prefixes. Scoring and generation run a shared prefix once, and go on from copies of its cache.

sequences  s t a a     first  s t     then, from two copies of its cache  a a
           s t b                                                          b
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from hf_padkit.engine.caches import CachedRow
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import ForkCost, forks_of

Extend = Callable[[Ints, CachedRow | None], CachedRow]
"""A function that runs some tokens, less those that the given row holds already, and returns the row of them all."""


class PrefixStore:
    """The caches of prefixes under one model and adapter. Nothing writes to them: `JointCache` makes the copies."""

    def __init__(self) -> None:
        self._kept: dict[int, dict[bytes, CachedRow]] = defaultdict(dict)
        """The rows by their lengths, and then by their tokens."""

    def keep(self, tokens: Ints, row: CachedRow) -> None:
        """Hold on to a prefix for sequences that are yet to come."""
        self._kept[len(tokens)][tokens.tobytes()] = row

    def longest_prefix_of(self, tokens: Ints) -> CachedRow | None:
        rows = (self._kept[length].get(tokens[:length].tobytes()) for length in sorted(self._kept, reverse=True))
        return next(filter(None, rows), None)

    def branches(
        self, sequences: Sequence[Ints], extend: Extend, cost: ForkCost
    ) -> Iterator[tuple[CachedRow | None, list[int]]]:
        """Run each prefix whose sharing pays, and yield its row with the places of the sequences that go on from it.

        The forks are visited depth first, so the cache of one is freed as soon as the caller has let go of it.
        """
        by_kept_prefix: dict[CachedRow | None, list[int]] = defaultdict(list)
        for place, sequence in enumerate(sequences):
            by_kept_prefix[self.longest_prefix_of(sequence)].append(place)
        for kept, places in by_kept_prefix.items():
            root = forks_of([sequences[place] for place in places], cost, kept.length if kept else 0)
            waiting = [(root, kept)]
            while waiting:
                fork, row = waiting.pop()
                if fork is not root:
                    row = extend(sequences[places[fork.first]][: fork.end], row)
                yield row, [places[leaf] for leaf in fork.leaves]
                waiting += [(inner, row) for inner in fork.forks]
