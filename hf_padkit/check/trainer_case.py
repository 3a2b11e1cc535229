"""PadkitTrainer's `predict`, `evaluate` and one accumulated step, and what the stock Trainer gets wrong in them."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers import Trainer

from hf_padkit.check.batches import at_its_best
from hf_padkit.check.bench import Bench, Gap
from hf_padkit.check.diagnosis import Finding, diagnose
from hf_padkit.check.loss_case import SingleLosses, loss_of, weighting_of, why_no_loss
from hf_padkit.check.noise import differences, largest_difference, rounding_differently, size_of, tolerance_for
from hf_padkit.check.report import Case, Hazard
from hf_padkit.check.subject import Subject
from hf_padkit.check.trainer_runs import gradient_of_one_step, lending_gradients, take_gradient, trainer_for
from hf_padkit.check.verdicts import case_of, skipped
from hf_padkit.training.trainer import PadkitTrainer

_GRADIENT_UNIT = 5e-5
_USE_PADKIT = "Use PadkitTrainer."
_RECIPES = {
    "predict": "The stock Trainer's predict under group_by_length",
    "eval_loss": "The stock Trainer's eval_loss",
    "gradient": "The stock Trainer's gradient under accumulation",
}


def check_trainer(bench: Bench[Subject], world_size: int) -> tuple[Case, list[Hazard]]:
    subject = bench.subject
    if reason := why_no_loss(subject):
        return replace(skipped("trainer", reason), world_size=world_size), []
    parts, gaps = dict(_parts(bench)), {}
    for part, measure in parts.items():
        with trainer_for(subject, PadkitTrainer, world_size) as trainer:
            gaps[part] = measure(trainer)
            really_had = trainer.args.world_size
    worst = max(gaps, key=lambda part: (not gaps[part].ok, gaps[part].value / (gaps[part].tolerance or 1)))
    remark = f"Differences: {', '.join(f'{part} {gap.value:.2g}' for part, gap in gaps.items())}."
    remark += "" if "gradient" in gaps else " No weight takes a gradient."
    gap = replace(gaps[worst], remark=f"{gaps[worst].remark} {remark}".strip())
    case = case_of(bench, "trainer", gap) if gap.ok else _failed(bench, worst, gap)

    hazards = []
    for part, measure in parts.items():
        changes = {"train_sampling_strategy": "group_by_length"} if part == "predict" else {}
        # Where the collator refuses the model's padding, the stock Trainer stops with that error and misleads nobody.
        with suppress(Exception), trainer_for(subject, Trainer, world_size, **changes) as trainer:
            if gaps[part].ok and not (stock := measure(trainer)).ok and math.isfinite(stock.value):
                cause = "wrong_order" if part == "predict" else "wrong_loss_scale"
                hazards.append(Hazard(f"stock_trainer_{part}", stock.value, cause, _USE_PADKIT, _RECIPES[part]))
    return replace(case, world_size=really_had), hazards


def _parts(bench: Bench[Subject]) -> Iterator[tuple[str, Callable[[Any], Gap]]]:
    subject, baseline = bench.subject, bench.native
    weights, singles = weighting_of(bench), SingleLosses(subject, baseline)

    def evaluated(trainer: Any) -> Gap:
        # Even a summed loss is reported as a mean, over the rows.
        return singles.gap(trainer.evaluate(trainer.train_dataset)["eval_loss"], weights / weights.sum())

    # With the labels, as Trainer passes them: some models then take another route.
    alone = [subject.run(subject.single(member, labelled=True))[0] for member in bench.members]
    yield "predict", lambda trainer: _predicted(bench, alone, trainer)
    yield "eval_loss", evaluated
    if any(weight.requires_grad for weight in subject.model.parameters()):
        expected = _gradient_alone(subject, weights)
        with rounding_differently(subject.model):
            noise = largest_difference(_gradient_alone(subject, weights), expected)
        # The backward pass rounds too, and adds up over all tokens.
        tolerance = tolerance_for(max(noise, max(baseline.unit, _GRADIENT_UNIT) * size_of(expected)), baseline.unit)
        yield "gradient", lambda trainer: Gap(largest_difference(gradient_of_one_step(trainer), expected), tolerance)


def _predicted(bench: Bench[Subject], alone: list[torch.Tensor], trainer: Any) -> Gap:
    outputs = trainer.predict(trainer.train_dataset).predictions
    # Some models put further losses before their logits.
    parts = [torch.as_tensor(part) for part in tree_leaves(outputs) if np.ndim(part) > 1]
    rows = torch.stack(parts[:2], dim=-1) if bench.subject.task == "question_answering" else parts[0]
    if len(rows) != len(bench.members):
        return Gap(math.inf, bench.native.tolerance, remark=f"{len(bench.members)} rows give {len(rows)} predictions.")
    gaps = {member: differences(rows[member, : len(own)].to(own), own) for member, own in enumerate(alone)}
    return Gap(float(torch.cat(list(gaps.values())).max()), bench.native.tolerance, gaps)


def _gradient_alone(subject: Subject, weights: Any) -> list[torch.Tensor]:
    """The gradient of one batch of all the examples, added up from each alone."""
    # As in training. A cache may be written to in place, which a backward pass cannot follow.
    no_cache = {"use_cache": False} if subject.task == "causal_lm" and subject.rules.takes_use_cache else {}
    with lending_gradients(subject.model):
        for member, weight in enumerate(weights.tolist()):
            if weight:
                (loss_of(subject, subject.single(member, labelled=True) | no_cache) * weight).backward()
        return take_gradient(subject.model)


def _failed(bench: Bench[Subject], part: str, gap: Gap) -> Case:
    batch = at_its_best(bench.subject, bench.members, bench.subject.rules.padded_kind())
    if not (forward := bench.measure(batch)).ok:
        return case_of(bench, "trainer", gap, diagnose(bench, batch, forward), batch)
    cause = "non_finite" if math.isnan(gap.value) else "unknown" if part == "predict" else "wrong_loss_scale"
    reason = f"A padded batch gives the right logits, but the Trainer's {part} differs from that of the single runs."
    fix = "Have the model's loss be a mean over its labels, or train with max_batch_tokens=1, one example a pass."
    return case_of(bench, "trainer", gap, Finding(cause, reason, fix))
