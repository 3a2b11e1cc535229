"""Lists the routes that suit each prompt, has the engine choose among them, and plans the decoding."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.caches import cache_kind_of
from hf_padkit.engine.choice import StrategyChoice, choose_strategy
from hf_padkit.engine.planner import reuse_of_images, warn_of_an_unused_cache, warn_one_at_a_time
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.engine.prefix_store import PrefixStore
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.image_trials import ImageTrial
from hf_padkit.engine.probe.session import Trial
from hf_padkit.engine.runner import Plan, Runner
from hf_padkit.engine.strategies.flat import FLAT_ROW
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import AS_GIVEN, Needs, Obstacle, Strategy
from hf_padkit.generation import route_trials as scenarios
from hf_padkit.generation.adapters import is_activated_by_tokens
from hf_padkit.generation.auditing import FirstLogits
from hf_padkit.generation.decoding import DecodingLoop, Route, Step
from hf_padkit.generation.requests import Request, captured
from hf_padkit.generation.routes.clips import ClipBatch, OneClipAtATime, can_share_a_batch, clip_batch
from hf_padkit.generation.routes.padded import PaddedBatch
from hf_padkit.generation.routes.ragged import RaggedBatch
from hf_padkit.generation.routes.stock import OneAtATime, StockLoop
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.introspection import has_fixed_frames, is_encoder_decoder
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.restoring import evaluating
from hf_padkit.models.state import lock_of
from hf_padkit.planning.prefixes import forks_of
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES


@dataclass(frozen=True)
class Decoding(Strategy):
    """A route as the chooser and the audit see it: the strategy that it builds on, and the trials that it must pass."""

    route: Callable[[Runner, int | None], Route] = OneAtATime
    basis: Strategy = AS_GIVEN
    trials: tuple[Trial, ...] = ()
    measure_savings: Callable[[nn.Module, ModelRules, Sequence[Request]], ModelRules] | None = None
    keeps_prefixes: bool = False

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        if not self.basis.applies(facts, needs):
            return Obstacle(f"padkit cannot replace its {facts.attention} attention")
        return self.basis.obstacle(facts, rules, needs)

    def verdict(self, rules: ModelRules | None) -> Verdict:
        assert rules is not None
        given_up = rules.verdicts.get(self.name, Verdict())
        verdicts = (given_up, *(rules.verdict(trial.name) for trial in (*scenarios.all_of(self.trials), *self.trials)))
        return next((verdict for verdict in verdicts if not verdict.safe), Verdict())

    def after(self, *trials: Trial) -> "Decoding":
        return replace(self, trials=trials)


def _with_prefill_savings(model: nn.Module, rules: ModelRules, requests: Sequence[Request]) -> ModelRules:
    """Try the savings of a padded prefill that these prompts could use."""
    contexts, pass_cost = [np.array(request.prompt[:-1]) for request in requests], pass_size_for(model, rules).pass_cost
    padding = len(contexts) * max(map(len, contexts)) - sum(map(len, contexts))
    if padding > pass_cost / 4:  # less is not worth a trial
        needs = Needs(share_prefixes=False).without(flat_row=Obstacle("a padded route fills a cache"))
        if choose_strategy(model, needs).strategy.skips_padding:
            rules = rules_for(model, [scenarios.compact_prefill])
    if not rules.encoder_decoder and forks_of(contexts, lambda _: pass_cost).forks:
        rules = rules_for(model, (), alternatives=[[scenarios.shared_prefill], [scenarios.shared_token_by_token]])
    return rules


RAGGED = Decoding("ragged generation", "flat", "prompts in one padding-free row", True, RaggedBatch, FLAT_ROW)
PADDED = Decoding(
    "padded generation", "left", "prompts in one padded batch", True, PaddedBatch, measure_savings=_with_prefill_savings
)
KEPT = replace(PADDED, name="kept generation", description="prompts that go on from a PrefixCache", keeps_prefixes=True)
STOCK_PADDED = Decoding("stock padded generation", "left", "a padded batch in Transformers' own loop", route=StockLoop)
STOCK_EQUAL = Decoding(
    "stock equal generation", "left", "a batch in Transformers' own loop", route=partial(StockLoop, batches="equal")
).after(trials.equal, scenarios.stock_equal)
STOCK_SINGLE = Decoding("stock single generation", "left", "one prompt", route=partial(StockLoop, batches="single"))
ONE_AT_A_TIME = Decoding("single generation", "left", "one prompt at a time")
CLIPS = Decoding("generation from clips", "right", "clips in one batch", route=ClipBatch).after(clip_batch)
ONE_CLIP = Decoding("generation from one clip", "right", "one clip at a time", route=OneClipAtATime)


class Routes:
    """The routes that one model could take, and the engine's choice among them."""

    def __init__(self, model: nn.Module, *, bitwise: bool = False) -> None:
        self._model, self._kind, self._has_encoder = model, cache_kind_of(model), is_encoder_decoder(model)
        self._window = min(self._kind.windows.values() if self._kind else (), default=np.inf)
        obstacle = None if self._kind else Obstacle("its cache holds more than keys, values and recurrent states")
        if is_activated_by_tokens(model):
            obstacle = Obstacle("its activated LoRA needs PEFT's own generate")
        ruled_out = dict.fromkeys((RAGGED.name, PADDED.name, KEPT.name), obstacle)
        self._needs = Needs(decoding=True, bitwise=bitwise).without(**ruled_out)
        self.choose = cache(self._choose)

    def _choose(self, *candidates: Decoding) -> tuple[Decoding, StrategyChoice]:
        among: dict[Strategy, Sequence[Trial]] = {route: scenarios.all_of(route.trials) for route in candidates}
        choice = choose_strategy(self._model, self._needs, among=among)
        return candidates[len(choice.obstacles)], choice

    def ragged(self, samples: int = 1) -> list[Decoding]:
        if self._has_encoder or (self._kind and self._kind.is_recurrent):
            return []
        needed = [trials.flat_on_padkit, scenarios.ragged, *[scenarios.ragged_samples] * (samples > 1)]
        return [RAGGED.after(*needed)]

    def padded(self, request: Request | None = None) -> list[Decoding]:
        needed = [trials.right, scenarios.padded_sources] if self._has_encoder else [trials.left, scenarios.padded]
        if request and len(request.prompt) <= 2 and self._kind and self._kind.is_recurrent:
            needed.append(scenarios.shortest_prompts)
        # This route keeps every token, which is wrong for a model that leaves its sliding window to its cache.
        if request and request.max_length > self._window:
            needed.append(scenarios.windows_in_the_mask)
        return [PADDED.after(*needed)]

    def kept(self, request: Request) -> list[Decoding]:
        return [] if self._has_encoder else [KEPT.after(*self.padded(request)[0].trials, scenarios.kept)]

    def stock_padded(self) -> list[Decoding]:
        sides = [trials.right, trials.left] if self._has_encoder else [trials.left]
        return [STOCK_PADDED.after(side, scenarios.stock_padded) for side in sides]

    def obstacle_to(self, candidates: Sequence[Decoding]) -> Obstacle | None:
        """Return why the last of these routes is not taken, or None if one of them is."""
        return self.choose(*candidates, ONE_AT_A_TIME)[1].obstacles.get(candidates[-1])


