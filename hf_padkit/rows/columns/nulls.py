"""A table gives every row the columns of all the others, so in a mixture a null column is an absent one."""

from collections.abc import Callable, Mapping

from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES, PER_TOKEN_FIELDS, SPAN_FIELDS, TARGET_FIELDS, Row
from hf_padkit.rows.shapes import SHAPES, Shape, usual_columns

OPTIONAL_FIELDS = frozenset({"attention_mask", *LABEL_NAMES, *SPAN_FIELDS, *TARGET_FIELDS, *PER_TOKEN_FIELDS})
"""An encoded row may have these beside its ids."""
_READ = frozenset({*usual_columns(None), *INPUT_NAMES, *OPTIONAL_FIELDS})


def columns_read(columns: Mapping[str, str] | None) -> frozenset[str]:
    return _READ.union(columns.values()) if columns else _READ


def without_nulls(
    row: Row, columns: Mapping[str, str] | None, shape_of: Callable[[Row], Shape | None], *, needs_a_label: bool
) -> Row:
    """Leaves out the null columns that padkit would read. One that the row cannot do without stays, to be named."""
    nulls = {name for name, cell in row.items() if cell is None}
    if not nulls or not (nulls := nulls & columns_read(columns)):
        return row
    present = {name: cell for name, cell in row.items() if name not in nulls}
    shape, missed = shape_of(present), set[str]()
    holds_inputs = any(name in present for name in (*INPUT_NAMES, "audio"))
    # Without its `completion`, a prompt would be learnt as a plain text, and without its `text`, a `source`.
    if not holds_inputs and (shape is None or shape.last_resort):
        missed = nulls & _partners_of(present) or nulls & {"text"} or nulls - OPTIONAL_FIELDS
    if "audio" in present and "text" in nulls and "labels" not in present:
        missed.add("text")
    makes_labels = shape is not None and shape.form != "text"
    if needs_a_label and not makes_labels and present.keys().isdisjoint(LABEL_NAMES):
        missed |= nulls.intersection(LABEL_NAMES)
    return {name: cell for name, cell in row.items() if name not in nulls - missed}


def _partners_of(row: Row) -> set[str]:
    """Gives the columns of all shapes of which the row has a part."""
    begun = (shape for shape in SHAPES if any(column in row for column in shape.columns.values()))
    return {column for shape in begun for column in shape.columns.values()}
