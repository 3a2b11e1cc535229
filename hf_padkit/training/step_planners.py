"""From the rows of a step to its passes: regrouped by padkit, or as the stock Trainer would batch them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from hf_padkit.engine.planner import Planner, Workload, numbers_of
from hf_padkit.engine.strategies.padding import padding_on
from hf_padkit.engine.strategies.strategy import Obstacle, Pass
from hf_padkit.layout.record import Batch, Kind, Layout
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import Row


@dataclass(frozen=True)
class StockWidth:
    """How wide the user's own collator makes a batch."""

    flat: bool = False
    multiple: int | None = None
    least: int = 0

    def of(self, lengths: Ints) -> Ints:
        """A width for each part, such as source and target."""
        widths = lengths.sum(0) if self.flat else np.maximum(lengths.max(0), self.least)
        return Budget(multiple=self.multiple).rounded(widths)


@dataclass(frozen=True, kw_only=True)
class RowPlanner(Planner):
    """The planner for rows that padkit collates itself."""

    columns: Callable[[Row], Row] | None = None
    """Picks what the collator may see of a row."""
    most_rows: int | None = None
    stock_width: StockWidth = field(default_factory=StockWidth)
    neftune: bool = False
    """NEFTune's noise goes by the width of each row's stock batch."""
    whole: bool = False
    """Each group of rows is one padded batch, in its own order."""

    @property
    def regroups(self) -> bool:
        return not self.whole

    def prepare(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Example]:
        if self.columns:
            rows = [self.columns(dict(row)) if isinstance(row, Mapping) else row for row in rows]
        return super().prepare(rows, numbers, epoch)

    def workload(self, examples: Sequence[Example], numbers: Sequence[int]) -> Workload:
        work = super().workload(examples, numbers)
        return replace(work, budget=replace(work.budget, batch_size=self.most_rows)) if self.most_rows else work

    def passes(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        if not self.whole:
            return super().passes(rows, numbers, epoch)
        examples, wanted = self.prepare(rows, numbers, epoch), self.collation.side
        numbers = numbers_of(examples)
        side: Any = wanted if self.rules.verdict(wanted).safe else self.rules.padded_kind()
        if self.choice.needs.traceable:  # predictions must not suffer from padding, whatever the loss needs
            on_that_side = self.with_choice(self.choice.with_needs(side=side, padding_free=False))
            work = on_that_side.workload(examples, numbers)
            if work.classes is not None and np.ptp(work.classes):
                return list(work.passes())
        return [self.lay_out(examples, list(numbers), padding_on(side))]

    def keeping_batches(self) -> "RowPlanner":
        cause = Obstacle("its loss is no weighted mean over examples, so each stock batch runs whole")
        choice = self.choice.with_needs(no_flat_row=cause, no_sharing=cause, side=None)
        return replace(self, choice=choice, whole=True, neftune=False)


@dataclass(frozen=True)
class ExternalPlanner:
    """Calls a collator that padkit does not know on the batches that the stock Trainer would give it."""

    collate: Callable[[list[object]], Batch]
    rules: ModelRules
    regroups = False

    def passes(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        try:
            inputs = dict(self.collate(list(rows)))
        except Exception as error:
            error.add_note(f"The collator was given the rows {list(numbers)}.")
            raise
        mask, layout = inputs.get("attention_mask"), _recognise_layout(inputs, len(numbers))
        if isinstance(mask, torch.Tensor) and mask.ndim <= 3:
            return [Pass(list(numbers), mask.numel(), int(mask.count_nonzero()), inputs, layout)]
        positions = int(np.prod(np.shape(inputs.get(self.rules.input_name, ()))[:2]))
        return [Pass(list(numbers), positions, positions, inputs, layout)]

    def keeping_batches(self) -> "ExternalPlanner":
        return self


StepPlanner = RowPlanner | ExternalPlanner


def _recognise_layout(inputs: Batch, rows: int) -> Layout | None:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == rows:
        real = (mask != 0).cpu().numpy()
        side: Kind = "right" if real[:, 0].all() else "left"
        layout = Layout.of(side, real.sum(1), width=real.shape[1])
        return layout if np.array_equal(layout.real, real) else None
    if mask is None and isinstance(positions, torch.Tensor) and positions.shape[:-1] == (1,):
        starts = (positions[0] == positions[0, 0]).nonzero().flatten().tolist()
        return Layout.of("flat", np.diff([*starts, positions.shape[1]])) if len(starts) == rows else None
    return None
