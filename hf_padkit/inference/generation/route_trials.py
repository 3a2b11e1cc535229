"""The trials of generation: which routes give a model the scores that each prompt gets alone."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Literal

import torch
from torch import nn
from transformers import LogitsProcessorList

from hf_padkit.collate.collation import Collation
from hf_padkit.errors import describe
from hf_padkit.inference.generation.engine import Route
from hf_padkit.inference.generation.jobs import Job
from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.padded_batch import PaddedBatch
from hf_padkit.inference.generation.ragged_batch import RaggedBatch, cache_windows
from hf_padkit.inference.generation.requests import Request, captured
from hf_padkit.inference.generation.stock_loops import OneAtATime, StockLoop
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.introspection import device_of
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import Results, largest_gap
from hf_padkit.passes.planner import flat_row_fault
from hf_padkit.passes.runner import Runner
from hf_padkit.planning.budget import Budget
from hf_padkit.probe import trials
from hf_padkit.probe.cache import rules_for, verdict_as_it_runs
from hf_padkit.probe.image_trials import ImageTrial
from hf_padkit.probe.saving_trials import sparse_head
from hf_padkit.probe.session import Probe
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import Row

RouteName = Literal["ragged", "ragged samples", "shrinking", "padded", "equal"]

PROBED_LENGTH = 12
_STEPS = 3
_CERTAIN = 1000.0  # a score that sampling cannot pass over
_GREEDY = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "max_new_tokens": _STEPS, "use_cache": True}
_GREEDY_TO_THE_END = _GREEDY | dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"))
# A model's defaults for sampling may be ones that only greedy search accepts, such as a temperature of 0.
_SAMPLED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


def route_is_safe(model: nn.Module, route: RouteName) -> bool:
    if route == "ragged samples":
        return route_is_safe(model, "ragged") and rules_for(model, [ragged_samples]).verdict("ragged_samples").safe
    if route in ("ragged", "shrinking") and (rules_for(model, ()).encoder_decoder or cache_windows(model) is None):
        return False
    if route == "ragged":
        return not flat_row_fault(model) and rules_for(model, [ragged_batch]).verdict(ragged_batch.__name__).safe
    rules = rules_for(model, (trials.left, trials.equal) if route != "shrinking" else (trials.left, *trials.PADDING))
    pads = rules.verdict(rules.padded_kind() if rules.encoder_decoder else "left").safe
    if not rules.equal.safe or (route != "equal" and not pads) or (route == "shrinking" and not rules.right.safe):
        return False
    trial = {"shrinking": shrinking_batch, "padded": padded_batch, "equal": equal_prompts}[route]
    return rules_for(model, [trial]).verdict(trial.__name__).safe


def why_bits_would_differ(model: nn.Module) -> str:
    """Empty where a ragged batch gives each prompt the bits that it gets alone."""
    if not route_is_safe(model, "ragged"):
        return "its prompts cannot be decoded in one row without padding"
    return verdict_as_it_runs(model, same_bits_decoding).reason


def stock_generate_takes_left_padding(model: nn.Module) -> bool:
    """False only where a left-padded batch was seen to fail although prompts of equal length work."""
    return route_is_safe(model, "padded") or not route_is_safe(model, "equal")


def ragged_batch(probe: Probe) -> Verdict:
    if not (flat := probe.verdict(trials.flat_on_padkit)).safe:
        return flat
    probe.verdict(sparse_head)
    return _decodes_alike(probe, RaggedBatch(Runner(probe.model, probe.rules), Budget()))


def ragged_samples(probe: Probe) -> Verdict:
    return _decodes_alike(probe, RaggedBatch(Runner(probe.model, probe.rules), Budget()), (PROBED_LENGTH,), samples=2)


def shrinking_batch(probe: Probe) -> Verdict:
    return _decodes_alike(probe, PaddedBatch(Runner(probe.model, probe.rules), Budget(), always_shares=True))


def padded_batch(probe: Probe) -> Verdict:
    return _decodes_alike(probe, StockLoop(Runner(probe.model, probe.rules), Budget()))


def equal_prompts(probe: Probe) -> Verdict:
    return _decodes_alike(probe, StockLoop(Runner(probe.model, probe.rules), Budget()), (7, 7))


def takes_padded_images(model: nn.Module, collation: Collation, examples: Sequence[Example]) -> bool:
    if not (images := ImageTrial.of(collation, examples)):
        return False
    of_text = (5,) if route_is_safe(model, "padded") else ()

    def trial(probe: Probe) -> Verdict:
        return _decodes_alike(probe, StockLoop(Runner(probe.model, probe.rules), Budget()), of_text, images.samples())

    return rules_for(model, [images.named("decoding", trial)]).with_images("decoding").safe


def same_bits_decoding(probe: Probe) -> Verdict:
    script, route = (
        _Script(probe, (3, 4, 7, 19, 37)),
        RaggedBatch(Runner(probe.model, probe.rules, bitwise=True), Budget()),
    )
    try:
        with batch_invariant_kernels() as kernels:
            gap = largest_gap(script.scores(route, together=True), script.scores(route, together=False))
    except Exception as error:
        return Verdict("unknown", f"a batch fails with {describe(error)}")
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
    reference = probe.inputs.reference(alone, probe.rounding)
    try:
        scores = script.scores(route, together=True)
    except Exception as error:
        return Verdict("unknown", f"a batch fails with {describe(error)}")
    return Verdict() if reference.agrees(scores) else Verdict("examples_leak", "a batch gets other scores")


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
        with padkit_attention(self.model) if route.is_flat else nullcontext():
            if together and route.is_flat and len(jobs) > 1:
                route.step(jobs[:-1])  # so that the last prompt joins others that are under way
            for group in [jobs] if together else [[job] for job in jobs]:
                while running := [job for job in group if job.rows]:
                    route.step(running)
        return [scores for own in seen for scores in own]
