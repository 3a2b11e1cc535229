"""The fast path: prompts are prefilled by length, decoded together, and leave the batch as they finish."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hf_padkit.inference.chooser import Chooser
from hf_padkit.inference.requests import Request
from hf_padkit.inference.shrinking_cache import ShrinkingCache
from hf_padkit.layout.record import Layout, as_tensors
from hf_padkit.models import anatomy, versions
from hf_padkit.models.passes import pace_of
from hf_padkit.models.rules import ModelRules
from hf_padkit.planning.budget import Budget
from hf_padkit.planning.splitting import split_cheapest


def cache_window(model: nn.Module) -> float:
    """How many tokens the model's own cache keeps. 0 where it holds anything but keys and values."""
    with suppress(Exception):
        layers = DynamicCache(config=anatomy.config_of(model)).layers
        if all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            return min((getattr(layer, "sliding_window", np.inf) for layer in layers), default=np.inf)
    return 0


def generate_shrinking(model: nn.Module, rules: ModelRules, requests: Sequence[Request]) -> list[list[list[int]]]:
    device = anatomy.device_of(model)
    chooser = Chooser(requests, device)
    last_only = {"logits_to_keep": 1} if anatomy.takes(model, "logits_to_keep") else {}

    def forward(batch: dict[str, Any], cache: Any) -> torch.Tensor:
        arguments = as_tensors(batch, device) | last_only | {versions.CACHE_ARGUMENT: cache, "use_cache": True}
        scores: torch.Tensor = model(**arguments, return_dict=True).logits[:, -1].to(device, torch.float32)
        return scores

    samples = requests[0].rows
    lengths = np.array([len(request.prompt) for request in requests])
    room, pace = max(request.most_new_tokens for request in requests), pace_of(model, rules)
    cache, scores = None, torch.empty(0)
    for members in split_cheapest(lengths, Budget(max_tokens=pace.tokens), pass_cost=pace.pass_cost):
        layout, prefilled = Layout.of("left", lengths[members]), DynamicCache()
        ids = layout.place(np.concatenate([requests[index].prompt for index in members]), rules.filler(None))
        first_scores = forward({"input_ids": ids, **rules.arguments(layout)}, prefilled)
        if cache is None:
            cache = ShrinkingCache(prefilled, len(chooser.tokens), int(lengths.max()), room)
            scores = first_scores.new_empty(len(chooser.tokens), first_scores.shape[1])
        places = torch.as_tensor((members[:, None] * samples + np.arange(samples)).ravel(), device=device)
        sources = torch.arange(len(members), device=device).repeat_interleave(samples)
        cache.fill(places, prefilled, sources)
        scores[places] = first_scores[sources]
    assert cache is not None

    rows, lengths = list(range(len(scores))), lengths.repeat(samples)
    while True:
        tokens = chooser.advance(scores, rows)
        running = [place for place, row in enumerate(rows) if not chooser.finished[row]]
        if not running:
            return chooser.results()
        if len(running) < len(rows):
            holes = [place for place in range(len(running)) if chooser.finished[rows[place]]]
            movers, order = running[len(running) - len(holes) :], np.arange(len(running))
            order[holes] = movers
            cache.shrink(holes, movers, len(running), int(lengths.max() - lengths[order].max()))
            rows, lengths, tokens = [rows[place] for place in order], lengths[order], tokens[order.tolist()]
        step: dict[str, Any] = {"input_ids": tokens[:, None]}
        if rules.left.positions:
            step["position_ids"] = lengths[:, None] + rules.first_position
        lengths = lengths + 1
        step["attention_mask"] = Layout.of("left", lengths).real.astype(np.int64)
        scores = forward(step, cache)
