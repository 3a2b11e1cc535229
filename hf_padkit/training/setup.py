"""Reads a Trainer's settings, and decides how its rows become passes."""

import warnings
from dataclasses import dataclass, replace

import datasets
import numpy as np
from torch import nn
from transformers import Trainer

from hf_padkit.collate.collation import Collation
from hf_padkit.collate.collator import collation_of
from hf_padkit.compat.trainer_internals import (
    columns_taken_by,
    generation_options_of,
    train_batch_size_of,
    without_unused_columns,
)
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import Kind
from hf_padkit.models.anatomy import setting_of, task_of
from hf_padkit.models.probe import trials
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.passes.planner import Planner, choose_layout, fit_a_flat_row, flat_is_fast, flat_row_fault, pace_of
from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES, LOSS_MASKS, SPAN_FIELDS, TAG_COLUMNS
from hf_padkit.tasks import Reduction
from hf_padkit.training.loaders import ForeignPlanner, Rows, fetch, is_stream
from hf_padkit.training.loss_probe import measure_loss
from hf_padkit.training.weighting import usual_reduction

_SAMPLE_ROWS = 16
_LAYOUT_FIELDS = {"attention_mask", "position_ids", "use_cache", "seq_idx"}
_LAYOUT_FIELDS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_READ_BY_THE_COLLATOR = {*INPUT_NAMES, *LABEL_NAMES, *LOSS_MASKS, *SPAN_FIELDS, *TAG_COLUMNS, "special_tokens_mask"}


@dataclass(frozen=True)
class Setup:
    rows: Rows
    planner: Planner | ForeignPlanner
    rules: ModelRules
    reduction: Reduction


