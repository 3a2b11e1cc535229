"""What a `PrefixCache` holds: a radix tree of tokens, whose keys, values and recurrent states lie in one pool.

s t ─┬─ a a ●        Each token has a slot in the pool, so a batch is gathered in one launch for each layer.
     └─ b ─ c ●      A recurrent state cannot be cut back, so a row goes on only from a snapshot, ●.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from transformers.cache_utils import Cache

from hf_padkit.engine.caches import CachedRow, CachePool
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import shared_lengths

# A token's entry in the tree, which is all that it takes where a model has no attention.
_LEAST_BYTES_OF_A_TOKEN = 16
# A template opens an answer with no more tokens than this.
_LONGEST_MARGIN = 16


@dataclass(eq=False)
class _Node:
    tokens: Ints
    slots: Ints
    end: int
    """The number of tokens from the root up to its end."""
    children: dict[int, "_Node"] = field(default_factory=dict)
    snapshot: int | None = None
    """The place in the pool of the recurrent states after its last token."""
    used: int = 0
    snapshot_used: int = 0

    def split(self, size: int) -> "_Node":
        """Return a new parent that takes over its first tokens."""
        parent = _Node(self.tokens[:size], self.slots[:size], self.end - len(self.tokens) + size)
        self.tokens, self.slots = self.tokens[size:], self.slots[size:]
        parent.children[int(self.tokens[0])] = self
        return parent


@dataclass
class _Places:
    """Hands out the numbers below `room`."""

    room: int = 0
    highest: int = 0
    freed: list[int] = field(default_factory=list)

    @property
    def available(self) -> int:
        return self.room - self.highest + len(self.freed)

    def take(self, count: int) -> Ints:
        again = [self.freed.pop() for _ in range(min(count, len(self.freed)))]
        first, self.highest = self.highest, min(self.room, self.highest + count - len(again))
        return np.array([*again, *range(first, self.highest)], dtype=np.int64)


class KeptPrefixes:
    """The prefixes of one model with one set of weights. Whatever the running pass has used stays until the next."""

    def __init__(self, max_bytes: int, *, is_recurrent: bool) -> None:
        self.max_bytes, self.is_recurrent = max_bytes, is_recurrent
        self.margin = 0
        """How far before its end an earlier prompt was left, as where a template rewrites the opening of an answer."""
        self._root, self._clock = _Node(np.arange(0), np.arange(0), 0), 0
        self._pool: CachePool | None = None
        self._slots, self._snapshots = _Places(), _Places()

    @property
    def nbytes(self) -> int:
        return self._pool.nbytes if self._pool else 0

    def begin_a_pass(self) -> None:
        self._clock += 1

    def longest_prefix_of(self, tokens: Ints) -> CachedRow | None:
        path = self._path_of(tokens)
        while self.is_recurrent and path and path[-1].snapshot is None:
            path.pop()
        if not path or self._pool is None:
            return None
        path[-1].snapshot_used = self._clock
        slots = np.concatenate([node.slots for node in path])
        return CachedRow(self._pool, path[-1].snapshot or 0, 0, len(slots), slots)

    def fork_that_lacks_a_snapshot(self, tokens: Ints, least_gain: int) -> int:
        """Return where these tokens leave those that were seen before, if a snapshot there would pay, or else 0."""
        path = self._path_of(tokens) if self.is_recurrent and self._snapshots.room else []
        usable = max((node.end for node in path if node.snapshot is not None), default=0)
        if not path or path[-1].end - usable < least_gain:
            return 0
        rests = (len(child.tokens) for child in path[-1].children.values() if child.snapshot is not None)
        self.margin = next((rest for rest in rests if rest <= _LONGEST_MARGIN), self.margin)
        return path[-1].end

    def add(self, sequences: Sequence[Ints], rows: Sequence[CachedRow], have_states: Sequence[bool]) -> None:
        """Keep as much of each sequence as has room. A row that was padded on the right has no states to keep."""
        pool = self._pool or self._new_pool(rows[0])
        keys: dict[Cache, list[tuple[Ints, Ints, Ints]]] = defaultdict(list)
        states: dict[Cache, list[tuple[int, int]]] = defaultdict(list)
        for tokens, row, has_states in zip(sequences, rows, have_states, strict=True):
            last = [self._root, *self._path_of(tokens)][-1]
            if len(slots := self._free_slots(len(tokens) - last.end)):
                start, end = last.end, last.end + len(slots)
                last.children[int(tokens[start])] = last = _Node(tokens[start:end].copy(), slots, end, used=self._clock)
                keys[row.cache].append((np.full(len(slots), row.row), row.columns[start:end], slots))
            if self.is_recurrent and has_states and last.end == len(tokens) > 0 and last.snapshot is None:
                last.snapshot, last.snapshot_used = self._free_snapshot(), self._clock
                states[row.cache] += [] if last.snapshot is None else [(row.row, last.snapshot)]
        pool.grow(self._slots.highest, self._slots.room, self._snapshots.highest, self._snapshots.room)
        for cache, parts in keys.items():
            pool.copy_keys(cache, *np.concatenate(parts, axis=1))
        for cache, pairs in states.items():
            if pairs:
                pool.copy_states(cache, *np.array(pairs).T)

    def _new_pool(self, like: CachedRow) -> CachePool:
        pool = self._pool = CachePool(like.cache)
        for_states = self.max_bytes // 2 if pool.token_bytes else self.max_bytes
        self._snapshots.room = for_states // pool.state_bytes if pool.state_bytes else 0
        for_keys = self.max_bytes - self._snapshots.room * pool.state_bytes * bool(pool.token_bytes)
        self._slots.room = for_keys // max(pool.token_bytes, _LEAST_BYTES_OF_A_TOKEN)
        return pool

    def _path_of(self, tokens: Ints) -> list[_Node]:
        """Return the nodes that these tokens begin with, and mark them as used. The last is split where they differ."""
        path, node = [], self._root
        while node.end < len(tokens) and (child := node.children.get(first := int(tokens[node.end]))):
            if (size := int(shared_lengths([child.tokens, tokens[node.end :]])[1])) < len(child.tokens):
                child = node.children[first] = child.split(size)
            child.used = self._clock
            path.append(node := child)
        return path

    def _free_slots(self, count: int) -> Ints:
        if self._slots.available < count:
            # A node was used no earlier than its children, so this order takes leaves first.
            for parent, node in sorted(self._edges(), key=lambda edge: (edge[1].used, -edge[1].end)):
                if self._slots.available >= count or node.used == self._clock:
                    break
                del parent.children[int(node.tokens[0])]
                self._slots.freed += node.slots.tolist()
                self._drop_snapshot(node)
        return self._slots.take(count)

    def _free_snapshot(self) -> int | None:
        if not self._snapshots.available:
            old = [node for _, node in self._edges() if node.snapshot is not None and node.snapshot_used < self._clock]
            if not old:
                return None
            self._drop_snapshot(min(old, key=lambda node: node.snapshot_used))
        return int(self._snapshots.take(1)[0])

    def _drop_snapshot(self, node: _Node) -> None:
        self._snapshots.freed += [] if node.snapshot is None else [node.snapshot]
        node.snapshot = None

    def _edges(self) -> Iterator[tuple[_Node, _Node]]:
        waiting = [self._root]
        while waiting:
            parent = waiting.pop()
            waiting += parent.children.values()
            yield from ((parent, child) for child in parent.children.values())
