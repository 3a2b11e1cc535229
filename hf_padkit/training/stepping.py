"""Runs the passes of one optimizer step, each weighted so that together they give the gradient of one batch."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer, TrainerCallback

from hf_padkit.compat.trainer_internals import PRIVATE_HOOKS
from hf_padkit.engine.processes import counts_by_kind, in_lockstep
from hf_padkit.engine.runner import Runner, free_memory, too_large_even_alone
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitWarning, ran_out_of_memory
from hf_padkit.models.introspection import trained_length_of
from hf_padkit.models.patching import patch
from hf_padkit.planning.budget import Ints
from hf_padkit.training.auditing import audited
from hf_padkit.training.engines import can_redo_a_step, engine_of
from hf_padkit.training.loading.loaders import Step
from hf_padkit.training.loading.schedule import is_one_ranks
from hf_padkit.training.overrides import has_own_loss, overrides_of
from hf_padkit.training.run_plan import Setup
from hf_padkit.training.sft_metrics import metrics_over_labels
from hf_padkit.training.step_planners import RowPlanner
from hf_padkit.training.weighting import (
    items_per_row,
    sparse_loss_of,
    takes_the_sparse_loss,
    weighted_loss,
)


@dataclass
class _Tally:
    real_tokens: int = 0
    slots: int = 0
    """These are tokens and padding. A shared token counts for each of its rows, as it does among the real tokens."""
    computed_positions: int = 0
    stock_positions: int = 0
    seconds: float = 0

    def logs(self) -> dict[str, float]:
        if not (self.slots and self.seconds):
            return {}
        return {
            "padding_fraction": 1 - self.real_tokens / self.slots,
            "real_tokens_per_second": self.real_tokens / self.seconds,
            "positions_saved": 1 - self.computed_positions / self.stock_positions,
        }


class Throughput(TrainerCallback):  # type: ignore[misc]
    """Times whole steps, from loading their rows to the update. Evaluation and saving are left out."""

    def __init__(self) -> None:
        self._recent, self._whole_run, self._started = _Tally(), _Tally(), time.perf_counter()

    def start_step(self) -> None:
        self._started = time.perf_counter()

    def count(self, real_tokens: int, slots: int, computed_positions: int, stock_positions: int) -> None:
        for tally in (self._recent, self._whole_run):
            tally.real_tokens += real_tokens
            tally.slots += slots
            tally.computed_positions += computed_positions
            tally.stock_positions += stock_positions

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._recent, self._whole_run = _Tally(), _Tally()

    def on_step_end(self, *_: object, **__: object) -> None:
        for tally in (self._recent, self._whole_run):
            tally.seconds += time.perf_counter() - self._started

    def since_last_log(self) -> dict[str, float]:
        recent, self._recent = self._recent, _Tally()
        return recent.logs()

    def of_whole_run(self) -> dict[str, float]:
        return self._whole_run.logs()


class Slot(dict[str, torch.Tensor]):
    """Carries a step through Trainer's loop, which only counts the tokens of what it takes for a batch."""

    def __init__(self, step: Step, input_name: str) -> None:
        tokens = 0 if step.idle else sum(one.real_tokens for one in step.passes)
        super().__init__(
            dict.fromkeys((input_name, "attention_mask"), torch.ones((), dtype=torch.int64).expand(tokens))
        )
        self.step = step


def run_step(
    trainer: Trainer,
    training_step: Callable[..., torch.Tensor],
    setup: Setup,
    throughput: Throughput,
    model: nn.Module,
    step: Step,
    *,
    own_step: bool,
) -> torch.Tensor:
    """Returns this process's part of the step's loss, scaled so that the mean over processes is that loss."""
    if not step.passes:
        return torch.zeros((), device=trainer.args.device)
    _warn_of_long_rows(trainer, step)
    while True:
        step, started = replace(step, passes=audited(trainer, setup, model, step.passes, idle=step.idle)), list[Pass]()
        try:
            return _run_passes(trainer, training_step, setup, throughput, model, step, started, own_step=own_step)
        except (RuntimeError, MemoryError) as error:
            if not (ran_out_of_memory(error) and started and can_redo_a_step(trainer) and setup.planner.regroups):
                raise
            if len(started[-1].examples) == 1:
                raise too_large_even_alone(started[-1]) from error
            if not started[-1].examples:
                raise
        # Outside the handler, whose traceback still holds the failed pass's tensors.
        trainer.model.zero_grad()
        free_memory()
        trainer.most_positions = started[-1].slots // 2
        setup.shrink(trainer.most_positions)
        message = (
            f"A pass ran out of memory. The step is done again, in passes of {trainer.most_positions:,} positions."
        )
        warnings.warn(f"{message} Pass that as max_batch_tokens to start with it.", PadkitWarning, stacklevel=2)


