"""Gives each prompt the fastest route that is safe for its model, its options and its length."""

from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.planner import warn_one_at_a_time
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.runner import Runner, reuse_of_images
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Obstacle
from hf_padkit.generation.adapters import is_activated_by_tokens
from hf_padkit.generation.auditing import PrefillAudit
from hf_padkit.generation.engine import Route, decode
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.requests import Request, captured
from hf_padkit.generation.route_trials import (
    engine_route,
    masks_apply_the_windows,
    route_is_safe,
    takes_padded_images,
    try_compact_prefill,
    why_bits_would_differ,
)
from hf_padkit.generation.routes.cache_kinds import cache_kind_of
from hf_padkit.generation.routes.cache_size import cache_budget
from hf_padkit.generation.routes.ragged_batch import RaggedBatch
from hf_padkit.generation.routes.stock_loops import OneAtATime, StockLoop
from hf_padkit.generation.routes.transcribing import ClipBatch, OneClipAtATime, can_share_a_batch, clip_batch
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import device_of, has_fixed_frames
from hf_padkit.models.restoring import evaluating
from hf_padkit.models.state import given_up_for, lock_of
from hf_padkit.planning.budget import Budget
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES

# This many clips share a batch on a CPU, and elsewhere. Each holds keys and values for 1,500 frames.
_CLIPS_AT_A_TIME = {True: 16, False: 64}

RouteKey = tuple[type[Route], Hashable]
"""It holds a route, and what prompts must have in common to share one of its batches."""


