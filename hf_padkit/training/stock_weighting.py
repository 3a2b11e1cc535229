"""Weights each batch of a stock Trainer by its share of the step, or of the evaluation. Any collator's batches do."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerState
from transformers.trainer_utils import EvalLoopOutput

from hf_padkit.batches.unbatching import unbatch
from hf_padkit.engine.probe import trials
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import input_name_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch, unpatched
from hf_padkit.tasks import Reduction
from hf_padkit.training.engines import agreed_rules, as_the_trainer_will_run, engine_of
from hf_padkit.training.held_models import SavedPositions, is_under_unpad
from hf_padkit.training.loss_probe import batches_like, loss_heeds_the_count, measure_loss
from hf_padkit.training.model_calls import ModelCalls
from hf_padkit.training.overrides import (
    has_library_loss,
    has_router_loss,
    has_users_loss,
    loss_reads_the_process_count,
    method_that_needs_stock_steps,
)
from hf_padkit.training.stock_loading import collator_in
from hf_padkit.training.weighted_labels import items_per_row, row_count, usual_reduction
from hf_padkit.training.weighting import loss_as_stock_weights_it, weighted_loss


@dataclass(frozen=True)
class _Weighting:
    rules: ModelRules
    reduction: Reduction | None = None
    """None for a loss that does not add up over examples. Its batches count alike."""
    why_stock: str | None = None
    """Why the loss keeps the weight that the stock Trainer gives it."""

    def items_in(self, batch: Batch) -> float:
        return float(items_per_row(batch, self.reduction).sum()) if self.reduction else 1

    def applied(
        self, trainer: Trainer, model: nn.Module, batch: Batch, weight: float, router_weight: float | None = None
    ) -> AbstractContextManager[None]:
        calls = ModelCalls(trainer, self.rules, dict(batch), why_unweighted=self.why_stock)
        if self.why_stock:
            return loss_as_stock_weights_it(calls, model)
        return weighted_loss(calls, self.reduction, model, weight, router_weight)

    def in_words(self) -> str:
        if self.why_stock:
            return f"the loss keeps the stock Trainer's weighting, since {self.why_stock}"
        if self.reduction is None:
            return "the loss is no mean over examples, so a step is the mean over its batches"
        if self.reduction == "sum":
            return "the losses of a step's batches are added up"
        return f"each batch's loss is weighted by its share of the {'rows' if 'row' in self.reduction else 'labels'}"


@dataclass
class _Record:
    """What is known of one run. The Trainer keeps it."""

    state: TrainerState
    """`train` makes a new one."""
    subject: tuple[int, object]
    """The identity of the model, which `model_init` replaces, and the loss function."""
    weightings: dict[bool, _Weighting] = field(default_factory=dict)
    """For training (True) and for evaluation."""
    step_items: dict[int, tuple[float, int]] = field(default_factory=dict)
    """The items of all processes in the running step and the batches of this one, under that step's number."""
    has_logged: bool = False
    saved_positions: SavedPositions = field(default_factory=SavedPositions)


def with_labels_of_rows_alone(trainer: Trainer, batch: Any, *, training: bool) -> Any:
    """Under `unpad`, ignore the labels that no row has alone, before the Trainer counts them or takes them out."""
    if not is_under_unpad(trainer) or not _is_weighted(trainer, batch):
        return batch
    rules = _weighting_of(trainer, batch, training=training).rules
    found = unbatch(batch) if rules.task.labels_each_token else None
    return batch | found.labels_as_alone(batch, shifts_labels=rules.shifts_labels) if found else batch


def _is_weighted(trainer: Trainer, batch: Any) -> bool:
    """A library's trainer may make its own calls from a batch, as DPO's does, and then scales its loss itself."""
    if not isinstance(batch, Mapping):
        return False
    is_a_call = input_name_of(trainer.model) in batch or "inputs_embeds" in batch
    has_labels = bool(batch.keys() & {"labels", "shift_labels", *trainer.label_names})
    return collator_in(trainer.data_collator) is not None or (is_a_call and has_labels)


def count_step(trainer: Trainer, batches: Sequence[Any]) -> None:
    """Count the items of the step that these batches are this process's part of."""
    record = record_of(trainer)
    record.step_items = {}
    if not batches or not all(_is_weighted(trainer, batch) for batch in batches):
        return
    weighting = _weighting_of(trainer, batches[0], training=True)
    items = sum(map(weighting.items_in, batches))
    if trainer.accelerator.num_processes > 1:
        own = torch.tensor([items], dtype=torch.float64, device=trainer.args.device)
        items = float(trainer.accelerator.gather(own).sum())
    record.step_items = {trainer.state.global_step: (items, len(batches))}


