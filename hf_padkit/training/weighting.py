"""What a pass's loss is a mean over, which decides its weight in the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from hf_padkit.engine.likelihoods import mean_loss
from hf_padkit.engine.strategies.strategy import AS_GIVEN, Pass
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import device_of, image_tokens_of, setting_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch, patch_method
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.media.images import TOKEN_TYPES, is_image_field
from hf_padkit.tasks import Reduction

LAYOUT_FIELDS = {"attention_mask", "position_ids", "use_cache", "seq_idx"}
LAYOUT_FIELDS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_FIELDS_OF_A_PLAIN_LOSS = LAYOUT_FIELDS | {"input_ids", "token_type_ids", "labels"}
_FIELDS_OF_A_PLAIN_LOSS |= {"decoder_input_ids", "decoder_attention_mask"}


def usual_reduction(model: nn.Module, rules: ModelRules) -> Reduction:
    if rules.task.loss_over == "rows" and setting_of(model, "ctc_loss_reduction") == "sum":
        return "sum"
    return "labels" if rules.task.is_causal and not rules.shifts_labels else rules.task.loss_over


def row_count(batch: Batch) -> int:
    return next((len(value) for value in batch.values() if getattr(value, "ndim", 0) > 0), 1)


def items_per_row(batch: Batch, reduction: Reduction) -> torch.Tensor:
    """How many terms each row of the batch adds to the loss."""
    labels = batch.get("shift_labels", batch.get("labels"))
    if reduction in ("rows", "sum") or not isinstance(labels, torch.Tensor) or labels.ndim == 0:
        return torch.ones(row_count(batch), dtype=torch.int64)
    if reduction == "shifted labels" and "shift_labels" not in batch:
        labels = labels[..., 1:]
    return (labels != IGNORED).unsqueeze(-1).flatten(1).sum(1)


def mean_over_replicas(losses: torch.Tensor, items: torch.Tensor, replicas: int, reduction: Reduction) -> torch.Tensor:
    """DataParallel splits the rows into chunks, and returns the loss of each."""
    if reduction == "sum":
        return losses.sum()
    counts = torch.stack([chunk.sum() for chunk in items.chunk(replicas)]).to(losses.device)
    return (torch.where(counts > 0, losses, 0) * counts).sum() / counts.sum().clamp(min=1)


@contextmanager
def weighted_loss(
    trainer: Trainer,
    rules: ModelRules,
    reduction: Reduction | None,
    model: nn.Module,
    batch: Batch,
    weight: float,
    stand_in: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """Make `trainer.compute_loss` return the batch's own mean loss times `weight`, whoever has overridden it."""
    replicas = replicas_of(model)

    def compute_weighted_loss(model: nn.Module, inputs: Batch, *arguments: object, **options: object) -> object:
        result = (stand_in or compute_loss)(model, inputs, *arguments, **options)
        loss = result[0] if isinstance(result, tuple) else result
        if loss.ndim and replicas > 1 and reduction:
            loss = mean_over_replicas(loss, items_per_row(batch, reduction), replicas, reduction)
        loss = loss * weight
        if _waits_for_a_vision_tower(model):
            loss = loss + sum(part.flatten()[:0].sum() for part in model.parameters() if part.requires_grad)
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    with (
        loss_of_one_pass(trainer, rules, model, batch) as compute_loss,
        patch(trainer, compute_loss=compute_weighted_loss),
    ):
        yield


def _waits_for_a_vision_tower(model: nn.Module) -> bool:
    """Unless DDP looks for unused weights, it needs a gradient for the tower's also after a pass without images."""
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    return is_ddp and not model.find_unused_parameters and bool(image_tokens_of(model))


@contextmanager
def loss_of_one_pass(
    trainer: Trainer, rules: ModelRules, model: nn.Module, batch: Batch, repeats: int = 1
) -> Iterator[Callable[..., Any]]:
    """Yield `trainer.compute_loss` as it would run were this batch, `repeats` times, a whole step on one process."""
    compute_loss = trainer.compute_loss
    labels = items_per_row(batch, usual_reduction(trainer.model, rules)).sum().clamp(min=1) * repeats
    # Told the pass's own count, a loss that divides by it and one that ignores it both give the mean.
    count: int | torch.Tensor | None = None
    if replicas_of(model) > 1:
        count = int(labels) if trainer.compute_loss_func else None
    elif trainer.compute_loss_func or (trainer.model_accepts_loss_kwargs and "labels" in batch):
        count = labels.to(device_of(model))

    def compute_own_loss(model: nn.Module, inputs: Batch, *arguments: object, **options: object) -> object:
        with patch(trainer.args, gradient_accumulation_steps=repeats):  # for a loss that divides by it itself
            return compute_loss(model, inputs, *arguments[:1], **options | {"num_items_in_batch": count})

    with (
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


def sparse_loss_of(trainer: Trainer, rules: ModelRules, one: Pass) -> Callable[..., Any]:
    """Stands in for `trainer.compute_loss` on this pass, where nobody reads the logits."""

    def compute_loss(model: nn.Module, inputs: Batch, return_outputs: bool = False, **_: object) -> object:
        smoothing = trainer.label_smoother.epsilon if trainer.label_smoother else 0
        loss = mean_loss(trainer.model, rules, replace(one, inputs=inputs), smoothing, caller=model)
        return (loss, {"loss": loss}) if return_outputs else loss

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
