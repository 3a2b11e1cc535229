"""Reads a Trainer's settings, and makes the plan that they alone allow. `fitting.py` finishes it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.collator.unified import collation_of
from hf_padkit.compat.trainer_internals import (
    PRIVATE_HOOKS,
    columns_taken_by,
    train_batch_size_of,
    without_unused_columns,
)
from hf_padkit.engine.choice import StrategyChoice
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.trials import sparse_head
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Needs, Obstacle
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.models.conditions import facts_of
from hf_padkit.models.introspection import image_tokens_of
from hf_padkit.rows.branches import SPANS
from hf_padkit.rows.fields import LOSS_WEIGHTS, Row, Rows
from hf_padkit.sampling.sampler import LengthGroupedBatchSampler
from hf_padkit.training.columns import fields_for_the_model, kept_columns, with_class_names
from hf_padkit.training.engines import agreed_choice, as_the_trainer_will_run
from hf_padkit.training.fitting import fitted, warn_of_inexact_steps, with_safe_widths
from hf_padkit.training.loading.loaders import fetch, is_stream
from hf_padkit.training.loading.row_checks import require_good_rows
from hf_padkit.training.overrides import (
    as_trl_reads,
    has_batch_norm,
    has_library_loss,
    has_router_loss,
    has_users_compute_loss,
    is_sft,
    overrides_of,
    trls_text_collator,
    without_spent_masks,
)
from hf_padkit.training.run_plan import Setup, StepPlan
from hf_padkit.training.savings import (
    needs_of_trainer,
    refusal_of_flat_rows,
    trainer_needs_full_logits,
)
from hf_padkit.training.step_planners import ExternalPlanner, RowPlanner, StockWidth
from hf_padkit.training.weighted_labels import usual_reduction

SAMPLE_ROWS = 16
_METRICS_READ_LOGITS = Obstacle("its metrics need all logits")
_METRICS_READ_ROWS = Obstacle("its metrics need a row for each example")
Reads = Literal["loss", "guesses", "logits"]
"""What an evaluation takes from the model. Guesses are the likeliest tokens wherever there is a label."""


def refuse_what_cannot_work(trainer: Trainer) -> None:
    sizes = {
        "tensor parallelism": trainer.get_tp_size(),
        "context parallelism": trainer.get_cp_size(),
        "sequence parallelism": trainer.get_sp_size(),
    }
    features = [name for name, size in sizes.items() if size > 1]
    if (backend := trainer.accelerator.distributed_type.value) in ("MEGATRON_LM", "XLA"):
        features.append(backend.replace("MEGATRON_LM", "Megatron-LM"))
    if "lomo" in str(trainer.args.optim).lower():
        features.append("LOMO, which updates the weights in every backward pass")
    if features:
        raise PadkitError(
            f"PadkitTrainer runs a varying number of passes per step, and does not support {features[0]}. "
            "Use the stock Trainer with data_collator=UnifiedCollator(tokenizer)."
        )


def set_up(trainer: Trainer, dataset: Rows, *, training: bool, reads: Reads = "loss") -> Setup:
    """Plan how these rows run. For a stream, the plan is finished only once its first rows arrive."""
    if training:
        _warn_of_inexact_losses(trainer)
    collation, columns = _collation_for(trainer)
    with as_the_trainer_will_run(trainer):
        if collation is None:
            rows, plan = _plan_for_another_collator(trainer, dataset, training=training)
        else:
            rows, plan = _own_plan(trainer, dataset, collation, columns, training=training, reads=reads)
    setup = Setup(rows, plan, sees_images=bool(image_tokens_of(trainer.model)))
    if training:
        setup.source = plan.planner if isinstance(plan.planner, ExternalPlanner) else None
        own_order = trainer.batch_sampler is not None or overrides_of(trainer, PRIVATE_HOOKS.train_sampler)
        reads_all = not own_order or isinstance(trainer.batch_sampler, LengthGroupedBatchSampler)
        check_rows(trainer, setup, dataset, "train_dataset", surely_read=reads_all)
    setup.fit = partial(as_the_trainer_will_run(trainer)(fitted), trainer, training=training)
    if not is_stream(setup.rows) and (size := len(setup.rows)):
        numbers = np.unique(np.linspace(0, size - 1, min(size, SAMPLE_ROWS), dtype=int)).tolist()
        skips = isinstance(setup.planner, ExternalPlanner) and has_library_loss(trainer)
        setup.planner_for([] if skips else fetch(setup.rows, numbers), numbers)
    return setup


def check_rows(trainer: Trainer, setup: Setup, rows: Rows, name: str, *, surely_read: bool) -> None:
    """Refuse a row that the run would stumble over, and warn of one that it may never reach."""
    planner = setup.planner
    if isinstance(planner, ExternalPlanner):
        # Transformers' collators leave the ids as they are. Another's might cut or mend them.
        if not type(trainer.data_collator).__module__.startswith("transformers.") or not has_library_loss(trainer):
            return
        collation = Collation(use="run").bound_to(trainer.model, setup.rules)
        pass_size = pass_size_for(trainer.model, setup.rules)
        choice = StrategyChoice(RIGHT_PADDING, setup.rules, facts_of(trainer.model), Needs(), {})
        planner = RowPlanner(collation=collation, choice=choice, pass_size=pass_size, columns=_ids_alone)
    try:
        require_good_rows(rows, planner)
    except PadkitError as error:
        if surely_read:
            raise PadkitError(f"{error} (The row is in {name}.)") from None
        warnings.warn(f"{name} will fail if it is read whole. {error}", PadkitWarning, stacklevel=2)


def _ids_alone(row: Row) -> Row:
    return {name: row[name] for name in ("input_ids",) if name in row}


def _collation_for(trainer: Trainer) -> tuple[Collation | None, Callable[[Row], Row] | None]:
    """Return how padkit collates these rows and which columns it reads, or None where another's collator must."""
    if trls_text_collator(trainer):
        return Collation(tokenizer=trainer.processing_class), as_trl_reads
    columns = partial(without_spent_masks, completion_only=trainer.completion_only_loss) if is_sft(trainer) else None
    return collation_of(trainer.data_collator), columns


