"""Runs the passes of one optimizer step, each weighted so that together they give the gradient of one batch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from hf_padkit.layout.record import Batch
from hf_padkit.models.restoring import overriding
from hf_padkit.passes.planner import Pass
from hf_padkit.passes.runner import Runner, filled_up
from hf_padkit.training.loaders import Step
from hf_padkit.training.setup import Setup, has_own_loss
from hf_padkit.training.weighting import items_per_row, loss_on_real_tokens, mean_over_replicas


@dataclass
class _Tally:
    real_tokens: int = 0
    positions: int = 0
    seconds: float = 0

    def logs(self) -> dict[str, float]:
        if not (self.positions and self.seconds):
            return {}
        return {
            "padding_fraction": 1 - self.real_tokens / self.positions,
            "real_tokens_per_second": self.real_tokens / self.seconds,
        }


class Throughput(TrainerCallback):  # type: ignore[misc]
    """Times whole steps, from loading their rows to the update. Evaluation and saving are left out."""

    def __init__(self) -> None:
        self._recent, self._whole_run, self._started = _Tally(), _Tally(), time.perf_counter()

    def start_step(self) -> None:
        self._started = time.perf_counter()

    def count(self, real_tokens: int, positions: int) -> None:
        for tally in (self._recent, self._whole_run):
            tally.real_tokens += real_tokens
            tally.positions += positions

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
) -> torch.Tensor:
    """Returns this process's part of the step's loss, scaled so that the mean over processes is that loss."""
    accelerator = trainer.accelerator
    loss = torch.zeros((), device=trainer.args.device)
    if not step.passes:
        return loss
    work = [one for one in step.passes if not step.idle and _items_in(one, setup)]
    own = [sum(_items_in(one, setup) for one in work), len(work)]
    figures = torch.tensor([[*own, sum(one.real_tokens for one in work), sum(one.positions for one in work)]])
    if accelerator.num_processes > 1:
        figures = accelerator.gather(figures.to(trainer.args.device)).cpu()
    total, _, real_tokens, positions = figures.sum(0).tolist()
    throughput.count(real_tokens, positions)

    # Sharded weights, or a compute_loss that gathers statistics, make every pass a collective.
    syncs_every_pass = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    lockstep = trainer.is_fsdp_enabled or syncs_every_pass or has_own_loss(trainer)
    passes = filled_up(work, max(1, int(figures[:, 1].max()) if lockstep else 0), work or step.passes)
    divisor = accelerator.gradient_accumulation_steps  # what its `backward` divides by; 1 in newer Trainers
    still_to_come = iter(reversed(range(len(passes))))

    def backward(one: Pass) -> torch.Tensor:
        share = 0 if one.idle else 1 if setup.reduction == "sum" else _items_in(one, setup) / total
        with (
            accelerator.no_sync(model) if next(still_to_come) and not syncs_every_pass else nullcontext(),
            # The processes' gradients are averaged, so each must be that many times its share.
            weighted(trainer, setup, model, one, share * accelerator.num_processes * divisor),
        ):
            return training_step(model, dict(one.inputs), None).div(divisor)

    return sum((part for _, part in Runner(trainer.model, setup.rules).run(passes, backward)), loss)


def _items_in(one: Pass, setup: Setup) -> int:
    return int(items_per_row(one.inputs, setup.reduction).sum())


@contextmanager
def weighted(trainer: Trainer, setup: Setup, model: nn.Module, one: Pass, weight: float) -> Iterator[None]:
    """Makes `trainer.compute_loss` return the pass's own mean loss times `weight`, whoever has overridden it."""
    compute_loss, items = trainer.compute_loss, items_per_row(one.inputs, setup.reduction)
    replicas = len(model.device_ids) if isinstance(model, nn.DataParallel) else 1
    # Told the pass's own count, a loss that divides by it and one that ignores it both give the mean.
    count: int | torch.Tensor | None = None
    if replicas > 1:
        count = max(1, int(items.sum())) if trainer.compute_loss_func else None
    elif trainer.compute_loss_func or (trainer.model_accepts_loss_kwargs and "labels" in one.inputs):
        count = items.sum().clamp(min=1).to(trainer.args.device)

    def compute_weighted_loss(model: nn.Module, inputs: Batch, **options: object) -> object:
        result = compute_loss(model, inputs, **options | {"num_items_in_batch": count})
        loss = result[0] if options.get("return_outputs") else result
        if loss.ndim and replicas > 1:
            loss = mean_over_replicas(loss, items, replicas, setup.reduction)
        return (loss * weight, *result[1:]) if options.get("return_outputs") else loss * weight

    with (
        overriding(trainer, compute_loss=compute_weighted_loss, current_gradient_accumulation_steps=1),
        overriding(trainer.args, average_tokens_across_devices=False),
        loss_on_real_tokens(trainer.model, setup.rules, one.inputs),
    ):
        yield
