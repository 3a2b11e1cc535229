"""Tries a Trainer's loss on its first rows, and then makes the choice that holds for the run."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from accelerate.utils import gather_object
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_sharing
from hf_padkit.engine.planner import NEEDS_ITS_OWN_ROW, needs_of
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.image_trials import measure_with_images
from hf_padkit.engine.probe.trials import sparse_head
from hf_padkit.engine.strategies.flat import fit_a_flat_row
from hf_padkit.engine.strategies.strategy import Needs, Obstacle
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.state import given_up_for
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import ADAPTER_COLUMN
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.tasks import Reduction
from hf_padkit.training.engines import agreed_choice, agreed_rules
from hf_padkit.training.loss_probe import (
    Batches,
    Finding,
    collated_batches,
    keeps_the_loss,
    loss_heeds_the_count,
    made_batches,
    measure_loss,
    sparse_loss_agrees,
)
from hf_padkit.training.overrides import has_library_loss, has_own_loss, has_router_loss, has_users_loss
from hf_padkit.training.run_plan import StepPlan
from hf_padkit.training.savings import refusal_of_flat_rows, refusal_to_share
from hf_padkit.training.step_planners import STAYS_WHOLE, ExternalPlanner, RowPlanner, StepPlanner

_WIDTHS_OF_A_COMPILED_MODEL = 32
_ROUTER_SEES_EVERY_TOKEN = Obstacle("its router's auxiliary loss must see every token")
_ANOTHER_LOSS = Obstacle("its loss would not be that of the padded batch")


@dataclass(frozen=True)
class _Loss:
    """What the trial of a loss has shown."""

    reduction: Reduction | None
    """What it is a mean over, or None where each batch counts alike."""
    finding: Finding | None = None
    ruled_out: Mapping[str, Obstacle] = field(default_factory=dict)
    """The traits of the strategies under which it would be another loss."""
    stays_whole: bool = False


def fitted(trainer: Trainer, plan: StepPlan, rows: list[object], numbers: list[int], *, training: bool) -> StepPlan:
    """Return the plan that these first rows and the loss on them allow. `plan` goes by the settings alone."""
    if isinstance(planner := plan.planner, ExternalPlanner):
        loss = (
            _Loss(plan.reduction) if has_library_loss(trainer) else _tried_loss(trainer, plan, rows, numbers, training)
        )
        plan = replace(plan, reduction=loss.reduction, stays_whole=loss.stays_whole)
    else:
        examples = planner.prepare(rows, numbers)
        if training:
            _refuse_named_adapters(examples)
        plan = replace(plan, not_sparse=plan.not_sparse or _why_not_sparse(trainer, planner, examples, training))
        # A loss that has proved to be the mean over its labels adds up.
        is_proved = not plan.not_sparse and fit_a_flat_row(examples)
        if is_routed := training and has_router_loss(trainer) and not has_users_loss(trainer):
            loss = _Loss(plan.reduction, ruled_out={"tree": _ROUTER_SEES_EVERY_TOKEN}, stays_whole=True)
        else:
            loss = _Loss(plan.reduction) if is_proved else _tried_loss(trainer, plan, rows, numbers, training)
        needs = replace(planner.choice.needs, share_prefixes=trainer.share_prefixes).without(**loss.ruled_out)
        if examples:
            needs = replace(needs, shared_fraction=needs_of(examples, needs, planner.rules).shared_fraction)
        plan = _chosen(trainer, replace(plan, reduction=loss.reduction, stays_whole=loss.stays_whole), needs, examples)
        if loss.stays_whole:
            plan = _keeping_the_loss(trainer, plan, examples, insists=is_routed and needs.padding_free is True)
    if loss.stays_whole and loss.finding and training:
        _say_why_batches_stay_whole(trainer, plan.planner, loss.finding)
    return plan


def _keeping_the_loss(trainer: Trainer, plan: StepPlan, examples: Sequence[Example], *, insists: bool) -> StepPlan:
    """Return the plan with the fastest strategy under which a whole batch has the loss that it has when padded."""
    planner = plan.planner
    assert isinstance(planner, RowPlanner)
    choice = planner.choice
    if choice.strategy.skips_padding and not keeps_the_loss(trainer, planner, examples):
        needs = choice.needs.without(**{choice.strategy.name: _ANOTHER_LOSS})
        return _keeping_the_loss(trainer, _chosen(trainer, plan, needs, examples), examples, insists=insists)
    if insists and choice.strategy.kind != "flat":
        raise refusal_of_flat_rows(choice)
    return plan


def chosen_again(trainer: Trainer, plan: StepPlan) -> StepPlan:
    """Return the plan without what an audit has given up."""
    assert isinstance(plan.planner, RowPlanner)
    return replace(_chosen(trainer, plan, plan.planner.choice.needs), given_up=frozenset(given_up_for(trainer.model)))


def _chosen(trainer: Trainer, plan: StepPlan, needs: Needs, first_examples: Sequence[Example] = ()) -> StepPlan:
    """Choose the strategy, and measure all that a DataLoader worker may need to choose for each step's rows."""
    planner, stays_whole = plan.planner, plan.stays_whole
    assert isinstance(planner, RowPlanner)
    # A model that has been sharded since is measured afresh. A loss may count on the side that the collator pads.
    also = [trials.first_label_unused, *[sparse_head] * (not plan.not_sparse)]
    also += [trials.left, *trials.PADDING] * stays_whole
    unshared = agreed_choice(trainer, replace(needs, share_prefixes=False), also)
    if any(IMAGES in example for example in first_examples):
        measure = partial(agreed_rules, trainer)
        rules = measure_with_images(trainer.model, planner.collation, unshared.strategy, first_examples, measure)
        unshared = unshared.with_rules(rules)
    rules = unshared.rules
    not_sparse = plan.not_sparse or (None if rules.sparse_head.safe else Obstacle(rules.sparse_head.reason))
    # Only the loss through the sparse head can read a tree.
    no_tree = not_sparse or (None if rules.shifts_labels else Obstacle("its tokens see those that follow them"))
    no_tree = needs.ruled_out.get("tree") or (_ROUTER_SEES_EVERY_TOKEN if has_router_loss(trainer) else no_tree)
    choice = agreed_choice(trainer, needs.without(tree=no_tree))
    has_trees = any(example.is_a_branch for example in first_examples)
    if has_trees and needs.share_prefixes == "auto" and needs.training and not choice.strategy.shares_prefixes:
        within_rows = agreed_choice(trainer, replace(needs, share_prefixes=True).without(tree=no_tree))
        if within_rows.strategy.shares_prefixes:
            choice, planner = within_rows, replace(planner, shares_within_rows=True)
    if not choice.strategy.shares_prefixes:
        if needs.share_prefixes is True and needs.training and first_examples:
            raise refusal_to_share(trainer, obstacle_to_sharing(choice))
        choice = unshared.without(sharing=obstacle_to_sharing(choice))
    planner = replace(planner, collation=with_safe_widths(planner.collation, unshared)).with_choice(choice)
    if stays_whole:
        keeps_its_side = planner.collation.side == "left" and has_users_loss(trainer)
        planner = planner.keeping_batches(padded=keeps_its_side or not needs.training)
    return replace(plan, planner=planner, not_sparse=not_sparse)


