"""Runs the passes of `predict` and `score` under audit, and plans them again where the audit finds a fault."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.tolerance import Results
from hf_padkit.passes.audit import Audit, Sample, is_a_plain_call, logits_fit, run_plainly
from hf_padkit.passes.planner import Planner, Workload, ids_of
from hf_padkit.passes.runner import Runner, from_all_processes, own_share, progress_bar
from hf_padkit.planning.budget import Ints
from hf_padkit.strategies.one_at_a_time import SINGLE_EXAMPLES
from hf_padkit.strategies.strategy import Pass

Result = TypeVar("Result")


class AuditedReadout(Protocol[Result]):
    @property
    def uses_sparse_head(self) -> bool: ...

    def __call__(self, one: Pass) -> list[Result]: ...

    def alone(self, single: Pass, *, sparse: bool) -> torch.Tensor:
        """Gives the outputs of one example from the model's plain `forward`."""

    def paired(self, single: Pass, result: Result, alone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives what a result holds, beside what it would hold if it came from those outputs."""


@dataclass(frozen=True)
class InferencePlan(Generic[Result]):
    planner: Planner
    work: Workload
    readout: AuditedReadout[Result]


def results_in_order(
    model: nn.Module, plan: Callable[[], InferencePlan[Result]], accelerator: Accelerator | None
) -> list[Result]:
    """`plan` is called again after a mismatch. No result has been handed out by then, so all are computed again."""
    first = plan()

    def own_results() -> Iterator[tuple[int, Result]]:
        mine, current = own_share(model, first.work.lengths, accelerator), first
        with progress_bar(len(mine), accelerator) as bar:
            while (results := _audited_results(model, current, mine, bar.update)) is None:
                bar.reset()
                current = plan()
        yield from results.items()

    by_number = dict(from_all_processes(own_results(), accelerator))
    return [by_number[number] for number in range(len(first.work.lengths))]


def _audited_results(
    model: nn.Module, plan: InferencePlan[Result], members: Ints, advance: Callable[[int], object]
) -> dict[int, Result] | None:
    """It gives None where something had to be given up."""
    choice, work, results = plan.planner.choice, plan.work, dict[int, Result]()
    batches_to_the_bit = choice.needs.bitwise and choice.strategy != SINGLE_EXAMPLES
    runner = Runner(model, choice.rules, infers=True, bitwise=batches_to_the_bit)
    # Every pass of a sharded model is a collective, and the other processes may have other inputs.
    audit = None if is_sharded(model) else Audit(model, every_call=True, redoes_its_call=True)
    for one, own in runner.run(work.passes(members), plan.readout, work.halve):
        if audit and (plan.readout.uses_sparse_head or not is_a_plain_call(one)):
            sample = audit.sample(one, lambda one=one: ids_of(one.examples))  # type: ignore[misc]
            if sample and not _passes_the_audit(audit, sample, plan, one, own):
                return None
            audit.count(one)
        results.update(zip(one.numbers, own, strict=True))
        advance(len(own))
    return results


def _passes_the_audit(audit: Audit, sample: Sample, plan: InferencePlan[Result], one: Pass, own: list[Result]) -> bool:
    readout, rules = plan.readout, plan.planner.rules
    singles = [plan.planner.single_pass(one.examples[at], one.numbers[at]) for at in sample.places]

    def alone(*, sparse: bool = False) -> Results:
        with_sparse_head = (
            readout.uses_sparse_head and (sparse or not logits_fit(rules, single)) for single in singles
        )
        return [
            run_plainly(audit.model, rules, single, lambda: readout.alone(single, sparse=own_sparse))  # noqa: B023
            for single, own_sparse in zip(singles, with_sparse_head, strict=True)
        ]

    def pairs(outputs: Results) -> Sequence[tuple[torch.Tensor, torch.Tensor]]:
        return [
            readout.paired(*three) for three in zip(singles, (own[at] for at in sample.places), outputs, strict=True)
        ]

    found = audit.find_fault(sample, alone, pairs, tries_sparse_head=readout.uses_sparse_head)
    if found:
        audit.give_up(found, f"input {one.examples[sample.places[found.place]].number}")
    return found is None
