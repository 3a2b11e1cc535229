"""The trials of generation: which routes give a model the scores that each prompt gets alone."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal

import torch
from torch import nn
from transformers import LogitsProcessorList

from hf_padkit.batches.collation import Collation, Side
from hf_padkit.engine.choice import choose_strategy, safe_strategies
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.compact_trials import compact
from hf_padkit.engine.probe.image_trials import ImageTrial
from hf_padkit.engine.probe.saving_trials import sparse_head
from hf_padkit.engine.probe.session import Probe, Trial, has_own_kernel, trial
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.compact import COMPACT
from hf_padkit.engine.strategies.flat import FLAT_ROW
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS, LEFT_PADDING, RIGHT_PADDING
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Strategy
from hf_padkit.generation.adapters import is_activated_by_tokens
from hf_padkit.generation.engine import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.options import GREEDY_TO_THE_END, Options
from hf_padkit.generation.requests import Request, captured
from hf_padkit.generation.routes.cache_kinds import cache_kind_of
from hf_padkit.generation.routes.encoder_decoder_batch import EncoderDecoderBatch
from hf_padkit.generation.routes.padded_batch import PaddedBatch, PaddedBatchTokenByToken
from hf_padkit.generation.routes.prefill import COMPACT_PREFILL
from hf_padkit.generation.routes.ragged_batch import RaggedBatch
from hf_padkit.generation.routes.stock_loops import OneAtATime, StockLoop
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.introspection import configs_of, device_of, is_encoder_decoder
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.patching import patch
from hf_padkit.models.state import given_up_for
from hf_padkit.models.tolerance import Results, largest_gap
from hf_padkit.planning.budget import Budget
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import Row

RouteName = Literal["ragged", "ragged samples", "shrinking", "token by token", "encoder-decoder", "padded", "equal"]

_LONGEST = 12
_LENGTHS = (3, 7, _LONGEST)
# These give a row with no state, one with the state of a single token, and a pass that goes on from two lengths.
_RECURRENT_LENGTHS = (1, 2, 5, 9, _LONGEST)
_STEPS = 3
_SMALL_WINDOW = 2
_NEVER_PAYS = 10**9
_CERTAIN = 1000.0  # a score that sampling cannot pass over
# A model's defaults for sampling may be ones that only greedy search accepts, such as a temperature of 0.
_SAMPLED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


def route_is_safe(model: nn.Module, route: RouteName, *, bitwise: bool = False) -> bool:
    return obstacle_to(model, route, bitwise=bitwise) is None


def engine_route(model: nn.Module, *, several_samples: bool = False) -> type[Route] | Obstacle:
    """Gives the fastest safe route from which finished prompts leave, or says why the model has none.

    This is the one choice that both `generate` and `explain` read.
    """
    kind = cache_kind_of(model)
    candidates: dict[RouteName, type[Route]]
    if is_encoder_decoder(model):
        candidates = {"encoder-decoder": EncoderDecoderBatch}
    elif kind and kind.is_recurrent:
        candidates = {"shrinking": PaddedBatch, "token by token": PaddedBatchTokenByToken}
    else:
        candidates = {"ragged samples" if several_samples else "ragged": RaggedBatch, "shrinking": PaddedBatch}
    obstacle: Obstacle | None = None
    for name, route in candidates.items():
        failure = given_up_for(model).get(route.name())
        if (obstacle := Obstacle(failure.reason) if failure else obstacle_to(model, name)) is None:
            return route
    assert obstacle is not None
    return obstacle


def obstacle_to(model: nn.Module, route: RouteName, *, bitwise: bool = False) -> Obstacle | None:
    """A route needs a cache that it can handle and a strategy that is safe, and then must pass its own trials."""
    if obstacle := _obstacle_in_the_model(model, route) or _obstacle_to_the_strategy(model, route, bitwise=bitwise):
        return obstacle
    for one in _TRIALS[route]:
        if not (verdict := rules_for(model, [one]).verdict(one.name)).safe:
            return Obstacle(verdict.reason)
    return None


def _obstacle_in_the_model(model: nn.Module, route: RouteName) -> Obstacle | None:
    if route in ("padded", "equal"):
        return None
    if is_activated_by_tokens(model):
        return Obstacle("its activated LoRA needs PEFT's own generate")
    if (kind := cache_kind_of(model)) is None:
        return Obstacle("its cache holds more than keys, values and recurrent states")
    if is_encoder_decoder(model) != (route == "encoder-decoder"):
        return Obstacle("it has an encoder" if is_encoder_decoder(model) else "it has no encoder")
    if kind.is_recurrent and route not in ("shrinking", "token by token"):
        return Obstacle("its cache holds recurrent states")
    return None


def _obstacle_to_the_strategy(model: nn.Module, route: RouteName, *, bitwise: bool) -> Obstacle | None:
    side: Side | None = None if is_encoder_decoder(model) else "left"
    is_ragged = route in ("ragged", "ragged samples")
    needs = Needs(decoding=True, bitwise=bitwise, side=side, share_prefixes=False, padding_free=is_ragged and "auto")
    if route == "equal":
        needs = needs.without(padding=Obstacle("prompts of equal length were asked for"))
    choice, wanted = next(safe_strategies(model, needs)), _strategies_for(model, route)
    if choice.strategy in wanted:
        return None
    return choice.obstacles.get(wanted[0]) or list(choice.obstacles.values())[-1]


def _strategies_for(model: nn.Module, route: RouteName) -> list[Strategy]:
    """One of these must be the strategy that is chosen for decoding."""
    if route in ("ragged", "ragged samples"):
        return [FLAT_ROW]
    if route == "equal":
        return [EQUAL_LENGTHS]
    if is_encoder_decoder(model):
        return [RIGHT_PADDING, LEFT_PADDING] if route == "padded" else [RIGHT_PADDING]
    return [LEFT_PADDING]


def try_compact_prefill(model: nn.Module, route: type[Route]) -> None:
    """The prefill of a padded route skips its padding once the model's rules hold this verdict."""
    needs = Needs(share_prefixes=False).without(flat_row=Obstacle("a padded route fills a cache"))
    if issubclass(route, PaddedBatch | EncoderDecoderBatch) and choose_strategy(model, needs).strategy == COMPACT:
        rules_for(model, [compact_prefill])


