"""The one loop over passes: patch the model, run a pass, audit it, and on a mismatch or a full memory plan again."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.compat.torch_internals import eagerly
from hf_padkit.engine.audit import Audit, Peers, Rerun
from hf_padkit.engine.prefix_store import PrefixStore
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError, ran_out_of_memory
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.image_reuse import ImageReuse
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.restoring import evaluating
from hf_padkit.models.running_pass import reading_the_model_once, running_with
from hf_padkit.models.state import lock_of

Result = TypeVar("Result")
Halve = Callable[[Pass], Iterable[Pass]]
"""A function from a pass that did not fit in memory to those that take its place. It may raise `PlanAgainError`."""


@dataclass
class Runner:
    model: PreTrainedModel
    rules: ModelRules
    infers: bool = False
    """Whether each pass runs in eval mode without gradients. Between passes, the model is as its owner left it."""
    bitwise: bool = False
    images: ImageReuse | None = None
    prefixes: PrefixStore | None = None
    """A store with the user's `PrefixCache` behind it."""
    _too_large: float = np.inf

    def run(
        self, passes: Iterable[Pass], readout: Callable[[Pass], Result], halve: Halve | None = None
    ) -> Iterator[tuple[Pass, Result]]:
        """Yield each pass with its result as soon as it has run. With `halve`, running out of memory is survived."""
        for batch in passes:
            if len(batch.numbers) == 1 or batch.positions < self._too_large:
                try:
                    result = self.read(batch, readout)
                except (RuntimeError, MemoryError) as error:
                    if halve is None or not ran_out_of_memory(error):
                        raise
                    if not (self.prefixes and self.prefixes.give_way()) and len(batch.numbers) == 1:
                        raise too_large_even_alone(batch) from error
                else:
                    yield from () if batch.idle else [(batch, result)]
                    continue
                # Outside the handler, whose traceback still holds the failed pass's tensors.
                free_memory()
                self._too_large = batch.positions
            assert halve is not None
            yield from self.run(halve(batch), readout, halve)

    def read(self, batch: Pass, readout: Callable[[Pass], Result]) -> Result:
        """Call `readout` while the model is readied for this one pass."""
        with ExitStack() as stack:
            if self.infers:
                stack.enter_context(reading_the_model_once())
                stack.enter_context(lock_of(self.model))
                stack.enter_context(evaluating(self.model))
            if self.prefixes:
                self.prefixes.longest_reused = np.arange(0)
                stack.enter_context(running_with(prefixes=self.prefixes))
            stack.enter_context(batch.strategy.active(self.model, self.rules, batch))
            if self.images:
                stack.enter_context(self.images.active())
            if self.bitwise:
                stack.enter_context(batch_invariant_kernels())
            if self.bitwise or (self.infers and not batch.strategy.can_be_compiled):
                stack.enter_context(eagerly())
            return readout(batch)


@dataclass(frozen=True)
class Plan(Generic[Result]):
    """What an entry point wants run, by the strategies that are safe just now."""

    runner: Runner
    passes: Iterable[Pass]
    readout: Callable[[Pass], Result]
    halve: Halve | None = None
    audit: Audit | None = None
    rerun: Rerun[Result] | None = None
    audited_first: Sequence[Pass] | None = None
    """The passes to audit before any runs, where one could not be undone. Otherwise each is audited once it has run."""
    peers: Peers | None = None


class PlanAgainError(Exception):
    """The rest of a plan must not run."""


def run_plans(make_plan: Callable[[], Plan[Result]]) -> Iterator[tuple[Pass, Result] | None]:
    """Yield each pass with its result. None says that a plan was dropped, and that the next is about to be made.

    The caller then keeps or forgets the results so far, and `make_plan` plans for what is left.
    """
    while True:
        with reading_the_model_once():
            plan = make_plan()
        with suppress(PlanAgainError):
            yield from _audited_passes(plan)
            return
        yield None


def _audited_passes(plan: Plan[Result]) -> Iterator[tuple[Pass, Result]]:
    audit, rerun, first = plan.audit, plan.rerun, plan.audited_first
    if audit and rerun and first is not None and not audit.accepts_in_advance(first, rerun, plan.peers):
        raise PlanAgainError
    for batch, result in plan.runner.run(plan.passes, plan.readout, plan.halve):
        reused = prefixes.longest_reused if (prefixes := plan.runner.prefixes) else None
        if audit and rerun and first is None and not audit.accepts(batch, result, rerun, reused):
            if prefixes:
                prefixes.distrust()
            raise PlanAgainError
        yield batch, result


def too_large_even_alone(batch: Pass) -> PadkitError:
    return PadkitError(
        f"Input {batch.examples[0].number if batch.examples else batch.numbers[0]} does not fit in memory even alone "
        f"({batch.positions} positions). Shorten it with truncation=True and max_input_length= (max_length= in "
        "training), or use a device with more memory."
    )


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
