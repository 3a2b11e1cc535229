"""The trials of generation: a table of scenarios, in each of which a prompt must get the scores of its single run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from transformers import LogitsProcessorList

from hf_padkit.engine.caches import cache_kind_of
from hf_padkit.engine.kept_scoring import why_nothing_can_be_kept
from hf_padkit.engine.prefill import COMPACT_PREFILL, SHARED_PREFILL, SHARED_TOKEN_BY_TOKEN
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.engine.prefix_store import PrefixStore
from hf_padkit.engine.probe.image_trials import ImageTrial
from hf_padkit.engine.probe.session import Probe, Trial, has_own_kernel, trial
from hf_padkit.engine.probe.trials import sparse_head
from hf_padkit.engine.runner import Runner
from hf_padkit.generation.decoding import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.options import GREEDY_TO_THE_END, Options
from hf_padkit.generation.requests import Request, captured
from hf_padkit.generation.routes.padded import PaddedBatch
from hf_padkit.generation.routes.ragged import RaggedBatch
from hf_padkit.generation.routes.stock import OneAtATime, StockLoop
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.introspection import configs_of, device_of
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.patching import patch
from hf_padkit.models.tolerance import Results, largest_gap
from hf_padkit.rows.field_table import Example

_SMALL_WINDOW = 2
_CERTAIN = 1000.0  # a score that sampling cannot pass over
# A model's defaults for sampling may be ones that only greedy search accepts, such as a temperature of 0.
_SAMPLED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


@dataclass(frozen=True)
class Prompt:
    """A made-up prompt."""

    length: int
    shared: int = 2
    """The number of its first tokens that come from a stem common to all."""
    is_checked: bool = False
    """Whether it also runs alone, which takes a pass for each step. The others are only its batch mates."""
    ends_early: bool = False
    joins_late: bool = False


# The checked prompt is padded, copies its stem, moves into the place of one that has finished, and is joined by one.
_AMONG_OTHERS = (Prompt(10, ends_early=True), Prompt(4), Prompt(7, is_checked=True), Prompt(12, joins_late=True))
# It goes on from the state of one token, and then in pieces of 4, 2 and 1, beside a row with a longer past.
_FORKING = (Prompt(14, shared=1), Prompt(6, shared=4), Prompt(12, shared=4, is_checked=True))


@dataclass(frozen=True)
class Scenario:
    name: str
    route: Callable[[Runner], Route]
    prompts: tuple[Prompt, ...] = _AMONG_OTHERS
    steps: int = 3
    samples: int = 1
    images: Sequence[Example] = ()
    """Further prompts, which are all checked."""
    narrows_windows: bool = False
    """Whether the model's sliding windows are made so small that tiny prompts outgrow them."""
    has_a_history: bool = False
    """Whether the beginning of each prompt has been generated from before, into a `PrefixCache`."""
    also: tuple[Trial, ...] = ()
    """The trials of savings that the route makes where they pass."""

    def as_trial(self) -> Trial:
        return Trial(self.name, self.verdict)

    def verdict(self, probe: Probe) -> Verdict:
        for saving in self.also:
            probe.verdict(saving)
        if self.has_a_history and not (verdict := why_nothing_can_be_kept(probe.model)).safe:
            return verdict
        with ExitStack() as stack:
            if self.narrows_windows and not _narrow_windows(probe, stack):
                return Verdict("unknown", "its sliding windows could not be narrowed for the trial")
            script = _Script(probe, self)
            # A saving of the prefill is switched on by a safe verdict of its own name.
            runner = Runner(probe.model, probe.rules.with_verdicts({self.name: Verdict()}))
            alone = probe.inputs.reference(partial(script.scores_alone, OneAtATime(runner)), probe.rounding)
            if self.has_a_history:
                runner = replace(runner, prefixes=PrefixStore(PrefixCache(), worth_a_snapshot=1))
                script.generate_the_beginnings(self.route(runner))
            if alone.agrees(script.scores_together(self.route(runner))):
                return Verdict()
        return Verdict("examples_leak", "a batch gets other scores")


