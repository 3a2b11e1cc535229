"""Runs prompts into caches before they are decoded. What they begin with is computed once, and then copied.

Keys and values can be cut back, so such passes are padded on the right. A recurrent state cannot: a pass from the
start is padded on the left, and one that goes on from a copied state is not padded at all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import Cache

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine.planner import Workload
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.compact import COMPACT
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS, LEFT_PADDING, RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Pass, Strategy
from hf_padkit.generation.routes.cache_kinds import CacheKind
from hf_padkit.generation.routes.padded_cache import CachedRow, JointCache
from hf_padkit.generation.uploads import uploaded
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.introspection import device_of, takes
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths

Result = TypeVar("Result")

COMPACT_PREFILL = "compact_prefill"
# A pass that needs a mask of its tokens by its keys is at most this wide, so that memory is linear in the length.
_WIDEST_MASKED_PASS = 1024


def run_prefill(
    runner: Runner,
    strategy: Strategy,
    pieces: Sequence[Ints],
    read: Callable[[Pass], Result],
    classes: Ints | None = None,
) -> Iterator[tuple[Pass, Result]]:
    """Every padded pass over the tokens of prompts is planned and run here, inside a step of the engine.

    A pass's numbers are places in `pieces`, and its inputs are NumPy arrays. Only pieces of one class share a pass.
    """
    lengths, size = np.array([len(piece) for piece in pieces]), pass_size_for(runner.model, runner.rules)
    compacts = all(runner.rules.verdict(name).safe for name in (COMPACT.name, COMPACT_PREFILL))
    if strategy == EQUAL_LENGTHS:
        classes = lengths if classes is None else classes * (lengths.max() + 1) + lengths

    def lay_out(members: Ints) -> Pass:
        layout = strategy.layout(own := [pieces[at] for at in members])
        inputs = {"input_ids": layout.place(np.concatenate(own), runner.rules.filler(None)), **layout.mask()}
        one = Pass(members.tolist(), layout.real.size, int(layout.lengths.sum()), inputs, layout, strategy=strategy)
        return COMPACT.compacted(one, own, None, runner.rules) if compacts else one

    work = Workload(lengths, Budget(max_tokens=size.tokens), size.pass_cost, lay_out, classes)
    return Runner(runner.model, runner.rules).run(work.passes(), read)


@dataclass
class CachedForward:
    """It calls a decoder with a cache, and asks for the logits of the last column alone."""

    runner: Runner
    kind: CacheKind

    def __post_init__(self) -> None:
        model = self.runner.model
        self.device = device_of(model)
        self.constant: Batch = {"use_cache": True, "return_dict": True}
        self.constant |= {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}

    def __call__(self, cache: Cache, ids: Ints, mask: NDArray[Any], positions: Ints) -> torch.Tensor:
        """`mask` spans the cached columns too, of which a model without attention must not be told."""
        rules = self.runner.rules
        arrays = {"input_ids": ids, "attention_mask": mask if self.kind.has_keys else mask[:, -ids.shape[1] :]}
        arrays |= {"position_ids": positions + rules.first_position} if rules.left.positions else {}
        inputs = {name: uploaded(array, self.device) for name, array in arrays.items()}
        logits: torch.Tensor = self.runner.model(**inputs, **self.constant, **{CACHE_ARGUMENT: cache}).logits[:, -1]
        return logits


@dataclass
class Prefill:
    forward: CachedForward
    continues_at_once: bool
    """The model can go on from a recurrent state by several tokens in one pass. Otherwise it takes them one by one."""
    pass_cost: int
    """A beginning is shared where that saves more tokens than this for each pass that it adds."""

    def rows_after(self, contexts: Sequence[Ints], beginning: CachedRow | None = None) -> list[CachedRow]:
        """Gives a cached row for each context. `beginning` holds tokens that all of them begin with."""
        order = alphabetical_order(contexts)
        shared = _shared_lengths([contexts[at] for at in order])
        is_new = (shared < [len(contexts[at]) for at in order]) | (np.arange(len(order)) == 0)
        distinct = [contexts[at] for at in order[is_new]]
        held: list[CachedRow | None] = [beginning] * len(distinct)
        for span, depth in _beginnings(shared[is_new]):
            start = first.length if (first := held[span.start]) else 0
            if self.sharing_pays(depth - start, [len(distinct[at]) - depth for at in span]):
                held[span.start : span.stop] = self._continued([distinct[span.start][:depth]], [first]) * len(span)
        held = self._continued(distinct, held)
        # A prompt of one token has nothing to prefill, but its row must get its shapes from some pass.
        some = next(filter(None, held), None)
        blank = CachedRow(some.cache if some else self.one_token(), 0, 0, 0)
        places = (np.cumsum(is_new) - 1)[np.argsort(order)]
        return [held[place] or blank for place in places]

    def sharing_pays(self, tokens: int, rests: Sequence[int]) -> bool:
        """These many tokens would be computed once, and then a rest of each of these lengths."""
        passes = 1
        if self.forward.kind.is_recurrent:
            passes += int(max(rests)).bit_length() if self.continues_at_once else max(rests)
        return tokens > 0 and tokens * (len(rests) - 1) >= passes * self.pass_cost

    def one_token(self) -> Cache:
        cache, zero = self.forward.kind.empty(), np.zeros((1, 1), dtype=np.int64)
        self.forward(cache, zero + self.forward.runner.rules.filler(None), zero + 1, zero)
        return cache

    def _continued(self, contexts: Sequence[Ints], held: Sequence[CachedRow | None]) -> list[CachedRow | None]:
        """Runs each context to its end, from the row that holds its first tokens if it has one."""
        rows = list(held)
        fresh = [at for at, row in enumerate(rows) if row is None and len(contexts[at])]
        for at, row in self._from_the_start([contexts[at] for at in fresh]):
            rows[fresh[at]] = row
        while unfinished := {at: row for at, row in enumerate(rows) if row and row.length < len(contexts[at])}:
            rests = {at: contexts[at][row.length :] for at, row in unfinished.items()}
            size = self._next_size(max(map(len, rests.values())))
            members = [at for at, rest in rests.items() if len(rest) >= size or not self.forward.kind.is_recurrent]
            for at, row in self._from_rows([rests[at][:size] for at in members], [unfinished[at] for at in members]):
                rows[members[at]] = row
        return rows

    def _next_size(self, longest_rest: int) -> int:
        """Recurrent rows take pieces of falling powers of two, so that few unpadded passes cover any lengths."""
        size = min(longest_rest, _WIDEST_MASKED_PASS)
        if not self.forward.kind.is_recurrent:
            return size
        return 1 << (size.bit_length() - 1) if self.continues_at_once else 1

    def _from_the_start(self, pieces: Sequence[Ints]) -> Iterator[tuple[int, CachedRow]]:
        strategy: Strategy = RIGHT_PADDING
        classes = None
        if self.forward.kind.is_recurrent:
            strategy = LEFT_PADDING
            classes = np.array([len(piece) * (len(piece) > _WIDEST_MASKED_PASS) for piece in pieces])
        return self._passes(strategy, pieces, [], classes) if pieces else iter(())

    def _from_rows(self, pieces: Sequence[Ints], pasts: Sequence[CachedRow]) -> Iterator[tuple[int, CachedRow]]:
        strategy = EQUAL_LENGTHS if self.forward.kind.is_recurrent else RIGHT_PADDING
        # A long past beside a long piece would make the pass wider than any prompt, and could reach a length fault.
        classes = np.array([past.length for past in pasts]) if self.forward.runner.rules.length_faults else None
        return self._passes(strategy, pieces, pasts, classes)

    def _passes(
        self, strategy: Strategy, pieces: Sequence[Ints], pasts: Sequence[CachedRow], classes: Ints | None
    ) -> Iterator[tuple[int, CachedRow]]:
        def read(one: Pass) -> list[CachedRow]:
            return self._rows_after_pass(one, [pasts[at] for at in one.numbers] if pasts else [])

        for one, rows in run_prefill(self.forward.runner, strategy, pieces, read, classes):
            yield from zip(one.numbers, rows, strict=True)

    def _rows_after_pass(self, one: Pass, pasts: Sequence[CachedRow]) -> list[CachedRow]:
        layout = one.layout
        assert layout is not None
        cache = JointCache(pasts, layout.width) if pasts else self.forward.kind.empty()
        before = Layout.of("left", [past.length for past in pasts] or [0] * len(one.numbers))
        # No token sees the padding on its right, and without zeros in the mask the attention needs no square one.
        mask = np.concatenate([before.real, layout.real | (layout.kind == "right")], 1)
        self.forward(cache, one.inputs["input_ids"], mask, layout.positions() + before.lengths[:, None] * layout.real)
        ends, lengths = before.width + layout.starts + layout.lengths, before.lengths + layout.lengths
        return [CachedRow(cache, row, int(ends[row]), int(lengths[row])) for row in range(len(ends))]


def common_beginning(contexts: Sequence[Ints]) -> Ints:
    return contexts[0][: _shared_lengths(contexts)[1:].min(initial=len(contexts[0]))]


def _shared_lengths(contexts: Sequence[Ints]) -> Ints:
    """A context may be empty, so each gets one more token in front for the comparison."""
    return np.maximum(shared_lengths([np.append(0, context) for context in contexts]) - 1, 0)


def _beginnings(shared: Ints) -> Iterator[tuple[range, int]]:
    """Yields each run of neighbours that begin alike with the length of that beginning, and then the runs within it."""
    spans = [range(len(shared))]
    while spans:
        if len(span := spans.pop()) > 1:
            inner = shared[span.start + 1 : span.stop]
            yield span, int(inner.min())
            edges = [span.start, *(span.start + 1 + np.flatnonzero(inner == inner.min())).tolist(), span.stop]
            spans += map(range, edges, edges[1:])
