"""Runs planned batches: shared between processes, halved when memory runs out, and returned in input order."""

import gc
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn
from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from hf_padkit.errors import PadkitError
from hf_padkit.models.probe.twin import is_sharded
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.dealing import deal_examples
from hf_padkit.planning.splitting import split_cheapest, split_further

Result = TypeVar("Result")

_SECONDS_BEFORE_PROGRESS = 3


def run_workload(
    model: nn.Module,
    run: Callable[[list[int]], Sequence[Result]],
    lengths: Ints,
    budget: Budget,
    *,
    pass_cost: float,
    classes: Ints | None,
    accelerator: Any,
    unit: str,
) -> list[Result]:
    """`run(indices)` gives one result per index. Every process gets all results."""
    processes, rank = (accelerator.num_processes, accelerator.process_index) if accelerator else (1, 0)
    if processes > 1 and is_sharded(model):
        raise PadkitError(
            "The model is sharded, so every process must run every batch and the inputs cannot be shared out. "
            "Leave out accelerator=, or give each process a whole copy of the model."
        )
    mine = deal_examples(lengths, processes)[rank] if processes > 1 else np.arange(len(lengths))
    planned = split_cheapest(
        lengths[mine], budget, pass_cost=pass_cost, classes=None if classes is None else classes[mine]
    )
    batches = [mine[batch] for batch in planned]
    silent = rank > 0 or not is_progress_bar_enabled()
    with tqdm(total=len(mine), unit=unit, delay=_SECONDS_BEFORE_PROGRESS, disable=silent, leave=False) as progress:
        if processes == 1:
            results = _run_batches(run, batches, lengths, budget, progress)
        else:
            results = _gather(lambda: _run_batches(run, batches, lengths, budget, progress), rank)
    return [results[index] for index in range(len(lengths))]


def _gather(work: Callable[[], dict[int, Result]], rank: int) -> dict[int, Result]:
    """A process that fails still joins the others, so that they raise too and none waits."""
    try:
        own = work()
    except Exception as error:
        gather_object([f"Process {rank} failed with {type(error).__name__}: {error}"])
        raise
    shares = gather_object([own])
    if failure := next((share for share in shares if isinstance(share, str)), None):
        raise PadkitError(failure)
    return {index: result for share in shares for index, result in share.items()}


def _run_batches(
    run: Callable[[list[int]], Sequence[Result]], batches: list[Ints], lengths: Ints, budget: Budget, progress: Any
) -> dict[int, Result]:
    results: dict[int, Result] = {}
    waiting, too_large = deque(batches), np.inf
    while waiting:
        batch = waiting.popleft()
        positions = budget.positions(lengths[batch])
        if len(batch) > 1 and positions >= too_large:
            waiting.extendleft(reversed(split_further([batch], lengths, 2)))
            continue
        try:
            results.update(zip(batch.tolist(), run(batch.tolist()), strict=True))
            progress.update(len(batch))
            continue
        except (RuntimeError, MemoryError) as error:
            if not _ran_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise PadkitError(
                    f"Input {batch[0]} does not fit in memory even alone ({positions} positions). "
                    "Shorten it with truncation=True and max_input_length=, or use a device with more memory."
                ) from error
        # Outside the handler, whose traceback still holds the failed pass's tensors.
        gc.collect()
        torch.cuda.empty_cache()
        too_large = positions
        waiting.appendleft(batch)
    return results


def _ran_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(part in str(error) for part in words)
