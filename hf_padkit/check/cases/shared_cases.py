"""The cases that several processes can run together: PadkitTrainer, and examples shared out and gathered again.

A real Trainer runs on the user's model, without training it and without a trace in the process.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import Trainer

from hf_padkit.check.cases.collator_case import as_collated, check_collator, collate
from hf_padkit.check.cases.custom_case import custom_batch
from hf_padkit.check.cases.forward_cases import (
    SingleLosses,
    padkit_batch,
    predicted,
    weighting_of,
    why_no_loss,
)
from hf_padkit.check.cases.trainer_runs import (
    engine_name,
    keeping_accelerate_state,
    lending_gradients,
    step_gradient,
    take_gradient,
    trainer_for,
    with_a_weight_to_train,
)
from hf_padkit.check.diagnosis.causes import Finding
from hf_padkit.check.diagnosis.single_runs import (
    Comparison,
    Gap,
    differences,
    largest_difference,
    rounding_differently,
    size_of,
    tolerance_for,
)
from hf_padkit.check.diagnosis.verdicts import blamed, case_of, skipped
from hf_padkit.check.inputs.subject import Array, CustomSubject, Subject, at_its_best
from hf_padkit.check.report import Case, Hazard
from hf_padkit.compat.torch_internals import tree_leaves
from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import device_of
from hf_padkit.training.trainer import PadkitTrainer

_GRADIENT_UNIT, _MIXED_PRECISION_SHARE = 5e-5, 0.1
_USE_PADKIT = "Use PadkitTrainer."
_RECIPES = {
    "predict": "The stock Trainer's predict under group_by_length",
    "eval_loss": "The stock Trainer's eval_loss",
    "gradient": "The stock Trainer's gradient under accumulation",
}


def check_shared(comparison: Comparison[Any], name: str, together: bool) -> tuple[Case, list[Hazard]]:
    world_size = 1
    if together:
        with keeping_accelerate_state():
            accelerator = Accelerator(cpu=device_of(comparison.subject.model).type == "cpu")
            world_size = accelerator.num_processes
            if name == "accelerate":
                return replace(_check_accelerate(comparison, accelerator), world_size=world_size), []
    with with_a_weight_to_train(comparison.subject.model):
        return _check_trainer(comparison, world_size)


def _check_trainer(comparison: Comparison[Subject], world_size: int) -> tuple[Case, list[Hazard]]:
    """PadkitTrainer's `predict`, `evaluate` and one accumulated step, and what the stock Trainer gets wrong in them."""
    subject = comparison.subject
    if reason := comparison.once(why_no_loss):
        return replace(skipped("trainer", reason), world_size=world_size), []
    parts, gaps = dict(_parts(comparison)), {}
    for part, measure in parts.items():
        with trainer_for(subject, PadkitTrainer, world_size, trains=part == "gradient") as trainer:
            gaps[part] = measure(trainer)
            really_had, engine = trainer.args.world_size, engine_name(trainer)
    worst = max(gaps, key=lambda part: (not gaps[part].ok, gaps[part].value / (gaps[part].tolerance or 1)))
    remark = f"Differences: {', '.join(f'{part} {gap.value:.2g}' for part, gap in gaps.items())}."
    remark += "" if "gradient" in gaps else " No weight takes a gradient."
    gap = replace(gaps[worst], remark=f"{gaps[worst].remark} {remark}".strip())
    if gap.ok:
        case = case_of(comparison, "trainer", gap)
    else:
        batch = at_its_best(subject, comparison.members, subject.rules.padded_kind())
        why = f"A padded batch gives the right logits, but the Trainer's {worst} differs from that of the single runs."
        fix = "Have the model's loss be a mean over its labels, or train with max_batch_tokens=1, one example a pass."
        finding = Finding("unknown" if worst == "predict" else "wrong_loss_scale", why, fix)
        case = blamed(comparison, "trainer", gap, batch, finding, follow=False)

    hazards = []
    for part, measure in parts.items():
        changes = {"train_sampling_strategy": "group_by_length"} if part == "predict" else {}
        # Where the collator refuses the model's padding, the stock Trainer stops with that error and misleads nobody.
        stock_trainer = trainer_for(subject, Trainer, world_size, trains=part == "gradient", **changes)
        with suppress(Exception), stock_trainer as trainer:
            if gaps[part].ok and not (stock := measure(trainer)).ok and math.isfinite(stock.value):
                cause = "wrong_order" if part == "predict" else "wrong_loss_scale"
                hazards.append(Hazard(f"stock_trainer_{part}", stock.value, cause, _USE_PADKIT, _RECIPES[part]))
    return replace(case, world_size=really_had, engine=engine), hazards


