"""The one loop of generation: admit waiting prompts, take a step, retire those that have finished."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

import numpy as np
import torch

from hf_padkit.engine.caches import CacheBudget, cache_budget
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.strategy import AS_GIVEN, Pass, Strategy
from hf_padkit.errors import PadkitWarning, describe, ran_out_of_memory
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.requests import Request
from hf_padkit.models.introspection import device_of
from hf_padkit.planning.budget import Budget
from hf_padkit.planning.splitting import split_cheapest


class Route(ABC):
    """A way to decode prompts together. By default it plans them into batches, each of which starts at once."""

    strategy: ClassVar[Strategy] = AS_GIVEN
    """The strategy that readies the model for each step."""
    is_continuous = False
    """Whether a waiting prompt can join those that are under way."""
    runs_one_prompt_as_stock: ClassVar[bool] = False
    """Whether a batch of one is the very run that an audit would compare it with."""

    def __init__(self, runner: Runner, max_batch_tokens: int | None = None) -> None:
        self.runner, self.max_batch_tokens = runner, max_batch_tokens
        default = self.default_budget()
        self.budget, self.batch_cost = Budget(default.rows, max_batch_tokens or default.positions), default.batch_cost

    def default_budget(self) -> CacheBudget:
        return cache_budget(self.runner.model)

    def batch_key(self, request: Request, max_new_tokens: int) -> Hashable:
        """Return what prompts must have in common to share a batch. `max_new_tokens` is the largest of them all."""
        return None

    def pass_for(self, jobs: Sequence[Job]) -> Pass:
        positions = sum(job.request.positions for job in jobs)
        return Pass([job.request.number for job in jobs], positions, strategy=self.strategy)

    def queue(self, requests: Sequence[Request]) -> list[Request]:
        """Return the requests in the order in which they are to start."""
        lengths = [(max(1, len(each.prompt)) * each.rows, each.max_new_tokens * each.rows) for each in requests]
        rows = max(1, self.budget.max_rows // requests[0].rows)
        batches = split_cheapest(lengths, Budget(rows, self.budget.max_tokens), pass_cost=self.batch_cost)
        self._batch_of = {requests[at].number: index for index, batch in enumerate(batches) for at in batch}
        return [requests[at] for batch in batches for at in batch]

    def admissible(self, running: Sequence[Job], waiting: Iterable[Request]) -> Iterable[Request]:
        """Return the first of the waiting requests, as many as have room beside at least one running job."""
        if running[0].steps:
            return ()
        batch = self._batch_of[running[0].request.number]
        return takewhile(lambda request: self._batch_of[request.number] == batch, waiting)

    @abstractmethod
    def step(self, jobs: Sequence[Job]) -> None:
        """Give every job at least one more token."""

    def forget(self) -> None:  # noqa: B027
        """Let go of what is held for the running jobs."""


@dataclass(frozen=True)
class Step:
    """What one step of decoding has brought."""

    finished: list[Job]
    """The jobs that have finished or failed."""
    first_logits: dict[int, torch.Tensor]
    """By the number of each prompt that has started, the model's own logits for its first new token."""


class DecodingLoop:
    """The passes, the readout and the way to halve a pass, with which the runner decodes groups of prompts."""

    def __init__(self, route: Route, groups: Iterable[Sequence[Request]]) -> None:
        self.route, self._groups, self._device = route, groups, device_of(route.runner.model)
        self._waiting, self._running = deque[Request](), list[Job]()
        self.unreported: set[int] = set()
        """The prompts that have started, and whose results the caller has yet to get."""
        self._room = np.inf
        """The most positions that the running jobs may hold, once memory has run out."""
        self._suspects: set[int] = set()
        """The prompts of a batch that failed. They run alone, since only that can tell whose fault it was."""
        self._failure: str | None = None

    def passes(self) -> Iterator[Pass]:
        for group in self._groups:
            self._waiting.extend(self.route.queue(group))
            while self._waiting or self._running:
                self._admit()
                yield self.route.pass_for(self._running)
                self.unreported -= self._retire()

    def step(self, batch: Pass) -> Step:
        try:
            self.route.step(self._running)
        except Exception as error:
            if ran_out_of_memory(error):
                raise
            if len(self._running) > 1:
                self._suspects.update(batch.numbers)
                self._failure = describe(error)
                self._start_again()
            else:
                self._running[0].error, self._running[0].rows, self._failure = error, [], None
                self.route.forget()
        first_logits = {job.request.number: job.first_logits for job in self._running if job.first_logits is not None}
        for job in self._running:
            job.first_logits = None
        self.unreported.update(first_logits)
        return Step([job for job in self._running if not job.rows], first_logits)

    def halve(self, batch: Pass) -> Sequence[Pass]:
        """Start the running prompts again in half the room. The passes for that follow in their turn."""
        self._room = batch.positions // 2
        self._start_again()
        return ()

    def _admit(self) -> None:
        if not self._running:
            self._running.append(Job(self._waiting.popleft(), self._device))
        if self._suspects or not self._waiting:
            return
        held = sum(job.request.positions for job in self._running)
        for request in list(self.route.admissible(self._running, self._waiting)):
            held += request.positions
            if held > self._room:
                break
            self._running.append(Job(self._waiting.popleft(), self._device))

    def _retire(self) -> set[int]:
        finished = {job.request.number for job in self._running if not job.rows}
        self._running = [job for job in self._running if job.rows]
        self._suspects -= finished
        if self._failure and not self._suspects:
            message = f"A batch failed with {self._failure}, so its prompts ran one at a time."
            warnings.warn(message, PadkitWarning, stacklevel=3)
            self._failure = None
        return finished

    def _start_again(self) -> None:
        self._waiting.extendleft(job.request for job in reversed(self._running))
        self._running = []
        self.route.forget()
