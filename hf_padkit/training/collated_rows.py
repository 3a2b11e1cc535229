"""Takes the examples back out of a batch that another collator has made, so that padkit can regroup them."""

import numpy as np
import torch

from hf_padkit.collate.packing import PACKING_COLUMNS, documents_of, positions_count_from
from hf_padkit.layout.record import Batch
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.rows.fields import IGNORED, SPAN_FIELDS, TARGET_FIELDS, Row
from hf_padkit.rows.ragged import Array
from hf_padkit.strategies.strategy import Obstacle

_ORDINARY_FIELDS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}
_ORDINARY_FIELDS |= {*SPAN_FIELDS, *TARGET_FIELDS}


def rows_in(batch: Batch, count: int, rules: ModelRules) -> list[Row] | Obstacle:
    """Gives `count` rows with the batch's own labels, or says why they would not give the batch's update."""
    if unknown := sorted(batch.keys() - _ORDINARY_FIELDS - PACKING_COLUMNS):
        return Obstacle(f"its batches hold `{unknown[0]}`, which padkit cannot divide among the rows")
    if "input_ids" not in batch or not batch.keys() & {"labels", *SPAN_FIELDS}:
        return Obstacle("its batches hold no token ids with labels")
    arrays = {name: _as_array(value) for name, value in batch.items()}
    ids = arrays["input_ids"]
    if ids.ndim != 2 + rules.task.has_choices:
        return Obstacle(f"its ids have the shape {list(ids.shape)}")
    if len(ids) == 1 and (count > 1 or arrays.keys() - _ORDINARY_FIELDS):
        # A flat row's boundaries have no axis of rows.
        flat_row = {name: value[0] if value.shape[:1] == (1,) else value for name, value in arrays.items()}
        return _documents_in(flat_row, count, rules)
    if uneven := [name for name, value in arrays.items() if value.shape[:1] != (count,)]:
        return Obstacle(f"its `{uneven[0]}` has no entry for each row")
    if obstacle := _use_of_the_padding(arrays, rules):
        return obstacle
    rows = [{name: value[at] for name, value in arrays.items()} for at in range(count)]
    if all(positions_count_from(row, rules.first_position) for row in rows):
        rows = [{name: cell for name, cell in row.items() if name != "position_ids"} for row in rows]
    return list(map(_without_padded_targets, rows)) if rules.task.feeds_a_decoder else rows


def _as_array(value: object) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    return np.asarray(value)


def _documents_in(flat_row: Row, count: int, rules: ModelRules) -> list[Row] | Obstacle:
    [documents] = documents_of([flat_row], [0], rules.first_position) or [[]]
    has_token_labels = np.shape(flat_row.get("labels", ())) == flat_row["input_ids"].shape
    if not has_token_labels:
        return Obstacle("its one flat row has no label for each token")
    return documents if len(documents) == count else Obstacle("its one flat row does not hold one example for each row")


def _use_of_the_padding(arrays: Batch, rules: ModelRules) -> Obstacle | None:
    ids, labels = arrays["input_ids"], arrays.get("labels")
    mask = arrays.get("attention_mask", np.ones_like(ids))
    if mask.shape != ids.shape or not np.isin(mask, (0, 1)).all() or not mask.any(-1).all():
        return Obstacle("its attention mask is not a 0 or 1 for each token")
    real = mask != 0
    if labels is not None and rules.task.labels not in ("example", "targets"):
        if labels.shape[: ids.ndim] != ids.shape:
            return Obstacle("its labels have another shape than its ids")
        scored = (labels != IGNORED).reshape(*ids.shape, -1).any(-1)
        if (scored & ~real).any():
            return Obstacle("it has labels on the padding", "Set those to -100.")
        if rules.shifts_labels and (scored[:, 1:] & ~real[:, :-1]).any():
            return Obstacle("it has the padding predict a row's first token", "Pad on the right.")
    for name in arrays.keys() & SPAN_FIELDS:
        places = arrays[name].reshape(len(ids), -1)
        if (places >= ids.shape[1]).any() or not (np.take_along_axis(real, places.clip(0), 1) | (places < 0)).all():
            return Obstacle(f"its `{name}` point at the padding")
    return None


def _without_padded_targets(row: Row) -> Row:
    """Nothing before a decoder's last label depends on what follows it."""
    length = len(np.trim_zeros(row["labels"] != IGNORED, "b")) or 1
    return row | {name: row[name][:length] for name in ("labels", *TARGET_FIELDS) if name in row}
