"""The one loop of generation: admit waiting prompts, take a step, retire those that have finished."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hf_padkit.errors import PadkitWarning, describe, ran_out_of_memory
from hf_padkit.inference.generation.jobs import Job
from hf_padkit.inference.generation.requests import Request
from hf_padkit.models.introspection import device_of
from hf_padkit.passes.runner import Runner
from hf_padkit.planning.budget import Budget
from hf_padkit.planning.splitting import split_cheapest
from hf_padkit.strategies.strategy import AS_GIVEN, Pass, Strategy


@dataclass(eq=False)
class Route(ABC):
    """A way to run prompts together. By default they are planned into batches, each of which starts at once."""

    runner: Runner
    budget: Budget
    batch_cost: float = 0
    strategy: ClassVar[Strategy] = AS_GIVEN
    """It readies the model for each step."""

    def pass_for(self, jobs: Sequence[Job]) -> Pass:
        positions = sum(job.request.positions for job in jobs)
        return Pass([job.request.number for job in jobs], positions, strategy=self.strategy)

    def queue(self, requests: Sequence[Request]) -> list[Request]:
        lengths = [(max(1, len(one.prompt)) * one.rows, one.most_new_tokens * one.rows) for one in requests]
        rows = max(1, self.budget.max_rows // requests[0].rows)
        batches = split_cheapest(lengths, Budget(rows, self.budget.max_tokens), pass_cost=self.batch_cost)
        self._batch_of = {requests[at].number: index for index, batch in enumerate(batches) for at in batch}
        return [requests[at] for batch in batches for at in batch]

    def has_room(self, running: Sequence[Job], request: Request) -> bool:
        return not running[0].steps and self._batch_of[request.number] == self._batch_of[running[0].request.number]

    @abstractmethod
    def step(self, jobs: Sequence[Job]) -> None:
        """Gives every job at least one more token."""

    def forget(self) -> None:  # noqa: B027
        """Lets go of what it holds for the running jobs."""


def decode(route: Route, requests: Sequence[Request]) -> Iterator[Job]:
    """Yields each job when it has finished or failed. Only during a step is the model not as its owner left it."""
    waiting, running, device = deque(route.queue(requests)), list[Job](), device_of(route.runner.model)
    room, suspects, fault = np.inf, set[int](), None

    def steps() -> Iterator[Pass]:
        while waiting or running:
            held = sum(job.request.positions for job in running)
            while waiting and (
                not running
                or (not suspects and held + waiting[0].positions <= room and route.has_room(running, waiting[0]))
            ):
                running.append(Job(waiting.popleft(), device))
                held += running[-1].request.positions
            yield route.pass_for(running)

    def start_again() -> None:
        waiting.extendleft(job.request for job in reversed(running))
        running.clear()
        route.forget()

    def in_half_the_room(one: Pass) -> Sequence[Pass]:
        nonlocal room
        room = one.positions // 2
        start_again()
        return ()

    def step(one: Pass) -> None:
        nonlocal fault
        try:
            route.step(running)
        except Exception as error:
            if ran_out_of_memory(error):
                raise
            if len(running) > 1:  # only single runs can tell whose fault it is
                suspects.update(one.numbers)
                fault = describe(error)
                return start_again()
            running[0].error, running[0].rows, fault = error, [], None
            route.forget()

    for _ in route.runner.run(steps(), step, in_half_the_room):
        finished = [job for job in running if not job.rows]
        running[:] = [job for job in running if job.rows]
        suspects.difference_update(job.request.number for job in finished)
        if fault and not suspects:
            warnings.warn(
                f"A batch failed with {fault}, so its prompts ran one at a time.", PadkitWarning, stacklevel=2
            )
            fault = None
        yield from finished
