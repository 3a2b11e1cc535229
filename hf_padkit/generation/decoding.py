"""The one loop of generation: admit waiting prompts, take a step, retire those that have finished."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import ClassVar

import numpy as np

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


FirstLogitsCheck = Callable[[Route, Sequence[Job]], bool]
"""It is shown the jobs that have just got their `first_logits`, between two steps, and says whether those are right."""


def decode(
    route: Route, requests: Sequence[Request], check: FirstLogitsCheck | None = None
) -> Generator[list[Job], None, list[Request]]:
    """Yields after each step the jobs that have finished or failed. Between steps the model is as its owner left it.

    If `check` rejects some logits, this stops and returns the requests that have no result yet.
    """
    batch = _RunningBatch(route, requests)
    for _ in route.runner.run(batch.passes(), batch.step, batch.start_again_in_half_the_room):
        started = [job for job in batch.running if job.first_logits is not None]
        if check and started and not check(route, started):
            batch.start_again()
            return list(batch.waiting)
        for job in started:
            job.first_logits = None
        yield batch.retire()
    return []


class _RunningBatch:
    def __init__(self, route: Route, requests: Sequence[Request]) -> None:
        self.route, self.device = route, device_of(route.runner.model)
        self.waiting, self.running = deque(route.queue(requests)), list[Job]()
        self._room = np.inf
        """The running jobs may hold this many positions, once memory has run out."""
        self._suspects: set[int] = set()
        """These prompts were in a batch that failed, and run alone, since only that can tell whose fault it was."""
        self._failure: str | None = None

    def passes(self) -> Iterator[Pass]:
        while self.waiting or self.running:
            self._admit()
            yield self.route.pass_for(self.running)

    def step(self, one: Pass) -> None:
        try:
            self.route.step(self.running)
        except Exception as error:
            if ran_out_of_memory(error):
                raise
            if len(self.running) > 1:
                self._suspects.update(one.numbers)
                self._failure = describe(error)
                self.start_again()
            else:
                self.running[0].error, self.running[0].rows, self._failure = error, [], None
                self.route.forget()

    def retire(self) -> list[Job]:
        finished = [job for job in self.running if not job.rows]
        self.running = [job for job in self.running if job.rows]
        self._suspects.difference_update(job.request.number for job in finished)
        if self._failure and not self._suspects:
            message = f"A batch failed with {self._failure}, so its prompts ran one at a time."
            warnings.warn(message, PadkitWarning, stacklevel=3)
            self._failure = None
        return finished

    def start_again(self) -> None:
        self.waiting.extendleft(job.request for job in reversed(self.running))
        self.running = []
        self.route.forget()

    def start_again_in_half_the_room(self, one: Pass) -> Sequence[Pass]:
        self._room = one.positions // 2
        self.start_again()
        return ()

    def _admit(self) -> None:
        if not self.running:
            self.running.append(Job(self.waiting.popleft(), self.device))
        if self._suspects or not self.waiting:
            return
        held = sum(job.request.positions for job in self.running)
        for request in list(self.route.admissible(self.running, self.waiting)):
            held += request.positions
            if held > self._room:
                break
            self.running.append(Job(self.waiting.popleft(), self.device))
