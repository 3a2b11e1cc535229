"""Marks that say "do not learn this", on a turn, a row or a token. Each is honoured or refused."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import IGNORED, LOSS_MASKS, LOSS_WEIGHTS, SPAN_FIELDS, SPENT_MASKS, Row, is_bookkeeping
from hf_padkit.rows.ragged import Cell, Ragged, is_single

# Each mark with the value that takes the labels off.
_SWITCHES = dict.fromkeys(("loss", "train", "training", "trainable", "loss_mask"), 0) | {"masked": 1}
_WEIGHTS = dict.fromkeys(("weight", "loss_weight"), 0)
MARKS_ON_A_TURN = _SWITCHES | _WEIGHTS | {"step_loss_mask": 0, "loss_scale": 0}
_VERDICTS = ("label", "kto_tag")
_WORDS = {"false": 0, "no": 0, "0": 0, "true": 1, "yes": 1, "1": 1}

ROW_MARKS = frozenset({*_SWITCHES, *_WEIGHTS, *_VERDICTS})
"""These columns may say that a whole row is not to be learnt."""


def is_marked_off(message: Row) -> bool:
    return _first_off(message, MARKS_ON_A_TURN) is not None or weight_of(message) == 0


def weight_of(message: Row) -> float:
    weights = (_weight_in(name, cell) for name, cell in message.items())
    return math.prod(weight for weight in weights if weight is not None)


def _weight_in(name: str, cell: Cell) -> float | None:
    """A table's cell may hold the number as text."""
    with suppress(TypeError, ValueError):
        return float(cell) if name in (*_WEIGHTS, "loss_scale", "loss_mask") else None
    return None


def require_whole_turn(message: Row, turn: int, number: int) -> None:
    """Refuses marks on a part of an answer, since a turn is learnt whole or not at all."""
    content = message.get("content")
    parts = [*(content if isinstance(content, list) else ()), *message.get("tool_calls", ())]
    found = [_first_off(part, MARKS_ON_A_TURN) for part in parts if isinstance(part, Mapping)]
    found += [name for name in (*MARKS_ON_A_TURN, "train_detail") if _listed(message.get(name))]
    if name := next(filter(None, found), None):
        raise PadkitError(
            f"Row {number}: `{name}` marks a part of message {turn}, and padkit learns a turn whole or not at all. "
            "Mark the whole message, or give the row `input_ids` and `labels`."
        )


def doubts_about(message: Row) -> Iterator[tuple[str, str]]:
    """Gives a cause and advice for each key of a learnt turn that may have been meant to take its labels off."""
    for name, cell in message.items():
        if name in MARKS_ON_A_TURN and _number_in(cell) not in (0, 1) and _weight_in(name, cell) is None:
            advice = f"The turn is learnt in full. Give {MARKS_ON_A_TURN[name]} to the turns that are to get no labels."
            yield f"A message's `{name}` is neither 0 nor 1", advice
        elif name not in MARKS_ON_A_TURN and isinstance(cell, Real) and not is_bookkeeping(name):
            advice = "The turn is learnt all the same. If the key says otherwise, use `weight: 0`. If not, remove it."
            yield f"An assistant's message has the key `{name}`, which padkit does not know", advice


def require_row_to_learn(row: Row, number: int) -> None:
    """Refuses a row that is switched off. It may as well belong to another split, so only its owner can tell."""
    # A `loss` that is a float was measured.
    switches = {name: off for name, off in _SWITCHES.items() if name != "loss" or not isinstance(row.get(name), float)}
    if name := _first_off(row, switches):
        raise PadkitError(
            f"Row {number}: `{name}` is {row[name]!r}, which says that the row is not to be learnt. Filter out such "
            "rows, or remove the column if it means something else."
        )
    for name in _SWITCHES.keys() - LOSS_MASKS if "input_ids" not in row else ():
        if _SWITCHES[name] in map(_number_in, _listed(row.get(name))):
            raise PadkitError(
                f"Row {number}: `{name}` is a list of marks, which padkit cannot match with turns or tokens. Put each "
                "mark into its message, or remove the column if it means something else."
            )


def require_wanted_answer(row: Row, number: int) -> None:
    """Refuses the bad half of unpaired preference data."""
    for name in _VERDICTS:
        cell = _plain(row.get(name))
        says_false = cell is False or (isinstance(cell, str) and cell.lower() == "false")
        if says_false or (name == "kto_tag" and _number_in(cell) == 0):
            raise PadkitError(
                f"Row {number} holds a preference: `{name}` is {cell!r}, so its answer is one to avoid. Train with "
                "TRL's KTOTrainer, and call hf_padkit.unpad on its model. To learn the good answers alone, filter out "
                f"such rows. If `{name}` means something else, remove the column."
            )