def _plan_for_another_collator(trainer: Trainer, dataset: Rows, *, training: bool) -> tuple[Rows, StepPlan]:
    if SPANS in (getattr(dataset, "column_names", None) or ()):
        raise PadkitError(
            f"The rows are chats with branches, of which {type(trainer.data_collator).__name__} would learn only the "
            "last. Leave out data_collator, or pass UnifiedCollator."
        )
    first = dataset[0] if isinstance(dataset, list) and dataset and isinstance(dataset[0], dict) else ()
    is_removed = trainer.args.remove_unused_columns and LOSS_WEIGHTS not in columns_taken_by(trainer)
    if is_removed and LOSS_WEIGHTS in (getattr(dataset, "column_names", None) or first):
        raise PadkitError(
            f"The rows have `{LOSS_WEIGHTS}`, which would not reach {type(trainer.data_collator).__name__}. Leave out "
            "data_collator, or pass UnifiedCollator."
        )
    rules = rules_for(trainer.model, (trials.positions, trials.first_label_unused))
    dataset, collate = without_unused_columns(trainer, dataset, "Training" if training else "Evaluation")
    return dataset, StepPlan(ExternalPlanner(collate, rules), usual_reduction(trainer.model, rules))


def _own_plan(
    trainer: Trainer,
    dataset: Rows,
    collation: Collation,
    columns: Callable[[Row], Row] | None,
    *,
    training: bool,
    reads: Reads = "loss",
) -> tuple[Rows, StepPlan]:
    not_sparse = _METRICS_READ_LOGITS if reads == "logits" else trainer_needs_full_logits(trainer, training=training)
    args, choice = trainer.args, _candidate(trainer, collation, training=training, may_be_sparse=not not_sparse)
    choice = choice.without(tree=_METRICS_READ_ROWS) if reads == "guesses" else choice
    collation, stock = collation.bound_to(trainer.model, choice.rules), trls_text_collator(trainer) or collation
    least = (collation.cut_at or 0) if collation.padding == "max_length" else 0
    if kept := kept_columns(trainer, collation):
        dataset = kept.of(dataset, args.length_column_name)
    # Evaluation runs on one device, also under DataParallel.
    batch_size = train_batch_size_of(trainer) if training else args.per_device_eval_batch_size
    size = pass_size_for(trainer.model, choice.rules, args.device)
    # A generation's cache and a decoder's logits grow with the rows, however short their inputs are.
    grows_by_row = not training and (choice.rules.encoder_decoder or getattr(args, "predict_with_generate", False))
    model_fields = fields_for_the_model(trainer, collation)
    has_own_step = overrides_of(trainer, "training_step" if training else "prediction_step")
    keeps_every_field = has_users_compute_loss(trainer) or (not kept and (has_own_step or collation.head.image_tokens))
    planner = RowPlanner(
        columns=with_class_names(dataset, collation, columns),
        most_rows=batch_size if grows_by_row else None,
        stock_width=StockWidth(stock.padding_free, stock.pad_to_multiple_of, least),
        neftune=bool(training and trainer.neftune_noise_alpha),
        collation=with_safe_widths(collation, choice),
        choice=choice,
        pass_size=replace(size, tokens=size.tokens * max(1, args.n_gpu)) if training else size,
        batch_size=batch_size,
        max_batch_tokens=(trainer.most_positions if training else None) or trainer.max_batch_tokens,
        fields=None if keeps_every_field else model_fields,
        model_fields=model_fields,
        seed=args.seed if collation.seed is None else collation.seed,
    )
    return dataset, StepPlan(planner, usual_reduction(trainer.model, choice.rules), not_sparse)


