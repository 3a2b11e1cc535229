"""The route for a GPU and for recurrent layers: prompts are prefilled apart, and decoded as one left-padded batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.generation.choosing.next_tokens import advance
from hf_padkit.generation.engine import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.requests import Request
from hf_padkit.generation.routes.cache_kinds import cache_kind_of
from hf_padkit.generation.routes.cache_size import cache_bytes_on
from hf_padkit.generation.routes.padded_cache import CachedRow, Departure, JointCache, recurrent_bytes_of
from hf_padkit.generation.routes.prefill import CachedForward, Prefill, common_beginning
from hf_padkit.generation.uploads import uploaded
from hf_padkit.layout.record import Layout
from hf_padkit.models.running_pass import running_with
from hf_padkit.planning.budget import Ints

Sample = tuple[Job, int]

# An admission costs a prefill and a copy of the cache, so it waits until this share of the rows has finished.
_SHARE_FINISHED = 1 / 8
# A prefill holds a row's recurrent states about this many times.
_COPIES_OF_A_STATE = 3
# So few rows are not worth a pass that measures their states.
_ROWS_THAT_ALWAYS_FIT = 8


def samples_of(jobs: Iterable[Job]) -> list[Sample]:
    return [(job, row) for job in jobs for row in job.rows]


def advance_samples(jobs: Sequence[Job], samples: Sequence[Sample], logits: torch.Tensor) -> None:
    """`logits` has a row for each of `samples`, which are the running ones of `jobs` in any order."""
    places = {sample: place for place, sample in enumerate(samples)}
    order = uploaded([places[sample] for sample in samples_of(jobs)], logits.device)
    advance(jobs, logits[order].to(jobs[0].device, torch.float32))


@dataclass(eq=False)
class PaddedBatch(Route):
    """A prompt's last token is left out of its prefill, so one pass gives the logits of new and running prompts."""

    pass_cost: int | None = None
    """A trial sets this to make tiny prompts share their beginnings, or not."""

    is_continuous = True
    continues_at_once = True

    def __post_init__(self) -> None:
        model, rules = self.runner.model, self.runner.rules
        kind = cache_kind_of(model)
        assert kind is not None
        pass_cost = pass_size_for(model, rules).pass_cost if self.pass_cost is None else self.pass_cost
        self._forward = CachedForward(self.runner, kind)
        self._prefill = Prefill(self._forward, self.continues_at_once, pass_cost)
        self._common: Ints = np.arange(0)
        """Every queued prompt begins with these tokens, whose cache is kept from one admission to the next."""
        self._common_row: CachedRow | None = None
        self.forget()

    def forget(self) -> None:
        self._cache: JointCache | None = None
        self._samples: list[Sample] = []
        self._width = self._rows_at_admission = 0

    def queue(self, requests: Sequence[Request]) -> list[Request]:
        """The longest start first, so that a prompt which joins later does not widen the batch."""
        contexts = [np.array(request.prompt[:-1], dtype=np.int64) for request in requests]
        common = common_beginning(contexts)
        if self._prefill.sharing_pays(len(common), [len(context) - len(common) for context in contexts]):
            self._common = common
        if self._forward.kind.is_recurrent and sum(request.rows for request in requests) > _ROWS_THAT_ALWAYS_FIT:
            self.budget = replace(self.budget, batch_size=min(self.budget.max_rows, self._rows_whose_states_fit()))
        return sorted(requests, key=lambda request: (-len(request.prompt), request.prompt))

    def admissible(self, running: Sequence[Job], waiting: Iterable[Request]) -> Iterator[Request]:
        rows = sum(len(job.rows) for job in running)
        if running[0].steps and rows > self._rows_at_admission * (1 - _SHARE_FINISHED):
            return
        width, tokens = max(job.length for job in running), sum(job.length * len(job.rows) for job in running)
        widest = max(len(job.request.prompt) + job.request.most_new_tokens for job in running)
        for request in waiting:
            rows, tokens = rows + request.rows, tokens + request.rows * len(request.prompt)
            width = max(width, len(request.prompt))
            widest = max(widest, len(request.prompt) + request.most_new_tokens)
            wastes_too_much = rows * width - tokens > self.batch_cost + tokens / 4
            if rows > self.budget.max_rows or rows * widest > self.budget.room() or wastes_too_much:
                return
            yield request

    def step(self, jobs: Sequence[Job]) -> None:
        if newcomers := [job for job in jobs if not job.steps]:
            self._admit(newcomers)
        assert self._cache is not None
        lengths = np.array([job.length for job, _ in self._samples])
        ids = np.array([job.ids[row, -1:] for job, row in self._samples])
        logits = self._forward(self._cache, ids, Layout.of("left", lengths).real, lengths[:, None] - 1)
        self._width += 1
        advance_samples(jobs, self._samples, logits)
        self._drop_finished()

    def _admit(self, jobs: Sequence[Job]) -> None:
        if len(self._common) and self._common_row is None:
            [self._common_row] = self._prefill.rows_after([self._common])
        prefilled = self._prefill.rows_after([job.ids[0, :-1] for job in jobs], self._common_row)
        rows = [
            CachedRow(self._cache, place, self._width, job.length - 1) for place, (job, _) in enumerate(self._samples)
        ]
        rows += [row for job, row in zip(jobs, prefilled, strict=True) for _ in job.rows]
        self._samples += samples_of(jobs)
        steps_left = max(job.request.most_new_tokens - job.steps for job, _ in self._samples)
        self._cache = JointCache.for_decoding(rows, steps_left)
        self._width, self._rows_at_admission = self._cache.width, len(rows)

    def _drop_finished(self) -> None:
        stays = [row in job.rows for job, row in self._samples]
        if not any(stays):
            self.forget()
        elif not all(stays):
            assert self._cache is not None
            departure = Departure.of_all_but(stays)
            self._samples = [self._samples[place] for place in departure.kept]
            was, self._width = self._width, max(job.length for job, _ in self._samples) - 1
            self._cache.shrink(departure, self._width, was=was)

    def _rows_whose_states_fit(self) -> int:
        """A recurrent state may be as large as the keys of thousands of tokens, and only a pass shows its size."""
        with running_with(is_a_check=True):
            [(_, cache)] = self.runner.run([Pass([0], 1)], lambda _: self._prefill.one_token())
        return max(1, cache_bytes_on(self._forward.device) // max(1, _COPIES_OF_A_STATE * recurrent_bytes_of(cache)))


class PaddedBatchTokenByToken(PaddedBatch):
    """It serves recurrent layers that are wrong when they go on from a state by several tokens at once."""

    continues_at_once = False
