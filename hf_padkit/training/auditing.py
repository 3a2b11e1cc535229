"""Audits a Trainer's passes: a few rows run in eval mode, together and alone, and all processes decide as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer

from hf_padkit.engine.audit import Audit, Fault, Sample, is_a_plain_call, logits_fit, run_plainly
from hf_padkit.engine.audit_picks import MOST_EXAMPLES
from hf_padkit.engine.planner import ids_of
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.saving_trials import sparse_head
from hf_padkit.engine.readouts import sampled_outputs
from hf_padkit.engine.strategies.strategy import Obstacle, Pass
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.running_pass import running_pass
from hf_padkit.models.state import given_up_for
from hf_padkit.models.tolerance import Results
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.training.engines import agreed_choice, as_the_trainer_will_run
from hf_padkit.training.run_plan import Setup, StepPlan
from hf_padkit.training.setup import with_safe_widths
from hf_padkit.training.step_planners import RowPlanner

_URGENCIES = {None: 0, "affordable": 1, "first": 2}


@dataclass(frozen=True)
class _Rows:
    sample: Sample
    examples: list[Example]
    numbers: list[int]

    @property
    def has_images(self) -> bool:
        return any(IMAGES in example for example in self.examples)


def audited(trainer: Trainer, setup: Setup, model: nn.Module, passes: Sequence[Pass], *, idle: bool) -> Sequence[Pass]:
    """Gives the passes to run, planned again where a strategy was given up. Every process must call it together."""
    if not setup.planner.regroups or running_pass().is_a_check:
        return passes
    with as_the_trainer_will_run(trainer):
        audit = setup.audit = setup.audit or Audit(trainer.model)
        has_found_one = False
        while True:
            passes = setup.up_to_date(passes)
            own = [one for one in passes if one.examples and not idle]
            checked = [one for one in own if not (setup.plan.not_sparse and is_a_plain_call(one))]
            found = _finds_a_fault(trainer, setup, audit, model, _due_rows(audit, checked))
            if found:
                setup.plan, has_found_one = _planned_again(trainer, setup.plan), True
            elif found is None or not has_found_one:
                break
    for one in checked:
        audit.count(one)
    return passes


def _due_rows(audit: Audit, passes: Sequence[Pass]) -> _Rows | None:
    def promise(one: Pass) -> tuple[int, int]:
        """The pass with the most examples is likeliest to hold one of each kind."""
        return len(audit.suspects_in(one, partial(ids_of, one.examples))), len(one.numbers)

    for one in sorted(passes, key=promise, reverse=True):
        if sample := audit.sample(one, partial(ids_of, one.examples), runs_each=2):
            return _Rows(sample, [one.examples[at] for at in sample.places], [one.numbers[at] for at in sample.places])
    return None


def _finds_a_fault(trainer: Trainer, setup: Setup, audit: Audit, model: nn.Module, rows: _Rows | None) -> bool | None:
    """If one is found on any process, all give up what caused it. None says that no audit was due."""
    together = trainer.args.world_size > 1
    in_lockstep = together and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(trainer.model))
    urgencies = [_URGENCIES[rows.sample.urgency if rows else None]]
    if together:
        urgencies = trainer.accelerator.gather(torch.tensor(urgencies, device=trainer.args.device)).tolist()
    if max(urgencies) < 2 and not (all if in_lockstep else any)(urgencies):
        return None
    if in_lockstep:
        rows = _with_the_same_modules_everywhere(rows)
    # Only FSDP 1 must be called through its wrapper. DDP's would take a pass without gradients for a real one.
    caller = model if "FullyShardedDataParallel" in type(model).__name__ else trainer.model
    found = rows and _fault_in(rows, setup, audit, caller, in_lockstep=in_lockstep)
    own = (found, f"row {rows.numbers[found.place % len(rows.numbers)]}") if rows and found else None
    faults = {one[0].name: one for one in reversed(gather_object([own]) if together else [own]) if one}
    for fault, example in faults.values():
        audit.give_up(fault, example)
    return bool(faults)


def _with_the_same_modules_everywhere(rows: _Rows | None) -> _Rows:
    """A process without rows borrows some. All do so if any has images, whose encoder is sharded too."""
    of_ranks: list[_Rows] = [one for one in gather_object([rows]) if one]
    most_urgent = max(of_ranks, key=lambda one: _URGENCIES[one.sample.urgency])
    return most_urgent if rows is None or any(one.has_images for one in of_ranks) else rows


def _fault_in(rows: _Rows, setup: Setup, audit: Audit, caller: nn.Module, *, in_lockstep: bool) -> Fault | None:
    planner, model, sparse = setup.planner, audit.model, not setup.plan.not_sparse
    assert isinstance(planner, RowPlanner)
    rules, strategy = planner.rules, rows.sample.strategy
    batch = planner.lay_out(rows.examples, rows.numbers, strategy)
    places = [at % len(rows.numbers) for at in range(MOST_EXAMPLES if in_lockstep else len(rows.numbers))]
    singles = [planner.single_pass(rows.examples[at], rows.numbers[at]) for at in places]
    ours: list[torch.Tensor] = []

    def alone(*, sparse: bool = False, may_be_sparse: bool = sparse) -> Results:
        if not ours:
            with batch.strategy.active(model, rules, batch):
                ours.extend(sampled_outputs(model, rules, batch, sparse=may_be_sparse, caller=caller))
        outputs = []
        for single in singles:
            is_sparse = may_be_sparse and (sparse or not logits_fit(rules, single))
            read = partial(sampled_outputs, model, rules, single, sparse=is_sparse, caller=caller)
            outputs += run_plainly(model, rules, single, read)
        return outputs

    def pairs(outputs: Results) -> list[tuple[torch.Tensor, torch.Tensor]]:
        # Outputs of another length than the inputs, such as frames of speech, keep some padding at their end.
        cut = rules.output == "other"
        return [(ours[at][: len(own)] if cut else ours[at], own) for at, own in zip(places, outputs, strict=True)]

    on_any_process = (lambda flag: any(gather_object([flag]))) if in_lockstep else bool
    return audit.find_fault(rows.sample, alone, pairs, tries_sparse_head=sparse, on_any_process=on_any_process)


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
