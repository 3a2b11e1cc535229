"""The fastest route: each step is one flat row, and each prompt has a cache of its own length."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from hf_padkit.engine.caches import cache_kind_of
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.flat import FLAT_ROW
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.generation.choosing.next_tokens import advance
from hf_padkit.generation.decoding import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.requests import Request
from hf_padkit.layout.record import Batch, as_tensors
from hf_padkit.models.attention.own_caches import DecodingStep, OwnCache, Span
from hf_padkit.models.introspection import device_of
from hf_padkit.models.running_pass import running_with
from hf_padkit.models.sparse_head import read_logits
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import alphabetical_order, common_prefix, shared_lengths

# Samples that share a cache read their prompt once, but each also passes over the others' tokens.
_SAMPLES_PER_CACHE = 8


class RaggedBatch(Route):
    """A step holds the whole of each new prompt, less what it shares with the one before, and a token of the others.

    tokens     c d e | x | y z         a new prompt a b c d e, one that is running, and one with two samples
    positions  2 3 4 | 9 | 6 6
    """

    strategy = FLAT_ROW
    is_continuous = True

    def __init__(self, runner: Runner, max_batch_tokens: int | None = None) -> None:
        super().__init__(runner, max_batch_tokens)
        model = runner.model
        kind = cache_kind_of(model)
        assert kind is not None
        self._windows, self._device = kind.windows, device_of(model)
        self._most_fresh_tokens = pass_size_for(model, self.runner.rules).tokens
        self.forget()

    def forget(self) -> None:
        self._caches: dict[Job, list[OwnCache]] = {}
        self._latest: tuple[Ints, OwnCache] | None = None

    def queue(self, requests: Sequence[Request]) -> list[Request]:
        prompts = [np.array(request.prompt) for request in requests]
        order = alphabetical_order(prompts)
        shared = shared_lengths([prompts[at] for at in order]) * (not self.runner.bitwise)
        self._fresh = {
            requests[at].number: len(prompts[at]) - int(size) for at, size in zip(order, shared, strict=True)
        }
        return [requests[at] for at in order]

    def admissible(self, running: Sequence[Job], waiting: Iterable[Request]) -> Iterator[Request]:
        fresh = sum(self._fresh[job.request.number] for job in running if not job.steps)
        rows, positions = sum(len(job.rows) for job in running), sum(job.request.positions for job in running)
        for request in waiting:
            is_too_wide = fresh and fresh + self._fresh[request.number] > self._most_fresh_tokens
            fresh, rows = fresh + self._fresh[request.number], rows + request.rows
            positions += request.positions
            if is_too_wide or rows > self.budget.max_rows or positions > self.budget.room():
                return
            yield request

    def step(self, jobs: Sequence[Job]) -> None:
        spans, tokens, positions, read = list[Span](), list[int](), list[int](), list[int]()
        for job in jobs:
            if job.steps:
                for cache in self._caches[job]:
                    spans.append(Span(cache, cache.length_after(job.steps - 1), len(cache.samples), decodes=True))
                positions += [job.length - 1] * len(job.rows)
                read += range(len(tokens), len(tokens) + len(job.rows))
                tokens += job.ids[job.rows, -1].tolist()
            else:
                spans += (starts := self._start(job))
                tokens += job.request.prompt[starts[0].past :]
                positions += range(starts[0].past, len(job.request.prompt))
                read += [len(tokens) - 1] * len(job.rows)
        advance(jobs, self._logits(spans, tokens, positions, read))
        for job in jobs:
            for cache in self._caches[job]:
                cache.keep(job.rows, job.steps - 1)
        self._caches = {job: [cache for cache in self._caches[job] if cache.samples] for job in jobs if job.rows}

    def _start(self, job: Job) -> list[Span]:
        """The first cache computes the prompt, and any others copy it."""
        prompt, shared, copied_from = job.ids[0], 0, None
        if self._latest and not self.runner.bitwise:  # where a prompt is split would change its bits
            latest_prompt, copied_from = self._latest
            shared = len(common_prefix([latest_prompt, prompt[:-1]]))
        size = 1 if self.runner.bitwise else _SAMPLES_PER_CACHE
        groups = (job.rows[at : at + size] for at in range(0, len(job.rows), size))
        self._caches[job] = [OwnCache(len(prompt), job.request.max_new_tokens, samples) for samples in groups]
        first, *others = self._caches[job]
        self._latest = prompt, first
        return [
            Span(first, shared, len(prompt) - shared, copied_from),
            *(Span(cache, len(prompt), 0, first) for cache in others),
        ]

    def _logits(self, spans: list[Span], tokens: list[int], positions: list[int], read: list[int]) -> torch.Tensor:
        model, rules = self.runner.model, self.runner.rules
        inputs: Batch = {"input_ids": np.array([tokens]), "position_ids": np.array([positions]) + rules.first_position}
        # The full mask stops Transformers from taking each jump in the positions for a new example.
        inputs["attention_mask"] = np.ones_like(inputs["input_ids"])
        distinct = sorted(set(read))
        with running_with(step=DecodingStep(spans, self._windows, self._device)):
            logits = read_logits(
                model,
                rules,
                as_tensors(inputs, self._device),
                lambda head, states: head.logits_of(states[distinct]).to(self._device),
                sparse=rules.sparse_head.safe,
            )
        return logits if len(distinct) == len(read) else logits[np.searchsorted(distinct, read)]
