"""Reads encoded rows into a table of fields, and refuses what no model could take."""

import warnings
from collections.abc import Collection, Sequence
from itertools import repeat

import numpy as np

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import (
    INPUT_NAMES,
    LOSS_MASKS,
    LOSS_WEIGHTS,
    PER_TOKEN_FIELDS,
    SPAN_FIELDS,
    TARGET_FIELDS,
    Row,
    is_bookkeeping,
)
from hf_padkit.rows.ragged import (
    Array,
    Cell,
    Ragged,
    as_array,
    is_nested,
    is_single,
    numbers_in,
    read_ragged,
    read_stacked,
)


def cells_of(rows: Sequence[Row], name: str, numbers: Sequence[int]) -> list[Cell]:
    try:
        return [row[name] for row in rows]
    except KeyError:
        number = next(number for row, number in zip(rows, numbers, strict=True) if name not in row)
        raise PadkitError(
            f"Row {number} has no `{name}`, though other rows do. Give every row the same fields."
        ) from None


def read_inputs(rows: Sequence[Row], numbers: Sequence[int], *, fixed_frames: bool) -> FieldTable:
    """The ids, samples or frames of the rows, and the mask that they bring."""
    name = next(name for name in INPUT_NAMES if name in rows[0])
    cells: Sequence[Cell] = cells_of(rows, name, numbers)
    if name == "input_features" and fixed_frames:
        features = read_stacked(cells, name, numbers)
        return FieldTable(name, np.full(len(rows), features.shape[-1]), numbers, fixed={name: features})
    choices = len(cells[0]) if name == "input_ids" and is_nested(cells[0]) else 0
    cells, numbers = _sequences(cells, name, numbers, choices)
    inputs = read_ragged(cells, name, numbers)
    if not inputs.lengths.all():
        number = numbers[int(inputs.lengths.argmin())]
        raise PadkitError(f"Row {number}: `{name}` is empty. Filter out the empty rows.")
    if name == "input_ids":
        require_integers(inputs, cells, name, numbers)
    values = inputs.values if name == "input_ids" or not inputs.holds_integers else inputs.values.astype(np.float32)
    table = FieldTable(name, inputs.lengths, numbers, choices, tokens={name: values})
    _read_mask(table, rows)
    return table


def read_fields(
    table: FieldTable, rows: Sequence[Row], names: Sequence[str], own: Collection[str], taken: Collection[str]
) -> None:
    """Adds the fields that a model or a loss may want. `own` have a pad value, and the model names those `taken`."""
    numbers = table.row_numbers
    for name in names:
        if name in TARGET_FIELDS:
            table.targets[name] = read_ragged(cells_of(rows, name, numbers), name, numbers)
        elif name in SPAN_FIELDS:
            table.fixed[name] = _read_positions(table, cells_of(rows, name, numbers), name)
        elif name == LOSS_WEIGHTS:
            _read_loss_weights(table, rows)
        elif name in LOSS_MASKS:
            _read_loss_mask(table, rows, name)
        elif name in own or name in PER_TOKEN_FIELDS:
            _read_named_field(table, cells_of(rows, name, numbers), name)
        elif name in taken or not is_bookkeeping(name):
            _read_other_field(table, rows, name, needed=name in taken or name.startswith("pixel_values"))


def read_aligned(table: FieldTable, cells: Sequence[Cell], name: str) -> Array:
    """A field with a value for each token."""
    field = read_ragged(_sequences(cells, name, table.row_numbers, table.choices)[0], name, table.numbers)
    require_aligned(table, field, name)
    return field.values


def require_aligned(table: FieldTable, field: Ragged, name: str) -> None:
    if not same_lengths(field, table):
        row = (field.lengths != table.lengths).argmax()
        fix = " For tags of whole words, pass the words and tags to encode." if name == "labels" else ""
        raise PadkitError(
            f"Row {table.numbers[row]}: `{name}` has {field.lengths[row]} values, but `{table.input_name}` has "
            f"{table.lengths[row]}. Give it one for each token.{fix}"
        )


