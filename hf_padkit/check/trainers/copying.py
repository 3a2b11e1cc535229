"""A copy of a user's Trainer on the same model, so that what the check does leaves the Trainer itself as it was."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from transformers import Trainer

from hf_padkit.errors import describe

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_IN_THIS_PROCESS = {
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
}


class UnreadableError(Exception):
    """The check cannot read the Trainer's batches. The message is a sentence that says why."""


@contextmanager
def copy_of(trainer: Trainer, **arguments: object) -> Iterator[Trainer]:
    """`arguments` change the copy's TrainingArguments."""
    twin = copy(trainer)
    vars(twin).update(
        {name: _with_own_containers(value) for name, value in vars(trainer).items() if "dataset" not in name}
    )
    twin.args, twin.state, twin.control = copy(trainer.args), deepcopy(trainer.state), copy(trainer.control)
    vars(twin.args).update(_IN_THIS_PROCESS | arguments)
    twin.log = lambda *_, **__: None
    shared = {id(one): one for one in (trainer, trainer.model, trainer.processing_class, trainer.accelerator)}
    for name in ("data_collator", "batch_sampler"):  # they may hold a generator or a count
        if getattr(trainer, name, None) is not None:
            with suppress(Exception):
                setattr(twin, name, deepcopy(getattr(trainer, name), dict(shared)))
    twin.train_dataset = _unspent(trainer.train_dataset, shared)
    # accelerate keeps a list of the loaders that it has prepared, and one of those that are being read.
    tables = [vars(trainer.accelerator), vars(trainer.accelerator.gradient_state)]
    saved = [{name: copy(value) for name, value in table.items() if isinstance(value, list)} for table in tables]
    try:
        yield twin
    finally:
        for table, lists in zip(tables, saved, strict=True):
            table.update(lists)


def _with_own_containers(value: Any) -> Any:
    """Trainers add their figures to lists and dicts while they compute a loss."""
    if isinstance(value, dict):
        value = copy(value)
        value.update({key: _with_own_containers(part) for key, part in value.items()})
        return value
    return copy(value) if isinstance(value, list | set | deque) else value


def _unspent(dataset: Any, shared: dict[int, object]) -> Any:
    """Reading the copy moves no stream and no random generator of the original."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        try:
            return deepcopy(dataset, dict(shared))
        except Exception as error:
            raise UnreadableError(
                f"Its train_dataset is a stream that cannot be copied ({describe(error)}), so reading it would use up "
                "rows. Check a Trainer that has a list of the first rows."
            ) from error
    generators = {name: one for name, one in getattr(dataset, "__dict__", {}).items() if isinstance(one, _GENERATORS)}
    if generators:
        vars(dataset := copy(dataset)).update(deepcopy(generators))
    return dataset
