"""Private names of datasets and evaluate. Neither is imported here."""

import inspect
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from evaluate import EvaluationModule
    from pyarrow import ChunkedArray


def selected_rows(dataset: "Dataset") -> "ChunkedArray | None":
    """`select`, `shuffle` and `filter` leave the table alone, and record these row numbers."""
    return None if dataset._indices is None else dataset._indices.column(0)


def is_split_by_node(stream: object) -> bool:
    """Whether `split_dataset_by_node` has left only one rank's rows."""
    return bool(getattr(stream, "_distributed", None))


def may_mix_columns(stream: "IterableDataset") -> bool:
    """Whether the stream joins several sources that are not known to have the same features."""
    source = stream._ex_iterable
    while not hasattr(source, "ex_iterables") and hasattr(source, "ex_iterable"):
        source = source.ex_iterable
    parts = getattr(source, "ex_iterables", ())
    return stream.features is not None and any(part.features != stream.features for part in parts)


def metric_takes(module: "EvaluationModule", option: str) -> bool:
    return option in inspect.signature(module._compute).parameters