def why_finished_prompts_stay(model: nn.Module) -> Obstacle | None:
    """Return why the model has no route from which a finished prompt leaves, for `explain`."""
    routes = Routes(model)
    return routes.obstacle_to([*routes.ragged(), *routes.padded()])


def stock_generate_takes_left_padding(model: nn.Module) -> bool:
    """Return False only where a left-padded batch was seen to fail although prompts of equal length work."""
    routes = Routes(model)
    return not routes.obstacle_to(routes.stock_padded()) or bool(routes.obstacle_to([STOCK_EQUAL]))


@dataclass
class Router:
    """Plans the decoding of one call's prompts under one adapter."""

    model: PreTrainedModel
    rules: ModelRules
    collation: Collation
    max_batch_tokens: int | None
    bitwise: bool
    prefix_cache: PrefixCache | None = None

    def __post_init__(self) -> None:
        self._say_why = cache(partial(warn_one_at_a_time, self.rules))
        self._say_why_unkept = cache(partial(warn_of_an_unused_cache, self.rules))
        self._has_activated_adapter = is_activated_by_tokens(self.model)
        self._first_fault = min((fault.threshold for fault in self.rules.length_faults), default=np.inf)

    def ready(self, requests: Sequence[Request]) -> list[Request]:
        """Add all that the routes need. Options that a prompt cannot meet raise here, before any work."""
        model, rules = self.model, self.rules
        alone = [request.for_stock_generate(rules) for request in requests if _needs_stock_generate(request)]
        with lock_of(model), evaluating(model):
            return alone + captured(model, rules, [each for each in requests if not _needs_stock_generate(each)])

    def plan(self, requests: Sequence[Request], audit: Audit | None) -> Plan[Step]:
        """Plan for the prompts that take the same route as the first."""
        model, routes = self.model, Routes(self.model, bitwise=self.bitwise)
        choices = [routes.choose(*candidates) for candidates in self._candidates(routes, requests)]
        strategy = choices[0][0]
        requests = [each for each, (chosen, _) in zip(requests, choices, strict=True) if chosen.name == strategy.name]
        rules = rules_for(model, ())  # with what the trials of all these choices have found
        rules = strategy.measure_savings(model, rules, requests) if strategy.measure_savings else rules
        shown: list[Any] = [each.extras for each in requests for _ in range(each.rows) if IMAGES in each.extras]
        images = None if self.bitwise else reuse_of_images(model, self.collation, shown)
        runner = Runner(model, rules, infers=True, bitwise=self.bitwise and strategy.basis.skips_padding, images=images)
        runner.prefixes = PrefixStore(self.prefix_cache) if strategy.keeps_prefixes else None
        route = strategy.route(runner, self.max_batch_tokens)
        max_new_tokens = max(request.max_new_tokens for request in requests)
        groups: dict[Hashable, list[Request]] = defaultdict(list)
        for request in requests:
            groups[route.batch_key(request, max_new_tokens)].append(request)
        loop = DecodingLoop(route, groups.values())
        return Plan(runner, loop.passes(), loop.step, loop.halve, audit, FirstLogits(loop, strategy, requests))

    def _candidates(self, routes: Routes, requests: Sequence[Request]) -> list[list[Decoding]]:
        """Return for each request the routes that suit it, fastest first. The last is always safe."""
        several = sum(request.options.samples for request in requests) > 1  # else a trial costs more than it saves
        for_images = cache(partial(self._for_images, routes, requests))

        def candidates_for(request: Request) -> list[Decoding]:
            if not request.prompt and has_fixed_frames(self.model):
                return self._for_a_clip(request, several=several)
            if self.bitwise:
                return self._bitwise_route(routes, request)
            # PEFT finds an activated LoRA's tokens once for each prompt, and not for each row.
            if _needs_stock_generate(request) or (self._has_activated_adapter and request.rows > 1):
                return [ONE_AT_A_TIME]
            if request.extras:
                return for_images()
            return self._kept(routes, request) + (self._for_text(routes, request) if several else [STOCK_SINGLE])

        return list(map(candidates_for, requests))

    def _kept(self, routes: Routes, request: Request) -> list[Decoding]:
        if self.prefix_cache is None or request.options.needs_stock_loop or request.max_length > self._first_fault:
            return []
        if (kept := routes.kept(request)) and not (obstacle := routes.obstacle_to(kept)):
            return kept
        self._say_why_unkept(obstacle.reason if kept and obstacle else "it has an encoder")
        return []

    def _for_text(self, routes: Routes, request: Request) -> list[Decoding]:
        stock = [*routes.stock_padded(), STOCK_EQUAL, STOCK_SINGLE]
        if request.options.needs_stock_loop or request.max_length > self._first_fault:
            return stock
        return [*routes.ragged(request.options.samples), *routes.padded(request), *stock]

    def _for_images(self, routes: Routes, requests: Sequence[Request]) -> list[Decoding]:
        shown: list[Any] = [each.extras for each in requests if each.extras and not _needs_stock_generate(each)]
        if len(requests) == 1 or not (images := ImageTrial.of(self.collation, shown)):
            return [ONE_AT_A_TIME]
        beside_text = not routes.obstacle_to(routes.stock_padded())
        return [STOCK_PADDED.after(scenarios.stock_with_images(images, beside_text=beside_text)), ONE_AT_A_TIME]

    def _for_a_clip(self, request: Request, *, several: bool) -> list[Decoding]:
        if self.bitwise:
            self._say_why("its inputs are clips")
        elif several and can_share_a_batch(self.model, request):
            return [CLIPS, ONE_CLIP]
        return [ONE_CLIP]

    def _bitwise_route(self, routes: Routes, request: Request) -> list[Decoding]:
        """Return a route that does not depend on the other prompts."""
        if _needs_stock_generate(request) or request.extras or request.options.needs_stock_loop:
            cause = "its inputs or options need Transformers' own loop"
        elif request.max_length > self._first_fault:
            cause = "a long prompt would change its batch mates"
        elif not routes.ragged() or routes.obstacle_to(routes.ragged()):
            cause = "its prompts cannot be decoded in one row without padding"
        elif not (cause := self._why_bits_differ):
            return routes.ragged()
        self._say_why(cause)
        return [ONE_AT_A_TIME]

    @cached_property
    def _why_bits_differ(self) -> str:
        trial = scenarios.same_bits_decoding
        return rules_for(self.model, [trial]).verdict(trial.name).reason


def _needs_stock_generate(request: Request) -> bool:
    plain_images = IMAGES in request.extras and request.extras.keys() <= {"input_ids", IMAGES, *TOKEN_TYPES}
    return bool(request.options.one_at_a_time or (request.extras and not plain_images))
