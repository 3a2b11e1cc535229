"""Lays a table of fields out as a batch of arrays."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.fields import LOSS_WEIGHTS, SPAN_FIELDS
from hf_padkit.rows.head import DecoderShift


@dataclass(frozen=True)
class Assembly:
    fills: Mapping[str, float]
    """What pads each field, where that is not 0."""
    hides_first_labels: bool
    first_position: int
    shift: DecoderShift | None

    def inputs(self, table: FieldTable, layout: Layout, arguments: Batch) -> Batch:
        """`arguments` are what the model needs under `layout`. A row's own mask or positions take their place."""
        placed = {name: layout.place(values, self.fills.get(name, 0)) for name, values in table.tokens.items()}
        batch = placed | {name: value for name, value in arguments.items() if name not in placed}
        if layout.kind == "flat":
            _require_apart(table, layout)
        if self.hides_first_labels:
            layout.hide_first_labels(batch["labels"], self.fills["labels"])
        if "attention_mask" in placed:
            self._skip_own_padding(batch, table, layout)
        if table.choices:
            batch = {
                name: value.reshape(-1, table.choices, *value.shape[1:]) if np.ndim(value) else value
                for name, value in batch.items()
            }
        batch |= table.fixed
        if layout.kind == "flat" and LOSS_WEIGHTS in table.fixed:  # the examples have no rows of their own here
            batch[LOSS_WEIGHTS] = layout.place(table.fixed[LOSS_WEIGHTS].repeat(table.lengths), 0)
        for name in SPAN_FIELDS:
            if name in batch:
                positions = batch[name]
                batch[name] = np.where(positions < 0, positions, positions + layout.starts.reshape(positions.shape))
        return batch

    def targets(self, table: FieldTable, layouts: Mapping[str, Layout]) -> Batch:
        fields = table.targets.items()
        batch = {name: layouts[name].place(field.values, self.fills.get(name, 0)) for name, field in fields}
        if self.shift and "labels" in batch and "decoder_input_ids" not in batch:
            batch["decoder_input_ids"] = self.shift.apply(batch["labels"], self.fills["labels"])
        return batch

    def _skip_own_padding(self, batch: Batch, table: FieldTable, layout: Layout) -> None:
        """A row that was padded on the left before it came here starts at its first real token."""
        before = table.own_padding()[0]
        if "position_ids" in batch and "position_ids" not in table.tokens:
            counted = layout.place(np.repeat(before, table.lengths), 0)
            inside = layout.place(table.within_own_padding(), False)
            batch["position_ids"] = np.where(inside, layout.positions(self.first_position) - counted, 0)
        if self.hides_first_labels:
            rows = np.flatnonzero(before)
            batch["labels"][rows, (layout.starts + before)[rows]] = self.fills["labels"]


def _require_apart(table: FieldTable, layout: Layout) -> None:
    """Raises where a flat row could not show what the rows say."""
    if table.choices or table.targets or table.input_name != "input_ids":
        raise PadkitError(
            "A padding-free row cannot hold choices, speech or a decoder's targets. Leave padding_free off for these."
        )
    if "attention_mask" in table.tokens:
        number = table.numbers[table.inputs.row_of(table.tokens["attention_mask"].argmin())]
        raise PadkitError(
            f"Row {number}: `attention_mask` hides tokens inside the row, and a padding-free row has no mask. "
            "Remove those tokens, or leave padding_free off."
        )
    if (positions := table.tokens.get("position_ids")) is not None:
        run_on = positions[layout.starts[1:]] == positions[layout.starts[1:] - 1] + 1
        if run_on.any():
            raise PadkitError(
                f"Row {table.numbers[run_on.argmax() + 1]}: `position_ids` go on from the row before, so the model "
                "would read the two as one. Remove the field, or leave padding_free off."
            )
