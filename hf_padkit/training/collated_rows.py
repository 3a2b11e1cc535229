"""Takes the examples back out of a batch that another collator has made, so that padkit can regroup them."""

from dataclasses import replace

import numpy as np
from accelerate.utils import gather_object
from transformers import Trainer

from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.batches.unbatching import Unbatched, as_array, unbatch
from hf_padkit.engine.strategies.strategy import Obstacle, Pass
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import IGNORED, LOSS_WEIGHTS, SPAN_FIELDS, TARGET_FIELDS, Row
from hf_padkit.training.loading.loaders import Step
from hf_padkit.training.overrides import has_router_loss
from hf_padkit.training.run_plan import Setup
from hf_padkit.training.savings import refusal_to_share
from hf_padkit.training.setup import SAMPLE_ROWS, plan_for_collated_rows
from hf_padkit.training.step_planners import RowPlanner

_ORDINARY_FIELDS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}
_ORDINARY_FIELDS |= {*SPAN_FIELDS, *TARGET_FIELDS, LOSS_WEIGHTS}


def regrouped(trainer: Trainer, setup: Setup, step: Step) -> Step:
    """Gives the step with padkit's own passes in the place of another collator's batches, as far as that is exact."""
    if setup.source is None or not step.passes or (setup.has_seen_a_step and setup.planner is setup.source):
        return step
    read = [rows_in(one.inputs, len(one.numbers), setup.rules) for one in step.passes]
    if not setup.has_seen_a_step:
        setup.has_seen_a_step = True
        _fit(trainer, setup, read, [number for one in step.passes for number in one.numbers])
    if not isinstance(planner := setup.planner, RowPlanner):
        return step
    examples, as_given, widths = list[Example](), list[Pass](), dict[int, Ints]()
    for one, rows in zip(step.passes, read, strict=True):
        if isinstance(rows, Obstacle):
            _say_why_not(trainer, rows)
            as_given.append(one)
        elif planner.whole:
            as_given += planner.as_one_batch(planner.prepare(rows, one.numbers))
        else:
            examples += planner.prepare(rows, one.numbers)
        parts = [name for name in ("input_ids", "labels")[: 1 + setup.rules.encoder_decoder] if name in one.inputs]
        widths |= dict.fromkeys(one.numbers, np.array([np.shape(one.inputs[name])[-1] for name in parts]))
    return replace(
        step, passes=planner.passes_over(examples) + as_given, stock_widths=widths if planner.neftune else None
    )


def _fit(trainer: Trainer, setup: Setup, batches: list[list[Row] | Obstacle], numbers: list[int]) -> None:
    """All processes must plan alike, so all go by the first one's batches."""
    if trainer.args.world_size > 1:
        batches, numbers = gather_object([(batches, numbers) if trainer.args.process_index == 0 else None])[0]
    if obstacle := next((batch for batch in batches if isinstance(batch, Obstacle)), None):
        _say_why_not(trainer, obstacle)
    elif setup.reduction and (not setup.plan.stays_whole or has_router_loss(trainer)):
        rows: list[object] = [row for batch in batches if isinstance(batch, list) for row in batch]
        setup.plan = plan_for_collated_rows(trainer, setup.plan, rows[:SAMPLE_ROWS], numbers[:SAMPLE_ROWS])
    elif trainer.share_prefixes is True:
        raise refusal_to_share(trainer, Obstacle("its loss is no weighted mean over examples"))


def _say_why_not(trainer: Trainer, obstacle: Obstacle) -> None:
    name = getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__)
    if trainer.share_prefixes is True:
        raise refusal_to_share(trainer, obstacle)
    if trainer.flat_rows is True:
        raise PadkitError(f"padding_free=True cannot be met with {name}, since {obstacle.reason}. Use UnifiedCollator.")
    message = f"Batches of {name} run as they are, since {obstacle.reason}."
    remedy = obstacle.remedy or "hf_padkit.unpad(model) would spare their padding, if it is not on yet."
    trainer.warn_once(f"{message} {remedy}", topic="collator")


