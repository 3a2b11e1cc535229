"""The one loop over passes. What differs between its users is the readout: what is taken from each pass."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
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
from transformers import PreTrainedModel
from transformers.utils.logging import is_progress_bar_enabled

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.torch_internals import eagerly
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.image_trials import ImageTrial
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError, ran_out_of_memory
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.image_reuse import ImageReuse, image_encoder_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.restoring import evaluating
from hf_padkit.models.state import lock_of
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.splitting import balance_across_ranks
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.rows.tables import listed_rows

Result = TypeVar("Result")

_SECONDS_BEFORE_PROGRESS = 3


@dataclass
class Runner:
    model: PreTrainedModel
    rules: ModelRules
    infers: bool = False
    """Each pass runs in eval mode without gradients. Between passes, the model is as its owner left it."""
    bitwise: bool = False
    images: ImageReuse | None = None
    _too_large: float = np.inf

    def run(
        self,
        passes: Iterable[Pass],
        readout: Callable[[Pass], Result],
        halve: Callable[[Pass], Iterable[Pass]] | None = None,
    ) -> Iterator[tuple[Pass, Result]]:
        """Yields each pass with its result as soon as it has run. With `halve`, running out of memory is survived."""
        for one in passes:
            if len(one.numbers) == 1 or one.positions < self._too_large:
                try:
                    result = self._read(one, readout)
                except (RuntimeError, MemoryError) as error:
                    if halve is None or not ran_out_of_memory(error):
                        raise
                    if len(one.numbers) == 1:
                        raise too_large_even_alone(one) from error
                else:
                    yield from () if one.idle else [(one, result)]
                    continue
                # Outside the handler, whose traceback still holds the failed pass's tensors.
                free_memory()
                self._too_large = one.positions
            assert halve is not None
            yield from self.run(halve(one), readout, halve)

    def _read(self, one: Pass, readout: Callable[[Pass], Result]) -> Result:
        with ExitStack() as stack:
            if self.infers:
                stack.enter_context(lock_of(self.model))
                stack.enter_context(evaluating(self.model))
            stack.enter_context(one.strategy.active(self.model, self.rules, one))
            if self.images:
                stack.enter_context(self.images.active())
            if self.bitwise:
                stack.enter_context(batch_invariant_kernels())
            if self.bitwise or (self.infers and not one.strategy.can_be_compiled):
                stack.enter_context(eagerly())
            return readout(one)


def reuse_of_images(model: nn.Module, collation: Collation, examples: Sequence[Example]) -> ImageReuse | None:
    """It is None unless some image occurs twice, and the model gives the same for images encoded one by one."""
    shown = [example[IMAGES] for example in examples if IMAGES in example]
    if len(shown) < 2 or any(one.adapter for one in examples) or image_encoder_of(model) is None or is_sharded(model):
        return None
    digests = [_digest_of(image) for images in shown for image in images.sources or [images.load()]]
    if len(set(digests)) == len(digests) or not (images := ImageTrial.of(collation, examples)):
        return None
    return ImageReuse(model) if rules_for(model, [trial := images.reuse()]).verdict(trial.name).safe else None


def too_large_even_alone(one: Pass) -> PadkitError:
    return PadkitError(
        f"Input {one.examples[0].number if one.examples else one.numbers[0]} does not fit in memory even alone "
        f"({one.positions} positions). Shorten it with truncation=True and max_input_length= (max_length= in "
        "training), or use a device with more memory."
    )


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def progress_bar(total: int | None, accelerator: Accelerator | None, *, quiet: bool = False) -> tqdm:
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
        digests = map(_digest_of, rows)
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


def _digest_of(value: object) -> bytes:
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
