"""Applies the logits processors of prompts that have the same options.

Transformers builds them for one unpadded prompt. Each of its own kinds reads so little of the history that one call
can serve many prompts, if they are shown to it in the right way. Any other processor is called for each prompt.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from hf_padkit.generation.jobs import Job, places_of
from hf_padkit.layout.record import uploaded
from hf_padkit.planning.budget import Ints

# These look at the scores alone.
_WITHOUT_HISTORY = (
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
SAME_FOR_ANY_PADDING = (
    *_WITHOUT_HISTORY,
    transformers.NoBadWordsLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
)

Call = Callable[[Any, Sequence[Job], torch.Tensor], torch.Tensor]
"""A function that applies the processor of the first job to the scores of all."""


@dataclass(frozen=True)
class _Batching:
    call: Call
    effect: Callable[[Any, int], Hashable] = lambda processor, length: True
    """Prompts share a call where this is equal for their processors and lengths. Where it is false, they need none."""


def _on_the_scores(processor: Any, jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    return processor(None, scores)  # type: ignore[no-any-return]


def _on_the_length(processor: Any, jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    ids = scores.new_empty((), dtype=torch.int64).expand(len(scores), jobs[0].length)
    return processor(ids, scores)  # type: ignore[no-any-return]


def _on_the_tokens_seen(processor: Any, jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    """A token is penalised once however often it occurs, so each history is filled up with its own first token."""
    ids = _histories(jobs, np.concatenate([job.history[:, :1] for job in jobs]))
    for_any_rows = transformers.RepetitionPenaltyLogitsProcessor(processor.penalty)
    return for_any_rows(uploaded(ids, scores.device), scores)  # type: ignore[no-any-return]


def _on_the_ngrams(processor: Any, jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    """Histories are filled up with a token beyond the vocabulary, which is part of no real n-gram."""
    ids, size = _histories(jobs, -1), scores.shape[1]
    filler = max(size, int(ids.max()) + 1)
    ids, wider = np.where(ids < 0, filler, ids), nn.functional.pad(scores, (0, filler + 1 - size))
    return processor(uploaded(ids, scores.device), wider)[:, :size]  # type: ignore[no-any-return]


def _on_the_last_tokens(processor: Any, jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    width = _tokens_read(processor, jobs[0].length)
    ids = np.concatenate([job.history[:, -width:] for job in jobs])
    return processor(uploaded(ids, scores.device), scores)  # type: ignore[no-any-return]


def _tokens_read(processor: Any, length: int) -> int:
    return min(length, max(map(len, processor.sequence_bias), default=1))


def _histories(jobs: Sequence[Job], filler: Ints | int) -> Ints:
    """Return the histories of all running samples, padded on the left."""
    places = places_of(jobs)
    ids = np.full((places[jobs[-1]].stop, max(job.length for job in jobs)), filler, dtype=np.int64)
    for job, place in places.items():
        ids[place.start : place.stop, -job.length :] = job.history
    return ids


_BATCHINGS: dict[type, _Batching] = {
    transformers.RepetitionPenaltyLogitsProcessor: _Batching(_on_the_tokens_seen),
    transformers.NoRepeatNGramLogitsProcessor: _Batching(_on_the_ngrams),
    transformers.SequenceBiasLogitsProcessor: _Batching(_on_the_last_tokens, _tokens_read),
    transformers.NoBadWordsLogitsProcessor: _Batching(_on_the_last_tokens, _tokens_read),
    transformers.MinLengthLogitsProcessor: _Batching(_on_the_length, lambda step, length: length < step.min_length),
    transformers.MinNewTokensLengthLogitsProcessor: _Batching(
        _on_the_length, lambda step, length: length - step.prompt_length_to_skip < step.min_new_tokens
    ),
    transformers.ForcedBOSTokenLogitsProcessor: _Batching(_on_the_length, lambda step, length: length == 1),
    transformers.ForcedEOSTokenLogitsProcessor: _Batching(
        _on_the_length, lambda step, length: length == step.max_length - 1
    ),
    transformers.SuppressTokensAtBeginLogitsProcessor: _Batching(
        _on_the_length, lambda step, length: length == step.begin_index
    ),
    transformers.ExponentialDecayLengthPenalty: _Batching(
        _on_the_length, lambda step, length: max(0, length - step.regulation_start)
    ),
}


def processed(jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    """The jobs have the same options, and processors of the same kinds in the same order. `scores` is written to."""
    first = jobs[0].request
    batchings = [_batching_of(processor, first.options.users_steps) for processor in first.processors]
    for batching, run in groupby(range(len(batchings)), batchings.__getitem__):
        if batching is None:
            scores = _for_each_prompt(list(run), jobs, scores)
        else:
            for place in run:
                scores = _for_each_effect(batching, place, jobs, scores)
    return scores


def _batching_of(processor: object, users_steps: Sequence[object]) -> _Batching | None:
    if type(processor) in _WITHOUT_HISTORY:
        return _Batching(_on_the_scores)
    # One that the user has built may have other settings, such as a part of the prompt to ignore.
    return None if any(processor is step for step in users_steps) else _BATCHINGS.get(type(processor))


def _for_each_effect(batching: _Batching, place: int, jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    groups: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        if effect := batching.effect(job.request.processors[place], job.length):
            groups[effect].append(job)
    for group in groups.values():
        processor = group[0].request.processors[place]
        if len(group) == len(jobs):
            return batching.call(processor, group, scores)
        places = places_of(jobs)
        rows = uploaded([row for job in group for row in places[job]], scores.device)
        scores[rows] = batching.call(processor, group, scores[rows])
    return scores


def _for_each_prompt(places: Sequence[int], jobs: Sequence[Job], scores: torch.Tensor) -> torch.Tensor:
    for job, rows in zip(jobs, scores.split([len(job.rows) for job in jobs]), strict=True):
        if not job.error:
            with job.running_users_code():
                ids, result = uploaded(job.history, scores.device), rows
                for place in places:
                    result = job.request.processors[place](ids, result)
                rows.copy_(result)
    return scores
