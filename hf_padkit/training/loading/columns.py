"""Which columns stay under `remove_unused_columns`: those that the model takes, and those that the collator reads."""

from dataclasses import dataclass
from typing import Any

import datasets
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.compat.trainer_internals import columns_taken_by
from hf_padkit.rows.columns.loss_marks import ROW_MARKS
from hf_padkit.rows.fields import (
    ADAPTER_COLUMN,
    INPUT_NAMES,
    LABEL_NAMES,
    LOSS_MASKS,
    SHIFT_LABELS,
    SPAN_FIELDS,
    TAG_COLUMNS,
)
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.training.weighting import LAYOUT_FIELDS

_READ_BY_THE_COLLATOR = {*INPUT_NAMES, *LABEL_NAMES, *LOSS_MASKS, *SPAN_FIELDS, *TAG_COLUMNS, "special_tokens_mask"}
_READ_BY_THE_COLLATOR |= {*IMAGE_COLUMNS, ADAPTER_COLUMN, *PACKING_COLUMNS, *ROW_MARKS}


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
