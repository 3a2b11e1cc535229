"""Runs the passes of one optimizer step, each weighted so that together they give the gradient of one batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hf_padkit.models.restoring import overriding
from hf_padkit.passes.choosing import own_pass
from hf_padkit.training.loaders import Step
from hf_padkit.training.passes import Pass
from hf_padkit.training.setup import Setup, has_own_loss
from hf_padkit.training.throughput import Throughput
from hf_padkit.training.weighting import items_per_row, loss_on_real_tokens, mean_over_replicas


class Slot(dict[str, torch.Tensor]):
    """Carries a step through Trainer's loop, which only counts the tokens of what it takes for a batch."""

    def __init__(self, step: Step, input_name: str) -> None:
        tokens = 0 if step.idle else sum(one.real_tokens for one in step.passes)
        super().__init__(
            dict.fromkeys((input_name, "attention_mask"), torch.ones((), dtype=torch.int64).expand(tokens))
        )
        self.step = step


def run_step(
    trainer: Any,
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
    counted = [] if step.idle else [(one, int(items_per_row(one.inputs, setup.reduction).sum())) for one in step.passes]
    work = [(one, items) for one, items in counted if items]
    own = [sum(items for _, items in work), len(work)]
    own += [sum(one.real_tokens for one, _ in work), sum(one.positions for one, _ in work)]
    figures = torch.tensor([own])
    if accelerator.num_processes > 1:
        figures = accelerator.gather(figures.to(trainer.args.device)).cpu()
    total, _, real_tokens, positions = figures.sum(0).tolist()
    throughput.count(real_tokens, positions)

    # Sharded weights, or a compute_loss that gathers statistics, make every pass a collective.
    syncs_every_pass = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    lockstep = trainer.is_fsdp_enabled or syncs_every_pass or has_own_loss(trainer)
    passes = max(1, int(figures[:, 1].max()) if lockstep else len(work))
    spare = min((one for one, _ in work or counted), key=lambda one: one.positions, default=step.passes[0])
    work += [(spare, 0)] * (passes - len(work))
    divisor = accelerator.gradient_accumulation_steps  # what its `backward` divides by; 1 in newer Trainers
    for number, (one, items) in enumerate(work, 1):
        share = float(items > 0) if setup.reduction == "sum" else items / max(total, 1)
        with ExitStack() as stack:
            if number < passes and not syncs_every_pass:
                stack.enter_context(accelerator.no_sync(model))
            # The processes' gradients are averaged, so each must be that many times its share.
            stack.enter_context(weighted(trainer, setup, model, one, share * accelerator.num_processes * divisor))
            part = training_step(model, dict(one.inputs), None)
        loss += part / divisor if items else 0
    return loss


@contextmanager
def weighted(trainer: Any, setup: Setup, model: nn.Module, one: Pass, weight: float) -> Iterator[None]:
    """Makes `trainer.compute_loss` return the pass's own mean loss times `weight`, whoever has overridden it."""
    compute_loss, items = trainer.compute_loss, items_per_row(one.inputs, setup.reduction)
    replicas = len(model.device_ids) if isinstance(model, nn.DataParallel) else 1
    # Told the pass's own count, a loss that divides by it and one that ignores it both give the mean.
    count: Any = None
    if replicas > 1:
        count = max(1, int(items.sum())) if trainer.compute_loss_func else None
    elif trainer.compute_loss_func or (trainer.model_accepts_loss_kwargs and "labels" in one.inputs):
        count = items.sum().clamp(min=1).to(trainer.args.device)

    def compute_weighted_loss(model: nn.Module, inputs: Mapping[str, Any], **options: Any) -> Any:
        result = compute_loss(model, inputs, **options | {"num_items_in_batch": count})
        loss = result[0] if options.get("return_outputs") else result
        if loss.ndim and replicas > 1:
            loss = mean_over_replicas(loss, items, replicas, setup.reduction)
        return (loss * weight, *result[1:]) if options.get("return_outputs") else loss * weight

    with (
        overriding(trainer, compute_loss=compute_weighted_loss, current_gradient_accumulation_steps=1),
        overriding(trainer.args, average_tokens_across_devices=False),
        own_pass(trainer.model, setup.rules, "flat" if one.own_flat_row else "right"),
        loss_on_real_tokens(trainer.model, setup.rules, one.inputs),
    ):
        yield