def may_be_unwanted(row: Row) -> bool:
    """A `label` of 0 beside an answer is either a class or an unpaired preference."""
    return _number_in(row.get("label")) == 0


def weighs_nothing(row: Row) -> bool:
    return _first_off(row, _WEIGHTS) is not None


def apply_loss_masks(table: FieldTable, ignored: int, *, labels_follow: bool) -> None:
    """Takes the labels off masked tokens. `labels_follow` says that the collator is yet to choose them."""
    tokens, targets = table.tokens, table.targets
    for name in LOSS_MASKS:
        if _weigh_by_fractions(table, name) and (name in targets or labels_follow):
            continue
        if name in targets:
            # A decoder reads its labels as its input, so taking one off would change what follows it.
            labelled = ~np.isin(targets["labels"].values, (ignored, IGNORED))
            _refuse_any(Ragged(labelled & (targets[name].values == 0), targets[name].lengths), name, table)
        elif name in tokens and "labels" in tokens and tokens["labels"].dtype.kind == "i":
            tokens["labels"][tokens[name] == 0] = ignored
            if table.labels == "causal" and name in SPENT_MASKS:
                del tokens[name]
        elif name in tokens and (table.labels == "targets" or labels_follow):
            _refuse_any(
                Ragged((tokens[name] == 0) & (tokens.get("attention_mask", 1) != 0), table.lengths), name, table
            )


def _weigh_by_fractions(table: FieldTable, name: str) -> bool:
    """Multiply the weights by a mask that holds other numbers than 0 and 1, and return whether this is one."""
    fields = table.fixed | table.tokens | {own: field.values for own, field in table.targets.items()}
    if (mask := fields.get(name)) is None or mask.dtype.kind != "f" or np.isin(mask, (0, 1)).all():
        return False
    require_weights_for_labels(table, name)
    factors = {own: fields[own] for own in (name, LOSS_WEIGHTS) if own in fields}
    if factors.keys() <= table.fixed.keys():
        table.fixed[LOSS_WEIGHTS] = math.prod(factors.values())  # type: ignore[assignment]
        return True
    lengths = table.targets["labels"].lengths if "labels" in table.targets else table.lengths
    weights = np.prod([values.repeat(lengths) if own in table.fixed else values for own, values in factors.items()], 0)
    table.fixed.pop(LOSS_WEIGHTS, None)
    if "labels" in table.targets:
        table.targets[LOSS_WEIGHTS] = Ragged(weights, lengths)
    else:
        table.tokens[LOSS_WEIGHTS] = weights
    return True


def require_weights_for_labels(table: FieldTable, name: str) -> None:
    """Refuse weights that run along the input's tokens where the labels do not."""
    if name in table.tokens and (table.labels in ("targets", "example") or SPAN_FIELDS[0] in table.fixed):
        each = "one for each token of `labels`, or " * (table.labels == "targets")
        raise PadkitError(
            f"Row {table.numbers[0]}: `{name}` has a value for each token of the input, which has no labels of its "
            f"own. Give it {each}one number for the row."
        )


def _refuse_any(masked: Ragged, name: str, table: FieldTable) -> None:
    if masked.values.any():
        raise PadkitError(
            f"Row {table.numbers[masked.row_of(masked.values.argmax())]}: `{name}` holds a 0, but it can only take "
            "labels off the tokens of `input_ids`, and the row has none there. Give it `labels` with -100 for what is "
            "not to be learnt, or rename the column to `loss_weights`."
        )


def _first_off(record: Mapping[str, object], marks: Mapping[str, int]) -> str | None:
    return next((name for name, off in marks.items() if name in record and _number_in(record[name]) == off), None)


def _number_in(cell: Cell) -> object:
    """Gives a flag or a number as it is, also from a tensor or the text of a CSV file, and otherwise None."""
    if isinstance(cell, str):
        return _WORDS.get(cell.strip().lower())
    return cell if isinstance(cell := _plain(cell), Real) else None


def _listed(cell: Cell) -> list[Cell]:
    return [] if is_single(cell) else list(cell)


def _plain(cell: Cell) -> Cell:
    return cell.item() if getattr(cell, "ndim", None) == 0 else cell