def weighted_step(trainer: Trainer, model: nn.Module, batch: Batch, step: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Run the stock `training_step` with the batch's loss weighted. A batch outside a counted step runs as it is."""
    record = record_of(trainer)
    with record.saved_positions.counting(trainer) if is_under_unpad(trainer) else nullcontext():
        return _weighted_step(trainer, record, model, batch, step)


def _weighted_step(
    trainer: Trainer, record: _Record, model: nn.Module, batch: Batch, step: Callable[[], torch.Tensor]
) -> torch.Tensor:
    if trainer.state.global_step not in record.step_items:
        return step()
    total, batch_count = record.step_items[trainer.state.global_step]
    weighting, divisor = record.weightings[True], engine_of(trainer, model).divisor
    items = weighting.items_in(batch)
    share = 1 if weighting.reduction == "sum" else items / (total or 1)
    # The processes' gradients are averaged, so each must be that many times its share.
    weight = share * trainer.accelerator.num_processes * divisor
    with weighting.applied(trainer, model, batch, weight, router_weight=divisor / batch_count):
        loss = step()
    if weighting.why_stock:
        return loss
    return loss / divisor if items else torch.zeros_like(loss)  # the mean over no labels is NaN


def weighted_evaluation(
    trainer: Trainer,
    loop: Callable[..., EvalLoopOutput],
    loader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> EvalLoopOutput:
    """Run the stock `evaluation_loop`, and report the loss of all rows as one batch."""
    prediction_step, scored = trainer.prediction_step, list[tuple[float, float]]()

    def weighted_prediction(model: nn.Module, inputs: Batch, *arguments: object, **options: object) -> Any:
        if not _is_weighted(trainer, inputs):
            return prediction_step(model, inputs, *arguments, **options)
        weighting = _weighting_of(trainer, inputs, training=False)
        inputs = with_labels_of_rows_alone(trainer, inputs, training=False)
        with weighting.applied(trainer, model, inputs, 1):
            outputs = prediction_step(model, inputs, *arguments, **options)
        if outputs[1] is not None:
            _keep_every_document(trainer, loader, inputs)
        if (loss := outputs[0]) is None or weighting.why_stock:
            return outputs
        counted: Batch | None = inputs
        # Every process runs this, since a pass may hold a collective.
        if trainer.accelerator.num_processes > 1 and _remainder_of(loader):
            counted = _without_repeats(trainer, loader, inputs)
            with weighting.applied(trainer, model, counted or inputs, 1):
                loss = prediction_step(model, counted or inputs, True)[0]
        if counted is not None:
            scored.append(_mean_and_weight(float(loss), counted, weighting.reduction))
        return outputs

    with patch(trainer, prediction_step=weighted_prediction):
        output = loop(loader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
    scored = gather_object(scored) if trainer.accelerator.num_processes > 1 else scored
    if scored := [(loss, weight) for loss, weight in scored if weight]:
        losses, weights = np.array(scored, dtype=np.float64).T
        output.metrics[f"{metric_key_prefix}_loss"] = float(losses @ weights / weights.sum())
    return output


def _mean_and_weight(loss: float, batch: Batch, reduction: Reduction | None) -> tuple[float, float]:
    """A sum is reported for one row. As in the stock Trainer, a loss that does not add up counts once for each row."""
    items = float(items_per_row(batch, reduction or "labels").sum())
    if reduction is None:
        return loss, row_count(batch) if items else 0
    return loss / items if reduction == "sum" else loss, items


def _keep_every_document(trainer: Trainer, loader: Any, batch: Batch) -> None:
    """Packed rows give a prediction for each document, and accelerate would drop the last ones as repeats."""
    accelerator = trainer.accelerator
    if accelerator.num_processes == 1:
        if 0 < _remainder_of(loader) < row_count(batch):
            trainer.gather_function = accelerator.gather  # the loop resets it
    elif row_count(batch) * accelerator.num_processes > (getattr(loader, "total_batch_size", None) or np.inf):
        raise PadkitError(
            "These packed rows give a prediction for each document, which the stock Trainer cannot gather from "
            "several processes. Use PadkitTrainer, or give each document a row of its own."
        )


def _remainder_of(loader: Any) -> int:
    """Return how many new rows the last batches of all processes hold, or 0 before those.

    accelerate fills these batches up with rows from the start, so that all are of one size.
    """
    return max(loader.remainder, 0) if getattr(loader, "end_of_dataloader", False) else 0


def _without_repeats(trainer: Trainer, loader: Any, batch: Batch) -> Batch | None:
    """Return the rows of this process's last batch that have not been seen before, or None if there are none."""
    accelerator = trainer.accelerator
    is_stream, remainder = isinstance(loader.dataset, IterableDataset), _remainder_of(loader)
    size = row_count(batch) if is_stream else loader.total_batch_size // accelerator.num_processes
    first = accelerator.process_index * size
    if (new := remainder - first) <= 0:
        return None
    if new >= size:
        return batch
    if row_count(batch) == size:
        return {name: value[:new] if np.shape(value)[:1] == (size,) else value for name, value in batch.items()}
    # Packed and padding-free batches have no row for each row, so they cannot be cut.
    if trainer.args.train_sampling_strategy == "group_by_length":
        return batch
    start = len(loader.dataset) - remainder + first
    return dict(loader.collate_fn([loader.dataset[number] for number in range(start, start + new)]))


def record_of(trainer: Trainer) -> _Record:
    subject = (id(trainer.model), unpatched(trainer, "compute_loss_func"))
    record: _Record | None = getattr(trainer, "padkit_weighting", None)
    if record is None or record.state is not trainer.state or record.subject != subject:
        record = trainer.padkit_weighting = _Record(trainer.state, subject)
    return record


def _weighting_of(trainer: Trainer, batch: Batch, *, training: bool) -> _Weighting:
    """Return how the loss is weighted, which the first batch of a run decides for all processes."""
    record = record_of(trainer)
    if training not in record.weightings:
        with as_the_trainer_will_run(trainer):
            record.weightings[training] = _measured(trainer, batch, training=training)
        if not record.has_logged:
            record.has_logged = True
            _log(trainer, record.weightings[training])
    return record.weightings[training]


def _measured(trainer: Trainer, batch: Batch, *, training: bool) -> _Weighting:
    rules = agreed_rules(trainer, (trials.first_label_unused, *trials.PADDING))
    if reason := _why_not_weighted(trainer, training=training):
        return _Weighting(rules, why_stock=reason)
    usual = _Weighting(rules, usual_reduction(trainer.model, rules))
    is_known = has_library_loss(trainer)
    has_loss = training or trainer.can_return_loss or batch.keys() & {"labels", *trainer.label_names}
    if not has_loss or (is_known and rules.input_name != "input_ids"):
        return usual
    sample = {name: value.cpu() for name, value in batch.items() if isinstance(value, torch.Tensor)}
    if trainer.args.world_size > 1:  # a loss with collectives needs the same shapes everywhere
        [sample] = gather_object([sample] if trainer.args.process_index == 0 else [])
    batches = batches_like(sample, trainer.model, rules)
    found = measure_loss(trainer, rules, batches, training=training)
    if not is_known and _has_a_factor_of_its_own(trainer, partial(loss_heeds_the_count, trainer, rules, batches)):
        return _Weighting(rules, why_stock="it scales itself to the step")
    if found not in ("unmeasured", "does not add up"):
        return _Weighting(rules, found)
    if is_known and found == "does not add up" and rules.task.labels == "span":
        raise PadkitError(
            f"The loss of {rules.name} takes its softmax over the padding too, and padkit cannot keep the padding out "
            "of it. Use PadkitTrainer, which batches rows of equal length for this model."
        )
    if is_known or (has_router_loss(trainer) and not has_users_loss(trainer)):
        return usual
    if found == "unmeasured":
        return _Weighting(rules, why_stock="it could not be measured on a few short rows")
    if training and loss_heeds_the_count(trainer, rules, batches):
        return _Weighting(rules, why_stock="it is no mean over examples, and scales itself to the step")
    return _Weighting(rules)


def _has_a_factor_of_its_own(trainer: Trainer, heeds_the_count: Callable[[], bool]) -> bool:
    """Whether the loss allows for accumulation or processes by a constant, which no trial can tell from its scale."""
    if getattr(trainer, "loss_is_scaled_for_ga", None) and not heeds_the_count():
        return True
    return trainer.args.world_size > 1 and loss_reads_the_process_count(trainer) and heeds_the_count()


def _why_not_weighted(trainer: Trainer, *, training: bool) -> str | None:
    if trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1:
        return "each process holds only a part of each row"
    if (backend := trainer.accelerator.distributed_type.value) in ("MEGATRON_LM", "XLA"):
        return f"it runs under {backend}"
    if training and (method := method_that_needs_stock_steps(trainer)):
        return f"{type(trainer).__name__} has its own {method}"
    return None


def _log(trainer: Trainer, weighting: _Weighting) -> None:
    """The line shows at Transformers' default verbosity, since nobody asked for a patch."""
    if trainer.args.should_log and trainer.args.get_process_log_level() <= logging.WARNING:
        binding = f"the collator has been given {weighting.rules.name} and keeps the columns that it reads; "
        changes = (binding if collator_in(trainer.data_collator) else "") + weighting.in_words()
        logging.getLogger("hf_padkit").warning("padkit: in this %s, %s.", type(trainer).__name__, changes)