@dataclass
class Router:
    runner: Runner
    collation: Collation
    max_batch_tokens: int | None
    bitwise: bool

    def __post_init__(self) -> None:
        model = self.runner.model
        self._is_safe = cache(partial(route_is_safe, model))
        self._say_why = cache(partial(warn_one_at_a_time, self.runner.rules))
        self._bits_differ = cache(partial(why_bits_would_differ, model))
        # Every pass of a sharded model is a collective, and the other processes may have other prompts.
        self._audit = None if is_sharded(model) else Audit(model, every_call=True)
        self._pads_images = False
        self._has_activated_adapter = is_activated_by_tokens(model)
        kind = cache_kind_of(model)
        self._window = min(kind.windows.values() if kind else (), default=np.inf)
        self._masks_apply_the_windows = cache(partial(masks_apply_the_windows, model))
        self._first_fault = min((fault.threshold for fault in self.runner.rules.length_faults), default=np.inf)

    def ready(self, requests: Sequence[Request]) -> list[Request]:
        """Adds all that their routes need. Options that a prompt cannot meet raise here, before any work."""
        model, rules = self.runner.model, self.runner.rules
        alone = [one.for_stock_generate(rules) for one in requests if _needs_stock_generate(one)]
        with lock_of(model), evaluating(model):
            return alone + captured(model, rules, [one for one in requests if not _needs_stock_generate(one)])

    def decode(self, requests: Sequence[Request]) -> Generator[list[Job], None, None]:
        """Yields after each step the jobs that have finished or failed."""
        shown: list[Any] = [one.extras for one in requests for _ in range(one.rows) if IMAGES in one.extras]
        self.runner.images = None if self.bitwise else reuse_of_images(self.runner.model, self.collation, shown)
        while requests:
            unfinished: list[Request] = []
            for (kind, _), group in self._groups(requests).items():
                check = PrefillAudit(self._audit, group) if self._audit else None
                is_given_up = kind.name() in given_up_for(self.runner.model)
                unfinished += group if is_given_up else (yield from decode(self._route(kind, group), group, check))
            requests = unfinished

    def _groups(self, requests: Sequence[Request]) -> dict[RouteKey, list[Request]]:
        groups: dict[RouteKey, list[Request]] = defaultdict(list)
        given_up = given_up_for(self.runner.model)
        self._engine_route = cache(partial(engine_route, self.runner.model))  # an audit may have changed the answer
        several = sum(request.options.samples for request in requests) > 1
        most = max((request.most_new_tokens for request in requests), default=0)
        shown: list[Any] = [one.extras for one in requests if IMAGES in one.extras and not _needs_stock_generate(one)]
        if shown and len(requests) > 1 and not self.bitwise:
            self._pads_images = takes_padded_images(self.runner.model, self.collation, shown)
        for request in requests:
            if not request.prompt and has_fixed_frames(self.runner.model):
                key = self._for_a_clip(request, several)
            else:
                key = self._to_the_bit(request) if self.bitwise else self._fastest(request, most, several)
            groups[(OneAtATime, None) if key[0].name() in given_up else key].append(request)
        return groups

    def _for_a_clip(self, request: Request, several: bool) -> RouteKey:
        model = self.runner.model
        if self.bitwise:
            self._say_why("its inputs are clips")
        elif (
            several and can_share_a_batch(model, request) and rules_for(model, [clip_batch]).verdict("clip_batch").safe
        ):
            return ClipBatch, (request.options, request.own_limit)
        return OneClipAtATime, None

    def _to_the_bit(self, request: Request) -> RouteKey:
        """It must not depend on the other prompts."""
        cause = "its inputs or options need Transformers' own loop"
        if not (_needs_stock_generate(request) or request.extras or request.options.needs_stock_loop):
            too_long = len(request.prompt) + request.most_new_tokens > self._first_fault
            cause = "a long prompt would change its batch mates" if too_long else self._bits_differ()
        if cause:
            self._say_why(cause)
        return OneAtATime if cause else RaggedBatch, None

    def _fastest(self, request: Request, most_new_tokens: int, several: bool) -> RouteKey:
        if _needs_stock_generate(request) or (request.extras and not self._pads_images):
            return OneAtATime, None
        if self._has_activated_adapter and request.rows > 1:  # PEFT finds its tokens once for each prompt, not row
            return OneAtATime, None
        if not several:  # a trial would cost more than it could save
            return StockLoop, None
        if not (request.options.needs_stock_loop or request.extras) and (kind := self._in_the_engine(request)):
            return kind, None if kind.is_continuous else request.rows
        return self._in_the_stock_loop(request, most_new_tokens)

    def _in_the_engine(self, request: Request) -> type[Route] | None:
        """A finished row leaves these routes, so none grows beyond its own length."""
        longest = len(request.prompt) + request.most_new_tokens
        if longest > self._first_fault:
            return None
        kind = self._engine_route(several_samples=request.options.samples > 1)
        if isinstance(kind, Obstacle):
            return None
        outgrows_a_window = kind is not RaggedBatch and longest > self._window
        return None if outgrows_a_window and not self._masks_apply_the_windows() else kind

    def _in_the_stock_loop(self, request: Request, most_new_tokens: int) -> RouteKey:
        rules, options, length = self.runner.rules, request.options, len(request.prompt)
        pads = bool(request.extras) or self._is_safe("padded")
        if not (pads or self._is_safe("equal")) or any(fault.across_rows for fault in rules.length_faults):
            return StockLoop, request.number
        # Finished rows keep decoding here, so every row may grow by the batch's largest allowance.
        limit = min(self._first_fault, np.inf if rules.encoder_decoder else rules.hard_limit or np.inf)
        unpadded = not pads or length + most_new_tokens > limit
        alike_to_the_end = options.beams > 1 or length + most_new_tokens > limit
        return StockLoop, (options, length * unpadded, request.most_new_tokens * alike_to_the_end, pads)

    def _route(self, kind: type[Route], requests: Sequence[Request]) -> Route:
        if len({len(request.prompt) for request in requests}) > 1:
            try_compact_prefill(self.runner.model, kind)
        rules = rules_for(self.runner.model, ())  # with what the trials of the routes have found
        runner = replace(self.runner, rules=rules, bitwise=self.bitwise and kind is RaggedBatch)
        default, pass_size = cache_budget(runner.model), pass_size_for(runner.model, runner.rules)
        positions, batch_cost = default.positions, default.batch_cost
        if kind is StockLoop:  # it prefills the padding too, and decodes finished rows
            positions, batch_cost = min(positions, 8 * pass_size.tokens), 8 * pass_size.pass_cost
        if kind is ClipBatch:
            return kind(
                runner,
                Budget(_CLIPS_AT_A_TIME[device_of(runner.model).type == "cpu"], self.max_batch_tokens),
                batch_cost,
            )
        return kind(runner, Budget(default.rows, self.max_batch_tokens or positions), batch_cost)


def _needs_stock_generate(request: Request) -> bool:
    plain_images = IMAGES in request.extras and request.extras.keys() <= {"input_ids", IMAGES, *TOKEN_TYPES}
    return bool(request.options.one_at_a_time or (request.extras and not plain_images))
