"""A job is a prompt while it is generated: its tokens so far, its generator, and its turn on the user's code."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from hf_padkit.errors import ran_out_of_memory
from hf_padkit.generation.requests import Request
from hf_padkit.generation.user_state import Changes
from hf_padkit.planning.budget import Ints

Figures = list[list[float]]
"""A row of `TokenFigures` for each token, or none where nothing was asked for."""


class Job:
    """A row for each sample of one prompt. Its processors and criteria never see padding or another prompt."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self.request, self.device, samples = request, device, request.options.samples
        self.rows = list(range(samples))
        """The samples that are still computed. None is left once the job has ended."""
        self.tokens: list[list[int]] = [[] for _ in self.rows]
        self.figures: list[Figures] = [[] for _ in self.rows]
        self.first_logits: torch.Tensor | None = None
        """The model's own float32 logits for the first new token, until the loop hands them to the audit."""
        self.error: Exception | None = None
        self.steps = 0
        self.ids = np.tile(np.array(request.start, dtype=np.int64), (samples, 1))
        self.generator = None
        if request.options["do_sample"]:
            self.generator = torch.Generator(device).manual_seed(request.seed or 0)
        self._open = set(self.rows)
        self._changes: Changes = {}

    @property
    def length(self) -> int:
        return int(self.ids.shape[1])

    @property
    def history(self) -> Ints:
        """What the decoder has read and written so far, for each running sample."""
        return self.ids if len(self.rows) == len(self.ids) else self.ids[self.rows]

    def turn(self) -> AbstractContextManager[None]:
        options = self.request.options
        return options.user_state.turn(options.state_holders, self._changes)

    @contextmanager
    def running_users_code(self) -> Iterator[None]:
        """End this prompt, and no other, if something goes wrong meanwhile."""
        try:
            with self.turn():
                yield
        except Exception as error:
            if ran_out_of_memory(error):
                raise
            self.error = error

    def end_with(self, tokens: list[list[int]], figures: list[Figures]) -> None:
        self.tokens, self.figures, self.rows = tokens, figures, []

    def append(self, tokens: Sequence[int], figures: Figures) -> None:
        self.steps += 1
        self.ids = np.concatenate([self.ids, self.ids[:, -1:]], 1)
        self.ids[self.rows, -1] = tokens
        for place, row in enumerate(self.rows):
            if row in self._open:
                self.tokens[row].append(tokens[place])
                self.figures[row] += figures[place : place + 1]

    def drop_finished_rows(self, stopped: Sequence[bool]) -> None:
        """`stopped` says for each running sample whether a criterion has ended it."""
        ends = self.request.end_tokens
        self._open -= {row for row, stops in zip(self.rows, stopped, strict=True) if stops or self.ids[row, -1] in ends}
        if self.error or not self._open or self.steps >= self.request.max_new_tokens:
            self.rows = []
        elif not self.request.options.ties_samples_together:
            self.rows = sorted(self._open)


def places_of(jobs: Sequence[Job]) -> dict[Job, range]:
    """Return where each job's running samples are, when those of all jobs follow each other."""
    places, start = {}, 0
    for job in jobs:
        places[job] = range(start, start := start + len(job.rows))
    return places
