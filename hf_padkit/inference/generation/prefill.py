"""Computes the keys and values of a batch's prompts: by length, and once for what all of them begin with."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

import numpy as np
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.utils import ModelOutput

from hf_padkit.inference.generation.shrinking_cache import ShrinkingCache
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.passes.planner import Pass, Workload, pace_of
from hf_padkit.passes.runner import Runner
from hf_padkit.planning.budget import Budget, Ints

Forward = Callable[[Batch, Cache], ModelOutput]


def prefill(
    runner: Runner, forward: Forward, prompts: Sequence[list[int]], *, samples: int, room: int, always_shares: bool
) -> ShrinkingCache:
    """A cache with `samples` rows for each prompt, which holds all of it but the last token.

    A common beginning, such as a system prompt, gets a pass of its own where that saves more than a pass costs.
    """
    rules, pace = runner.rules, pace_of(runner.model, runner.rules)
    contexts = [prompt[:-1] for prompt in prompts]
    lengths = np.array([len(context) for context in contexts])
    shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*contexts, strict=False)))
    shared = shared if always_shares or shared * (len(prompts) - 1) >= pace.pass_cost else 0

    def pass_over(numbers: list[int], pieces: list[list[int]], start: int) -> Pass:
        """Padded on the right, so that no padding lies between a piece and the `start` tokens before it."""
        layout = Layout.of("right", [len(piece) for piece in pieces])
        inputs = {
            "input_ids": layout.place(np.concatenate(pieces), rules.filler(None)),
            "attention_mask": np.pad(layout.real, ((0, 0), (start, 0)), constant_values=True).astype(np.int64),
        }
        if rules.left.positions:
            inputs["position_ids"] = layout.positions(rules.first_position + start)
        return Pass(numbers, layout.real.size, inputs=inputs)

    def cache_after(one: Pass, past: Sequence[DynamicLayer] = ()) -> Cache:
        cache = DynamicCache()
        for index, layer in enumerate(past):
            cache.update(*(states.expand(len(one.numbers), -1, -1, -1) for states in (layer.keys, layer.values)), index)
        forward(one.inputs, cache)
        return cache

    joint, past = ShrinkingCache(len(prompts), samples, int(lengths.max()), room), ()
    # Prompts of one token have nothing to prefill, but the cache's shapes must come from some pass.
    if shared or not lengths.all():
        [(_, beginning)] = runner.run([pass_over([0], [prompts[0][: max(shared, 1)]], 0)], cache_after)
        past = beginning.layers if shared else ()
        if len(ended := np.flatnonzero(lengths == shared)):
            joint.fill(ended, lengths[ended], beginning)

    def lay_out(members: Ints) -> Pass:
        return pass_over(members.tolist(), [contexts[at][shared:] for at in members], shared)

    work = Workload(lengths - shared, Budget(max_tokens=pace.tokens), pace.pass_cost, lay_out)
    for one, cache in runner.run(work.passes(np.flatnonzero(lengths > shared)), partial(cache_after, past=past)):
        joint.fill(np.array(one.numbers), lengths[one.numbers], cache)
    return joint
