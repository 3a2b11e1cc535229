"""The fast path: prompts are prefilled by length, decoded together, and leave the batch as they finish."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils import ModelOutput

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.inference.generation.chooser import Chooser
from hf_padkit.inference.generation.requests import Request
from hf_padkit.inference.generation.shrinking_cache import ShrinkingCache
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models import anatomy
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.passes.planner import Pass, Workload, pace_of
from hf_padkit.passes.runner import Runner
from hf_padkit.planning.budget import Budget, Ints

Forward = Callable[[Batch, Cache], ModelOutput]


def cache_window(model: nn.Module) -> float:
    """How many tokens the model's own cache keeps. 0 where it holds anything but keys and values."""
    with suppress(Exception):
        layers = DynamicCache(config=anatomy.config_of(model)).layers
        if all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            return min((getattr(layer, "sliding_window", np.inf) for layer in layers), default=np.inf)
    return 0


def generate_shrinking(
    model: nn.Module, rules: ModelRules, requests: Sequence[Request], *, always_shares: bool = False
) -> list[list[list[int]]]:
    """For each request, the new tokens of each of its samples."""
    device = anatomy.device_of(model)
    constant: Batch = {"use_cache": True, "return_dict": True}
    constant |= {"logits_to_keep": 1} if anatomy.takes(model, "logits_to_keep") else {}

    def forward(batch: Batch, cache: Cache) -> ModelOutput:
        return model(**as_tensors(batch, device), **constant, **{CACHE_ARGUMENT: cache})

    chooser, samples = Chooser(requests, device), requests[0].rows
    prompts, room = [request.prompt for request in requests], max(request.most_new_tokens for request in requests)
    cache = prefill(Runner(model, rules), forward, prompts, samples=samples, room=room, always_shares=always_shares)
    rows = list(range(len(prompts) * samples))
    lengths = np.repeat([len(prompt) for prompt in prompts], samples)
    tokens = torch.tensor([prompt[-1] for prompt in prompts], device=device).repeat_interleave(samples)
    while True:
        step = {"input_ids": tokens[:, None], "attention_mask": Layout.of("left", lengths).real.astype(np.int64)}
        if rules.left.positions:
            step["position_ids"] = lengths[:, None] - 1 + rules.first_position
        tokens = chooser.advance(forward(step, cache).logits[:, -1].to(device, torch.float32), rows)
        running = [place for place, row in enumerate(rows) if not chooser.finished[row]]
        if not running:
            return chooser.results()
        if len(running) < len(rows):
            holes = [place for place in range(len(running)) if chooser.finished[rows[place]]]
            movers, order = running[len(running) - len(holes) :], np.arange(len(running))
            order[holes] = movers
            cache.shrink(holes, movers, len(running), int(lengths.max() - lengths[order].max()))
            rows, lengths, tokens = [rows[place] for place in order], lengths[order], tokens[order.tolist()]
        lengths = lengths + 1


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