def masks_apply_the_windows(model: nn.Module) -> bool:
    """The padded routes keep every token, which is wrong for a model that leaves its sliding window to its cache."""
    return rules_for(model, [windows_in_the_mask]).verdict(windows_in_the_mask.name).safe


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
    return _decodes_alike(probe, [_on(probe, RaggedBatch)])


@trial()
def ragged_samples(probe: Probe) -> Verdict:
    return _decodes_alike(probe, [_on(probe, RaggedBatch)], (_LONGEST,), samples=2)


@trial()
def shrinking_batch(probe: Probe) -> Verdict:
    return _padded_batch_decodes_alike(probe, PaddedBatch)


@trial()
def continued_token_by_token(probe: Probe) -> Verdict:
    return _padded_batch_decodes_alike(probe, PaddedBatchTokenByToken)


@trial()
def compact_prefill(probe: Probe) -> Verdict:
    probe.verdict(compact)
    runner = Runner(probe.model, probe.rules.with_verdicts({COMPACT_PREFILL: Verdict()}))
    if probe.rules.encoder_decoder:
        return _decodes_alike(probe, [EncoderDecoderBatch(runner, Budget())])
    routes = [PaddedBatchTokenByToken(runner, Budget(), pass_cost=cost) for cost in (0, _NEVER_PAYS)]
    return _decodes_alike(probe, routes, _RECURRENT_LENGTHS)


def _padded_batch_decodes_alike(probe: Probe, route: type[PaddedBatch]) -> Verdict:
    """The prompts run once with every beginning shared, and once with none."""
    is_recurrent = (kind := cache_kind_of(probe.model)) is not None and kind.is_recurrent
    for side in [trials.left] if is_recurrent else [trials.left, trials.right]:
        if not (verdict := probe.verdict(side)).safe:
            return verdict
    lengths = _RECURRENT_LENGTHS if is_recurrent else _LENGTHS
    runner = Runner(probe.model, probe.rules)
    return _decodes_alike(probe, [route(runner, Budget(), pass_cost=cost) for cost in (0, _NEVER_PAYS)], lengths)


@trial()
def encoder_decoder_batch(probe: Probe) -> Verdict:
    return _decodes_alike(probe, [_on(probe, EncoderDecoderBatch)], (3, _LONGEST), samples=2)


@trial()
def windows_in_the_mask(probe: Probe) -> Verdict:
    """The windows are narrowed for the trial, so that tiny prompts outgrow them."""
    if has_own_kernel(probe.rules):
        return Verdict("unknown", "its attention kernel is told the window, which the trial cannot narrow")
    with ExitStack() as stack:
        for config in configs_of(probe.model):
            name = config.attribute_map.get("sliding_window", "sliding_window")
            if isinstance(vars(config).get(name), int):
                stack.enter_context(patch(config, **{name: _SMALL_WINDOW}))
        kind = cache_kind_of(probe.model)
        if kind is None or set(kind.windows.values()) != {_SMALL_WINDOW}:
            return Verdict("unknown", "its windows could not be narrowed for the trial")
        if probe.rules.encoder_decoder:
            return _decodes_alike(probe, [_on(probe, EncoderDecoderBatch)])
        return _padded_batch_decodes_alike(probe, PaddedBatchTokenByToken)


@trial()
def padded_batch(probe: Probe) -> Verdict:
    return _decodes_alike(probe, [_on(probe, StockLoop)])