def _warn_of_long_rows(trainer: Trainer, step: Step) -> None:
    if not (limit := trained_length_of(trainer.model)):
        return
    for one in step.passes:
        if one.layout is not None and (longest := int(one.layout.lengths.max())) > limit:
            row = one.numbers[int(one.layout.lengths.argmax()) * len(one.numbers) // len(one.layout.lengths)]
            message = (
                f"Row {row} has {longest:,} tokens, and the model was made for {limit:,} (max_position_embeddings). "
                "It is learnt whole. To cut such rows, pass max_length and truncation=True, or split them with encode."
            )
            trainer.warn_once(message, topic="long rows")


def _run_passes(
    trainer: Trainer,
    training_step: Callable[..., torch.Tensor],
    setup: Setup,
    throughput: Throughput,
    model: nn.Module,
    step: Step,
    started: list[Pass],
    *,
    own_step: bool,
) -> torch.Tensor:
    accelerator, engine = trainer.accelerator, engine_of(trainer, model)
    work = [one for one in step.passes if not step.idle and _items_in(one, setup)]
    total, counts, tally = _count_step(trainer, setup, step, work)

    # Code of the user's may gather statistics in every pass.
    lockstep = engine.syncs_every_pass or has_own_loss(trainer) or own_step
    idle = [replace(min(step.passes, key=lambda one: one.positions), idle=True)]
    if lockstep and not counts.any():  # no row has a label, and the step still needs a backward pass
        work, counts = idle, np.array(gather_object([counts_by_kind(idle)]))
    passes = in_lockstep(work, counts, work or idle) if lockstep else work or idle
    divisor = engine.divisor
    still_to_come = iter(reversed(range(len(passes))))

    def backward(one: Pass) -> torch.Tensor:
        started.append(one)
        share = 0 if one.idle else 1 if setup.reduction == "sum" else _items_in(one, setup) / total
        with (
            engine.around_pass(last=not next(still_to_come)),
            _stock_noise(trainer, one, step.stock_widths),
            # The processes' gradients are averaged, so each must be that many times its share.
            weighted(trainer, setup, model, one, share * accelerator.num_processes * divisor),
        ):
            loss = training_step(model, dict(one.inputs), None).div(divisor)
        # The mean over no labels is NaN, which would hide the other batches' losses.
        return loss if items_per_row(one.inputs, setup.reduction or "labels").any() else loss.nan_to_num()

    with metrics_over_labels(trainer, "train", setup, started):
        parts = [part for _, part in Runner(trainer.model, setup.rules).run(passes, backward)]
    throughput.count(*tally)
    return sum(parts, torch.zeros((), device=trainer.args.device))


def _count_step(
    trainer: Trainer, setup: Setup, step: Step, work: Sequence[Pass]
) -> tuple[int, Ints, tuple[int, int, int, int]]:
    """Gives the items of all processes and each one's `counts_by_kind`, from one exchange that also serves the logs."""
    sums = [
        sum(_items_in(one, setup) for one in work),
        sum(one.real_tokens for one in work),
        sum(max(one.positions, one.real_tokens) for one in work),
        sum(one.positions for one in work),
        sum(one.positions for one in step.passes if not step.idle),
    ]
    figures = torch.tensor([[*sums, *counts_by_kind(work), *_longest_in_stock_batches(step).ravel()]])
    if trainer.accelerator.num_processes > 1:
        # A sampler for one rank tells of this process's batches alone, and their number may differ.
        own_batches = is_one_ranks(trainer.batch_sampler) or overrides_of(trainer, PRIVATE_HOOKS.train_sampler)
        if own_batches:
            figures[0, 4] = _stock_positions(setup, step, figures[0, 7:].numpy()) or sums[4]
            figures = figures[:, :7]
        figures = trainer.accelerator.gather(figures.to(trainer.args.device)).cpu()
    items, real_tokens, slots, computed, as_given = figures[:, :5].sum(0).tolist()
    stock = _stock_positions(setup, step, figures[:, 7:].numpy().max(0))
    return items, figures[:, 5:7].numpy(), (real_tokens, slots, computed, stock or as_given)


def _longest_in_stock_batches(step: Step) -> Ints:
    """Gives, for each stock batch, the longest input and the longest target among this process's rows."""
    lengths: dict[int, list[int]] = defaultdict(lambda: [0, 0])
    for one in () if step.idle else step.passes:
        for part, layout in enumerate((one.layout, one.targets)):
            of_rows = [] if layout is None else layout.lengths.reshape(len(one.numbers), -1).max(1).tolist()
            for number, length in zip(one.numbers, of_rows, strict=False):
                lengths[number][part] += length  # a packed row has several
    longest = [np.max([lengths[number] for number in batch], 0) for batch in step.stock_batches]
    return np.array(longest, dtype=np.int64).reshape(-1, 2)


def _stock_positions(setup: Setup, step: Step, longest: Ints) -> int:
    """Gives 0 where padkit does not make the batches, since they then are the stock ones."""
    if not isinstance(setup.planner, RowPlanner) or not len(longest):
        return 0
    padded, first = replace(setup.planner.stock_width, flat=False), step.passes[0]
    choices = len(first.layout.lengths) // len(first.numbers) if first.layout else 1
    return sum(
        len(batch) * choices * int(padded.of(widths[widths > 0][None]).sum())
        for batch, widths in zip(step.stock_batches, longest.reshape(-1, 2), strict=True)
    )


def _items_in(one: Pass, setup: Setup) -> int:
    return int(items_per_row(one.inputs, setup.reduction).sum()) if setup.reduction else 1


def weighted(
    trainer: Trainer, setup: Setup, model: nn.Module, one: Pass, weight: float
) -> AbstractContextManager[None]:
    """Weight the loss of this pass, which goes through the sparse head where the plan allows."""
    is_sparse = not setup.plan.not_sparse and takes_the_sparse_loss(one)
    sparse_loss = sparse_loss_of(trainer, setup.rules, one) if is_sparse else None
    return weighted_loss(trainer, setup.rules, setup.reduction, model, one.inputs, weight, stand_in=sparse_loss)


@contextmanager
def _stock_noise(trainer: Trainer, one: Pass, widths: Mapping[int, Ints] | None) -> Iterator[None]:
    """NEFTune's noise shrinks with the width of the batch, so each row gets that of its stock batch, not the pass's."""
    if not widths:
        yield
        return
    of_rows, calls = np.stack([widths[number] for number in one.numbers]), count()
    sides = [(one.layout, of_rows[:, 0] if one.targets else of_rows.max(1)), (one.targets, of_rows[:, -1])]

    def add_noise(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        if not module.training:
            return output
        width = np.array(of_rows.max())  # for a replica of DataParallel, which sees some of the rows
        # An encoder-decoder embeds its source first, and then its target.
        for layout, own in sides[::-1] if next(calls) % 2 == 0 else sides:
            if layout is not None and layout.shape == output.shape[:2]:
                each = np.repeat(own, len(layout.lengths) // len(own))
                width = layout.place(np.repeat(each, layout.lengths), own.max())[..., None]
        bound = torch.as_tensor(trainer.neftune_noise_alpha / np.sqrt(width * output.shape[-1]), dtype=torch.float32)
        return output + torch.empty_like(output).uniform_(-1, 1) * bound.to(output)

    with ExitStack() as stack:
        for module in trainer.model.modules():
            if "neftune_noise_alpha" in vars(module):
                stack.enter_context(patch(module, neftune_noise_alpha=0.0))
                stack.enter_context(module.register_forward_hook(add_noise, prepend=True))
        yield
