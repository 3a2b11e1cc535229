"""Applies the stopping criteria of many prompts. End tokens and lengths are counted by each job itself."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import transformers

from hf_padkit.generation.jobs import Job, places_of
from hf_padkit.layout.record import uploaded

_WITHOUT_A_CALL_FOR_EACH_PROMPT = (
    transformers.EosTokenCriteria,
    transformers.MaxLengthCriteria,
    transformers.StopStringCriteria,
)

Flags = npt.NDArray[np.bool_]


class HostCriterion(transformers.StoppingCriteria):  # type: ignore[misc]
    """A criterion of this kind is given its ids on the CPU, so that it costs a GPU nothing."""


def stopped_rows(jobs: Sequence[Job]) -> Flags:
    """Return for the running samples of all jobs whether a stop string or a criterion of the user's ends them."""
    places = places_of(jobs)
    return _ends_in_a_stop_string(places) | _stopped_by_the_user(places)


def _no_rows(places: dict[Job, range]) -> Flags:
    return np.zeros(sum(map(len, places.values())), dtype=np.bool_)


def _ends_in_a_stop_string(places: dict[Job, range]) -> Flags:
    """The criterion reads only the last few tokens, so all rows that have that many share one call on the CPU."""
    groups: dict[tuple[Any, int], list[Job]] = defaultdict(list)
    for job in places:
        for criterion in job.request.criteria:
            if type(criterion) is transformers.StopStringCriteria:
                groups[criterion, min(job.length, criterion.maximum_token_len)].append(job)
    stopped = _no_rows(places)
    for (criterion, width), group in groups.items():
        tails = torch.from_numpy(np.concatenate([job.history[:, -width:] for job in group]))
        stopped[[row for job in group for row in places[job]]] |= criterion(tails, None).numpy()
    return stopped


def _stopped_by_the_user(places: dict[Job, range]) -> Flags:
    """The verdicts of all prompts are read from the device at once."""
    verdicts: dict[torch.device, dict[Job, torch.Tensor]] = defaultdict(dict)
    for job in places:
        users = [each for each in job.request.criteria if type(each) not in _WITHOUT_A_CALL_FOR_EACH_PROMPT]
        if users and not job.error:
            device = torch.device("cpu") if all(isinstance(each, HostCriterion) for each in users) else job.device
            with job.running_users_code():
                verdict = transformers.StoppingCriteriaList(users)(uploaded(job.history, device), None)
                verdicts[device][job] = verdict.reshape(len(job.rows))
    stopped = _no_rows(places)
    for of_jobs in verdicts.values():
        stopped[[row for job in of_jobs for row in places[job]]] = torch.cat([*of_jobs.values()]).tolist()
    return stopped