@trial()
def equal_prompts(probe: Probe) -> Verdict:
    return _decodes_alike(probe, [_on(probe, StockLoop)], (7, 7))


_TRIALS: dict[RouteName, tuple[Trial, ...]] = {
    "ragged": (ragged_batch,),
    "ragged samples": (ragged_batch, ragged_samples),
    "shrinking": (shrinking_batch,),
    "token by token": (continued_token_by_token,),
    "encoder-decoder": (encoder_decoder_batch,),
    "padded": (padded_batch,),
    "equal": (equal_prompts,),
}


def takes_padded_images(model: nn.Module, collation: Collation, examples: Sequence[Example]) -> bool:
    if not (images := ImageTrial.of(collation, examples)):
        return False
    of_text = (5,) if route_is_safe(model, "padded") else ()

    def decoding(probe: Probe) -> Verdict:
        return _decodes_alike(probe, [_on(probe, StockLoop)], of_text, images.samples())

    return rules_for(model, [images.named("decoding", decoding)]).with_images("decoding").safe


@trial(kernels="real")
def same_bits_decoding(probe: Probe) -> Verdict:
    script = _Script(probe, (3, 4, 7, 19, 37))
    route = RaggedBatch(Runner(probe.model, probe.rules, bitwise=True), Budget())
    with batch_invariant_kernels() as kernels:
        gap = largest_gap(script.scores(route, together=True), script.scores(route, together=False))
    cause = kernels.why_bits_differ(gap)
    return Verdict("unknown", cause) if cause else Verdict()


def _on(probe: Probe, route: type[Route]) -> Route:
    return route(Runner(probe.model, probe.rules), Budget())


def _decodes_alike(
    probe: Probe,
    routes: Sequence[Route],
    lengths: Sequence[int] = _LENGTHS,
    images: Sequence[Example] = (),
    samples: int = 1,
) -> Verdict:
    script = _Script(probe, lengths, images, samples)
    alone = probe.inputs.reference(partial(script.scores, _on(probe, OneAtATime), together=False), probe.rounding)
    if all(alone.agrees(script.scores(route, together=True)) for route in routes):
        return Verdict()
    return Verdict("examples_leak", "a batch gets other scores")


class _Steering:
    """This processor records one prompt's scores, and makes each of its samples take the given tokens in turn."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.seen = tokens, list[torch.Tensor]()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = [[self.tokens[(len(self.seen) + sample) % _STEPS]] for sample in range(len(scores))]
        self.seen.append(scores.flatten().clone())
        return torch.zeros_like(scores).scatter_(1, input_ids.new_tensor(chosen), _CERTAIN)


class _Script:
    """Its prompts begin alike. Every run is made to take the same tokens, so that a near tie cannot set two apart."""

    def __init__(self, probe: Probe, lengths: Sequence[int], images: Sequence[Example] = (), samples: int = 1) -> None:
        self.model, self.rules, probe_inputs = probe.model, probe.rules, probe.inputs
        self.options = GREEDY_TO_THE_END | {"max_new_tokens": _STEPS}
        self.options |= _SAMPLED | {"num_return_sequences": samples} if samples > 1 else {}
        beginning, self.tokens = probe_inputs.tokens(2).tolist(), probe_inputs.tokens(_STEPS).tolist()
        longest = self.rules.hard_limit - _STEPS if self.rules.hard_limit else max(lengths, default=0)
        self.prompts = [
            beginning + probe_inputs.example(min(length, longest) - 2).tolist() if length > 2 else beginning[:length]
            for length in lengths
        ]
        self.extras: list[Row] = [*[{}] * len(lengths), *images]
        self.prompts += [example["input_ids"].tolist() for example in images]

    def scores(self, route: Route, *, together: bool) -> Results:
        steerings = [_Steering(self.tokens) for _ in self.prompts]
        requests = [self._request(number, steering) for number, steering in enumerate(steerings)]
        if not isinstance(route, OneAtATime):
            requests = captured(self.model, self.rules, requests)
        jobs = [Job(request, device_of(self.model)) for request in requests]

        def step(running: Sequence[Job]) -> None:
            list(route.runner.run([route.pass_for(running)], lambda _: route.step(running)))

        if together and route.is_continuous and len(jobs) > 1:
            step(jobs[:-1])  # so that the last prompt joins others that are under way
        for group in [jobs] if together else [[job] for job in jobs]:
            while running := [job for job in group if job.rows]:
                step(running)
        for request in requests:
            request.options.user_state.show()
        return [scores for steering in steerings for scores in steering.seen]

    def _request(self, number: int, steering: _Steering) -> Request:
        """The first of several prompts ends a step early, so that the others go on without it."""
        options = Options(self.model, None, self.options | {"logits_processor": LogitsProcessorList([steering])})
        limit = _STEPS - 1 if number == 0 and len(self.prompts) > 1 else None
        return Request(number, self.prompts[number], options, limit, self.extras[number], seed=0)
