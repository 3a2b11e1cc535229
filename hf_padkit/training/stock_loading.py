"""Gives the collator of a stock Trainer the Trainer's model, and the columns that it reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import RemoveColumnsCollator

from hf_padkit.collator.unified import UnifiedCollator, collator_for, options_of
from hf_padkit.compat.trainer_internals import COLUMN_REMOVERS
from hf_padkit.layout.record import Batch
from hf_padkit.models.patching import patch
from hf_padkit.rows.fields import INPUT_NAMES, Row
from hf_padkit.training.columns import KeptColumns, kept_columns, with_class_names
from hf_padkit.training.engines import as_the_trainer_will_run
from hf_padkit.training.overrides import has_the_mixin, is_sft, without_spent_masks


@dataclass
class ColumnFilter:
    """Stands in for Trainer's column remover: the collator sees what it reads, and the model what it takes."""

    data_collator: UnifiedCollator
    columns: KeptColumns | None
    """None under `remove_unused_columns=False`."""
    row_filter: Callable[[Row], Row] | None

    def __call__(self, rows: Sequence[Any]) -> Batch:
        rows = [self._shown(row) if isinstance(row, Mapping) else row for row in rows]
        batch = self.data_collator(rows)
        if self.columns and not self.columns.keeps_numbers:
            brought = {name for row in rows if isinstance(row, Mapping) for name in row}
            for name in (brought - self.columns.for_the_model) & batch.keys():
                del batch[name]
        return batch  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> object:
        """A subclass of Trainer may read its collator's attributes while it makes a loader."""
        if name == "data_collator" or name.startswith("__"):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self.data_collator, name)

    def _shown(self, row: Mapping[str, object]) -> Row:
        shown = self.row_filter(dict(row)) if self.row_filter else dict(row)
        is_encoded = any(shown.get(name) is not None for name in INPUT_NAMES)
        if self.columns and is_encoded and not self.columns.keeps_numbers:
            return {name: cell for name, cell in shown.items() if name in self.columns.for_the_collator}
        return shown


def collator_in(collator: object) -> UnifiedCollator | None:
    """Return the UnifiedCollator that this is, or that Trainer's column remover wraps."""
    if isinstance(collator, RemoveColumnsCollator):
        return collator_in(collator.data_collator)
    return collator if isinstance(collator, UnifiedCollator) else None


@contextmanager
def binding_every_loader(trainer: Trainer, method_names: Sequence[str]) -> Iterator[None]:
    """Bind the collator also where a subclass makes a loader without Trainer's methods."""
    if has_the_mixin(trainer):  # it has bound the collator itself
        yield
        return
    methods = {name: partial(with_bound_collator, trainer, getattr(trainer, name)) for name in method_names}
    with patch(trainer, **methods):
        yield


def with_bound_collator(trainer: Trainer, make_loader: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `make_loader` while the Trainer's collator knows the model. Afterwards only the loader holds that one."""
    collator = collator_in(trainer.data_collator)
    if collator is None:  # an outer call has bound it
        return make_loader(*arguments, **options)
    with as_the_trainer_will_run(trainer):
        collator = collator_for(trainer.model, collator)
    collation = options_of(collator)
    columns = kept_columns(trainer, collation)
    row_filter = partial(without_spent_masks, completion_only=trainer.completion_only_loss) if is_sft(trainer) else None
    bound = ColumnFilter(collator, columns, row_filter)

    def remove_columns(stock: Callable[..., Any], given: Any, *arguments: Any, **options: Any) -> Any:
        if trainer.data_collator is not bound:  # a subclass has swapped in another collator for this loader
            return stock(given, *arguments, **options)
        if hasattr(given, "features"):
            bound.row_filter = with_class_names(given, collation, row_filter)
        return columns.of(given) if columns else given

    removers = {name: partial(remove_columns, getattr(trainer, name)) for name in COLUMN_REMOVERS}
    with ExitStack() as stack:
        stack.enter_context(patch(trainer, data_collator=bound, **removers))
        if collation.padding_free and trainer.accelerator.dispatch_batches is None:
            # By default accelerate slices the batches of a stream by their rows, and a flat row is one row.
            stack.enter_context(patch(trainer.accelerator.dataloader_config, dispatch_batches=False))
        return make_loader(*arguments, **options)
