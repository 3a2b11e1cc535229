"""Reads a Trainer's settings, and decides how its rows become passes."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from accelerate.utils import gather_object
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.collator.unified import collation_of
from hf_padkit.compat.trainer_internals import (
    PRIVATE_HOOKS,
    train_batch_size_of,
    without_unused_columns,
)
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_skipping_padding
from hf_padkit.engine.planner import NEEDS_ITS_OWN_ROW
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.image_trials import measure_with_images
from hf_padkit.engine.probe.trials import sparse_head
from hf_padkit.engine.strategies.flat import fit_a_flat_row
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Needs, Obstacle
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.models.conditions import facts_of
from hf_padkit.models.introspection import image_tokens_of
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import ADAPTER_COLUMN, Row
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.sampling.sampler import LengthGroupedBatchSampler
from hf_padkit.training.engines import agreed_choice, agreed_rules, as_the_trainer_will_run
from hf_padkit.training.loading.columns import kept_columns
from hf_padkit.training.loading.loaders import Rows, fetch, is_stream
from hf_padkit.training.loading.row_checks import require_good_rows
from hf_padkit.training.loss_probe import Finding, collated_batches, made_batches, measure_loss
from hf_padkit.training.overrides import (
    as_trl_reads,
    has_batch_norm,
    has_library_loss,
    has_own_loss,
    has_router_loss,
    has_users_loss,
    is_sft,
    overrides_of,
    trls_text_collator,
    without_spent_masks,
)
from hf_padkit.training.run_plan import Setup, StepPlan
from hf_padkit.training.savings import (
    needs_of_trainer,
    trainer_needs_full_logits,
    why_not_sparse,
    with_sharing,
)
from hf_padkit.training.step_planners import ExternalPlanner, RowPlanner, StepPlanner, StockWidth
from hf_padkit.training.weighting import usual_reduction

SAMPLE_ROWS = 16
_WIDTHS_OF_A_COMPILED_MODEL = 32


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


def set_up(trainer: Trainer, dataset: Rows, *, training: bool, reads_logits: bool = False) -> Setup:
    """For a stream, the loss is measured only once its first rows arrive."""
    if training:
        _warn_of_inexact_losses(trainer)
    collation, columns = _collation_for(trainer)
    with as_the_trainer_will_run(trainer):
        planner: StepPlanner
        if collation is None:
            rows, planner = _external_planner(trainer, dataset, training=training)
        else:
            rows, planner = _own_planner(trainer, dataset, collation, columns, training=training)
    plan = StepPlan(planner, usual_reduction(trainer.model, planner.rules))
    setup = Setup(rows, plan, sees_images=bool(image_tokens_of(trainer.model)))
    if training:
        setup.source = planner if isinstance(planner, ExternalPlanner) else None
        own_order = trainer.batch_sampler is not None or overrides_of(trainer, PRIVATE_HOOKS.train_sampler)
        reads_all = not own_order or isinstance(trainer.batch_sampler, LengthGroupedBatchSampler)
        check_rows(trainer, setup, dataset, "train_dataset", surely_read=reads_all)
    setup.fit = partial(
        as_the_trainer_will_run(trainer)(_fitted), trainer, training=training, reads_logits=reads_logits
    )
    if not is_stream(setup.rows) and (size := len(setup.rows)):
        numbers = np.unique(np.linspace(0, size - 1, min(size, SAMPLE_ROWS), dtype=int)).tolist()
        skips = isinstance(setup.planner, ExternalPlanner) and has_library_loss(trainer)
        setup.planner_for([] if skips else fetch(setup.rows, numbers), numbers)
    return setup


def check_rows(trainer: Trainer, setup: Setup, rows: Rows, name: str, *, surely_read: bool) -> None:
    """Refuses a row that the run would stumble over, and warns of one that it may never reach."""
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
    """How padkit collates these rows and which columns it reads, or None where another's collator must."""
    if trls_text_collator(trainer):
        return Collation(tokenizer=trainer.processing_class), as_trl_reads
    columns = partial(without_spent_masks, completion_only=trainer.completion_only_loss) if is_sft(trainer) else None
    return collation_of(trainer.data_collator), columns


def _external_planner(trainer: Trainer, dataset: Rows, *, training: bool) -> tuple[Rows, ExternalPlanner]:
    rules = rules_for(trainer.model, (trials.positions, trials.first_label_unused))
    dataset, collate = without_unused_columns(trainer, dataset, "Training" if training else "Evaluation")
    return dataset, ExternalPlanner(collate, rules)