def with_safe_widths(collation: Collation, choice: StrategyChoice) -> Collation:
    """Keep padding beyond the longest example only where any padding is harmless."""
    rules = choice.rules
    if "padding" not in choice.strategy.traits or rules.length_faults or rules.output == "other":
        return replace(collation, padding="longest", pad_to_multiple_of=None)
    if choice.facts.compiled and not collation.pad_to_multiple_of:
        return replace(collation, pad_to_multiple_of=_WIDTHS_OF_A_COMPILED_MODEL)
    return collation


def _refuse_named_adapters(examples: Sequence[Example]) -> None:
    if named := [example.number for example in examples if example.adapter]:
        raise PadkitError(
            f"Row {named[0]} has `{ADAPTER_COLUMN}`, which PEFT takes only for inference. Train one adapter at a time, "
            "and remove the column."
        )


def _why_not_sparse(
    trainer: Trainer, planner: RowPlanner, examples: Sequence[Example], training: bool
) -> Obstacle | None:
    """Return None where the loss through the sparse head has proved to be the Trainer's own, on every process."""
    verdict, batches = planner.rules.sparse_head, made_batches(planner, examples)
    agrees = verdict.safe and sparse_loss_agrees(trainer, planner.rules, batches, training=training)
    if all(gather_object([agrees]) if trainer.args.world_size > 1 else [agrees]):
        return None
    return Obstacle(verdict.reason or "its loss is not the mean cross-entropy of its labels")


