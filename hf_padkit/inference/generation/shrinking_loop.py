"""The fast path: prompts are prefilled by length, decoded together, and leave the batch as they finish."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils import ModelOutput

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.inference.generation.chooser import Chooser
from hf_padkit.inference.generation.prefill import prefill
from hf_padkit.inference.generation.requests import Request
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models import anatomy
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.passes.runner import Runner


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