def require_integers(field: Ragged, cells: Sequence[Cell], name: str, numbers: Sequence[int]) -> None:
    if field.values.ndim > 1:
        raise PadkitError(f"Row {numbers[0]}: `{name}` holds nested lists. Give it a flat list of integers.")
    if field.values.size and not field.holds_integers:
        kinds = [numbers_in(cell) for cell in cells]
        row = next(at for at, array in enumerate(kinds) if array is not None and array.size and array.dtype.kind == "f")
        raise PadkitError(f"Row {numbers[row]}: `{name}` holds floats. Give it integers.")


def same_lengths(field: Ragged, other: Ragged | FieldTable) -> bool:
    return field.lengths.tobytes() == other.lengths.tobytes()


def _sequences(
    cells: Sequence[Cell], name: str, numbers: Sequence[int], choices: int
) -> tuple[Sequence[Cell], Sequence[int]]:
    """Each choice of a multiple-choice row as a sequence of its own."""
    if not choices:
        return cells, numbers
    for cell, number in zip(cells, numbers, strict=True):
        if not is_nested(cell) or len(cell) != choices:
            raise PadkitError(
                f"Row {number}: `{name}` does not hold {choices} choices, as row {numbers[0]} does. "
                "Give every row the same number of choices."
            )
    return [choice for cell in cells for choice in cell], [number for number in numbers for _ in range(choices)]


def _read_mask(table: FieldTable, rows: Sequence[Row]) -> None:
    name = "attention_mask"
    if not any(name in row for row in rows):
        return
    if table.choices:
        cells = [row.get(name, [[1] * len(ids) for ids in row["input_ids"]]) for row in rows]
    else:
        cells = [row[name] if name in row else [1] * len(row[table.input_name]) for row in rows]
        if _all_ones(cells, table.lengths.tolist()):
            return
    mask = read_aligned(table, cells, name)
    if mask.ndim > 1:
        raise PadkitError(f"Row {table.numbers[0]}: `{name}` holds nested lists. Give it a 0 or 1 for each token.")
    if mask.max() > 1:
        raise PadkitError(
            f"Row {table.numbers[table.inputs.row_of(mask.argmax())]}: `{name}` holds {mask.max()}. Give it a 0 or 1 "
            "for each token. If it numbers packed documents, rename it to `seq_idx` and take the padding off."
        )
    if not mask.all():
        real = np.add.reduceat(mask != 0, np.cumsum(table.lengths) - table.lengths)
        if not real.all():
            number = table.numbers[int(real.argmin())]
            raise PadkitError(f"Row {number}: `{name}` is all 0. Filter out the empty rows.")
        table.tokens[name] = mask.astype(np.int64)


def _all_ones(cells: Sequence[Cell], lengths: list[int]) -> bool:
    """Counting in lists is several times quicker than reading them into an array."""
    try:
        return list(map(list.count, cells, repeat(1))) == lengths == list(map(len, cells))
    except (TypeError, ValueError, RuntimeError):
        return False


def _read_positions(table: FieldTable, cells: Sequence[Cell], name: str) -> Array:
    positions = read_stacked(cells, name, table.numbers)
    if positions.dtype.kind != "i" or positions.size != len(cells):
        raise PadkitError(f"Row {table.numbers[0]}: `{name}` is {cells[0]!r:.60}. Give it one token's position.")
    # The loss ignores a position past the end of its row, but would count it once a batch mate widens the row.
    if (outside := positions.ravel() >= table.lengths).any():
        row = int(outside.argmax())
        raise PadkitError(
            f"Row {table.numbers[row]}: `{name}` is {positions.ravel()[row]}, but the row has "
            f"{table.lengths[row]} tokens. Point it at a token, or at 0 for no answer."
        )
    return positions


def _read_loss_mask(table: FieldTable, rows: Sequence[Row], name: str) -> None:
    """A row that brings no mask keeps all its labels."""
    along = "labels" if "labels" in table.targets else table.input_name
    is_flag = is_single(next(row[name] for row in rows if name in row))
    cells = [row[name] if name in row else 1 if is_flag else np.ones(np.shape(row[along]), np.int64) for row in rows]
    for cell, number in zip(cells, table.row_numbers, strict=True):
        _require_finite(cell, name, number)
    _read_named_field(table, cells, name)


