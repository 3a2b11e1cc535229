"""Audits a Trainer's passes: a few rows run in eval mode, together and alone, and all processes decide as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer

from hf_padkit.engine.audit import Audit, Peers, Rerun, Value, logits_fit
from hf_padkit.engine.audit_picks import Sample
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.trials import sparse_head
from hf_padkit.engine.readouts import sampled_outputs
from hf_padkit.engine.strategies.strategy import Obstacle, Pass
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.running_pass import running_pass
from hf_padkit.models.state import given_up_for
from hf_padkit.models.tolerance import Results
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.training.engines import agreed_choice, as_the_trainer_will_run
from hf_padkit.training.run_plan import Setup, StepPlan
from hf_padkit.training.setup import with_safe_widths
from hf_padkit.training.step_planners import RowPlanner


def audited(trainer: Trainer, setup: Setup, model: nn.Module, passes: Sequence[Pass], *, idle: bool) -> Sequence[Pass]:
    """Return the passes to run, planned again where a strategy was given up. Every process must call it together."""
    if not setup.planner.regroups or running_pass().is_a_check:
        return passes
    # Only FSDP 1 must be called through its wrapper. DDP's would take a pass without gradients for a real one.
    caller = model if "FullyShardedDataParallel" in type(model).__name__ else trainer.model
    rerun, peers = _Rows(setup, trainer.model, caller), _Ranks(trainer) if trainer.args.world_size > 1 else Peers()
    with as_the_trainer_will_run(trainer):
        audit = setup.audit = setup.audit or Audit(trainer.model)
        while True:
            passes = setup.up_to_date(passes)
            if audit.accepts_in_advance([batch for batch in passes if batch.examples and not idle], rerun, peers):
                return passes
            setup.plan = _planned_again(trainer, setup.plan)


class _Ranks(Peers):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.in_lockstep = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(trainer.model)

    def gather(self, value: Value) -> list[Value]:
        return list(gather_object([value]))

    def agree_on(self, sample: Sample | None) -> tuple[bool, Sample | None]:
        urgency = torch.tensor([0 if sample is None else 1 + sample.is_urgent], device=self.trainer.args.device)
        urgencies = self.trainer.accelerator.gather(urgency).tolist()
        if max(urgencies) < 2 and not (all if self.in_lockstep else any)(urgencies):
            return False, None
        if not self.in_lockstep:
            return True, sample
        # A process without rows borrows some. All do so if any has images, whose encoder is sharded too.
        portable = sample and replace(sample, batch=replace(sample.batch, inputs={}, token_maps={}))
        of_ranks = [theirs for theirs in self.gather(portable) if theirs]
        has_images = any(IMAGES in theirs.batch.examples[place] for theirs in of_ranks for place in theirs.company)
        return True, max(of_ranks, key=lambda theirs: theirs.is_urgent) if sample is None or has_images else sample


@dataclass(frozen=True)
class _Rows(Rerun[object]):
    setup: Setup
    model: nn.Module
    caller: nn.Module
    noun = "row"

    @property
    def rules(self) -> ModelRules:
        return self.setup.rules

    @property
    def uses_sparse_head(self) -> bool:
        return not self.setup.plan.not_sparse

    @property
    def _planner(self) -> RowPlanner:
        assert isinstance(self.setup.planner, RowPlanner)
        return self.setup.planner

    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        single = self._planner.single_pass(batch.examples[place], batch.numbers[place])
        is_sparse = self.uses_sparse_head and (sparse or not logits_fit(self.rules, single))
        return sampled_outputs(self.model, self.rules, single, sparse=is_sparse, caller=self.caller)[0]

    def together(self, batch: Pass, places: list[int]) -> Results:
        examples, numbers = ([values[place] for place in places] for values in (batch.examples, batch.numbers))
        few = self._planner.lay_out(examples, numbers, batch.strategy)  # type: ignore[arg-type]
        with few.strategy.active(self.model, self.rules, few):
            return sampled_outputs(self.model, self.rules, few, sparse=self.uses_sparse_head, caller=self.caller)


def _planned_again(trainer: Trainer, plan: StepPlan) -> StepPlan:
    planner, given_up = plan.planner, given_up_for(trainer.model)
    assert isinstance(planner, RowPlanner)
    needs, not_sparse = planner.choice.needs, plan.not_sparse
    if failure := given_up.get("sparse_head"):
        not_sparse = Obstacle(failure.reason)
        needs = needs.without(tree=not_sparse)
    # Steps that share nothing need their own strategy measured too. A model that has since been sharded starts afresh.
    also = [trials.first_label_unused, *[sparse_head] * (not not_sparse)]
    rules = agreed_choice(trainer, replace(needs, share_prefixes=False), also).rules
    if not (not_sparse or rules.sparse_head.safe):
        needs = needs.without(tree=(not_sparse := Obstacle(rules.sparse_head.reason)))
    planner = planner.with_choice(agreed_choice(trainer, needs))
    planner = replace(
        planner, collation=with_safe_widths(planner.collation, planner.choice.with_needs(share_prefixes=False))
    )
    return replace(plan, planner=planner, not_sparse=not_sparse, given_up=frozenset(given_up))
