"""Computes the keys and values of a batch's prompts: by length, and once for what all of them begin with."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from transformers.cache_utils import DynamicCache

from hf_padkit.inference.generation.shrinking_cache import ShrinkingCache
from hf_padkit.layout.record import Layout
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.passes.choosing import Pace
from hf_padkit.planning.budget import Budget
from hf_padkit.planning.splitting import split_cheapest

Forward = Callable[[dict[str, Any], Any], Any]


def prefill(
    forward: Forward,
    rules: ModelRules,
    pace: Pace,
    prompts: Sequence[list[int]],
    *,
    samples: int,
    room: int,
    least_saving: float,
) -> ShrinkingCache:
    """A cache with `samples` rows for each prompt, which holds all of it but the last token.

    A common beginning, such as a system prompt, gets a pass of its own if that saves `least_saving` tokens.
    """
    contexts = [prompt[:-1] for prompt in prompts]
    lengths = np.array([len(context) for context in contexts])
    shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*contexts, strict=False)))
    shared = shared if shared * (len(prompts) - 1) >= least_saving else 0

    def extend(past: Any, start: int, pieces: list[list[int]]) -> Any:
        """The cache of `past` followed by each piece, padded on the right so that no padding lies between them."""
        layout, cache = Layout.of("right", [len(piece) for piece in pieces]), DynamicCache()
        for index, layer in enumerate(past.layers if start else ()):
            cache.update(*(states.expand(len(pieces), -1, -1, -1) for states in (layer.keys, layer.values)), index)
        batch = {
            "input_ids": layout.place(np.concatenate(pieces), rules.filler(None)),
            "attention_mask": np.pad(layout.real, ((0, 0), (start, 0)), constant_values=True).astype(np.int64),
        }
        if rules.left.positions:
            batch["position_ids"] = layout.positions(rules.first_position + start)
        forward(batch, cache)
        return cache

    # Prompts of one token have nothing to prefill, but the cache's shapes must come from some pass.
    beginning = extend(None, 0, [prompts[0][: max(shared, 1)]]) if shared or not lengths.all() else None
    ended, longer = np.flatnonzero(lengths == shared), np.flatnonzero(lengths > shared)
    joint = ShrinkingCache(len(prompts), samples, int(lengths.max()), room)
    if len(ended):
        joint.fill(ended, lengths[ended], beginning)
    budget = Budget(max_tokens=pace.tokens)
    for batch in split_cheapest(lengths[longer] - shared, budget, pass_cost=pace.pass_cost):
        members = longer[batch]
        joint.fill(members, lengths[members], extend(beginning, shared, [contexts[at][shared:] for at in members]))
    return joint
