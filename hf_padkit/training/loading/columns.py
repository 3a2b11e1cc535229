"""Which columns stay under `remove_unused_columns`: those that the model takes, and those that the collator reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.compat.trainer_internals import columns_taken_by
from hf_padkit.rows.branches import BRANCH_COLUMNS
from hf_padkit.rows.columns.loss_marks import ROW_MARKS
from hf_padkit.rows.fields import (
    ADAPTER_COLUMN,
    INPUT_NAMES,
    LABEL_NAMES,
    LABEL_ORDER,
    LOSS_MASKS,
    SHIFT_LABELS,
    SPAN_FIELDS,
    TAG_COLUMNS,
    Row,
)
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.training.weighting import LAYOUT_FIELDS

_READ_BY_THE_COLLATOR = {*INPUT_NAMES, *LABEL_NAMES, *LOSS_MASKS, *SPAN_FIELDS, *TAG_COLUMNS, "special_tokens_mask"}
_READ_BY_THE_COLLATOR |= {*IMAGE_COLUMNS, ADAPTER_COLUMN, *PACKING_COLUMNS, *ROW_MARKS, *BRANCH_COLUMNS}
_READ_BY_THE_COLLATOR |= {LABEL_ORDER}

RowFilter = Callable[[Row], Row]


@dataclass(frozen=True)
class KeptColumns:
    for_the_model: frozenset[str]
    for_the_collator: frozenset[str]
    """What an encoded row keeps. A raw row keeps all its columns."""

    def of(self, dataset: Any, *also: str) -> Any:
        """Return the dataset without the other columns, which spares decoding them.

        Raw rows and rows under a transform may need any column.
        """
        if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
            return dataset
        if all(dataset.data.column(name).null_count for name in set(INPUT_NAMES) & set(dataset.column_names)):
            return dataset
        kept = self.for_the_collator.union(also)
        return dataset.remove_columns([name for name in dataset.column_names if name not in kept])


def with_class_names(dataset: Any, collation: Collation, row_filter: RowFilter | None) -> RowFilter | None:
    """Return a filter that also gives each row the names of a ClassLabel column, by which the model's are found."""
    features = getattr(dataset, "features", None) or {}
    columns = [(collation.columns or {}).get(name, name) for name in (*LABEL_NAMES, *TAG_COLUMNS)]
    kind = next((features[column] for column in columns if column in features), None)
    if not (names := getattr(getattr(kind, "feature", kind), "names", None)):
        return row_filter
    return partial(_with_names, names, row_filter)


def _with_names(names: list[str], row_filter: RowFilter | None, row: Row) -> Row:
    return {LABEL_ORDER: names} | (row_filter(row) if row_filter else row)


def kept_columns(trainer: Trainer, collation: Collation) -> KeptColumns | None:
    """Return None where the Trainer removes no column."""
    if not trainer.args.remove_unused_columns:
        return None
    named = {*columns_taken_by(trainer), *collation.head.arguments, *(collation.pad_values or ())}
    for_the_model = frozenset(named | LAYOUT_FIELDS | {*INPUT_NAMES, "labels", SHIFT_LABELS})
    read = _READ_BY_THE_COLLATOR | {*(collation.columns or {}).values()}
    return KeptColumns(
        for_the_model, for_the_model | read | ({"offset_mapping"} if collation.whole_word_mask else set())
    )