_sharing_everything = partial(PaddedBatch, pass_cost=0)
_TWO_SAMPLES = (Prompt(12, is_checked=True),)
_WITHOUT_A_STATE = (Prompt(5), Prompt(1, is_checked=True), Prompt(2, is_checked=True))
_GOING_ON = (Prompt(14), Prompt(11, is_checked=True), Prompt(7, shared=4))
_EQUAL = (Prompt(7, ends_early=True), Prompt(7, is_checked=True), Prompt(7))

ragged = Scenario("ragged_decoding", RaggedBatch, also=(sparse_head,)).as_trial()
ragged_samples = Scenario("ragged_samples", RaggedBatch, _TWO_SAMPLES, samples=2).as_trial()
padded = Scenario("padded_decoding", PaddedBatch).as_trial()
padded_sources = Scenario("encoder_decoder_decoding", PaddedBatch, samples=2).as_trial()
shortest_prompts = Scenario("shortest_prompts", PaddedBatch, _WITHOUT_A_STATE, steps=2).as_trial()
windows_in_the_mask = Scenario("windows_in_the_mask", PaddedBatch, narrows_windows=True).as_trial()
compact_prefill = Scenario(COMPACT_PREFILL, PaddedBatch, _AMONG_OTHERS[:3], steps=1).as_trial()
shared_prefill = Scenario(SHARED_PREFILL, _sharing_everything, _FORKING, steps=2).as_trial()
shared_token_by_token = Scenario(SHARED_TOKEN_BY_TOKEN, _sharing_everything, _FORKING, steps=2).as_trial()
kept = Scenario("kept_decoding", _sharing_everything, _GOING_ON, steps=2, has_a_history=True).as_trial()
stock_padded = Scenario("stock_padded_decoding", StockLoop).as_trial()
stock_equal = Scenario("stock_equal_decoding", StockLoop, _EQUAL).as_trial()


def all_of(trials: Sequence[Trial]) -> list[Trial]:
    """Return a trial that runs these in turn and stops at the first that fails, or none where there are none."""
    return (
        [Trial(" and ".join(each.name for each in trials), partial(_first_failure, trials))]
        if trials[1:]
        else [*trials]
    )


def _first_failure(trials: Sequence[Trial], probe: Probe) -> Verdict:
    return next((verdict for verdict in map(probe.verdict, trials) if not verdict.safe), Verdict())


def stock_with_images(images: ImageTrial, *, beside_text: bool) -> Trial:
    def decoding(probe: Probe) -> Verdict:
        text = (Prompt(5, is_checked=True),) if beside_text else ()
        return Scenario("decoding", StockLoop, text, images=images.samples()).verdict(probe)

    return images.named("decoding", decoding)


@trial(kernels="real")
def same_bits_decoding(probe: Probe) -> Verdict:
    prompts = tuple(Prompt(length, is_checked=True, joins_late=length > 20) for length in (3, 4, 7, 19, 37))
    script = _Script(probe, Scenario("same_bits_decoding", RaggedBatch, prompts))
    route = RaggedBatch(Runner(probe.model, probe.rules, bitwise=True))
    with batch_invariant_kernels() as kernels:
        gap = largest_gap(script.scores_together(route), script.scores_alone(route))
    cause = kernels.why_bits_differ(gap)
    return Verdict("unknown", cause) if cause else Verdict()


def _narrow_windows(probe: Probe, stack: ExitStack) -> bool:
    """Narrow the windows until `stack` closes, and return whether that has reached them all."""
    if has_own_kernel(probe.rules):  # it is told the window that each layer was built with
        return False
    for config in configs_of(probe.model):
        name = config.attribute_map.get("sliding_window", "sliding_window")
        if isinstance(vars(config).get(name), int):
            stack.enter_context(patch(config, **{name: _SMALL_WINDOW}))
    kind = cache_kind_of(probe.model)
    return kind is not None and set(kind.windows.values()) == {_SMALL_WINDOW}