def _own_planner(
    trainer: Trainer, dataset: Rows, collation: Collation, columns: Callable[[Row], Row] | None, *, training: bool
) -> tuple[Rows, RowPlanner]:
    args, choice = trainer.args, _first_choice(trainer, collation, training=training)
    collation, stock = collation.bound_to(trainer.model, choice.rules), trls_text_collator(trainer) or collation
    least = (collation.cut_at or 0) if collation.padding == "max_length" else 0
    if kept := kept_columns(trainer, collation):
        dataset = kept.of(dataset, args.length_column_name)
    # Evaluation runs on one device, also under DataParallel.
    batch_size = train_batch_size_of(trainer) if training else args.per_device_eval_batch_size
    size = pass_size_for(trainer.model, choice.rules, args.device)
    # A generation's cache and a decoder's logits grow with the rows, however short their inputs are.
    grows_by_row = not training and (choice.rules.encoder_decoder or getattr(args, "predict_with_generate", False))
    return dataset, RowPlanner(
        columns=columns,
        most_rows=batch_size if grows_by_row else None,
        stock_width=StockWidth(stock.padding_free, stock.pad_to_multiple_of, least),
        neftune=bool(training and trainer.neftune_noise_alpha),
        collation=with_safe_widths(collation, choice),
        choice=choice,
        pass_size=replace(size, tokens=size.tokens * max(1, args.n_gpu)) if training else size,
        batch_size=batch_size,
        max_batch_tokens=(trainer.most_positions if training else None) or trainer.max_batch_tokens,
        fields=kept.for_the_model if kept else None,
        seed=args.seed if collation.seed is None else collation.seed,
    )


def _first_choice(trainer: Trainer, collation: Collation, *, training: bool) -> StrategyChoice:
    """Chooses from the settings alone. The first rows and the loss may change the choice later."""
    needs = needs_of_trainer(trainer, collation, training=training)
    insists = needs.padding_free is True
    if needs.padding_free and getattr(trls_text_collator(trainer), "padding_free", False):
        needs = replace(needs, padding_free=True)  # SFTTrainer was asked for it, and must not be refused
    also = [trials.first_label_unused, *trials.PADDING * ("padding" in needs.ruled_out)]
    if training and not trainer_needs_full_logits(trainer, training=True):
        also.append(sparse_head)
    choice = agreed_choice(trainer, needs, also)
    if insists and choice.strategy.kind != "flat":
        reason = obstacle_to_skipping_padding(choice).reason
        raise PadkitError(f'{choice.rules.name} cannot be trained padding-free: {reason}. Use padding_free="auto".')
    return choice


def with_safe_widths(collation: Collation, choice: StrategyChoice) -> Collation:
    """Padding beyond the longest example is kept only where any padding is harmless."""
    rules = choice.rules
    if "padding" not in choice.strategy.traits or rules.length_faults or rules.output == "other":
        return replace(collation, padding="longest", pad_to_multiple_of=None)
    if choice.facts.compiled and not collation.pad_to_multiple_of:
        return replace(collation, pad_to_multiple_of=_WIDTHS_OF_A_COMPILED_MODEL)
    return collation


def _fitted(
    trainer: Trainer, plan: StepPlan, rows: list[object], numbers: list[int], *, training: bool, reads_logits: bool
) -> StepPlan:
    """Gives the plan that these first rows and the loss on them allow."""
    if isinstance(planner := plan.planner, ExternalPlanner):
        return plan if has_library_loss(trainer) else _fitted_to_the_loss(trainer, plan, rows, numbers, training)
    examples = planner.prepare(rows, numbers)
    if training and (named := [one.number for one in examples if one.adapter]):
        raise PadkitError(
            f"Row {named[0]} has `{ADAPTER_COLUMN}`, which PEFT takes only for inference. Train one adapter at a time, "
            "and remove the column."
        )
    planner = _with_trials_for(trainer, planner, examples, training=training, reads_logits=reads_logits)
    not_sparse: Obstacle | None = Obstacle("its metrics need all logits")
    if not reads_logits:
        not_sparse = why_not_sparse(trainer, planner, examples, training=training)
    plan = replace(plan, planner=planner, not_sparse=not_sparse)
    # A loss that has proved to be the mean over its labels adds up.
    if not_sparse or not fit_a_flat_row(examples):
        plan = _fitted_to_the_loss(trainer, plan, rows, numbers, training)
    planner = plan.planner
    assert isinstance(planner, RowPlanner)
    return replace(plan, planner=planner.with_choice(with_sharing(trainer, planner.choice, examples, not_sparse)))


def plan_for_collated_rows(trainer: Trainer, plan: StepPlan, rows: list[object], numbers: list[int]) -> StepPlan:
    """Gives the plan for rows that were taken out of another collator's batches, or `plan` if those must stay whole."""
    with as_the_trainer_will_run(trainer):
        planner = _own_planner(trainer, None, Collation(), None, training=True)[1]
        widths = StockWidth(multiple=getattr(trainer.data_collator, "pad_to_multiple_of", None))
        own = replace(plan, planner=replace(planner, stock_width=widths, fields=None))
        own = _fitted(trainer, own, rows, numbers, training=True, reads_logits=False)
    return own if own.planner.regroups else plan


def _with_trials_for(
    trainer: Trainer, planner: RowPlanner, examples: list[Example], *, training: bool, reads_logits: bool
) -> RowPlanner:
    measure, choice = partial(agreed_rules, trainer), planner.choice
    if any(IMAGES in one for one in examples):
        choice = choice.with_rules(
            measure_with_images(trainer.model, planner.collation, choice.strategy, examples, measure)
        )
    if not (reads_logits or trainer_needs_full_logits(trainer, training=training)):
        choice = choice.with_rules(measure([sparse_head]))
    return planner.with_choice(choice)


