"""The trials of generation: which ways of batching give a model the scores that each prompt gets alone."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import nn
from transformers import LogitsProcessorList

from hf_padkit.errors import describe
from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.requests import Request, capture_requests
from hf_padkit.inference.generation.shrinking_loop import cache_window, generate_shrinking
from hf_padkit.inference.generation.stock_loops import generate_alone, generate_padded
from hf_padkit.models.probe import trials
from hf_padkit.models.probe.laboratory import Probe
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import Verdict
from hf_padkit.models.tolerance import Results

Route = Literal["shrinking", "padded", "equal"]

PROBED_LENGTH = 12
_STEPS = 3
_GREEDY = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "max_new_tokens": _STEPS, "use_cache": True}
_GREEDY_TO_THE_END = _GREEDY | dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"))


def route_is_safe(model: nn.Module, route: Route) -> bool:
    rules = rules_for(model, (trials.left, trials.equal) if route != "shrinking" else (trials.left, *trials.PADDING))
    pads = rules.verdict(rules.padded_kind() if rules.encoder_decoder else "left").safe
    if not rules.equal.safe or (route != "equal" and not pads):
        return False
    if route == "shrinking" and (rules.encoder_decoder or not rules.right.safe or not cache_window(model)):
        return False
    trial = {"shrinking": shrinking_batch, "padded": padded_batch, "equal": equal_prompts}[route]
    return rules_for(model, [trial]).verdict(trial.__name__).safe


def stock_generate_takes_left_padding(model: nn.Module) -> bool:
    """False only where a left-padded batch was seen to fail although prompts of equal length work."""
    return route_is_safe(model, "padded") or not route_is_safe(model, "equal")


def shrinking_batch(probe: Probe) -> Verdict:
    return _decodes_alike(
        probe, lambda requests, _: generate_shrinking(probe.model, probe.rules, requests, always_shares=True)
    )


def padded_batch(probe: Probe, lengths: tuple[int, ...] = (3, 7, PROBED_LENGTH)) -> Verdict:
    return _decodes_alike(probe, partial(generate_padded, probe.model, probe.rules), lengths)


def equal_prompts(probe: Probe) -> Verdict:
    return padded_batch(probe, (7, 7))


def _decodes_alike(
    probe: Probe, decode: Callable[[list[Request], Options], object], lengths: tuple[int, ...] = (3, 7, PROBED_LENGTH)
) -> Verdict:
    model, rules, specimen = probe.model, probe.rules, probe.specimen
    beginning = specimen.tokens(2).tolist()
    prompts = [beginning + specimen.example(length - 2).tolist() for length in lengths]
    script = specimen.tokens(_STEPS).tolist()
    seen: list[torch.Tensor] = []

    def record_and_steer(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Every run takes the same tokens, so that a near tie cannot set two runs apart."""
        seen.append(scores[0].clone())
        offset = 1 if rules.encoder_decoder else max(len(p) for p in prompts if input_ids[0, : len(p)].tolist() == p)
        token = script[input_ids.shape[1] - offset]
        return torch.zeros_like(scores).index_fill_(1, input_ids.new_tensor([token]), 1)

    def options() -> Options:
        return Options(model, None, _GREEDY_TO_THE_END | {"logits_processor": LogitsProcessorList([record_and_steer])})

    def alone() -> Results:
        seen.clear()
        for prompt in prompts:
            generate_alone(model, {"input_ids": prompt}, None, options())
        # A batch goes step by step, and the single runs went prompt by prompt.
        return [scores for step in range(_STEPS) for scores in seen[step::_STEPS]]

    reference = specimen.reference(alone, probe.rounding)
    seen.clear()
    try:
        decode(capture_requests(model, rules, prompts, [None] * len(prompts), options()), options())
    except Exception as error:
        return Verdict("unknown", f"a batch fails with {describe(error)}")
    return Verdict() if reference.agrees(list(seen)) else Verdict("examples_leak", "a batch gets other scores")