def _read_loss_weights(table: FieldTable, rows: Sequence[Row]) -> None:
    """A row that brings none weighs 1. In a Dataset, `encode` gives such a row an empty list."""
    given = {}
    for at, (row, number) in enumerate(zip(rows, table.row_numbers, strict=True)):
        if (cell := row.get(LOSS_WEIGHTS)) is not None and (is_single(cell) or len(cell)):
            given[at] = _require_finite(cell, LOSS_WEIGHTS, number).astype(np.float32)
    cells = [given.get(at, np.ones((), np.float32)) for at in range(len(rows))]
    if any(cell.ndim for cell in cells):
        lengths = table.targets["labels"].lengths if "labels" in table.targets else table.lengths
        cells = [cell if cell.ndim else cell.repeat(length) for cell, length in zip(cells, lengths, strict=False)]
    if given:
        _read_named_field(table, cells, LOSS_WEIGHTS)


def _require_finite(cell: Cell, name: str, number: int) -> Array:
    values = as_array(cell, name, number)
    if values.dtype.kind == "f" and not (is_finite := np.abs(values) <= np.finfo(np.float32).max).all():
        raise PadkitError(f"Row {number}: `{name}` holds {values[~is_finite][0]}. Give it finite numbers.")
    return values


def _read_named_field(table: FieldTable, cells: Sequence[Cell], name: str) -> None:
    numbers = table.row_numbers
    if is_single(cells[0]):
        table.fixed[name] = read_stacked(cells, name, numbers)
    elif "labels" in table.targets and name not in PER_TOKEN_FIELDS - {LOSS_WEIGHTS, "loss_mask"}:
        field = read_ragged(cells, name, numbers)
        for_loss = name in PER_TOKEN_FIELDS
        if same_lengths(field, table.targets["labels"]) and (for_loss or not same_lengths(field, table)):
            table.targets[name] = field
        else:
            table.tokens[name] = read_aligned(table, cells, name)
    else:
        table.tokens[name] = read_aligned(table, cells, name)


def _read_other_field(table: FieldTable, rows: Sequence[Row], name: str, *, needed: bool) -> None:
    """A field that only its shape explains. Anything but numbers is left behind."""
    numbers, present = table.row_numbers, [row[name] for row in rows if row.get(name) is not None]
    if not all(isinstance(cell, list | tuple | int | float) or hasattr(cell, "ndim") for cell in present):
        return
    sample: Cell = next((cell for cell in present if is_single(cell) or len(cell)), None)
    per_choice = table.choices and is_nested(sample) and numbers_in(sample[0]) is not None
    if per_choice and [len(choice) for cell in present for choice in cell] == table.lengths.tolist():
        table.tokens[name] = read_aligned(table, present, name)
        return
    first = numbers_in(sample)
    if first is None:
        return
    cells = cells_of(rows, name, numbers)
    if len(present) < len(cells) and not needed:
        message = f"`{name}` is left out of the batch: it is None in some rows. Remove the column, or fill it in."
        warnings.warn(message, PadkitWarning, stacklevel=2)
        return
    if first.ndim == 0:
        table.fixed[name] = _as_brought(read_stacked(cells, name, numbers), first)
        return
    field = read_ragged(cells, name, numbers)
    field = Ragged(_as_brought(field.values, first), field.lengths)
    one_shape = bool((field.lengths == field.lengths[0]).all())
    # An image has three channels whether or not its text has three tokens.
    if table.tokens and same_lengths(field, table) and (first.ndim < 3 or not one_shape):
        table.tokens[name] = field.values
    elif one_shape:
        table.fixed[name] = field.values.reshape(len(rows), *first.shape)
    elif "labels" in table.targets and same_lengths(field, table.targets["labels"]):
        table.targets[name] = field
    elif needed:
        number = numbers[int((field.lengths != field.lengths[0]).argmax())]
        raise PadkitError(
            f"Row {number}: `{name}` has neither the shape that it has in row {numbers[0]} nor a value for each token. "
            "Bring it to one shape, or batch it in a subclass of the collator."
        )
    else:
        warnings.warn(
            f"`{name}` is left out of the batch: it has neither one shape nor a value for each token. "
            "Remove the column, or align it with the tokens.",
            PadkitWarning,
            stacklevel=2,
        )


def _as_brought(values: Array, sample: Array) -> Array:
    """Flags stay flags: as an index, 0 and 1 would pick rows."""
    return values.astype(np.bool_) if sample.dtype == np.bool_ and np.isin(values, (0, 1)).all() else values
