"""The trials of generation: which routes give a model the scores that each prompt gets alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import nn
from transformers import LogitsProcessorList

from hf_padkit.collate.collation import Collation, Side
from hf_padkit.inference.generation.engine import Route
from hf_padkit.inference.generation.jobs import Job
from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.padded_batch import PaddedBatch
from hf_padkit.inference.generation.ragged_batch import RaggedBatch, cache_windows
from hf_padkit.inference.generation.requests import Request, captured
from hf_padkit.inference.generation.stock_loops import OneAtATime, StockLoop
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.introspection import device_of, is_encoder_decoder
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import Results, largest_gap
from hf_padkit.passes.runner import Runner
from hf_padkit.planning.budget import Budget
from hf_padkit.probe import trials
from hf_padkit.probe.cache import rules_for
from hf_padkit.probe.choice import safe_strategies
from hf_padkit.probe.image_trials import ImageTrial
from hf_padkit.probe.saving_trials import sparse_head
from hf_padkit.probe.session import Probe, Trial, trial
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import Row
from hf_padkit.strategies.equal_lengths import EQUAL_LENGTHS
from hf_padkit.strategies.flat_row import FLAT_ROW
from hf_padkit.strategies.padding import LEFT_PADDING, padding_on
from hf_padkit.strategies.strategy import Needs, Obstacle

RouteName = Literal["ragged", "ragged samples", "shrinking", "padded", "equal"]

PROBED_LENGTH = 12
_STEPS = 3
_CERTAIN = 1000.0  # a score that sampling cannot pass over
_GREEDY = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "max_new_tokens": _STEPS, "use_cache": True}
_GREEDY_TO_THE_END = _GREEDY | dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"))
# A model's defaults for sampling may be ones that only greedy search accepts, such as a temperature of 0.
_SAMPLED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


def route_is_safe(model: nn.Module, route: RouteName, *, bitwise: bool = False) -> bool:
    return obstacle_to(model, route, bitwise=bitwise) is None


def obstacle_to(model: nn.Module, route: RouteName, *, bitwise: bool = False) -> Obstacle | None:
    """A route needs its strategy to be the one that is chosen for decoding, and then must pass its own trials."""
    has_encoder, is_ragged = is_encoder_decoder(model), route in ("ragged", "ragged samples")
    if (is_ragged or route == "shrinking") and (has_encoder or cache_windows(model) is None):
        return Obstacle("its cache holds more than the keys and values of its own tokens")
    side: Side | None = None if has_encoder else "left"
    needs = Needs(decoding=True, bitwise=bitwise, side=side, share_prefixes=False, padding_free=is_ragged and "auto")
    if route == "equal":
        needs = replace(needs, no_padding=Obstacle("prompts of equal length were asked for"))
    choice = next(safe_strategies(model, needs))
    wanted = FLAT_ROW if is_ragged else EQUAL_LENGTHS if route == "equal" else padding_on(side or "right")
    if choice.strategy != wanted and not (route == "padded" and choice.strategy == LEFT_PADDING):
        return choice.obstacles.get(wanted) or list(choice.obstacles.values())[-1]
    for one in _TRIALS[route]:
        if not (verdict := rules_for(model, [one]).verdict(one.name)).safe:
            return Obstacle(verdict.reason)
    return None


def why_bits_would_differ(model: nn.Module) -> str:
    """It is empty where a ragged batch gives each prompt the bits that it gets alone."""
    if not route_is_safe(model, "ragged", bitwise=True):
        return "its prompts cannot be decoded in one row without padding"
    return rules_for(model, [same_bits_decoding]).verdict(same_bits_decoding.name).reason


def stock_generate_takes_left_padding(model: nn.Module) -> bool:
    """It is False only where a left-padded batch was seen to fail although prompts of equal length work."""
    return route_is_safe(model, "padded") or not route_is_safe(model, "equal")


@trial()
def ragged_batch(probe: Probe) -> Verdict:
    probe.verdict(sparse_head)
    return _decodes_alike(probe, RaggedBatch(Runner(probe.model, probe.rules), Budget()))


@trial()
def ragged_samples(probe: Probe) -> Verdict:
    return _decodes_alike(probe, RaggedBatch(Runner(probe.model, probe.rules), Budget()), (PROBED_LENGTH,), samples=2)


@trial()
def shrinking_batch(probe: Probe) -> Verdict:
    if not (right := probe.verdict(trials.right)).safe:  # the prefill pads on that side
        return right
    return _decodes_alike(probe, PaddedBatch(Runner(probe.model, probe.rules), Budget(), always_shares=True))


@trial()
def padded_batch(probe: Probe) -> Verdict:
    return _decodes_alike(probe, StockLoop(Runner(probe.model, probe.rules), Budget()))


@trial()
def equal_prompts(probe: Probe) -> Verdict:
    return _decodes_alike(probe, StockLoop(Runner(probe.model, probe.rules), Budget()), (7, 7))


_TRIALS: dict[RouteName, tuple[Trial, ...]] = {
    "ragged": (ragged_batch,),
    "ragged samples": (ragged_batch, ragged_samples),
    "shrinking": (shrinking_batch,),
    "padded": (padded_batch,),
    "equal": (equal_prompts,),
}


def takes_padded_images(model: nn.Module, collation: Collation, examples: Sequence[Example]) -> bool:
    if not (images := ImageTrial.of(collation, examples)):
        return False
    of_text = (5,) if route_is_safe(model, "padded") else ()

    def decoding(probe: Probe) -> Verdict:
        return _decodes_alike(probe, StockLoop(Runner(probe.model, probe.rules), Budget()), of_text, images.samples())

    return rules_for(model, [images.named("decoding", decoding)]).with_images("decoding").safe


@trial(kernels="real")
def same_bits_decoding(probe: Probe) -> Verdict:
    script = _Script(probe, (3, 4, 7, 19, 37))
    route = RaggedBatch(Runner(probe.model, probe.rules, bitwise=True), Budget())
    with batch_invariant_kernels() as kernels:
        gap = largest_gap(script.scores(route, together=True), script.scores(route, together=False))
    cause = kernels.why_bits_differ(gap)
    return Verdict("unknown", cause) if cause else Verdict()


def _decodes_alike(
    probe: Probe,
    route: Route,
    lengths: Sequence[int] = (3, 7, PROBED_LENGTH),
    images: Sequence[Example] = (),
    samples: int = 1,
) -> Verdict:
    script = _Script(probe, lengths, images, samples)
    alone = partial(script.scores, OneAtATime(route.runner, Budget()), together=False)
    if probe.inputs.reference(alone, probe.rounding).agrees(script.scores(route, together=True)):
        return Verdict()
    return Verdict("examples_leak", "a batch gets other scores")


class _Script:
    """Prompts that begin alike. Every run is made to take the same tokens, so that a near tie cannot set two apart."""

    def __init__(self, probe: Probe, lengths: Sequence[int], images: Sequence[Example] = (), samples: int = 1) -> None:
        self.model, self.rules, probe_inputs = probe.model, probe.rules, probe.inputs
        self.options = _GREEDY_TO_THE_END | (_SAMPLED | {"num_return_sequences": samples} if samples > 1 else {})
        beginning, self.tokens = probe_inputs.tokens(2).tolist(), probe_inputs.tokens(_STEPS).tolist()
        longest = self.rules.hard_limit - _STEPS if self.rules.hard_limit else max(lengths, default=0)
        self.prompts = [beginning + probe_inputs.example(min(length, longest) - 2).tolist() for length in lengths]
        self.extras: list[Row] = [*[{}] * len(lengths), *images]
        self.prompts += [example["input_ids"].tolist() for example in images]

    def scores(self, route: Route, *, together: bool) -> Results:
        seen: list[list[torch.Tensor]] = [[] for _ in self.prompts]

        def record_and_steer(own: list[torch.Tensor], input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            own.append(scores.flatten().clone())
            tokens = [[self.tokens[(len(own) - 1 + sample) % _STEPS]] for sample in range(len(scores))]
            return torch.zeros_like(scores).scatter_(1, input_ids.new_tensor(tokens), _CERTAIN)

        steering = ({"logits_processor": LogitsProcessorList([partial(record_and_steer, own)])} for own in seen)
        options = [Options(self.model, None, self.options | own) for own in steering]
        requests = [
            Request(number, prompt, options[number], extras=self.extras[number], seed=0)
            for number, prompt in enumerate(self.prompts)
        ]
        if not isinstance(route, OneAtATime):
            requests = captured(self.model, self.rules, requests)
        jobs = [Job(request, device_of(self.model)) for request in requests]

        def step(running: Sequence[Job]) -> None:
            list(route.runner.run([route.pass_for(running)], lambda _: route.step(running)))

        if together and isinstance(route, RaggedBatch) and len(jobs) > 1:
            step(jobs[:-1])  # so that the last prompt joins others that are under way
        for group in [jobs] if together else [[job] for job in jobs]:
            while running := [job for job in group if job.rows]:
                step(running)
        return [scores for own in seen for scores in own]
