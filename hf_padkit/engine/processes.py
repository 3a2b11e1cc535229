"""Shares inputs and passes between processes, and gathers their results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain, count, zip_longest
from os import PathLike, fsencode
from typing import TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn
from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.running_pass import running_pass
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.splitting import balance_across_ranks
from hf_padkit.rows.tables import listed_rows

Result = TypeVar("Result")

_SECONDS_BEFORE_PROGRESS = 3


def progress_bar(total: int | None, accelerator: Accelerator | None, *, quiet: bool = False) -> tqdm:
    quiet = quiet or running_pass().quiet
    silent = quiet or bool(accelerator and accelerator.process_index) or not is_progress_bar_enabled()
    return tqdm(total=total, unit="input", delay=_SECONDS_BEFORE_PROGRESS, disable=silent, leave=False)


def own_share(model: nn.Module, lengths: Ints, accelerator: Accelerator | None) -> Ints:
    """Gives the examples that this process runs on behalf of all."""
    if accelerator is None or accelerator.num_processes == 1:
        return np.arange(len(lengths))
    if is_sharded(model):
        raise PadkitError(
            "The model is sharded, so every process must run every batch and the inputs cannot be shared out. "
            "Leave out accelerator=, or give each process a whole copy of the model."
        )
    share: Ints = balance_across_ranks(lengths, accelerator.num_processes)[accelerator.process_index]
    return share


def from_all_processes(results: Iterable[Result], accelerator: Accelerator | None) -> Iterator[Result]:
    """On one process they come as they are ready. Of several, one that fails still joins the others, so none waits."""
    if accelerator is None or accelerator.num_processes == 1:
        yield from results
        return
    own: list[Result] = []
    failure = None
    try:
        own.extend(results)
    except Exception as error:
        failure = error
    note = failure and f"Process {accelerator.process_index} failed with {type(failure).__name__}: {failure}"
    shares, notes = zip(*gather_object([(own, note)]), strict=True)
    yield from chain.from_iterable(shares)
    if any(notes):
        raise failure or PadkitError(next(filter(None, notes)))


def shared_inputs(
    inputs: Iterable[object], accelerator: Accelerator | None, numbers: Sequence[int] | None = None
) -> list[object]:
    """Lists the inputs as rows. Each process runs a share of them for all, so all must have been given the same."""
    rows = listed_rows(inputs)
    if accelerator is not None and accelerator.num_processes > 1:
        digests = map(digest_of, rows)
        first, *others = gather_object([list(zip(numbers or count(), digests, strict=False))])
        for rank, other in enumerate(others, 1):
            if other != first:
                number = next(min(filter(None, pair))[0] for pair in zip_longest(first, other) if pair[0] != pair[1])
                raise PadkitError(
                    f"Input {number} differs between process 0 ({len(first)} inputs) and process {rank} "
                    f"({len(other)}). With accelerator=, pass all inputs on every process, and padkit shares them "
                    "out. If each process has inputs of its own, leave out accelerator=."
                )
    return rows


def digest_of(value: object) -> bytes:
    return sha256(b"".join(_bytes_of(value))).digest()[:8]


def _bytes_of(value: object) -> Iterator[bytes]:
    """Equal values give the same bytes on every process. Of other objects, only the type counts."""
    if isinstance(value, Mapping):
        value = [[name, value[name]] for name in sorted(value, key=str)]
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, list | tuple):
        yield from (b"[", *(part for item in value for part in _bytes_of(item)), b"]")
    elif isinstance(value, PathLike):
        yield fsencode(value)
    elif hasattr(value, "__array_interface__") and np.asarray(value).dtype != object:
        yield np.asarray(value).tobytes()
    else:
        yield ascii(value if isinstance(value, str | bytes | int | float) else type(value)).encode() + b","


def counts_by_kind(passes: Sequence[Pass]) -> list[int]:
    """Counts the passes without images, and those with."""
    return [sum(one.has_images == kind for one in passes) for kind in (False, True)]


def in_lockstep(passes: Sequence[Pass], counts: Ints, spares: Sequence[Pass]) -> list[Pass]:
    """Orders the passes so that every process runs the same modules in turn, for when each pass is a collective.

    `counts` has each process's `counts_by_kind`. The cheapest pass of a kind makes up the number, without counting.
    """
    ordered: list[Pass] = []
    for kind, of_ranks in enumerate(counts.T):
        own, like = ([one for one in some if one.has_images == kind] for some in (passes, spares))
        like = sorted(like, key=lambda one: one.positions)[:1]
        if counts[:, 1].any() and of_ranks.min() == 0 < of_ranks.max():  # some process may have no spare of this kind
            like = [*like, *gather_object(like)][:1]
        ordered += own + [replace(one, idle=True) for one in like] * (of_ranks.max() - len(own))
    return ordered
