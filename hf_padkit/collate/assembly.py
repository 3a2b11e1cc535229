"""Lays columns out as a batch of arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Layout
from hf_padkit.models.head_labels import DecoderShift
from hf_padkit.rows.field_table import SPAN_FIELDS, Columns


@dataclass(frozen=True)
class Assembly:
    fills: Mapping[str, Any]
    """What pads each field, where that is not 0."""
    hides_first_labels: bool
    first_position: int
    shift: DecoderShift | None

    def inputs(self, columns: Columns, layout: Layout, arguments: dict[str, Any]) -> dict[str, Any]:
        """`arguments` are what the model needs under `layout`. A row's own mask or positions take their place."""
        placed = {name: layout.place(values, self.fills.get(name, 0)) for name, values in columns.tokens.items()}
        batch = placed | {name: value for name, value in arguments.items() if name not in placed}
        if layout.kind == "flat":
            _require_apart(columns, layout)
        if self.hides_first_labels:
            layout.hide_first_labels(batch["labels"], self.fills["labels"])
        if "attention_mask" in placed:
            self._skip_own_padding(batch, columns, layout)
        if columns.choices:
            batch = {
                name: value.reshape(-1, columns.choices, *value.shape[1:]) if np.ndim(value) else value
                for name, value in batch.items()
            }
        batch |= columns.fixed
        for name in SPAN_FIELDS:
            if name in batch:
                positions = batch[name]
                batch[name] = np.where(positions < 0, positions, positions + layout.starts.reshape(positions.shape))
        return batch

    def targets(self, columns: Columns, layouts: Mapping[str, Layout]) -> dict[str, Any]:
        fields = columns.targets.items()
        batch = {name: layouts[name].place(field.values, self.fills.get(name, 0)) for name, field in fields}
        if self.shift and "labels" in batch and "decoder_input_ids" not in batch:
            batch["decoder_input_ids"] = self.shift.apply(batch["labels"], self.fills["labels"])
        return batch

    def _skip_own_padding(self, batch: dict[str, Any], columns: Columns, layout: Layout) -> None:
        """A row that was padded on the left before it came here starts at its first real token."""
        before = columns.own_padding()[0]
        if "position_ids" in batch and "position_ids" not in columns.tokens:
            counted = layout.place(np.repeat(before, columns.lengths), 0)
            inside = layout.place(columns.within_own_padding(), False)
            batch["position_ids"] = np.where(inside, layout.positions(self.first_position) - counted, 0)
        if self.hides_first_labels:
            rows = np.flatnonzero(before)
            batch["labels"][rows, (layout.starts + before)[rows]] = self.fills["labels"]


def _require_apart(columns: Columns, layout: Layout) -> None:
    """Raises where a flat row could not show what the rows say."""
    if columns.choices or columns.targets or columns.input_name != "input_ids":
        raise PadkitError(
            "A padding-free row cannot hold choices, speech or a decoder's targets. Leave padding_free off for these."
        )
    if "attention_mask" in columns.tokens:
        number = columns.numbers[columns.inputs.row_of(columns.tokens["attention_mask"].argmin())]
        raise PadkitError(
            f"Row {number}: `attention_mask` hides tokens inside the row, and a padding-free row has no mask. "
            "Remove those tokens, or leave padding_free off."
        )
    if (positions := columns.tokens.get("position_ids")) is not None:
        run_on = positions[layout.starts[1:]] == positions[layout.starts[1:] - 1] + 1
        if run_on.any():
            raise PadkitError(
                f"Row {columns.numbers[run_on.argmax() + 1]}: `position_ids` go on from the row before, so the model "
                "would read the two as one. Remove the field, or leave padding_free off."
            )
