"""Which columns stay under `remove_unused_columns`: those that the model takes, and those that the collator reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import pyarrow as pa
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.collator.unified import collation_of
from hf_padkit.compat.trainer_internals import columns_taken_by
from hf_padkit.models.introspection import head_of
from hf_padkit.rows.branches import BRANCH_COLUMNS
from hf_padkit.rows.columns.loss_marks import ROW_MARKS
from hf_padkit.rows.fields import (
    ADAPTER_COLUMN,
    INPUT_NAMES,
    LABEL_NAMES,
    LABEL_ORDER,
    LOSS_MASKS,
    LOSS_WEIGHTS,
    SHIFT_LABELS,
    SPAN_FIELDS,
    TAG_COLUMNS,
    Row,
)
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES, is_image_field
from hf_padkit.training.overrides import has_stock_forward, has_users_compute_loss

LAYOUT_FIELDS = {"attention_mask", "position_ids", "use_cache", "seq_idx"}
LAYOUT_FIELDS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_READ_BY_THE_COLLATOR = {*INPUT_NAMES, *LABEL_NAMES, *LOSS_MASKS, *SPAN_FIELDS, *TAG_COLUMNS, "special_tokens_mask"}
_READ_BY_THE_COLLATOR |= {*IMAGE_COLUMNS, ADAPTER_COLUMN, *PACKING_COLUMNS, *ROW_MARKS, *BRANCH_COLUMNS}
_READ_BY_THE_COLLATOR |= {LABEL_ORDER}

RowFilter = Callable[[Row], Row]


@dataclass(frozen=True)
class KeptColumns:
    for_the_model: frozenset[str]
    for_the_collator: frozenset[str]
    """What an encoded row keeps. A raw row keeps all its columns."""
    keeps_numbers: bool
    """Whether every column of numbers stays in the batch too, for a `compute_loss` of the user's."""

    def of(self, dataset: Any, *also: str) -> Any:
        """Return the dataset without the other columns, which spares decoding them.

        Raw rows and rows under a transform may need any column.
        """
        if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
            return dataset
        if all(dataset.data.column(name).null_count for name in set(INPUT_NAMES) & set(dataset.column_names)):
            return dataset
        numbers = [field.name for field in dataset.data.schema if self.keeps_numbers and _holds_numbers(field.type)]
        kept = self.for_the_collator.union(also, numbers)
        return dataset.remove_columns([name for name in dataset.column_names if name not in kept])


def _holds_numbers(kind: pa.DataType) -> bool:
    if inner := getattr(kind, "storage_type", None) or getattr(kind, "value_type", None):
        return _holds_numbers(inner)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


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
    for_the_model = _named_fields(trainer, collation)
    read = _READ_BY_THE_COLLATOR | {*(collation.columns or {}).values()}
    read |= {"offset_mapping"} if collation.whole_word_mask else set()
    return KeptColumns(for_the_model, for_the_model | read, has_users_compute_loss(trainer))


def fields_for_the_model(trainer: Trainer, collation: Collation) -> frozenset[str] | None:
    """Return the fields that the model may read, or None where a `forward` of the user's may read any."""
    is_known = trainer.args.remove_unused_columns or has_stock_forward(trainer.model)
    return _named_fields(trainer, collation) if is_known else None


def unread_among(names: Iterable[str], for_the_model: frozenset[str] | None) -> set[str]:
    others = () if for_the_model is None else set(names) - for_the_model - {ADAPTER_COLUMN, IMAGES, *TOKEN_TYPES}
    return {name for name in others if not is_image_field(name)}


def fields_only_for_the_loss(trainer: Trainer, names: Iterable[str]) -> set[str]:
    """Return those fields of a batch of padkit's collator that are there only for a `compute_loss` of the user's."""
    collation = collation_of(trainer.data_collator) if has_users_compute_loss(trainer) else None
    return unread_among(names, fields_for_the_model(trainer, collation)) if collation else set()


def _named_fields(trainer: Trainer, collation: Collation) -> frozenset[str]:
    named = {*columns_taken_by(trainer), *head_of(trainer.model).arguments, *(collation.pad_values or ())}
    return frozenset(named | LAYOUT_FIELDS | {*INPUT_NAMES, "labels", SHIFT_LABELS, LOSS_WEIGHTS})
