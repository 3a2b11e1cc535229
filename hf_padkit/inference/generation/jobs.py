"""A prompt while it is generated, and the choice of its next tokens as its single run would make it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import numpy as np
import torch
import transformers

from hf_padkit.errors import ran_out_of_memory
from hf_padkit.inference.generation.requests import Request
from hf_padkit.inference.generation.user_state import Changes
from hf_padkit.models.running_pass import running_pass

# These look at the scores alone, so one call can serve the whole batch.
_BLIND_PROCESSORS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.SuppressTokensLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
)
_COUNTED_HERE = (transformers.EosTokenCriteria, transformers.MaxLengthCriteria)


class Job:
    """It has a row for each sample. Its processors and criteria never see padding or another prompt."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self.request, self.device, samples = request, device, request.options.samples
        self.rows = list(range(samples))
        """The samples that are still computed. None is left once the job has ended."""
        self.tokens: list[list[int]] = [[] for _ in self.rows]
        self.logprobs: list[list[float]] = [[] for _ in self.rows]
        self.error: Exception | None = None
        self.steps = 0
        self.ids = np.tile(np.array(request.start, dtype=np.int64), (samples, 1))
        changes: Changes = {}
        self.turn = partial(request.options.user_state.turn, changes)
        self._open, self._generator = set(self.rows), None
        if request.options["do_sample"]:
            self._generator = torch.Generator(device).manual_seed(request.seed or 0)
        kinds = enumerate(map(type, request.processors), 1)
        own = max((count for count, kind in kinds if kind not in _BLIND_PROCESSORS), default=0)
        self.own_processors, self.blind_processors = request.processors[:own], request.processors[own:]
        criteria = [step for step in request.criteria if type(step) not in _COUNTED_HERE]
        self.stop_strings = [step for step in criteria if type(step) is transformers.StopStringCriteria]
        self.own_criteria = [step for step in criteria if step not in self.stop_strings]
        ends = (step.eos_token_id.tolist() for step in request.criteria if type(step) is _COUNTED_HERE[0])
        self._ends = {token for tokens in ends for token in tokens}

    def end_with(self, tokens: list[list[int]], logprobs: list[list[float]]) -> None:
        self.tokens, self.logprobs, self.rows = tokens, logprobs, []

    def processed(self, scores: torch.Tensor) -> torch.Tensor:
        with self._users_code() as ids:
            for processor in self.own_processors:
                scores = processor(ids, scores)
        return scores

    def noise(self, like: torch.Tensor) -> torch.Tensor:
        """It draws for all its samples, whichever of them are still running."""
        noise = like.new_empty(len(self.tokens), like.shape[1]).exponential_(generator=self._generator)
        return noise if len(self.rows) == len(noise) else noise[self.rows]

    def append(self, tokens: list[int], logprobs: list[float]) -> None:
        self.steps += 1
        self.ids = np.concatenate([self.ids, self.ids[:, -1:]], 1)
        self.ids[self.rows, -1] = tokens
        for place, row in enumerate(self.rows):
            if row in self._open:
                self.tokens[row].append(tokens[place])
                self.logprobs[row] += logprobs[place : place + 1]

    def drop_finished_rows(self, stopped: list[bool]) -> None:
        if self.own_criteria and not self.error:
            with self._users_code() as ids:
                verdicts = transformers.StoppingCriteriaList(self.own_criteria)(ids, None).tolist()
                stopped = [one or other for one, other in zip(stopped, verdicts, strict=True)]
        self._open -= {
            row for row, one in zip(self.rows, stopped, strict=True) if one or self.ids[row, -1] in self._ends
        }
        if self.error or not self._open or self.steps >= self.request.most_new_tokens:
            self.rows = []
        elif not self.request.options.ties_samples_together:
            self.rows = sorted(self._open)

    @contextmanager
    def _users_code(self) -> Iterator[torch.Tensor]:
        """What goes wrong in it ends this prompt alone."""
        try:
            with self.turn():
                yield torch.as_tensor(self.ids[self.rows], device=self.device)
        except Exception as error:
            if ran_out_of_memory(error):
                raise
            self.error = error


def advance(jobs: Sequence[Job], scores: torch.Tensor) -> None:
    """Gives each running row its next token. `scores` are their float32 logits, job by job, and are written to."""
    apart = running_pass().bitwise is not None
    groups = [list(group) for _, group in groupby(jobs, lambda job: job if apart else job.request.options)]
    for group, own in zip(groups, scores.split([sum(len(job.rows) for job in one) for one in groups]), strict=True):
        _advance_alike(group, own)


def _advance_alike(jobs: Sequence[Job], scores: torch.Tensor) -> None:
    sizes, first = [len(job.rows) for job in jobs], jobs[0]
    logprobs = scores.log_softmax(-1) if first.request.logprobs else None
    if any(job.own_processors for job in jobs):
        for job, own in zip(jobs, scores.split(sizes), strict=True):
            own.copy_(job.processed(own))
    for processor in first.blind_processors:
        scores = processor(None, scores)
    if first.request.options["do_sample"]:
        # An exponential race, as in torch.multinomial: rounding changes the winner only in a near tie.
        scores = scores.softmax(-1)
        broken = iter(scores[:, 0].isnan().tolist())
        for job, own in zip(jobs, scores.split(sizes), strict=True):
            own.div_(job.noise(own))
            if sum(next(broken) for _ in job.rows) and not job.error:
                job.error = RuntimeError("The scores to sample from hold NaN, or every token is ruled out.")
    chosen = scores.argmax(-1)
    tokens, values = chosen.tolist(), [] if logprobs is None else logprobs.gather(1, chosen[:, None])[:, 0].tolist()
    places = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    for job, place in zip(jobs, places, strict=True):
        job.append(tokens[place], values[place])
    stopped = _ends_in_a_stop_string(jobs, places)
    for job, place in zip(jobs, places, strict=True):
        job.drop_finished_rows(stopped[place])


def _ends_in_a_stop_string(jobs: Sequence[Job], places: Sequence[slice]) -> list[bool]:
    """The criterion reads only the last few tokens, so all rows that have that many share one call."""
    stopped = np.zeros(places[-1].stop, dtype=bool)
    for criterion in jobs[0].stop_strings:
        tails = [job.ids[job.rows, -criterion.maximum_token_len :] for job in jobs]
        for width in {tail.shape[1] for tail in tails}:
            alike = [at for at, tail in enumerate(tails) if tail.shape[1] == width]
            ids = torch.as_tensor(np.concatenate([tails[at] for at in alike]), device=jobs[0].device)
            stopped[np.r_[*(places[at] for at in alike)]] |= criterion(ids, None).cpu().numpy()
    return list(map(bool, stopped))
