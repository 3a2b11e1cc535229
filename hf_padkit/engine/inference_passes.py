"""Runs the passes of `predict` and `score` under audit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import nn

from hf_padkit.engine.audit import Audit, Sample, is_a_plain_call, logits_fit, run_plainly
from hf_padkit.engine.planner import Planner, Workload, ids_of
from hf_padkit.engine.runner import Runner, reuse_of_images
from hf_padkit.engine.strategies.padded import SINGLE_EXAMPLES
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.tolerance import Results
from hf_padkit.rows.field_table import Example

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


def audited_passes(
    model: nn.Module, plan: InferencePlan[Result], examples: Sequence[Example], *, redoes_its_call: bool
) -> Iterator[tuple[list[int], list[Result]]]:
    """Yields the places of each pass's examples, with their results. It ends early where something is given up."""
    choice, work = plan.planner.choice, plan.work
    batches_to_the_bit = choice.needs.bitwise and choice.strategy != SINGLE_EXAMPLES
    images = None if choice.needs.bitwise else reuse_of_images(model, plan.planner.collation, examples)
    runner = Runner(model, choice.rules, infers=True, bitwise=batches_to_the_bit, images=images)
    # Every pass of a sharded model is a collective, and the other processes may have other inputs.
    audit = None if is_sharded(model) else Audit(model, every_call=True, redoes_its_call=redoes_its_call)
    for one, own in runner.run(work.passes(), plan.readout, work.halve):
        if audit and (plan.readout.uses_sparse_head or not is_a_plain_call(one)):
            sample = audit.sample(one, lambda one=one: ids_of(one.examples))  # type: ignore[misc]
            if sample and not _passes_the_audit(audit, sample, plan, one, own):
                return
            audit.count(one)
        yield list(one.numbers), own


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
