"""Runs cases in this process, and leaves the model as it was found."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hf_padkit.check.bench import Bench
from hf_padkit.check.collator_case import check_collator
from hf_padkit.check.custom_case import check_custom
from hf_padkit.check.generate_case import check_generate
from hf_padkit.check.layout_cases import KINDS, check_layout
from hf_padkit.check.loss_case import check_loss
from hf_padkit.check.report import Case, Hazard
from hf_padkit.check.subject import CustomSubject
from hf_padkit.check.verdicts import case_of, fault_without_a_batch, skipped
from hf_padkit.models.anatomy import device_of
from hf_padkit.models.probe.laboratory import quietly
from hf_padkit.models.restoring import evaluating, keeping_rng, keeping_state, seed_rng

Progress = Callable[[str], None]
Results = tuple[list[Case], list[Hazard]]

SHARED_CASES = ("trainer", "accelerate")
"""The cases that several processes run together."""


@contextmanager
def without_a_trace(model: nn.Module) -> Iterator[None]:
    """The check makes many wrong batches on purpose, so what is said about them is of no use to the user."""
    silence = warnings.catch_warnings(action="ignore")
    with quietly(), silence, torch.inference_mode(False), keeping_rng(model), keeping_state(model), evaluating(model):
        seed_rng(model, 0)
        yield


def run_cases(bench: Bench[Any], names: Sequence[str], progress: Progress, *, together: bool = False) -> Results:
    """With `together`, every process of a launched group must make the same call."""
    cases, hazards = [], []
    broken = fault_without_a_batch(bench)
    for name in names:
        progress(name)
        if reason := _why_not(bench, name, together):
            cases.append(skipped(name, reason))
        elif broken is not None:
            cases.append(case_of(bench, name, *broken))
        elif name in SHARED_CASES:
            case, found = _run_shared(bench, name, together)
            cases.append(case)
            hazards += found
        elif name in KINDS:
            cases.append(check_layout(bench, name))
        elif isinstance(bench.subject, CustomSubject):
            cases.append(check_custom(bench))
        else:
            cases.append({"generate": check_generate, "loss": check_loss, "collator": check_collator}[name](bench))
    return cases, hazards


def _why_not(bench: Bench[Any], name: str, together: bool) -> str | None:
    if name == "accelerate" and not together:
        return "There is only one process. Ask for more with num_processes."
    if isinstance(bench.subject, CustomSubject) and name not in ("collator", "accelerate"):
        return "Only the collator knows how to batch for this module."
    if bench.subject.forward is not None and name in ("generate", "loss", "trainer"):
        return "With forward=, only its output is checked."
    return None


def _run_shared(bench: Bench[Any], name: str, together: bool) -> tuple[Case, list[Hazard]]:
    # Importing Trainer takes seconds, which the default check should not pay.
    from accelerate import Accelerator

    from hf_padkit.check.accelerate_case import check_accelerate
    from hf_padkit.check.trainer_case import check_trainer
    from hf_padkit.check.trainer_runs import keeping_accelerate_state

    if not together:
        return check_trainer(bench, 1)
    with keeping_accelerate_state():
        accelerator = Accelerator(cpu=device_of(bench.subject.model).type == "cpu")
        if name == "trainer":
            return check_trainer(bench, accelerator.num_processes)
        return check_accelerate(bench, accelerator), []
