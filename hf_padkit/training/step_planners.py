"""From the rows of a step to its passes: regrouped by padkit, or as the stock Trainer would batch them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hf_padkit.batches.unbatching import unbatch
from hf_padkit.engine.planner import Planner, Workload, numbers_of
from hf_padkit.engine.strategies.padded import padding_on
from hf_padkit.engine.strategies.strategy import Obstacle, Pass
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import IGNORED, Row
from hf_padkit.training.columns import unread_among

STAYS_WHOLE = dict.fromkeys(
    ("flat_row", "tree"), Obstacle("its loss is no weighted mean over examples, so each stock batch runs whole")
)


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
    shares_within_rows: bool = False
    """Whether only the branches of one chat share tokens. Those may share their dropout too, as its turns do."""
    whole: bool = False
    """Whether each group of rows is one pass, in its own order."""
    model_fields: frozenset[str] | None = None
    """The fields that the model may read. None stands for any."""

    @property
    def regroups(self) -> bool:
        return not self.whole

    @property
    def pads_whole_batches(self) -> bool:
        """Whether its passes are the stock Trainer's own, so that an audit would have nothing to fall back on."""
        return self.whole and not self.choice.strategy.skips_padding

    def prepare(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Example]:
        if self.columns:
            rows = [self.columns(dict(row)) if isinstance(row, Mapping) else row for row in rows]
        examples = super().prepare(rows, numbers, epoch)
        for example in examples if self.shares_within_rows else ():
            example.family = example.number + 1
        for example in examples:
            example.unread = unread_among(example, self.model_fields)
        return examples

    def passes_over(self, examples: Sequence[Example]) -> list[Pass]:
        """A branch without labels holds only what follows a chat's last answer. Each row keeps at least one."""
        is_idle = [example.is_a_branch and (example["labels"] == IGNORED).all() for example in examples]
        taught = {example.number for example, idle in zip(examples, is_idle, strict=True) if not idle}
        needed = [each for each, idle in zip(examples, is_idle, strict=True) if not idle or each.number not in taught]
        return super().passes_over(needed if self.choice.needs.training else examples)

    def workload(self, examples: Sequence[Example], numbers: Sequence[int]) -> Workload:
        work = super().workload(examples, numbers)
        return replace(work, budget=replace(work.budget, batch_size=self.most_rows)) if self.most_rows else work

    def passes(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        if not self.whole:
            return super().passes(rows, numbers, epoch)
        return self.as_one_batch(self.prepare(rows, numbers, epoch))

    def as_one_batch(self, examples: Sequence[Example]) -> list[Pass]:
        """Return one pass, unless these examples are being evaluated and would change each other's results."""
        numbers, wanted = numbers_of(examples), self.collation.side
        if self.choice.strategy.skips_padding:
            _, strategies = self._strategies_for(examples)
            classes = self._classes(examples, strategies, self.collation.lengths(examples))
            if strategies[0].skips_padding and (classes is None or not np.ptp(classes)):
                return [self.lay_out(examples, numbers, strategies[0])]
        side: Any = wanted if self.rules.verdict(wanted).safe else self.rules.padded_kind()
        if self.choice.needs.traceable:  # predictions must not suffer from padding, whatever the loss needs
            on_that_side = self.with_choice(self.choice.with_needs(side=side, padding_free=False))
            work = on_that_side.workload(examples, numbers)
            if work.classes is not None and np.ptp(work.classes):
                return list(work.passes())
        batch = self.lay_out(examples, list(numbers), padding_on(side))
        if self.choice.needs.training and self.rules.measured and batch.layout is not None:
            try:
                self.rules.require(batch.layout, batch.targets)
            except PadkitError as error:
                cause = str(error).rpartition(". ")[0]
                raise PadkitError(
                    f"{cause}. The loss needs each batch whole, so pass a batch_sampler whose batches hold rows of "
                    "one length, or use a loss that is a mean over examples."
                ) from None
        return [batch]

    def keeping_batches(self, *, padded: bool = True) -> "RowPlanner":
        choice = self.choice.with_needs(side=None)
        if padded:
            choice = choice.without(**dict.fromkeys(("flat_row", "sharing", "compact"), STAYS_WHOLE["tree"]))
        return replace(self, choice=choice, whole=True, neftune=self.neftune and choice.strategy.kind == "flat")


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
        found = unbatch(inputs, has_choices=self.rules.task.has_choices)
        layout = found.layout_of(len(numbers)) if found else None
        if found and "attention_mask" in inputs:
            return [Pass(list(numbers), found.real.size, int(found.real.sum()), inputs, layout)]
        positions = int(np.prod(np.shape(inputs.get(self.rules.input_name, ()))[:2]))
        return [Pass(list(numbers), positions, positions, inputs, layout)]

    def keeping_batches(self) -> "ExternalPlanner":
        return self


StepPlanner = RowPlanner | ExternalPlanner