class _Steering:
    """A processor that records one prompt's scores, and makes each of its samples take the given tokens in turn."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.seen = tokens, list[torch.Tensor]()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = [[self.tokens[(len(self.seen) + sample) % len(self.tokens)]] for sample in range(len(scores))]
        self.seen.append(scores.flatten().clone())
        return torch.zeros_like(scores).scatter_(1, input_ids.new_tensor(chosen), _CERTAIN)


class _Script:
    """A scenario's tokens. Every run is made to take the same ones, so that a near tie cannot set two apart."""

    def __init__(self, probe: Probe, scenario: Scenario) -> None:
        self.model: nn.Module = probe.model
        self.rules, self.steps, inputs = probe.rules, scenario.steps, probe.inputs
        self.options = GREEDY_TO_THE_END | {"max_new_tokens": scenario.steps}
        self.options |= _SAMPLED | {"num_return_sequences": scenario.samples} if scenario.samples > 1 else {}
        stem, self.new_tokens = inputs.tokens(4).tolist(), inputs.tokens(3).tolist()
        self.prompts: list[tuple[Prompt, list[int], Example | None]] = []
        for prompt in scenario.prompts:
            length = (
                min(prompt.length, self.rules.hard_limit - scenario.steps) if self.rules.hard_limit else prompt.length
            )
            rest = inputs.example(length - prompt.shared).tolist() if length > prompt.shared else []
            self.prompts.append((prompt, stem[: length - len(rest)] + rest, None))
        for example in scenario.images:
            ids = example["input_ids"].tolist()
            self.prompts.append((Prompt(len(ids), is_checked=True), ids, example))

    def scores_alone(self, route: Route) -> Results:
        checked = [number for number, (prompt, _, _) in enumerate(self.prompts) if prompt.is_checked]
        return [scores for number in checked for scores in self._scores(route, [number])]

    def scores_together(self, route: Route) -> Results:
        return self._scores(route, range(len(self.prompts)))

    def generate_the_beginnings(self, route: Route) -> None:
        """Have the first two prompts generated as far as a few tokens before their ends."""
        whole, scripted = self.prompts, self.new_tokens
        for prompt, ids, _ in whole[:2]:
            self.prompts, self.new_tokens = [(replace(prompt, is_checked=True), ids[:-6], None)], ids[-6:]
            self._scores(route, [0])
        self.prompts, self.new_tokens = whole, scripted

    def _scores(self, route: Route, numbers: Sequence[int]) -> Results:
        """Decode these prompts, and return the scores of the checked ones at each step."""
        steerings = [_Steering(self.new_tokens) for _ in numbers]
        requests = captured(self.model, self.rules, list(map(self._request, numbers, steerings)))
        jobs, prompts = (
            [Job(request, device_of(self.model)) for request in requests],
            [self.prompts[n][0] for n in numbers],
        )

        def step(jobs: Sequence[Job]) -> None:
            running = [job for job in jobs if job.rows]
            list(route.runner.run([route.pass_for(running)], lambda _: route.step(running)))

        early = [job for job, prompt in zip(jobs, prompts, strict=True) if not prompt.joins_late]
        if route.is_continuous and 0 < len(early) < len(jobs):
            for _ in range(self.steps - 1):
                step(early)
        checked = [place for place, prompt in enumerate(prompts) if prompt.is_checked]
        while any(jobs[place].rows for place in checked):
            step(jobs)
        route.forget()
        for request in requests:
            request.options.user_state.show()
        return [scores for place in checked for scores in steerings[place].seen]

    def _request(self, number: int, steering: _Steering) -> Request:
        prompt, ids, example = self.prompts[number]
        options = Options(self.model, None, self.options | {"logits_processor": LogitsProcessorList([steering])})
        return Request(number, ids, options, 1 if prompt.ends_early else None, example or {}, seed=0)
