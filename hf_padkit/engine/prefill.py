"""Runs prompts into caches before they are decoded.

Keys and values can be cut back, so such passes are padded on the right. A recurrent state cannot: a pass from the
start is padded on the left, and one that goes on from a copied state is not padded at all.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import Cache

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine.caches import CachedRow, JointCache, cache_kind_of
from hf_padkit.engine.planner import Workload
from hf_padkit.engine.prefix_store import PrefixStore
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.compact import COMPACT
from hf_padkit.engine.strategies.padded import LEFT_PADDING, RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Pass, Strategy
from hf_padkit.layout.record import Batch, Layout, uploaded
from hf_padkit.models.introspection import device_of, takes
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.prefixes import ForkCost, common_prefix

Result = TypeVar("Result")

# A prefill makes each of these savings only if the model's rules hold a safe verdict of that name.
COMPACT_PREFILL, SHARED_PREFILL, SHARED_TOKEN_BY_TOKEN = "compact_prefill", "shared_prefill", "shared_token_by_token"
# A pass that needs a mask of its tokens by its keys is at most this wide, so that memory is linear in the length.
_WIDEST_MASKED_PASS = 1024


def run_prefill(
    runner: Runner,
    strategy: Strategy,
    pieces: Sequence[Ints],
    read: Callable[[Pass], Result],
    classes: Ints | None = None,
) -> Iterator[tuple[Pass, Result]]:
    """Plan and run the padded passes over these tokens of prompts, inside a step of decoding.

    A pass's numbers are places in `pieces`, and its inputs are NumPy arrays. Only pieces of one class share a pass.
    """
    lengths, size = np.array([len(piece) for piece in pieces]), pass_size_for(runner.model, runner.rules)
    compacts = all(runner.rules.verdict(name).safe for name in (COMPACT.name, COMPACT_PREFILL))

    def lay_out(members: Ints) -> Pass:
        layout = strategy.layout(rows := [pieces[at] for at in members])
        inputs = {"input_ids": layout.place(np.concatenate(rows), runner.rules.filler(None)), **layout.mask()}
        padded = Pass(members.tolist(), layout.real.size, int(layout.lengths.sum()), inputs, layout, strategy=strategy)
        return COMPACT.compacted(padded, rows, None, runner.rules) if compacts else padded

    work = Workload(lengths, Budget(max_tokens=size.tokens), size.pass_cost, lay_out, classes)
    return Runner(runner.model, runner.rules).run(work.passes(), read)


class Prefill:
    """Calls a decoder with its cache. A prefix is shared where that saves `pass_cost` tokens for each pass it adds."""

    def __init__(self, runner: Runner, pass_cost: float, call: Callable[[Ints, Batch], object] | None = None) -> None:
        """`call` runs ids with the arguments for their cache, in place of the whole model."""
        kind, rules = cache_kind_of(runner.model), runner.rules
        assert kind is not None
        self.kind, self.device = kind, device_of(runner.model)
        self._runner, self._store, self._call = runner, runner.prefixes or PrefixStore(), call or self._last_logits
        # Some recurrent layers are wrong when they go on from a state by several tokens at once. Those get no cache.
        self._token_by_token = not (rules.verdict(SHARED_PREFILL).safe or runner.prefixes)
        shares = not self._token_by_token or rules.verdict(SHARED_TOKEN_BY_TOKEN).safe
        self._pass_cost = pass_cost if shares else np.inf
        self._common: Ints = np.arange(0)
        self._arguments: Batch = {"return_dict": True}
        self._arguments |= {"logits_to_keep": 1} if takes(runner.model, "logits_to_keep") else {}

    def forward(self, cache: Cache, ids: Ints, mask: NDArray[Any], positions: Ints) -> torch.Tensor:
        """Return the last column's logits."""
        return self._last_logits(ids, self._going_on_from(cache, mask, positions))

    def _last_logits(self, ids: Ints, arguments: Batch) -> torch.Tensor:
        outputs = self._runner.model(input_ids=uploaded(ids, self.device), **arguments, **self._arguments)
        return outputs.logits[:, -1]  # type: ignore[no-any-return]

    def _going_on_from(self, cache: Cache, mask: NDArray[Any], positions: Ints) -> Batch:
        """`mask` spans the cached columns too, unless the model has no attention."""
        rules = self._runner.rules
        arrays = {"attention_mask": mask if self.kind.has_keys else mask[:, -positions.shape[1] :]}
        arrays |= {"position_ids": positions + rules.first_position} if rules.left.positions else {}
        arguments = {name: uploaded(array, self.device) for name, array in arrays.items()}
        return arguments | {"use_cache": True, CACHE_ARGUMENT: cache}

    def expect(self, contexts: Sequence[Ints]) -> None:
        """Note the prefix of all contexts to come, so that its cache is kept from one admission to the next."""
        common = common_prefix(contexts)
        branches = np.array([len(context) for context in contexts]) - len(common)
        if len(common) * (len(contexts) - 1) >= self._fork_cost(branches) and self._store.cache is None:
            self._common = common

    def rows_after(self, contexts: Sequence[Ints]) -> list[CachedRow]:
        """Return a cached row for each context."""
        if len(self._common) and self._store.longest_prefix_of(self._common) is None:
            self._store.hold(self._common, self._extended(self._common, None))
        distinct = list({context.tobytes(): context for context in contexts}.values())
        rows: list[CachedRow | None] = [None] * len(distinct)
        with self._store.opened(self._runner.model):
            for past, places in self.branches(distinct):
                for place in places:
                    rows[place] = past
            for margin in dict.fromkeys((self._store.margin, 0)):
                lengths = (
                    max(len(context) - margin, row.length if row else 0)
                    for context, row in zip(distinct, rows, strict=True)
                )
                stops = [context[:length] for context, length in zip(distinct, lengths, strict=True)]
                self._store.keep(stops, rows := self._continued(stops, rows))
        # A prompt of one token has nothing to prefill, but its row must get its shapes from some pass.
        any_row = next(filter(None, rows), None)
        blank = CachedRow(any_row.cache if any_row else self.cache_of_one_token(), 0, 0, 0)
        row_of = {context.tobytes(): row or blank for context, row in zip(distinct, rows, strict=True)}
        return [row_of[context.tobytes()] for context in contexts]

    def branches(
        self, sequences: Sequence[Ints], cost: ForkCost | None = None
    ) -> Iterator[tuple[CachedRow | None, list[int]]]:
        """Yield the longest row that is known or worth making for some of the sequences, with their places."""
        self._store.count_reuse(sequences)
        if forks := self._store.forks_that_lack_a_snapshot(sequences):
            self._store.keep(forks, self._continued(forks, list(map(self._store.longest_prefix_of, forks))))
        return self._store.branches(sequences, self._extended, cost or self._fork_cost)

    def keep(self, sequences: Sequence[Ints], rows: Sequence[CachedRow]) -> None:
        if self._store.cache is not None and sequences:
            with self._store.opened(self._runner.model):
                self._store.keep(sequences, rows)

    def cache_of_one_token(self) -> Cache:
        cache, zero = self.kind.empty(), np.zeros((1, 1), dtype=np.int64)
        self.forward(cache, zero + self._runner.rules.filler(None), zero + 1, zero)
        return cache

    def _fork_cost(self, branches: Ints) -> float:
        passes, longest = 1, int(branches.max())
        if self.kind.is_recurrent:
            passes += longest if self._token_by_token else longest.bit_length()
        return max(1, passes * self._pass_cost)

    def _extended(self, tokens: Ints, past: CachedRow | None) -> CachedRow:
        [row] = self._continued([tokens], [past])
        assert row is not None
        return row

    def _continued(self, contexts: Sequence[Ints], pasts: Sequence[CachedRow | None]) -> list[CachedRow | None]:
        """Run each context to its end, from the row that holds its first tokens if it has one."""
        rows = list(pasts)
        if fresh := [at for at, row in enumerate(rows) if row is None and len(contexts[at])]:
            for at, row in self._from_the_start([contexts[at] for at in fresh]):
                rows[fresh[at]] = row
        while unfinished := {at: row for at, row in enumerate(rows) if row and row.length < len(contexts[at])}:
            rests = {at: contexts[at][row.length :] for at, row in unfinished.items()}
            size = self._next_size({len(rest) for rest in rests.values()})
            members = [at for at, rest in rests.items() if len(rest) >= size or not self.kind.is_recurrent]
            for at, row in self._from_rows([rests[at][:size] for at in members], [unfinished[at] for at in members]):
                rows[members[at]] = row
        return rows

    def _next_size(self, rests: set[int]) -> int:
        """Recurrent rows take pieces of falling powers of two, so that few unpadded passes cover any lengths."""
        size = min(max(rests), _WIDEST_MASKED_PASS)
        if not self.kind.is_recurrent:
            return size
        if self._token_by_token:
            return 1
        return size if len(rests) == 1 else 1 << (size.bit_length() - 1)

    def _from_the_start(self, pieces: Sequence[Ints]) -> Iterator[tuple[int, CachedRow]]:
        if not self.kind.is_recurrent:
            return self._passes(RIGHT_PADDING, pieces, [], None)
        # Left padding needs a square mask, so only long pieces of one length share a pass.
        classes = np.array([len(piece) if len(piece) > _WIDEST_MASKED_PASS else 0 for piece in pieces])
        return self._passes(LEFT_PADDING, pieces, [], classes)

    def _from_rows(self, pieces: Sequence[Ints], pasts: Sequence[CachedRow]) -> Iterator[tuple[int, CachedRow]]:
        # A long past beside a long piece would make the pass wider than any prompt, and could reach a length fault.
        classes = np.array([past.length for past in pasts]) if self._runner.rules.length_faults else None
        return self._passes(RIGHT_PADDING, pieces, pasts, classes)

    def _passes(
        self, strategy: Strategy, pieces: Sequence[Ints], pasts: Sequence[CachedRow], classes: Ints | None
    ) -> Iterator[tuple[int, CachedRow]]:
        def read(batch: Pass) -> list[CachedRow]:
            assert batch.layout is not None
            own = [pasts[at] for at in batch.numbers] if pasts else []
            return self.continued_by(partial(self._call, batch.inputs["input_ids"]), batch.layout, own)[1]

        for batch, rows in run_prefill(self._runner, strategy, pieces, read, classes):
            yield from zip(batch.numbers, rows, strict=True)

    def continued_by(
        self, call: Callable[[Batch], Result], layout: Layout, pasts: Sequence[CachedRow]
    ) -> tuple[Result, list[CachedRow]]:
        """Run one pass that goes on from a past for each row, or for none. Return its result and its rows."""
        cache = JointCache(pasts, layout.width) if pasts else self.kind.empty()
        before = Layout.of("left", [past.length for past in pasts] or [0] * len(layout.lengths))
        # No token sees the padding on its right, and without zeros in the mask the attention needs no square one.
        mask = np.concatenate([before.real, layout.real | (layout.kind == "right")], 1)
        result = call(self._going_on_from(cache, mask, layout.positions() + before.lengths[:, None] * layout.real))
        ends, lengths = before.width + layout.starts + layout.lengths, before.lengths + layout.lengths
        return result, [CachedRow(cache, row, int(ends[row]), int(lengths[row])) for row in range(len(ends))]
