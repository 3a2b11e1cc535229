"""The one store of prefixes. Scoring and generation run a shared prefix once, and go on from copies of its cache.

sequences  s t a a     first  s t     then, from two copies of its cache  a a
           s t b                                                          b

A call has a store of its own. With a `PrefixCache` behind it, it also finds what earlier calls have computed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from weakref import ref

import numpy as np
from torch import nn

from hf_padkit.engine.caches import CachedRow
from hf_padkit.engine.kept_prefixes import KeptPrefixes
from hf_padkit.engine.prefix_cache import PrefixCache, drop_entries, entries_for
from hf_padkit.errors import ran_out_of_memory
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import ForkCost, alphabetical_order, forks_of, shared_lengths

Extend = Callable[[Ints, CachedRow | None], CachedRow]
"""A function that runs some tokens, less those that the given row holds already, and returns the row of them all."""

# A snapshot of recurrent states costs a pass, so it must spare each later input at least so many tokens.
_WORTH_A_SNAPSHOT = 8


class PrefixStore:
    """The caches of prefixes under one model and adapter. Nothing writes to them: `JointCache` makes the copies."""

    def __init__(self, cache: PrefixCache | None = None, worth_a_snapshot: int = _WORTH_A_SNAPSHOT) -> None:
        self.cache, self._worth_a_snapshot = cache, worth_a_snapshot
        self.longest_reused: Ints = np.arange(0)
        """The longest prefix that the running pass has got from the cache."""
        self._held: dict[int, dict[bytes, CachedRow]] = defaultdict(dict)
        """The rows of this call by their lengths, and then by their tokens."""
        self._kept: KeptPrefixes | None = None
        self._first_kept: ref[KeptPrefixes] | None = None

    @contextmanager
    def opened(self, model: nn.Module) -> Iterator[None]:
        """Use the cache for the rest of one pass. A stream stops using it once the model has changed."""
        if self.cache is not None:
            kept = entries_for(self.cache, model)
            self._first_kept = self._first_kept or ref(kept)
            self._kept = kept if self._first_kept() is kept else None
            kept.begin_a_pass()
            del kept
        try:
            yield
        finally:
            self._kept = None

    @property
    def margin(self) -> int:
        return self._kept.margin if self._kept else 0

    def hold(self, tokens: Ints, row: CachedRow) -> None:
        """Hold on to a prefix for the sequences of this call that are yet to come."""
        self._held[len(tokens)][tokens.tobytes()] = row

    def keep(
        self, sequences: Sequence[Ints], rows: Sequence[CachedRow | None], have_states: Sequence[bool] | None = None
    ) -> None:
        """Put these sequences into the cache, if there is one."""
        given = zip(sequences, rows, have_states or [True] * len(rows), strict=True)
        if self._kept is None or not (new := [each for each in given if each[1] and each[1].slots is None]):
            return
        assert self.cache is not None
        try:
            self._kept.add(*zip(*new, strict=True))
        except BaseException as error:  # such as an interrupt, after which the tree may name keys that were not copied
            is_full = isinstance(error, Exception) and ran_out_of_memory(error)
            self._kept = None
            drop_entries(self.cache, for_lack_of_memory=is_full)
            if not is_full:
                raise

    def give_way(self) -> bool:
        """Free the cache's memory for a pass that needs it, and return whether it had any."""
        return self.cache is not None and drop_entries(self.cache, for_lack_of_memory=True)

    def distrust(self) -> None:
        if self.cache is not None:
            drop_entries(self.cache)

    def longest_prefix_of(self, tokens: Ints) -> CachedRow | None:
        held = (self._held[length].get(tokens[:length].tobytes()) for length in sorted(self._held, reverse=True))
        rows = (self._kept.longest_prefix_of(tokens) if self._kept else None, next(filter(None, held), None))
        return max(filter(None, rows), key=lambda row: row.length, default=None)

    def count_reuse(self, sequences: Sequence[Ints]) -> None:
        if self.cache is None or self._kept is None:
            return
        for tokens in sequences:
            length = row.length if (row := self._kept.longest_prefix_of(tokens)) else 0
            self.cache.reused_tokens += length
            self.longest_reused = max(self.longest_reused, tokens[:length], key=len)

    def forks_that_lack_a_snapshot(self, sequences: Sequence[Ints]) -> list[Ints]:
        """Return where the sequences leave earlier ones. No fork is among them that goes on from another."""
        if (kept := self._kept) is None:
            return []
        forks = [
            tokens[:end]
            for tokens in sequences
            if (end := kept.fork_that_lacks_a_snapshot(tokens, self._worth_a_snapshot))
        ]
        shortest: list[Ints] = []
        for fork in (forks[at] for at in alphabetical_order(forks)):
            if not shortest or shared_lengths([shortest[-1], fork])[1] < len(shortest[-1]):
                shortest.append(fork)
        return shortest

    def branches(
        self, sequences: Sequence[Ints], extend: Extend, cost: ForkCost
    ) -> Iterator[tuple[CachedRow | None, list[int]]]:
        """Run each prefix whose sharing pays, and yield its row with the places of the sequences that go on from it.

        The forks are visited depth first, so the cache of one is freed as soon as the caller has let go of it.
        """
        by_prefix: dict[bytes, tuple[CachedRow | None, list[int]]] = {}
        for place, sequence in enumerate(sequences):
            row = self.longest_prefix_of(sequence)
            by_prefix.setdefault(sequence[: row.length if row else 0].tobytes(), (row, []))[1].append(place)
        for known, places in by_prefix.values():
            root = forks_of([sequences[place] for place in places], cost, known.length if known else 0)
            waiting = [(root, known)]
            while waiting:
                fork, row = waiting.pop()
                if fork is not root:
                    row = extend(tokens := sequences[places[fork.first]][: fork.end], row)
                    self.keep([tokens], [row])
                yield row, [places[leaf] for leaf in fork.leaves]
                waiting += [(inner, row) for inner in fork.forks]
