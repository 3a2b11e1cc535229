"""New Trainers on the model under check, and examples that are shared out over processes and gathered again."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import validate_quantization_for_training

from hf_padkit.check.batches import Setting
from hf_padkit.check.cases.collator import as_collated, check_collator, collate
from hf_padkit.check.cases.entry_points import predicted
from hf_padkit.check.cases.forward import SingleLosses, padkit_batch, weighting_of, why_no_loss
from hf_padkit.check.comparison import Comparison, Gap, ModelComparison, worst_of
from hf_padkit.check.diagnosis import Finding, blamed, case_of, refused, skipped, watch
from hf_padkit.check.report import Case, Hazard, Results
from hf_padkit.check.results import differences
from hf_padkit.check.subjects import CodeSubject, Collate, at_its_best
from hf_padkit.check.trainers import (
    ExpectedGradient,
    Gradient,
    engine_name,
    fresh_accelerate_state,
    gradient_of,
    gradient_of_training,
    new_trainer,
    trainable_weights,
    training_only,
)
from hf_padkit.collator.unified import UnifiedCollator
from hf_padkit.compat.torch_internals import tree_leaves
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.introspection import core_of, device_of
from hf_padkit.training.trainer import PadkitTrainer

# The backward pass rounds too, and adds up over all tokens.
_GRADIENT_NOISE = 5e-5
_MIXED_PRECISION_TOLERANCE = 0.1
_SMALL_STEP_ROWS, _SMALL_STEP_WEIGHTS, _SMALL_WEIGHT = 5, 8, 1 << 20
_HAZARDS = {
    "predict": ("The stock Trainer's predict under group_by_length", "wrong_order", "Use PadkitTrainer."),
    "eval_loss": ("The stock Trainer's eval_loss with another collator", "wrong_loss_scale", "Use UnifiedCollator."),
    "gradient": ("The stock Trainer's accumulation with another collator", "wrong_loss_scale", "Use UnifiedCollator."),
}


class _Trials:
    """What a Trainer should give on some of the examples, added up from each alone, and its gaps to that."""

    def __init__(self, comparison: ModelComparison, name: str, world_size: int) -> None:
        self.comparison, self.subject, self.world_size = comparison, comparison.subject, world_size
        self.members, self.shares = comparison.members, comparison.once(weighting_of)
        self.weights, self.parts = trainable_weights(self.subject.model), list(_HAZARDS)
        self.engine: str | None = None
        if is_small := name == "stock_trainer":
            self._keep_the_step_small()
        with training_only(self.subject.model, self.weights):
            self.expected = ExpectedGradient(comparison, self._alone, widen=is_small, least_noise=_GRADIENT_NOISE)
        if not self.expected.is_usable:
            self.parts.remove("gradient")

    def _keep_the_step_small(self) -> None:
        """Take the shortest rows, and train only the last small weights, so that the step needs little memory."""
        subject, model, is_a_mean = self.subject, self.subject.model, np.isclose(self.shares.sum(), 1)
        labelled = sorted(np.flatnonzero(self.shares).tolist(), key=lambda member: subject.examples[member].length)
        self.members, self.parts = sorted(labelled[:_SMALL_STEP_ROWS]), ["gradient"]
        self.shares = self.shares / (self.shares[self.members].sum() if is_a_mean else 1)
        names: list[str] = []
        watch(model, partial(subject.alone, labelled[0]), lambda call, _: names.append(call[0]))
        used = [weight for name in reversed(names) for weight in model.get_submodule(name).parameters(recurse=False)]
        trainable = set(self.weights)
        small = [weight for weight in dict.fromkeys(used) if weight in trainable and weight.numel() <= _SMALL_WEIGHT]
        self.weights = small[:_SMALL_STEP_WEIGHTS] or self.weights[-1:]

    def gap(self, part: str, kind: type[Trainer], collator: Collate, **changes: object) -> Gap:
        measure = {"predict": self._predict_gap, "eval_loss": self._eval_loss_gap, "gradient": self._gradient_gap}[part]
        changes |= {"max_steps": 1} if part == "gradient" else {"label_names": list(self.subject.examples[0].labels)}
        rows = self.subject.rows(self.members, labelled=True)
        core = core_of(self.subject.model)
        can_shift = getattr(core.config, "decoder_start_token_id", None) is not None
        if can_shift and hasattr(core, "prepare_decoder_input_ids_from_labels"):  # the collator's work
            rows = [{name: cell for name, cell in row.items() if name != "decoder_input_ids"} for row in rows]
        opened = partial(new_trainer, kind, self.subject.model, collator, rows, self.world_size, **changes)
        with training_only(self.subject.model, self.weights):
            return self.comparison.native.measure(lambda _: measure(opened))

    def _predict_gap(self, opened: Callable[[], AbstractContextManager[Trainer]]) -> Gap:
        subject, baseline = self.subject, self.comparison.native
        with opened() as trainer:
            outputs = trainer.predict(trainer.train_dataset).predictions
        # Some models put further losses before their logits.
        parts = [torch.as_tensor(part) for part in tree_leaves(outputs) if np.ndim(part) > 1]
        rows = torch.stack(parts[:2], dim=-1) if subject.task.labels == "span" else parts[0]
        if len(rows) != len(self.members):
            return baseline.no_result(f"{len(self.members)} rows give {len(rows)} predictions.")
        # With the labels, as Trainer passes them: some models then take another route.
        singles = {member: subject.run(subject.single(member, labelled=True))[0] for member in self.members}
        gaps = {member: differences(rows[member, : len(alone)].to(alone), alone) for member, alone in singles.items()}
        return Gap.among(gaps, baseline.tolerance)

    def _eval_loss_gap(self, opened: Callable[[], AbstractContextManager[Trainer]]) -> Gap:
        with opened() as trainer:
            loss = trainer.evaluate(trainer.train_dataset)["eval_loss"]
        # Even a summed loss is reported as a mean, over the rows.
        return self.comparison.once(SingleLosses, self.comparison.native).gap(loss, self.shares / self.shares.sum())

    def _gradient_gap(self, opened: Callable[[], AbstractContextManager[Trainer]]) -> Gap:
        mixed_precision = "no"

        def step(precision: Setting) -> Gradient:
            nonlocal mixed_precision
            with opened() as trainer:
                self.engine, mixed_precision = engine_name(trainer), trainer.accelerator.mixed_precision
                return gradient_of_training(trainer, precision)

        gap = self.expected.gap(step)
        if mixed_precision == "no":
            return gap
        remark = "The launch uses mixed precision, in which only gross faults of the gradient show."
        return replace(gap, tolerance=max(gap.tolerance, _MIXED_PRECISION_TOLERANCE), remark=remark)

    def _alone(self, precision: Setting) -> Gradient:
        subject = self.subject
        # As in training. A cache may be written to in place, which a backward pass cannot follow.
        no_cache = {"use_cache": False} if subject.task.is_causal and subject.rules.takes_use_cache else {}

        def backward() -> None:
            for member in filter(self.shares.item, self.members):
                (subject.loss(subject.single(member, labelled=True) | no_cache) * self.shares.item(member)).backward()

        return gradient_of(subject.model, backward, precision)


def check_training(comparison: ModelComparison, name: str, world_size: int) -> Results:
    """Return the case `stock_trainer` or `trainer`, and what the stock Trainer gets wrong in it without padkit."""
    subject = comparison.subject
    if reason := comparison.once(why_no_loss):
        return [skipped(name, reason)], []
    try:
        validate_quantization_for_training(subject.model)
        trials = _Trials(comparison, name, world_size)
    except Exception as error:
        return [skipped(name, f"The model cannot be trained on a single example ({describe(error)}).")], []
    if not trials.parts:
        return [skipped(name, "The gradient of the single examples is zero or not finite.")], []
    task = None if subject.task == subject.rules.task else subject.task.name
    plain, kind = (
        partial(UnifiedCollator, subject.tokenizer, task=task),
        PadkitTrainer if name == "trainer" else Trainer,
    )
    gaps = {part: trials.gap(part, kind, plain()) for part in trials.parts}
    case = replace(_judged(comparison, name, gaps), engine=trials.engine)

    hazards = []
    for part in (part for part, gap in gaps.items() if gap.ok):
        changes = {"train_sampling_strategy": "group_by_length"} if part == "predict" else {}
        # Inside a partial, the collator gives the same batches, and the Trainer takes it for another's.
        gap = trials.gap(part, Trainer, partial(plain(model=subject.model)), **changes)
        if not gap.ok and math.isfinite(gap.value):
            recipe, cause, fix = _HAZARDS[part]
            unit = {"predict": "outputs", "eval_loss": "loss"}.get(part, part)
            hazards.append(Hazard(f"stock_trainer_{part}", gap.value, cause, fix, recipe, measured_in=unit))
    return [case], hazards


def _judged(comparison: ModelComparison, name: str, gaps: Mapping[str, Gap]) -> Case:
    worst = max(gaps, key=lambda part: (not gaps[part].ok, gaps[part].value / (gaps[part].tolerance or 1)))
    if (gap := gaps[worst]).raised == "refusal":
        return refused(comparison, name, gap)
    if name == "trainer":
        gap = gap.remarked(f"Differences: {', '.join(f'{part} {gaps[part].value:.2g}' for part in gaps)}.")
        gap = gap if "gradient" in gaps else gap.remarked("No weight takes a gradient.")
    if gap.ok:
        return case_of(comparison, name, gap)
    batch = at_its_best(comparison.subject, comparison.members, comparison.subject.rules.padded_kind())
    why = f"A padded batch gives the right logits, but the Trainer's {worst} differs from that of the single runs."
    fix = "Have the model's loss be a mean over its labels, or use PadkitTrainer with max_batch_tokens=1."
    cause = "unknown" if worst == "predict" or gap.raised else "wrong_loss_scale"
    return blamed(comparison, name, gap, batch, Finding(cause, why, fix), follow=False)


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