def _fitted_to_the_loss(
    trainer: Trainer, plan: StepPlan, rows: list[object], numbers: list[int], training: bool
) -> StepPlan:
    """Falls back from a flat row to padding, and from there to whole batches, as the rows or the loss need."""
    if trainer.args.world_size > 1 and has_own_loss(trainer):  # its collectives need the same shapes everywhere
        rows, numbers = gather_object([(rows, numbers) if trainer.args.process_index == 0 else None])[0]
    found: Finding | None
    if isinstance(planner := plan.planner, ExternalPlanner):
        found = measure_loss(trainer, planner.rules, collated_batches(planner, rows, planner.rules), training=training)
    else:
        planner, found = _measure_own_passes(trainer, planner, planner.prepare(rows, numbers), training=training)
    plan, rules = replace(plan, planner=planner), planner.rules
    if found is None or (found == "unmeasured" and has_library_loss(trainer)):
        return plan
    if found not in ("unmeasured", "does not add up"):
        return replace(plan, reduction=found)
    if rules.task.labels == "span" and not has_users_loss(trainer):
        if isinstance(planner, ExternalPlanner):
            return plan
        unpadded = planner.choice.without(padding=Obstacle("its loss takes a softmax over the padding too"))
        return replace(plan, planner=planner.with_choice(unpadded))
    if rules.equal.cause == "pad_id_mismatch":
        _warn(f"The loss could not be measured, since {rules.name} takes no batch: {rules.equal.reason}")
        return plan
    if has_router_loss(trainer) and not has_users_loss(trainer):
        return plan
    if isinstance(planner, RowPlanner):  # the loss may count on the side that the collator pads
        planner = planner.with_choice(planner.choice.with_rules(agreed_rules(trainer, [trials.left, *trials.PADDING])))
    if training:
        _say_why_batches_stay_whole(trainer, planner, found)
    return replace(plan, planner=planner.keeping_batches(), reduction=None)


def _measure_own_passes(
    trainer: Trainer, planner: RowPlanner, examples: list[Example], *, training: bool
) -> tuple[RowPlanner, Finding | None]:
    """Gives the planner whose passes were measured, and the finding, which is None where there is nothing to find."""
    if not fit_a_flat_row(examples):  # some steps must pad
        planner = planner.with_choice(
            planner.choice.with_rules(
                agreed_choice(trainer, planner.choice.needs.without(flat_row=NEEDS_ITS_OWN_ROW)).rules
            )
        )
    rules, is_users = planner.rules, has_users_loss(trainer)
    has_loss = training or trainer.can_return_loss or examples[0].keys() & {"labels", *trainer.label_names}
    is_known_for_speech = has_library_loss(trainer) or (rules.task.scores == "letters" and not is_users)
    is_known = is_known_for_speech and rules.input_name != "input_ids"
    if not has_loss or is_known or ("padding" in planner.choice.needs.ruled_out and not is_users):
        return planner, None
    if planner.choice.strategy.kind == "flat":
        obstacle = NEEDS_ITS_OWN_ROW
        if fit_a_flat_row(examples):
            found = measure_loss(trainer, rules, made_batches(planner, examples), training=training)
            if found != "does not add up" and (found != "unmeasured" or has_library_loss(trainer)):
                return planner, found
            obstacle = Obstacle("its loss on a flat row is not that of the padded batch")
        planner = planner.with_choice(agreed_choice(trainer, planner.choice.needs.without(flat_row=obstacle)))
        planner = replace(planner, collation=replace(planner.collation, padding_free=False))
    return planner, measure_loss(trainer, planner.rules, made_batches(planner, examples), training=training)


def _say_why_batches_stay_whole(trainer: Trainer, planner: StepPlanner, found: Finding) -> None:
    rules = planner.rules
    cause = "could not be measured on a few short rows"
    if found == "does not add up":
        cause = "on a batch is no weighted mean of its losses on the batch's parts"
    message = (
        f"The loss of {rules.name} {cause}, so a step cannot be regrouped. Each stock batch runs whole and padded, "
        "which is slower, and the step is the mean over those batches."
    )
    if isinstance(planner, RowPlanner) and (rules.length_faults or not (rules.right.safe or rules.left.safe)):
        message += " As under the stock Trainer, a row's batch mates can then change this model's results."
    trainer.warn_once(message)


def _warn_of_inexact_losses(trainer: Trainer) -> None:
    if has_router_loss(trainer):
        _warn("The router's auxiliary loss is computed for each pass and weighted like the pass's labels")
    if has_batch_norm(trainer.model):
        _warn("Batch normalisation takes its statistics from each pass")


def _warn(situation: str) -> None:
    message = f"{situation}. A step's gradient may differ from that of one batch of its examples."
    warnings.warn(message, PadkitWarning, stacklevel=2)
