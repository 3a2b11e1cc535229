"""Gives each running sample its next token. The device is read once for all of them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from hf_padkit.generation.choosing.criteria import stopped_rows
from hf_padkit.generation.choosing.processors import processed
from hf_padkit.generation.jobs import Job, places_of
from hf_padkit.layout.record import uploaded
from hf_padkit.models.running_pass import running_pass

_NO_TOKEN = -1


def advance(jobs: Sequence[Job], logits: torch.Tensor) -> None:
    """`logits` has a row in float32 for each running sample, job by job, and is written to."""
    _keep_first_logits(jobs, logits)
    groups = groups_of_equal_options(jobs)
    ordered, sizes = (
        [job for group in groups for job in group],
        [sum(len(job.rows) for job in group) for group in groups],
    )
    if ordered != list(jobs):
        places = places_of(jobs)
        logits = logits[uploaded([row for job in ordered for row in places[job]], logits.device)]
    choices = [_choose(group, rows) for group, rows in zip(groups, logits.split(sizes), strict=True)]
    tokens, figures = (_read(parts) for parts in zip(*choices, strict=True))
    places = places_of(ordered)
    for job, place in places.items():
        chosen = tokens[place.start : place.stop]
        if _NO_TOKEN in chosen:
            job.error = job.error or RuntimeError("The scores to sample from hold NaN, or every token is ruled out.")
        job.append([max(0, int(token)) for token in chosen], figures[place.start : place.stop])
    stopped = stopped_rows(ordered).tolist()
    for job, place in places.items():
        job.drop_finished_rows(stopped[place.start : place.stop])


def _keep_first_logits(jobs: Sequence[Job], logits: torch.Tensor) -> None:
    if starts := {job: place.start for job, place in places_of(jobs).items() if not job.steps}:
        for job, rows in zip(starts, logits[uploaded([*starts.values()], logits.device)], strict=True):
            job.first_logits = rows


def groups_of_equal_options(jobs: Sequence[Job]) -> list[list[Job]]:
    if running_pass().bitwise is not None:  # a sum over the vocabulary may round by the number of rows
        return [[job] for job in jobs]
    groups: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.request.options, *map(type, job.request.processors)].append(job)
    return list(groups.values())


def _choose(jobs: Sequence[Job], logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the tokens, and their figures if any were asked for."""
    request = jobs[0].request
    logprobs = logits.log_softmax(-1) if request.figures else None
    scores = processed(jobs, logits)
    tokens = _sample(jobs, scores.softmax(-1)) if request.options["do_sample"] else scores.argmax(-1)
    return tokens, None if logprobs is None else request.figures.of(logprobs, tokens.clamp(min=0))


def _sample(jobs: Sequence[Job], probabilities: torch.Tensor) -> torch.Tensor:
    """Run an exponential race, as in `torch.multinomial`, so rounding changes the winner only in a near tie."""
    samples = jobs[0].request.options.samples
    # A prompt's generator draws for all its samples, whichever of them are still running.
    noise = probabilities.new_empty(len(jobs) * samples, probabilities.shape[1])
    for job, rows in zip(jobs, noise.split(samples), strict=True):
        rows.exponential_(generator=job.generator)
    if len(noise) > len(probabilities):
        noise = noise[uploaded([at * samples + row for at, job in enumerate(jobs) for row in job.rows], noise.device)]
    is_broken = probabilities[:, 0].isnan()
    return probabilities.div_(noise).argmax(-1).masked_fill_(is_broken, _NO_TOKEN)


def _read(parts: Sequence[torch.Tensor | None]) -> list[Any]:
    tensors = [part for part in parts if part is not None]
    return torch.cat(tensors).tolist() if tensors else []