def _tried_loss(trainer: Trainer, plan: StepPlan, rows: list[object], numbers: list[int], training: bool) -> _Loss:
    """Try the loss on a flat row if the settings allow one, and on padded passes if it fails there."""
    if trainer.args.world_size > 1 and has_own_loss(trainer):  # its collectives need the same shapes everywhere
        rows, numbers = gather_object([(rows, numbers) if trainer.args.process_index == 0 else None])[0]
    planner, measure = plan.planner, partial(measure_loss, trainer, training=training)
    if isinstance(planner, ExternalPlanner):
        batches = collated_batches(planner, rows, planner.rules)
        return _loss_from(trainer, plan, measure(planner.rules, batches), batches)
    examples = planner.prepare(rows, numbers)
    no_flat_row = None if fit_a_flat_row(examples) else NEEDS_ITS_OWN_ROW
    if not _has_a_loss_to_try(trainer, planner, examples[0], training):
        return _Loss(plan.reduction, ruled_out={"flat_row": no_flat_row} if no_flat_row else {})
    is_flat = planner.choice.strategy.kind == "flat"
    if is_flat and not no_flat_row:
        finding = measure(planner.rules, batches := made_batches(planner, examples))
        if finding != "does not add up" and (finding != "unmeasured" or has_library_loss(trainer)):
            return _loss_from(trainer, plan, finding, batches)
        no_flat_row = Obstacle("its loss on a flat row is not that of the padded batch")
    ruled_out = {"flat_row": no_flat_row} if is_flat and no_flat_row else {}
    padded = planner.with_choice(agreed_choice(trainer, planner.choice.needs.without(**ruled_out)))
    batches = made_batches(padded, examples)
    loss = _loss_from(trainer, replace(plan, planner=padded), measure(padded.rules, batches), batches)
    return replace(loss, ruled_out=ruled_out | dict(loss.ruled_out))


def _has_a_loss_to_try(trainer: Trainer, planner: RowPlanner, example: Example, training: bool) -> bool:
    rules, is_users = planner.rules, has_users_loss(trainer)
    has_loss = training or trainer.can_return_loss or example.keys() & {"labels", *trainer.label_names}
    is_known_for_speech = has_library_loss(trainer) or (rules.task.scores == "letters" and not is_users)
    is_known = is_known_for_speech and rules.input_name != "input_ids"
    return bool(has_loss) and not is_known and (is_users or "padding" not in planner.choice.needs.ruled_out)


def _loss_from(trainer: Trainer, plan: StepPlan, finding: Finding, batches: Batches) -> _Loss:
    """Say what a finding means. A library's loss is weighted as usual even where it does not quite add up."""
    rules: ModelRules = plan.planner.rules
    if finding != "unmeasured" and finding != "does not add up":
        return _Loss(finding, finding)
    usual = _Loss(plan.reduction, finding)
    if finding == "unmeasured" and has_library_loss(trainer):
        return usual
    if rules.task.labels == "span" and not has_users_loss(trainer):
        return replace(usual, ruled_out={"padding": Obstacle("its loss takes a softmax over the padding too")})
    if rules.equal.cause == "pad_id_mismatch":
        warn_of_inexact_steps(
            f"The loss could not be measured, since {rules.name} takes no batch: {rules.equal.reason}"
        )
        return usual
    if has_router_loss(trainer) and not has_users_loss(trainer):
        return usual
    # The stock Trainer has such a loss divide by the labels of the whole step, and adds the batches up.
    gets_the_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    goes_by_labels = gets_the_count and loss_heeds_the_count(trainer, rules, batches)
    return _Loss(plan.reduction if goes_by_labels else None, finding, STAYS_WHOLE, stays_whole=True)


def _say_why_batches_stay_whole(trainer: Trainer, planner: StepPlanner, finding: Finding | None) -> None:
    rules = planner.rules
    cause = "could not be measured on a few short rows"
    if finding == "does not add up":
        cause = "on a batch is no weighted mean of its losses on the batch's parts"
    message = (
        f"The loss of {rules.name} {cause}, so a step cannot be regrouped. Each stock batch runs whole, which is "
        "slower, and is weighted as by the stock Trainer."
    )
    trainer.warn_once(message)


def warn_of_inexact_steps(situation: str) -> None:
    message = f"{situation}. A step's gradient may differ from that of one batch of its examples."
    warnings.warn(message, PadkitWarning, stacklevel=2)
