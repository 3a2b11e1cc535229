"""Examples shared between processes and gathered again: each must come back once, in order, with its own result."""

import math
from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from hf_padkit.check.bench import Bench, Gap
from hf_padkit.check.collator_case import as_collated, check_collator, collate
from hf_padkit.check.custom_case import check_custom, custom_batch
from hf_padkit.check.diagnosis import Finding
from hf_padkit.check.layout_cases import padkit_batch
from hf_padkit.check.report import Case
from hf_padkit.check.subject import CustomSubject
from hf_padkit.check.verdicts import case_of
from hf_padkit.errors import PadkitError
from hf_padkit.inference.prediction import predict


def check_accelerate(bench: Bench[Any], accelerator: Accelerator) -> Case:
    subject, world_size = bench.subject, accelerator.num_processes
    # The last round must be short of rows, since that is where they get repeated or lost.
    members = bench.members + [0] * (len(bench.members) % world_size == 0)
    gaps = [_through_a_loader(bench, members, accelerator)]
    if not isinstance(subject, CustomSubject) and subject.forward is None:
        rows = [subject.examples[member].row(labelled=False) for member in members]
        # Every process must make the same calls, so this runs in one precision, whatever the outcome.
        with bench.finest.precision():
            results = predict(subject.model, subject.tokenizer, rows, accelerator=accelerator)
        gaps.append(bench.finest.compare(members, results))
    # Every process compares with single runs of its own, and all report the worst that any has seen.
    gap = _worst(gather_object(gaps))
    if gap.ok:
        return replace(case_of(bench, "accelerate", gap), world_size=world_size)
    here = check_custom(bench) if isinstance(subject, CustomSubject) else check_collator(bench)
    if here.status == "fail":
        return replace(here, name="accelerate", world_size=world_size)
    if gap.raised:
        raise PadkitError(f"A batch that runs on one process does not on another. {gap.remark}")
    cause = "non_finite" if math.isnan(gap.value) else "wrong_order" if math.isinf(gap.value) else "unknown"
    reason = "The gathered results are not those of the single runs."
    fix = "Keep the model and the collator from depending on the process that runs them."
    return replace(case_of(bench, "accelerate", gap, Finding(cause, reason, fix)), world_size=world_size)


def _through_a_loader(bench: Bench[Any], members: list[int], accelerator: Accelerator) -> Gap:
    """The usual evaluation loop: a prepared DataLoader, the collator, and `gather_for_metrics`."""
    places: Any = range(len(members))
    gathered = []
    for chosen in accelerator.prepare(DataLoader(places, batch_size=2)):
        gap = _measure(bench, list(dict.fromkeys(members[place] for place in chosen.tolist())))
        results = [(place, gap) for place in chosen.tolist()]
        gathered += accelerator.gather_for_metrics(results, use_gather_object=True)
    if (order := [place for place, _ in gathered]) != list(places):
        return Gap(math.inf, bench.native.tolerance, remark=f"The rows come back as {order}.")
    return _worst([gap for _, gap in gathered])


def _worst(gaps: list[Gap]) -> Gap:
    return max(gaps, key=lambda gap: (not gap.ok, gap.value))


def _measure(bench: Bench[Any], members: list[int]) -> Gap:
    subject = bench.subject
    if isinstance(subject, CustomSubject):
        return bench.measure(custom_batch(subject, members))
    if subject.collator is None:
        try:
            batches = [padkit_batch(subject, members, subject.rules.padded_kind())]
        except PadkitError:
            batches = [padkit_batch(subject, [member], "right") for member in members]
        return _worst([bench.measure(batch.without_labels()) for batch in batches])
    if (batch := collate(subject, members).batch) is None or not batch.in_order:
        return Gap(math.inf, bench.native.tolerance, remark="The collator does not keep the rows in order.")
    changed = as_collated(subject, batch)
    return (bench if changed is subject else Bench(changed)).measure(batch.without_labels())
