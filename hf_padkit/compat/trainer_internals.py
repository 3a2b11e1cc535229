"""The private parts of Trainer that decide which rows and columns a stock step holds."""

from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from datasets import Dataset
from transformers import DataCollator, Trainer

GPU_COUNT = "_n_gpu"
"""The attribute behind `TrainingArguments.n_gpu`, which turns DataParallel on."""

PRIVATE_HOOKS = SimpleNamespace(
    loader="_get_dataloader",
    train_sampler="_get_train_sampler",
    eval_sampler="_get_eval_sampler",
    inputs="_prepare_inputs",
    item_count="_get_num_items_in_batch",
)
"""The private methods that subclasses commonly override, and that bear on what a batch holds."""

COLUMN_REMOVERS = ("_remove_unused_columns", "_get_collator_with_removed_columns")
"""The methods that take the columns which the model does not name from a Dataset, and from a collator's rows."""

train_batch_size_of = attrgetter("_train_batch_size")
"""What `auto_find_batch_size` has left of the batch size, times the GPUs of DataParallel."""


def set_train_batch_size(trainer: Trainer, size: int) -> None:
    trainer._train_batch_size = trainer.args.per_device_train_batch_size = size


def prepared_inputs(trainer: Trainer, batch: object) -> Any:
    return trainer._prepare_inputs(batch)


def stock_sampler_of(trainer: Trainer, rows: object) -> Any:
    return trainer._get_train_sampler(rows)


def columns_taken_by(trainer: Trainer) -> set[str]:
    """The columns that `remove_unused_columns` keeps."""
    trainer._set_signature_columns_if_needed()
    return set(trainer._signature_columns)


def without_unused_columns(trainer: Trainer, rows: object, purpose: str) -> tuple[Dataset, DataCollator]:
    """The rows and the collator as a stock loader has them."""
    if isinstance(rows, Dataset):
        return trainer._remove_unused_columns(rows, description=purpose), trainer.data_collator
    return rows, trainer._get_collator_with_removed_columns(trainer.data_collator)


def generation_options_of(trainer: Trainer) -> dict[str, object]:
    """What Seq2SeqTrainer will generate with in the running evaluation."""
    return {**vars(trainer.model.generation_config), **getattr(trainer, "_gen_kwargs", {})}


def figures_of_batches(trainer: Trainer, mode: str) -> dict[str, list[float]]:
    """TRL's trainers add each batch's figures to these lists, and log their means. `mode` is "train" or "eval"."""
    figures: dict[str, list[float]] = getattr(trainer, "_metrics", {mode: {}})[mode]
    return figures
