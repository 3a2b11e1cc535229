"""What has been decided for one dataset of a Trainer, and how that changes during the run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_padkit.engine.audit import Audit, Rerun, logits_fit
from hf_padkit.engine.audit_picks import Sample
from hf_padkit.engine.explanation import (
    Explanation,
    missed,
    padding_saving,
    sharing_saving,
    sparse_head_saving,
    title_of,
)
from hf_padkit.engine.planner import numbers_of
from hf_padkit.engine.readouts import sampled_outputs
from hf_padkit.engine.strategies.strategy import Obstacle, Pass, ids_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.tolerance import Results
from hf_padkit.planning.prefixes import shared_lengths
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import LOSS_WEIGHTS, Rows
from hf_padkit.tasks import Reduction
from hf_padkit.training.columns import unread_among
from hf_padkit.training.step_planners import ExternalPlanner, RowPlanner, StepPlanner

OWN_COLLATOR = Obstacle(
    "the batches of your collator run as they are", "Leave out data_collator, or pass UnifiedCollator."
)
# An abridged audit keeps this many tokens of a shared beginning, and of each row that is only there as a neighbour.
_ABRIDGED_TOKENS = 8


@dataclass(frozen=True)
class StepPlan:
    planner: StepPlanner
    reduction: Reduction | None
    """What the loss is a mean over. None where each pass counts alike."""
    not_sparse: Obstacle | None = OWN_COLLATOR
    """Why the loss needs all logits, or None where it comes through the sparse head."""
    stays_whole: bool = False
    """Whether each stock batch must be one pass, since its loss does not add up over its parts."""
    given_up: frozenset[str] = frozenset()
    """The names of the strategies that an audit has ruled out during the run."""
    most_positions: int | None = None
    """The most positions in a pass, once a larger one has run out of memory."""


@dataclass
class Setup:
    rows: Rows
    plan: StepPlan
    sees_images: bool
    fit: Callable[[StepPlan, list[object], list[int]], StepPlan] | None = None
    """What finishes the plan, given the first rows. None once that is done."""
    audit: Audit | None = None
    source: ExternalPlanner | None = None
    """The planner of another collator's training batches. The first step shows whether they can be taken apart."""
    has_seen_a_step: bool = False

    @property
    def planner(self) -> StepPlanner:
        return self.plan.planner

    @property
    def rules(self) -> ModelRules:
        return self.planner.rules

    @property
    def reduction(self) -> Reduction | None:
        return self.plan.reduction

    def planner_for(self, rows: list[object], numbers: list[int]) -> StepPlanner:
        """Return the planner, fitted to the first rows that it is asked about."""
        if fit := self.fit:
            self.fit = None
            self.plan = fit(self.plan, rows, numbers)
        return self.source or self.planner

    def up_to_date(self, passes: Sequence[Pass]) -> Sequence[Pass]:
        """Plan again what has since been ruled out, for DataLoader workers go on with their first planner."""
        planner, plan = self.planner, self.plan

        def is_too_large(batch: Pass) -> bool:
            return len(batch.examples) > 1 and batch.slots > (plan.most_positions or np.inf)

        def is_stale(batch: Pass) -> bool:
            lacks_its_loss = "tree" in batch.strategy.traits and plan.not_sparse is not None
            return batch.strategy.name in plan.given_up or lacks_its_loss or is_too_large(batch)

        if not isinstance(planner, RowPlanner) or not (stale := list(filter(is_stale, passes))):
            return passes
        whole = [batch for batch in stale if planner.whole and not is_too_large(batch)]
        examples = [
            example for batch in stale if not planner.whole or is_too_large(batch) for example in batch.examples
        ]
        again = [own for batch in whole for own in planner.as_one_batch(batch.examples)]
        return [*(batch for batch in passes if not is_stale(batch)), *again, *planner.passes_over(examples)]

    def shrink(self, most_positions: int) -> None:
        if isinstance(planner := self.planner, RowPlanner):
            planner = replace(planner, max_batch_tokens=most_positions)
            self.plan = replace(self.plan, planner=planner, most_positions=most_positions)

    def explanation(self) -> Explanation:
        savings = dict.fromkeys(("skip_padding", "share_prefixes"), missed(OWN_COLLATOR))
        title = self.rules.name
        if isinstance(planner := self.planner, RowPlanner):
            title, unshared = title_of(planner.choice), planner.choice.with_needs(share_prefixes=False)
            savings = {"skip_padding": padding_saving(unshared), "share_prefixes": sharing_saving(planner.choice)}
        return Explanation(title, savings | {"sparse_head": sparse_head_saving(self.plan.not_sparse)})


@dataclass(frozen=True)
class RowsAgain(Rerun[Any]):
    """How an audit runs a Trainer's rows: in eval mode, together and alone, before the step."""

    planner: RowPlanner
    model: nn.Module
    caller: nn.Module
    is_sparse: bool
    noun = "row"

    @property
    def rules(self) -> ModelRules:
        return self.planner.rules

    @property
    def uses_sparse_head(self) -> bool:
        return self.is_sparse

    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        single = self._for_the_model(self.planner.single_pass(batch.examples[place], batch.numbers[place]))
        sparse = self.is_sparse and (sparse or not logits_fit(self.rules, single))
        return sampled_outputs(self.model, self.rules, single, sparse=sparse, caller=self.caller)[0]

    def together(self, batch: Pass, places: list[int]) -> Results:
        few = self._lay_out([batch.examples[place] for place in places], batch)
        with few.strategy.active(self.model, self.rules, few):
            return sampled_outputs(self.model, self.rules, few, sparse=self.is_sparse, caller=self.caller)

    def abridged(self, sample: Sample) -> Sample | None:
        """Cut out most of what the rows share. The row that runs alone keeps every token that is its own."""
        if not sample.batch.strategy.shares_prefixes or self.rules.encoder_decoder:
            return None
        ids, short = ids_of(sample.batch.examples), []
        for place in sample.company:
            others = (ids[other] for other in sample.company if other != place)
            shared = max((int(shared_lengths([other, ids[place]])[1]) for other in others), default=0)
            end = len(ids[place]) if place in sample.places else min(len(ids[place]), shared + _ABRIDGED_TOKENS)
            kept = np.append(np.arange(min(shared, _ABRIDGED_TOKENS)), np.arange(shared, end))
            short.append(sample.batch.examples[place].part(kept))
        places = [sample.company.index(place) for place in sample.places]
        batch = replace(self._lay_out(short, sample.batch), strategy=sample.batch.strategy)
        return Sample(batch, places, ids_of([short[place] for place in places]), list(range(len(short))), True)

    def _lay_out(self, examples: Sequence[Example], like: Pass) -> Pass:
        return self._for_the_model(self.planner.lay_out(examples, numbers_of(examples), like.strategy))

    def _for_the_model(self, batch: Pass) -> Pass:
        unread = unread_among(batch.inputs, self.planner.model_fields)
        unread |= {LOSS_WEIGHTS} - self.planner.collation.head.arguments
        return replace(batch, inputs={name: value for name, value in batch.inputs.items() if name not in unread})
