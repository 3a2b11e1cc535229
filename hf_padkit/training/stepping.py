"""Runs the passes of one optimizer step, each weighted so that together they give the gradient of one batch."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NoReturn

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer, TrainerCallback

from hf_padkit.compat.trainer_internals import PRIVATE_HOOKS
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.processes import counts_by_kind, in_lockstep
from hf_padkit.engine.runner import Halve, Plan, PlanAgainError, Result, Runner, run_plans
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitWarning
from hf_padkit.models.introspection import trained_length_of
from hf_padkit.models.patching import patch
from hf_padkit.planning.budget import Ints
from hf_padkit.training.engines import Ranks, as_the_trainer_will_run, can_redo_a_step, engine_of
from hf_padkit.training.fitting import chosen_again
from hf_padkit.training.loading.loaders import Step
from hf_padkit.training.loading.schedule import is_one_ranks
from hf_padkit.training.model_calls import ModelCalls
from hf_padkit.training.overrides import has_own_loss, has_router_loss, is_sft, overrides_of
from hf_padkit.training.run_plan import RowsAgain, Setup
from hf_padkit.training.sft_metrics import metrics_over_labels
from hf_padkit.training.step_planners import RowPlanner
from hf_padkit.training.weighted_labels import items_per_row
from hf_padkit.training.weighting import sparse_loss_of, takes_the_sparse_loss, weighted_loss


@dataclass
class _Tally:
    real_tokens: int = 0
    slots: int = 0
    """These are tokens and padding. A shared token counts for each of its rows, as it does among the real tokens."""
    computed_positions: int = 0
    stock_positions: int = 0
    seconds: float = 0
    aux_loss: float = 0
    routed_passes: int = 0

    def logs(self) -> dict[str, float]:
        if not (self.slots and self.seconds):
            return {}
        return {
            "padding_fraction": 1 - self.real_tokens / self.slots,
            "real_tokens_per_second": self.real_tokens / self.seconds,
            "positions_saved": 1 - self.computed_positions / self.stock_positions,
        } | ({"aux_loss": self.aux_loss / self.routed_passes} if self.routed_passes else {})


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

    def count_aux_losses(self, losses: Sequence[float]) -> None:
        for tally in (self._recent, self._whole_run):
            tally.aux_loss += sum(losses)
            tally.routed_passes += len(losses)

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
    """Return this process's part of the step's loss, scaled so that the mean over processes is that loss."""
    if not step.passes:
        return torch.zeros((), device=trainer.args.device)
    _warn_of_long_rows(trainer, step)
    work = _StepWork(trainer, training_step, setup, model, own_step)
    halve = work.start_smaller if can_redo_a_step(trainer) and all(batch.examples for batch in step.passes) else None
    parts: list[torch.Tensor] = []
    with metrics_over_labels(trainer, "train", setup, work.started):
        for outcome in run_audited(trainer, setup, model, step, work.in_order, work.backward, halve):
            parts = [*parts, outcome[1]] if outcome else []
    throughput.count(*work.tally)
    if has_router_loss(trainer) and not is_sft(trainer):  # which logs it itself
        losses = torch.stack(work.aux_losses).tolist() if work.aux_losses else []
        throughput.count_aux_losses(gather_object(losses) if trainer.args.world_size > 1 else losses)
    return sum(parts, torch.zeros((), device=trainer.args.device))


def run_audited(
    trainer: Trainer,
    setup: Setup,
    model: nn.Module,
    step: Step,
    in_order: Callable[[Step], Iterable[Pass]],
    readout: Callable[[Pass], Result],
    halve: Halve | None,
) -> Iterator[tuple[Pass, Result] | None]:
    """Give the runner a step to audit and run, as `run_plans` does. Every process must call this together.

    `in_order` yields the passes that this process runs. It begins only once the audit has accepted the step.
    """
    # Only FSDP 1 must be called through its wrapper. DDP's would take a pass without gradients for a real one.
    caller = model if "FullyShardedDataParallel" in type(model).__name__ else trainer.model
    peers, attempts = Ranks(trainer) if trainer.args.world_size > 1 else None, count()

    def make_plan() -> Plan[Result]:
        if not isinstance(setup.planner, RowPlanner) or setup.planner.pads_whole_batches:
            return Plan(Runner(trainer.model, setup.rules), in_order(step), readout)
        with as_the_trainer_will_run(trainer):
            setup.audit = setup.audit or Audit(trainer.model)
            setup.plan = chosen_again(trainer, setup.plan) if next(attempts) else setup.plan
        current = replace(step, passes=setup.up_to_date(step.passes))
        rerun = RowsAgain(setup.planner, trainer.model, caller, is_sparse=not setup.plan.not_sparse)
        audited = [batch for batch in current.passes if batch.examples and not step.idle]
        runner = Runner(trainer.model, setup.rules)
        return Plan(runner, in_order(current), readout, halve, setup.audit, rerun, audited, peers)

    return run_plans(make_plan)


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


@dataclass
class _StepWork:
    """The backward passes of one step."""

    trainer: Trainer
    training_step: Callable[..., torch.Tensor]
    setup: Setup
    model: nn.Module
    has_own_step: bool
    started: list[Pass] = field(default_factory=list)
    aux_losses: list[torch.Tensor] = field(default_factory=list)

    def in_order(self, step: Step) -> Iterator[Pass]:
        """Count the step's items on all processes, and yield this one's passes."""
        self._engine, self._widths = engine_of(self.trainer, self.model), step.stock_widths
        work = [batch for batch in step.passes if not step.idle and _items_in(batch, self.setup)]
        self._total, counts, self.tally = _count_step(self.trainer, self.setup, step, work)
        # Code of the user's may gather statistics in every pass.
        lockstep = self._engine.syncs_every_pass or has_own_loss(self.trainer) or self.has_own_step
        idle = [replace(min(step.passes, key=lambda batch: batch.positions), idle=True)]
        if lockstep and not counts.any():  # no row has a label, and the step still needs a backward pass
            work, counts = idle, np.array(gather_object([counts_by_kind(idle)]))
        passes = in_lockstep(work, counts, work or idle) if lockstep else work or idle
        self._pass_count, self._passes_of_all = len(passes), int(counts.sum())
        yield from passes

    def backward(self, batch: Pass) -> torch.Tensor:
        trainer, setup, divisor = self.trainer, self.setup, self._engine.divisor
        self.started.append(batch)
        share = 0 if batch.idle else 1 if setup.reduction == "sum" else _items_in(batch, setup) / self._total
        # The processes' gradients are averaged, so each must be that many times its share.
        scale, calls = trainer.accelerator.num_processes * divisor, calls_in(trainer, setup, batch)
        router_share = 0 if batch.idle else 1 / self._passes_of_all
        with (
            self._engine.around_pass(last=len(self.started) == self._pass_count),
            _stock_noise(trainer, batch, self._widths),
            weighted(calls, setup, self.model, batch, share * scale, router_share * scale),
        ):
            loss = self.training_step(self.model, dict(batch.inputs), None).div(divisor)
        if calls.aux_loss is not None and not batch.idle:
            self.aux_losses.append(calls.aux_loss.detach().float().mean())
        # The mean over no labels is NaN, which would hide the other batches' losses.
        return loss if items_per_row(batch.inputs, setup.reduction or "labels").any() else loss.nan_to_num()

    def start_smaller(self, too_large: Pass) -> NoReturn:
        """Have the whole step done again in smaller passes, since the failed one may have added to the gradient."""
        self.trainer.model.zero_grad()
        self.started.clear()
        self.aux_losses.clear()
        self.trainer.most_positions = most = too_large.slots // 2
        self.setup.shrink(most)
        message = f"A pass ran out of memory. The step is done again, in passes of {most:,} positions."
        advice = "Pass that as max_batch_tokens to start with it."
        if self.setup.plan.stays_whole:
            advice = (
                "That splits batches whose loss is no mean over examples, such as a router's, so the gradient is no "
                "longer the stock Trainer's. Lower the batch size to keep them whole."
            )
        warnings.warn(f"{message} {advice}", PadkitWarning, stacklevel=2)
        raise PlanAgainError


def _count_step(
    trainer: Trainer, setup: Setup, step: Step, work: Sequence[Pass]
) -> tuple[float, Ints, tuple[int, int, int, int]]:
    """Gives the items of all processes and each one's `counts_by_kind`, from one exchange that also serves the logs."""
    sums = [
        sum(_items_in(one, setup) for one in work),
        sum(one.real_tokens for one in work),
        sum(max(one.positions, one.real_tokens) for one in work),
        sum(one.positions for one in work),
        sum(one.positions for one in step.passes if not step.idle),
    ]
    figures = torch.tensor(
        [[*sums, *counts_by_kind(work), *_longest_in_stock_batches(step).ravel()]], dtype=torch.float64
    )
    if trainer.accelerator.num_processes > 1:
        # A sampler for one rank tells of this process's batches alone, and their number may differ.
        own_batches = is_one_ranks(trainer.batch_sampler) or overrides_of(trainer, PRIVATE_HOOKS.train_sampler)
        if own_batches:
            figures[0, 4] = _stock_positions(setup, step, figures[0, 7:].long().numpy()) or sums[4]
            figures = figures[:, :7]
        figures = trainer.accelerator.gather(figures.to(trainer.args.device)).cpu()
    items, figures = float(figures[:, 0].sum()), figures.long()
    real_tokens, slots, computed, as_given = figures[:, 1:5].sum(0).tolist()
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


def _items_in(one: Pass, setup: Setup) -> float:
    return float(items_per_row(one.inputs, setup.reduction).sum()) if setup.reduction else 1


def calls_in(trainer: Trainer, setup: Setup, batch: Pass) -> ModelCalls:
    return ModelCalls(trainer, setup.rules, batch.inputs, batch.token_maps)


def weighted(
    calls: ModelCalls,
    setup: Setup,
    model: nn.Module,
    batch: Pass,
    weight: float,
    router_weight: float | None = None,
    *,
    with_guesses: bool = False,
) -> AbstractContextManager[None]:
    """Weight the loss of this pass, which goes through the sparse head where the plan allows."""
    is_sparse = not setup.plan.not_sparse and takes_the_sparse_loss(batch)
    sparse_loss = sparse_loss_of(calls, batch, with_guesses=with_guesses) if is_sparse else None
    return weighted_loss(calls, setup.reduction, model, weight, router_weight, sparse_loss)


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