def refuse_what_cannot_work(trainer: Trainer) -> None:
    sizes = {
        "tensor parallelism": trainer.get_tp_size(),
        "context parallelism": trainer.get_cp_size(),
        "sequence parallelism": trainer.get_sp_size(),
    }
    features = [name for name, size in sizes.items() if size > 1]
    if (backend := trainer.accelerator.distributed_type.value) in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        features.append({"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(backend, backend))
    if "lomo" in str(trainer.args.optim).lower():
        features.append("LOMO, which updates the weights in every backward pass")
    if features:
        raise PadkitError(
            f"PadkitTrainer runs a varying number of passes per step, and does not support {features[0]}. "
            "Use the stock Trainer with data_collator=UnifiedCollator(tokenizer, model=model)."
        )


def has_own_loss(trainer: Trainer) -> bool:
    return type(trainer).compute_loss is not Trainer.compute_loss


def set_up(trainer: Trainer, dataset: Rows, *, training: bool) -> Setup:
    model, args, collation = trainer.model, trainer.args, collation_of(trainer.data_collator)
    batch_size = train_batch_size_of(trainer) if training else args.eval_batch_size
    if training:
        _warn_of_inexact_losses(trainer)
    if collation is None:
        if training and trainer.padding_free is True:
            raise PadkitError("padding_free=True needs a UnifiedCollator. Leave out data_collator, or pass one.")
        rules = rules_for(model, (trials.positions, trials.first_label_unused))
        dataset, collate = without_unused_columns(trainer, dataset, "Training" if training else "Evaluation")
        foreign = ForeignPlanner(collate, None if training else batch_size, rules.input_name)
        return Setup(dataset, foreign, rules, usual_reduction(model, rules))

    rules, kind = _layout(trainer, collation, training=training)
    collation, never_pads = collation.bound_to(model, rules), _must_not_pad(trainer, rules, training=training)
    if never_pads or rules.length_faults or kind == "flat" or not rules.verdict(kind).safe or rules.output == "other":
        collation = replace(collation, padding="longest", pad_to_multiple_of=None)
    fields = None
    if args.remove_unused_columns:
        named = {*columns_taken_by(trainer), *collation.head.arguments, *(collation.pad_values or ())}
        fields = frozenset(named | _LAYOUT_FIELDS | {*INPUT_NAMES, "labels"})
        dataset = _without_unused_columns(dataset, fields | _READ_BY_THE_COLLATOR | {args.length_column_name})
    pace = pace_of(model, rules)
    planner = Planner(
        collation=collation,
        rules=rules,
        kind=kind,
        pace=replace(pace, tokens=pace.tokens * max(1, args.n_gpu)) if training else pace,
        batch_size=batch_size,
        max_batch_tokens=trainer.max_batch_tokens,
        fields=fields,
        seed=args.seed if collation.seed is None else collation.seed,
        never_pads=never_pads,
        traceable=not training,
    )
    planner, reduction = _fitted_to_the_loss(trainer, dataset, planner)
    return Setup(dataset, planner, rules, reduction)


def _layout(trainer: Trainer, collation: Collation, *, training: bool) -> tuple[ModelRules, Kind]:
    model, args, per_token = trainer.model, trainer.args, task_of(trainer.model).labels_each_token
    if training and (trainer.padding_free is True or (collation.padding_free and trainer.padding_free == "auto")):
        rules = rules_for(model, (trials.flat_on_padkit, trials.flat, trials.first_label_unused))
        if reason := _why_not_flat(trainer, rules):
            raise PadkitError(f'{rules.name} cannot be trained padding-free: {reason}. Use padding_free="auto".')
        return rules, "flat"
    # A loss of the user's own may expect a row per example, and compiled or fixed shapes must not vary freely.
    shapes_are_free = not (args.torch_compile or collation.padding == "max_length" or args.n_gpu > 1)
    stock_loss = not has_own_loss(trainer) and trainer.compute_loss_func is None
    flat = training and trainer.padding_free is not False and per_token and shapes_are_free and stock_loss
    flat = flat and flat_is_fast(model, training=True, autocast=args.bf16 or args.fp16)
    return choose_layout(model, flat=flat, also=[trials.first_label_unused])


def _why_not_flat(trainer: Trainer, rules: ModelRules) -> str | None:
    if trainer.args.n_gpu > 1:
        return "DataParallel splits a batch by rows (accelerate launch starts one process per GPU instead)"
    if not (rules.flat.safe or rules.flat_on_padkit.safe):
        return f"{rules.flat.reason} ({rules.flat.cause})"
    if fault := flat_row_fault(trainer.model):
        return f"{fault} (length_dependent)"
    return None if rules.task.labels_each_token else "its loss treats each row as one example"


def _must_not_pad(trainer: Trainer, rules: ModelRules, *, training: bool) -> bool:
    if training:  # the replicas of DataParallel do not see which columns are padding
        return bool(rules.task.labels == "span" and trainer.args.n_gpu > 1)
    if not getattr(trainer.args, "predict_with_generate", False):
        return False
    # Stock generate counts a decoder's padding towards its limits and penalties, and an encoder's towards these two.
    options = generation_options_of(trainer)
    penalty = options.get("encoder_repetition_penalty") not in (None, 1)
    return not rules.encoder_decoder or penalty or bool(options.get("encoder_no_repeat_ngram_size"))


def _fitted_to_the_loss(trainer: Trainer, dataset: Rows, planner: Planner) -> tuple[Planner, Reduction]:
    """Falls back from a flat row to padding where the rows or the loss need that."""
    model, usual, examples = trainer.model, usual_reduction(trainer.model, planner.rules), []
    if not is_stream(dataset):
        numbers = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLE_ROWS), dtype=int)).tolist()
        examples = planner.prepare(fetch(dataset, numbers), numbers)
    if not examples or not fit_a_flat_row(examples):
        rules_for(model, trials.PADDING)  # for the steps that must pad
    if has_own_loss(trainer) or trainer.compute_loss_func is not None or planner.never_pads:
        return planner, usual
    if planner.kind == "flat":
        if fit_a_flat_row(examples) and (reduction := measure_loss(model, planner, examples, usual)):
            return planner, reduction
        planner = replace(planner, kind=choose_layout(model, flat=False)[1])
    if reduction := measure_loss(model, planner, examples, usual):
        return planner, reduction
    if planner.rules.task.labels == "span":
        return replace(planner, never_pads=True), usual
    _warn(f"The loss of {planner.rules.name} on a batch is no weighted mean of its losses on single rows")
    return planner, usual


def _without_unused_columns(dataset: Rows, needed: frozenset[str]) -> Rows:
    """Spares decoding them. Raw rows and rows under a transform may need any column."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return dataset
    if not set(INPUT_NAMES) & set(dataset.column_names):
        return dataset
    return dataset.remove_columns([name for name in dataset.column_names if name not in needed])


def _warn_of_inexact_losses(trainer: Trainer) -> None:
    model: nn.Module = trainer.model
    if has_own_loss(trainer):
        _warn(f"{type(trainer).__name__} has its own compute_loss, which padkit takes for a mean over the labels")
    if setting_of(model, "output_router_logits"):
        _warn("The router's auxiliary loss is computed for each pass and weighted like the pass's labels")
    if any(
        isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm)
        for module in model.modules()
    ):
        _warn("Batch normalisation takes its statistics from each pass")


def _warn(situation: str) -> None:
    message = f"{situation}. A step's gradient may differ from that of one batch of its examples."
    warnings.warn(message, PadkitWarning, stacklevel=2)