def rows_in(batch: Batch, count: int, rules: ModelRules) -> list[Row] | Obstacle:
    """Return `count` rows with the batch's own labels, or why they would not give the batch's update."""
    if unknown := sorted(batch.keys() - _ORDINARY_FIELDS - PACKING_COLUMNS):
        return Obstacle(f"its batches hold `{unknown[0]}`, which padkit cannot divide among the rows")
    if "input_ids" not in batch or not batch.keys() & {"labels", *SPAN_FIELDS}:
        return Obstacle("its batches hold no token ids with labels")
    arrays = {name: as_array(value) for name, value in batch.items()}
    ids = arrays["input_ids"]
    if ids.ndim != 2 + rules.task.has_choices:
        return Obstacle(f"its ids have the shape {list(ids.shape)}")
    found = unbatch(arrays, has_choices=rules.task.has_choices)
    if found is None or not found.has_plain_mask or not found.real.any(1).all():
        return Obstacle("its attention mask is not a 0 or 1 for each token")
    if len(ids) == 1 and (count > 1 or arrays.keys() - _ORDINARY_FIELDS):
        return _documents_as_rows(arrays, found, count, rules)
    if uneven := [name for name, value in arrays.items() if value.shape[:1] != (count,)]:
        return Obstacle(f"its `{uneven[0]}` has no entry for each row")
    if obstacle := _use_of_the_padding(arrays, found, rules):
        return obstacle
    # Positions that only count the tokens would keep the rows out of a flat row.
    if found.positions is not None and not (found.is_packed or found.has_other_positions(rules.first_position)):
        del arrays["position_ids"]
    rows = [{name: value[at] for name, value in arrays.items()} for at in range(count)]
    return list(map(_without_padded_targets, rows)) if rules.task.feeds_a_decoder else rows


def _documents_as_rows(arrays: Batch, found: Unbatched, count: int, rules: ModelRules) -> list[Row] | Obstacle:
    names = arrays.keys() - PACKING_COLUMNS - {"attention_mask"}
    if "labels" not in names or any(arrays[name].shape != found.shape for name in names):
        return Obstacle("its one flat row has no label for each token")
    if len(found.lengths) != count:
        return Obstacle("its one flat row does not hold one example for each row")
    if found.has_other_positions(rules.first_position):
        names.add("position_ids")
    columns = {name: found.split(value) for name, value in arrays.items() if name in names}
    return [{name: column[at] for name, column in columns.items()} for at in range(count)]


def _use_of_the_padding(arrays: Batch, found: Unbatched, rules: ModelRules) -> Obstacle | None:
    labels, real = arrays.get("labels"), found.real
    if labels is not None and rules.task.labels not in ("example", "targets"):
        if labels.shape[: len(found.shape)] != found.shape:
            return Obstacle("its labels have another shape than its ids")
        scored = (labels != IGNORED).reshape(*real.shape, -1).any(-1)
        if (scored & ~real).any():
            return Obstacle("it has labels on the padding", "Set those to -100.")
        if rules.shifts_labels and (scored & found.follows_padding).any():
            return Obstacle("it has the padding predict a row's first token", "Pad on the right.")
    for name in arrays.keys() & SPAN_FIELDS:
        places = arrays[name].reshape(len(real), -1)
        if (places >= real.shape[1]).any() or not (np.take_along_axis(real, places.clip(0), 1) | (places < 0)).all():
            return Obstacle(f"its `{name}` point at the padding")
    return None


def _without_padded_targets(row: Row) -> Row:
    """Nothing before a decoder's last label depends on what follows it."""
    length = len(np.trim_zeros(row["labels"] != IGNORED, "b")) or 1
    names = [name for name in ("labels", *TARGET_FIELDS, LOSS_WEIGHTS) if np.ndim(row.get(name, 0))]
    return row | {name: row[name][:length] for name in names}