def _parts(comparison: Comparison[Subject]) -> Iterator[tuple[str, Callable[[Trainer], Gap]]]:
    subject, baseline = comparison.subject, comparison.native
    weights, singles = weighting_of(comparison), comparison.once(SingleLosses, baseline)

    def evaluated(trainer: Trainer) -> Gap:
        # Even a summed loss is reported as a mean, over the rows.
        return singles.gap(trainer.evaluate(trainer.train_dataset)["eval_loss"], weights / weights.sum())

    # With the labels, as Trainer passes them: some models then take another route.
    alone = [subject.run(subject.single(member, labelled=True))[0] for member in comparison.members]
    yield "predict", lambda trainer: _predicted(comparison, alone, trainer)
    yield "eval_loss", evaluated
    if any(weight.requires_grad for weight in subject.model.parameters()):
        expected = _gradient_alone(subject, weights)
        with rounding_differently(subject.model):
            noise = _gradient_gap(_gradient_alone(subject, weights), expected)
        size = size_of(list(expected.values()))
        # The backward pass rounds too, and adds up over all tokens.
        tolerance = tolerance_for(max(noise, max(baseline.unit, _GRADIENT_UNIT) * size), baseline.unit)

        def stepped(trainer: Trainer) -> Gap:
            gap = Gap(_gradient_gap(step_gradient(trainer), expected), tolerance)
            if trainer.accelerator.mixed_precision == "no":
                return gap
            remark = "The launch uses mixed precision, in which only gross faults of the gradient show."
            return replace(gap, tolerance=max(tolerance, _MIXED_PRECISION_SHARE * size), remark=remark)

        yield "gradient", stepped


def _gradient_gap(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> float:
    """A weight without a gradient has one of zero."""
    zeros = {name: torch.zeros_like(part) for name, part in (ours | theirs).items()}
    return largest_difference(list((zeros | ours).values()), list((zeros | theirs).values()))


def _predicted(comparison: Comparison[Subject], alone: list[torch.Tensor], trainer: Trainer) -> Gap:
    outputs = trainer.predict(trainer.train_dataset).predictions
    # Some models put further losses before their logits.
    parts = [torch.as_tensor(part) for part in tree_leaves(outputs) if np.ndim(part) > 1]
    rows = torch.stack(parts[:2], dim=-1) if comparison.subject.task.labels == "span" else parts[0]
    if len(rows) != len(comparison.members):
        return comparison.native.no_result(f"{len(comparison.members)} rows give {len(rows)} predictions.")
    gaps = {member: differences(rows[member, : len(own)].to(own), own) for member, own in enumerate(alone)}
    return Gap.among(gaps, comparison.native.tolerance)


def _gradient_alone(subject: Subject, weights: Array) -> dict[str, torch.Tensor]:
    """The gradient of one batch of all the examples, added up from each alone."""
    # As in training. A cache may be written to in place, which a backward pass cannot follow.
    no_cache = {"use_cache": False} if subject.task.is_causal and subject.rules.takes_use_cache else {}
    with lending_gradients(subject.model):
        for member, weight in enumerate(weights.tolist()):
            if weight:
                (subject.loss(subject.single(member, labelled=True) | no_cache) * weight).backward()
        return take_gradient(subject.model)


def _check_accelerate(comparison: Comparison[Any], accelerator: Accelerator) -> Case:
    """Each example must come back once, in order, with its own result."""
    subject = comparison.subject
    # The last round must be short of rows, since that is where they get repeated or lost.
    members = comparison.members + [0] * (len(comparison.members) % accelerator.num_processes == 0)
    gaps = [_through_a_loader(comparison, members, accelerator)]
    if not isinstance(subject, CustomSubject) and subject.forward is None:
        # Every process must make the same calls, so this runs in one precision, whatever the outcome.
        gaps.append(predicted(subject, members, comparison.finest, accelerator))
    # Every process compares with single runs of its own, and all report the worst that any has seen.
    if (gap := _worst(gather_object(gaps))).ok:
        return case_of(comparison, "accelerate", gap)
    if (here := check_collator(comparison)).status == "fail":
        return replace(here, name="accelerate")
    if gap.raised:
        raise PadkitError(f"A batch that runs on one process does not on another. {gap.remark}")
    cause = "non_finite" if math.isnan(gap.value) else "wrong_order" if math.isinf(gap.value) else "unknown"
    reason = "The gathered results are not those of the single runs."
    fix = "Keep the model and the collator from depending on the process that runs them."
    return case_of(comparison, "accelerate", gap, Finding(cause, reason, fix))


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
    return _worst([gap for _, gap in gathered])


def _worst(gaps: list[Gap]) -> Gap:
    return max(gaps, key=lambda gap: (not gap.ok, gap.value))


def _measure(comparison: Comparison[Any], members: list[int]) -> Gap:
    subject = comparison.subject
    if isinstance(subject, CustomSubject):
        return comparison.measure(custom_batch(subject, members))
    if subject.collator is None:
        try:
            batches = [padkit_batch(subject, members)]
        except PadkitError:
            batches = [padkit_batch(subject, [member], "right") for member in members]
        return _worst([comparison.measure(batch.without_labels()) for batch in batches])
    if (batch := collate(subject, members)[0]) is None or not batch.in_order:
        return comparison.native.no_result("The collator does not keep the rows in order.")
    return as_collated(comparison, batch).measure(batch.without_labels())