def _candidate(trainer: Trainer, collation: Collation, *, training: bool, may_be_sparse: bool) -> StrategyChoice:
    """Return the fastest strategy without sharing, by which the first rows are read and the loss is tried."""
    needs = needs_of_trainer(trainer, collation, training=training)
    insists = needs.padding_free is True
    if needs.padding_free and getattr(trls_text_collator(trainer), "padding_free", False):
        needs = replace(needs, padding_free=True)  # SFTTrainer was asked for it, and must not be refused
    also = [trials.first_label_unused, *trials.PADDING * ("padding" in needs.ruled_out)]
    choice = agreed_choice(trainer, needs, also + [sparse_head] * may_be_sparse)
    if insists and choice.strategy.kind != "flat":
        raise refusal_of_flat_rows(choice)
    return choice


def plan_for_collated_rows(trainer: Trainer, plan: StepPlan, rows: list[object], numbers: list[int]) -> StepPlan:
    """Return the plan for rows that were taken out of another collator's batches, or `plan` if those stay whole."""
    with as_the_trainer_will_run(trainer):
        own = _own_plan(trainer, None, Collation(), None, training=True)[1]
        assert isinstance(own.planner, RowPlanner)
        widths = StockWidth(multiple=getattr(trainer.data_collator, "pad_to_multiple_of", None))
        own = replace(own, planner=replace(own.planner, stock_width=widths, fields=None, model_fields=None))
        own = replace(own, reduction=plan.reduction)
        own = fitted(trainer, own, rows, numbers, training=True)
    return own if own.planner.regroups or has_router_loss(trainer) else plan


def _warn_of_inexact_losses(trainer: Trainer) -> None:
    if has_batch_norm(trainer.model):
        warn_of_inexact_steps("Batch normalisation takes its statistics from each pass")
