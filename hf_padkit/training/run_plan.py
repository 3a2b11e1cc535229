"""What has been decided for one dataset of a Trainer, and how that changes during the run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hf_padkit.engine.audit import Audit
from hf_padkit.engine.explanation import (
    Explanation,
    missed,
    padding_saving,
    sharing_saving,
    sparse_head_saving,
    title_of,
)
from hf_padkit.engine.strategies.strategy import Obstacle, Pass
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.tasks import Reduction
from hf_padkit.training.loading.loaders import Rows
from hf_padkit.training.savings import (
    OWN_COLLATOR,
)
from hf_padkit.training.step_planners import ExternalPlanner, RowPlanner, StepPlanner


@dataclass(frozen=True)
class StepPlan:
    planner: StepPlanner
    reduction: Reduction | None
    """It is None for a loss that does not add up: each stock batch then runs whole, and all count alike."""
    not_sparse: Obstacle | None = OWN_COLLATOR
    """It is None where the loss comes through the sparse head."""
    given_up: frozenset[str] = frozenset()
    """An audit has ruled these strategies out during the run."""
    most_positions: int | None = None
    """A larger pass has run out of memory."""


@dataclass
class Setup:
    rows: Rows
    plan: StepPlan
    sees_images: bool
    fit: Callable[[StepPlan, list[object], list[int]], StepPlan] | None = None
    """It measures the loss on some rows, and chooses the passes by it. It is None once that is done."""
    audit: Audit | None = None
    source: ExternalPlanner | None = None
    """Another collator makes the training batches. The first step shows whether they can be taken apart."""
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
        """Gives the planner, fitted to the first rows that it is asked about."""
        if fit := self.fit:
            self.fit = None
            self.plan = fit(self.plan, rows, numbers)
        return self.source or self.planner

    def up_to_date(self, passes: Sequence[Pass]) -> Sequence[Pass]:
        """Plans again what has since been ruled out, for DataLoader workers go on with their first planner."""
        planner, plan = self.planner, self.plan

        def is_stale(one: Pass) -> bool:
            lacks_its_loss = (
                one.strategy.shares_prefixes and one.strategy.kind == "flat" and plan.not_sparse is not None
            )
            is_too_large = len(one.examples) > 1 and one.slots > (plan.most_positions or np.inf)
            return one.strategy.name in plan.given_up or lacks_its_loss or is_too_large

        if not isinstance(planner, RowPlanner) or not (stale := list(filter(is_stale, passes))):
            return passes
        examples = [example for one in stale for example in one.examples]
        return [*(one for one in passes if not is_stale(one)), *planner.passes_over(examples)]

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
