"""The `accelerate` case: examples that are shared out over several processes, and gathered again."""

import math
from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from hf_padkit.check.cases.collator import as_collated, check_collator, collate
from hf_padkit.check.cases.entry_points import predicted
from hf_padkit.check.cases.forward import padkit_batch
from hf_padkit.check.causes import Finding
from hf_padkit.check.comparison import Comparison, Gap, worst_of
from hf_padkit.check.report import Case
from hf_padkit.check.subjects import CodeSubject
from hf_padkit.check.trainers import fresh_accelerate_state
from hf_padkit.check.verdicts import case_of, skipped
from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import device_of


def check_accelerate(comparison: Comparison[Any], name: str, world_size: int) -> Case:
    """Each example must come back once, in order, with its own result."""
    if world_size == 1:
        return skipped(name, "There is only one process. Ask for more with num_processes.")
    subject = comparison.subject
    # The last round must be short of rows, since that is where they get repeated or lost.
    members = comparison.members + [0] * (len(comparison.members) % world_size == 0)
    with fresh_accelerate_state(world_size):
        accelerator = Accelerator(cpu=device_of(subject.model).type == "cpu")
        gaps = [_through_a_loader(comparison, members, accelerator)]
        if subject.why_not("predict") is None:
            # Every process must make the same calls, so this runs in one precision, whatever the outcome.
            gaps.append(predicted(subject, members, comparison.finest, accelerator))
        # Every process compares with single runs of its own, and all report the worst that any has seen.
        gap = worst_of(gather_object(gaps))
    if gap.ok:
        return case_of(comparison, name, gap)
    if (here := check_collator(comparison, "collator")).status == "fail":
        return replace(here, name=name)
    if gap.raised:
        raise PadkitError(f"A batch that runs on one process does not on another. {gap.remark}")
    cause = "non_finite" if math.isnan(gap.value) else "wrong_order" if math.isinf(gap.value) else "unknown"
    reason = "The gathered results are not those of the single runs."
    fix = "Keep the model and the collator from depending on the process that runs them."
    return case_of(comparison, name, gap, Finding(cause, reason, fix))


def _through_a_loader(comparison: Comparison[Any], members: list[int], accelerator: Accelerator) -> Gap:
    """The usual evaluation loop: a prepared DataLoader, the collator, and `gather_for_metrics`."""
    places: Any = range(len(members))
    gathered = []
    for chosen in accelerator.prepare(DataLoader(places, batch_size=2)):
        gap = _measure(comparison, list(dict.fromkeys(members[place] for place in chosen.tolist())))
        results = [(place, gap) for place in chosen.tolist()]
        gathered += accelerator.gather_for_metrics(results, use_gather_object=True)
    if (order := [place for place, _ in gathered]) != list(places):
        return comparison.native.no_result(f"The rows come back as {order}.")
    return worst_of([gap for _, gap in gathered])


def _measure(comparison: Comparison[Any], members: list[int]) -> Gap:
    subject = comparison.subject
    if isinstance(subject, CodeSubject):
        return comparison.measure(subject.batch(members))
    if subject.collator is None:
        try:
            batches = [padkit_batch(subject, members)]
        except PadkitError:
            batches = [padkit_batch(subject, [member], "right") for member in members]
        return worst_of([comparison.measure(batch.without_labels()) for batch in batches])
    if (batch := collate(subject, members)[0]) is None or not batch.in_order:
        return comparison.native.no_result("The collator does not keep the rows in order.")
    return as_collated(comparison, batch).measure(batch.without_labels())
