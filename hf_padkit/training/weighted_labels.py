"""What a loss is a mean over, and a model's usual loss again from its logits, with a weight for each label."""

import torch
from torch import nn
from torch.nn import functional

from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import setting_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.rows.fields import IGNORED, LOSS_WEIGHTS, SHIFT_LABELS, SPAN_FIELDS
from hf_padkit.tasks import Reduction

_OWN_LOSS = f"Apply `{LOSS_WEIGHTS}` in a compute_loss of your own, or remove them."
_SAME, _SAME_IN_HALF_PRECISION = 1e-4, 2e-2


def usual_reduction(model: nn.Module, rules: ModelRules) -> Reduction:
    if rules.task.loss_over == "rows" and setting_of(model, "ctc_loss_reduction") == "sum":
        return "sum"
    return "labels" if rules.task.is_causal and not rules.shifts_labels else rules.task.loss_over


def row_count(batch: Batch) -> int:
    return next((len(value) for value in batch.values() if getattr(value, "ndim", 0) > 0), 1)


def items_per_row(batch: Batch, reduction: Reduction) -> torch.Tensor:
    """Return what each row of the batch adds to the divisor of its loss."""
    weights = None if reduction == "sum" or reduction.startswith("all") else batch.get(LOSS_WEIGHTS)
    are_shifted = SHIFT_LABELS in batch and (weights is None or "labels" not in batch)
    labels = batch.get(SHIFT_LABELS if are_shifted else "labels")
    if "label" not in reduction or not isinstance(labels, torch.Tensor) or labels.ndim == 0:
        items = torch.ones(row_count(batch), dtype=torch.int64)
    else:
        items = labels != IGNORED
        if "shifted" in reduction and not are_shifted:
            items[..., 0] = False
    if isinstance(weights, torch.Tensor) and weights.shape == items.shape[: weights.ndim]:
        items = items * _spread(weights if reduction.endswith("weights") else weights != 0, items)
    return items.unsqueeze(-1).flatten(1).sum(1)


def _spread(weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return weights.to(labels.device).reshape(*weights.shape, *[1] * (labels.ndim - weights.ndim)).expand_as(labels)


def weighted_mean(
    model: nn.Module, rules: ModelRules, outputs: Batch, batch: Batch, smoothing: float, *, is_mixed_precision: bool
) -> torch.Tensor:
    """Return the weighted loss in place of the model's own, if that is the plain mean of its labels' losses."""
    try:
        losses, is_scored, weights = _losses_of_labels(model, rules, outputs, batch, smoothing)
    except (KeyError, RuntimeError, ValueError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise PadkitError(f"padkit cannot tell the loss of each label of {rules.name}. {_OWN_LOSS}") from error
    losses = torch.where(is_scored, losses, 0)
    weighted = (losses * weights).sum() / (is_scored & (weights != 0)).sum().clamp(min=1)
    own, plain = outputs.get("loss"), losses.sum() / is_scored.sum().clamp(min=1)
    if smoothing or own is None or own.ndim:  # DataParallel gives a loss for each replica
        return weighted
    further_terms: torch.Tensor = own.to(plain) - plain
    if outputs.get("aux_loss") is not None:
        return weighted + further_terms
    in_half = next(model.parameters()).dtype.itemsize < 4 or is_mixed_precision
    if further_terms.abs() > (_SAME_IN_HALF_PRECISION if in_half else _SAME) * (1 + plain.abs()):
        raise PadkitError(f"The loss of {rules.name} is not the mean of its labels' losses. {_OWN_LOSS}")
    return weighted


def _losses_of_labels(
    model: nn.Module, rules: ModelRules, outputs: Batch, batch: Batch, smoothing: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each label's loss, whether it counts, and its weight, all in one shape."""
    if rules.task.labels == "span":
        ends = zip((outputs["start_logits"], outputs["end_logits"]), SPAN_FIELDS, strict=True)
        pair = [_cross_entropy(logits, batch[name].to(logits.device).ravel().clamp(min=0), 0) for logits, name in ends]
        losses = (pair[0] + pair[1]) / 2
        return losses, torch.ones_like(losses, dtype=torch.bool), _spread(batch[LOSS_WEIGHTS], losses)
    logits = outputs["logits"]
    labels = batch["labels"].to(logits.device)
    weights, problem = _spread(batch[LOSS_WEIGHTS], labels), setting_of(model, "problem_type")
    if rules.task.labels == "example" and (labels.is_floating_point() or problem == "regression"):
        function = functional.mse_loss if problem == "regression" else functional.binary_cross_entropy_with_logits
        losses = function(logits.float().view_as(labels), labels.float(), reduction="none")
        return losses, torch.ones_like(losses, dtype=torch.bool), weights
    if rules.task.is_causal and (rules.shifts_labels or logits.shape[1] > labels.shape[1]):
        scored = min(logits.shape[1] - 1, labels.shape[1])  # a virtual token predicts the first label too
        logits, labels, weights = logits[:, -scored - 1 : -1], labels[:, -scored:], weights[:, -scored:]
    return _cross_entropy(logits, labels, smoothing), labels != IGNORED, weights


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor, smoothing: float) -> torch.Tensor:
    flat = logits.flatten(0, -2).float()
    return functional.cross_entropy(flat, labels.ravel(), reduction="none", label_smoothing=smoothing).view_as(labels)


def with_weighted_logprobs(outputs: Batch, batch: Batch) -> None:
    """Weight the outputs of TRL's fused head, from whose `log_probs` and `label_mask` SFTTrainer makes its loss."""
    logprobs, weights = outputs["log_probs"], _spread(batch[LOSS_WEIGHTS], batch["labels"]).roll(-1, 1)
    weights = weights[:, : logprobs.shape[1]].to(logprobs.device)
    outputs["log_probs"], outputs["label_mask"] = logprobs * weights, outputs["label_mask"] & (weights != 0)
    for name in ("entropy", "is_top1"):
        if outputs.get(name) is not None:
            outputs[name] = outputs[name] * (weights != 0)
