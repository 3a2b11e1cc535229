"""Has a Trainer compute the mean loss of one pass, times the pass's weight in the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hf_padkit.engine.likelihoods import mean_loss
from hf_padkit.engine.strategies.strategy import AS_GIVEN, Pass
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import device_of, image_tokens_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch, patch_method
from hf_padkit.rows.fields import LOSS_WEIGHTS
from hf_padkit.rows.media.images import TOKEN_TYPES, is_image_field
from hf_padkit.tasks import Reduction
from hf_padkit.training.columns import LAYOUT_FIELDS
from hf_padkit.training.model_calls import ModelCalls
from hf_padkit.training.weighted_labels import items_per_row, usual_reduction

_FIELDS_OF_A_PLAIN_LOSS = LAYOUT_FIELDS | {"input_ids", "token_type_ids", "labels", LOSS_WEIGHTS}
_FIELDS_OF_A_PLAIN_LOSS |= {"decoder_input_ids", "decoder_attention_mask"}


def mean_over_replicas(losses: torch.Tensor, items: torch.Tensor, replicas: int, reduction: Reduction) -> torch.Tensor:
    """DataParallel splits the rows into chunks, and returns the loss of each."""
    if reduction == "sum":
        return losses.sum()
    counts = torch.stack([chunk.sum() for chunk in items.chunk(replicas)]).to(losses.device)
    return (torch.where(counts > 0, losses, 0) * counts).sum() / counts.sum().clamp(min=1e-30)


@contextmanager
def weighted_loss(
    calls: ModelCalls,
    reduction: Reduction | None,
    model: nn.Module,
    weight: float,
    router_weight: float | None = None,
    stand_in: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """Make `trainer.compute_loss` return the batch's own mean loss times `weight`, whoever has overridden it.

    A router's loss belongs to the batch as a whole, and so may have another weight than the labels.
    """
    replicas = replicas_of(model)

    def compute_weighted_loss(model: nn.Module, inputs: Batch, *arguments: object, **options: object) -> object:
        result = compute_loss(model, inputs, *arguments, **options)
        loss = result[0] if isinstance(result, tuple) else result
        if loss.ndim and replicas > 1 and reduction:
            loss = mean_over_replicas(loss, items_per_row(calls.batch, reduction), replicas, reduction)
        loss = loss * weight
        if router_weight not in (None, weight) and (term := calls.router_term) is not None:
            loss = loss + term.to(loss.device) * (router_weight - weight)
        if _waits_for_a_vision_tower(model):
            loss = loss + sum(part.flatten()[:0].sum() for part in model.parameters() if part.requires_grad)
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    with (
        loss_of_one_pass(calls, model, stand_in=stand_in) as compute_loss,
        patch(calls.trainer, compute_loss=compute_weighted_loss),
    ):
        yield


@contextmanager
def loss_as_stock_weights_it(calls: ModelCalls, model: nn.Module) -> Iterator[None]:
    """Leave the batch's weight in the step to the Trainer."""
    trainer, compute_loss = calls.trainer, calls.trainer.compute_loss

    def compute_own_loss(model: nn.Module, inputs: Batch, *arguments: object, **options: object) -> object:
        return calls.loss(lambda inputs: compute_loss(model, inputs, *arguments, **options), inputs)

    with (
        calls.active(model),
        patch(trainer, compute_loss=compute_own_loss),
        loss_on_real_tokens(trainer.model, calls.rules, calls.batch),
    ):
        yield


def _waits_for_a_vision_tower(model: nn.Module) -> bool:
    """Unless DDP looks for unused weights, it needs a gradient for the tower's also after a pass without images."""
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    return is_ddp and not model.find_unused_parameters and bool(image_tokens_of(model))


@contextmanager
def loss_of_one_pass(
    calls: ModelCalls, model: nn.Module, repeats: int = 1, stand_in: Callable[..., Any] | None = None
) -> Iterator[Callable[..., Any]]:
    """Yield `trainer.compute_loss` as it would run were this batch, `repeats` times, a whole step on one process."""
    trainer, rules, batch = calls.trainer, calls.rules, calls.batch
    compute_loss = stand_in or trainer.compute_loss
    labels = items_per_row(batch, usual_reduction(trainer.model, rules)).sum().clamp(min=1) * repeats
    # Told the pass's own count, a loss that divides by it and one that ignores it both give the mean.
    count: int | torch.Tensor | None = None
    if replicas_of(model) > 1:
        count = int(labels) if trainer.compute_loss_func else None
    elif trainer.compute_loss_func or (trainer.model_accepts_loss_kwargs and "labels" in batch):
        count = labels.to(device_of(model))

    def compute_own_loss(model: nn.Module, inputs: Batch, *arguments: object, **options: object) -> object:
        with patch(trainer.args, gradient_accumulation_steps=repeats):  # for a loss that divides by it itself
            options |= {"num_items_in_batch": count}
            return calls.loss(lambda inputs: compute_loss(model, inputs, *arguments[:1], **options), inputs)

    with (
        calls.active(model),
        patch(trainer, current_gradient_accumulation_steps=repeats),
        patch(trainer.args, average_tokens_across_devices=False),
        loss_on_real_tokens(trainer.model, rules, batch),
    ):
        yield compute_own_loss


def takes_the_sparse_loss(one: Pass) -> bool:
    """Any other field might have a part in the model's loss."""
    others = one.inputs.keys() - _FIELDS_OF_A_PLAIN_LOSS
    return (
        one.strategy != AS_GIVEN
        and "labels" in one.inputs
        and all(one.images_are_tokens and (is_image_field(name) or name in TOKEN_TYPES) for name in others)
    )


def sparse_loss_of(calls: ModelCalls, one: Pass, *, with_guesses: bool = False) -> Callable[..., Any]:
    """Return what stands in for `trainer.compute_loss` on this pass. Its only "logits" are the likeliest tokens."""
    trainer = calls.trainer

    def compute_loss(model: nn.Module, inputs: Batch, return_outputs: bool = False, **_: object) -> object:
        smoothing = trainer.label_smoother.epsilon if trainer.label_smoother else 0
        guesses = torch.zeros_like(inputs["labels"]) if with_guesses else None
        loss = mean_loss(trainer.model, calls.rules, replace(one, inputs=inputs), smoothing, model, guesses)
        if (term := calls.router_term) is not None:
            loss = loss + term.to(loss.device)
        return (loss, {"loss": loss} | ({"logits": guesses} if with_guesses else {})) if return_outputs else loss

    return compute_loss


def replicas_of(model: nn.Module) -> int:
    return len(model.device_ids) if isinstance(model, nn.DataParallel) else 1


@contextmanager
def loss_on_real_tokens(model: nn.Module, rules: ModelRules, batch: Batch) -> Iterator[None]:
    """Keeps padding out of a question-answering loss, whose softmax runs over all columns."""
    mask = batch.get("attention_mask")

    def rule_out_padding(_: nn.Module, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        assert mask is not None
        logits = forward(*args, **kwargs)
        if logits.shape[:-1] != mask.shape:
            return logits
        return logits.masked_fill(mask.to(logits.device)[..., None] == 0, torch.finfo(logits.dtype).min / 2)

    modules = model.named_modules() if rules.task.labels == "span" and mask is not None else ()
    # An adapter of rank 2 has two outputs as well.
    heads = [module for name, module in modules if getattr(module, "out_features", None) == 2 and "lora_" not in name]
    with patch_method(heads, rule_out_padding):
        yield
