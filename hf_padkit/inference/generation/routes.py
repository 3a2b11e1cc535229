"""Measures which ways of batched generation give a model the scores that each prompt gets alone."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import nn
from transformers import LogitsProcessorList

from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.requests import capture_requests
from hf_padkit.inference.generation.shrinking_loop import cache_window, generate_shrinking
from hf_padkit.inference.generation.stock_loops import generate_alone, generate_padded
from hf_padkit.models.probe.fingerprint import once_per_model
from hf_padkit.models.probe.laboratory import CannotRunError, examine
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.probe.specimen import Specimen
from hf_padkit.models.probe.trials import largest_gap

Route = Literal["shrinking", "padded", "equal"]

PROBED_LENGTH = 12
_STEPS = 3


def route_is_safe(model: nn.Module, route: Route) -> bool:
    return _VERDICTS[route](model)


def stock_generate_takes_left_padding(model: nn.Module) -> bool:
    """False only where a left-padded batch was seen to fail although prompts of equal length work."""
    return route_is_safe(model, "padded") or not route_is_safe(model, "equal")


def _measure(model: nn.Module, route: Route) -> bool:
    rules = rules_for(model)
    padded = rules.verdict(rules.padded_kind() if rules.encoder_decoder else "left")
    if not rules.equal.safe or (route != "equal" and not padded.safe):
        return False
    if route == "shrinking" and (rules.encoder_decoder or not rules.right.safe or not cache_window(model)):
        return False
    try:
        return examine(model, lambda subject, rounding: _agrees(subject, rules, route, rounding))
    except CannotRunError:
        return False


def _agrees(model: nn.Module, rules: ModelRules, route: Route, rounding: float) -> bool:
    specimen = Specimen(model)
    lengths = (7, 7) if route == "equal" else (3, 7, PROBED_LENGTH)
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

    settings: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "max_new_tokens": _STEPS}
    settings |= {"forced_bos_token_id": None, "forced_eos_token_id": None, "stop_strings": None, "use_cache": True}
    try:
        options = Options(model, None, settings | {"logits_processor": LogitsProcessorList([record_and_steer])})
        for prompt in prompts:
            generate_alone(model, {"input_ids": prompt}, None, options)
    except Exception as error:
        raise CannotRunError(str(error)) from error
    # A batch goes step by step, and the single runs went prompt by prompt.
    alone = [scores for step in range(_STEPS) for scores in seen[step::_STEPS]]
    seen.clear()
    try:
        requests = capture_requests(model, prompts, [None] * len(prompts), options.arguments, None)
        if route == "shrinking":
            generate_shrinking(model, rules, requests, always_shares=True)
        else:
            generate_padded(model, rules, requests, options)
    except Exception:
        return False
    scale = max(float(scores[scores.abs() < 1e8].abs().max()) for scores in alone)
    return len(seen) == len(alone) and largest_gap(seen, alone) <= scale * rounding * (1000 if rounding < 1e-6 else 8)


def _remembered(route: Route) -> Callable[[nn.Module], bool]:
    return once_per_model(lambda model: _measure(model, route))


_VERDICTS = {route: _remembered(route) for route in get_args(Route)}
