"""The three cases of a user's Trainer: what its examples see, what its loss learns, and how its steps add up."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, cast

import numpy as np
import torch

from hf_padkit.check.batches import LABEL_FIELDS, Fields, PlacedBatch, Setting
from hf_padkit.check.cases.collator import label_remedies, mislabelled
from hf_padkit.check.causes import Finding, diagnose
from hf_padkit.check.comparison import Baseline, Comparison, Gap
from hf_padkit.check.report import Case
from hf_padkit.check.subjects import Collate
from hf_padkit.check.trainer_subject import SeenBatch, TrainerSubject, inputs_of_a_decoder
from hf_padkit.check.trainers import ExpectedGradient, Gradient, Step, UnreadableError, borrowed, gradient_of
from hf_padkit.check.verdicts import case_of, skipped, tried
from hf_padkit.collator.unified import UnifiedCollator
from hf_padkit.compat.trainer_internals import set_train_batch_size
from hf_padkit.errors import PadkitError, describe
from hf_padkit.layout.record import Batch, as_tensors
from hf_padkit.rows.fields import IGNORED
from hf_padkit.training.trainer import first_step_of
from hf_padkit.unpadding.installing import unpad

_ABOUT_THE_LOSS = ("labels_on_padding", "eos_label_masked", "examples_leak")
_RANDOM_COLLATOR = "Its collator draws random numbers, so no two batches hold the same examples."
_MISWEIGHTED = Finding(
    "wrong_loss_scale",
    "A step that is accumulated over two batches has another gradient than one batch of the same rows. That happens "
    "where each batch takes its own mean, where a sum is divided twice, and where rows affect each other's loss.",
    "Sum the loss over the labels and divide it by num_items_in_batch, as a compute_loss_func may. A Trainer with "
    "UnifiedCollator weights a mean over labels or examples by itself.",
)
_NOT_DIVIDED = Finding(
    "wrong_loss_scale",
    "A step that is accumulated over two batches has about twice the gradient of one batch of the same rows. The "
    "Trainer leaves it to the loss to divide by num_items_in_batch, and the loss ignores that.",
    "Use UnifiedCollator, or divide the summed loss by num_items_in_batch. Where every row has one label, it is "
    "enough to set trainer.model_accepts_loss_kwargs = False.",
)

TrainerComparison = Comparison[TrainerSubject]


def check_examples(comparison: TrainerComparison, name: str) -> Case:
    if comparison.subject.passes:
        gap = comparison.measure(partial(_run_passes, comparison.subject))
        reason = "An example gets another result in PadkitTrainer's pass."
        finding = Finding("unknown", reason, "Pass padding_free=False and share_prefixes=False.")
        return case_of(comparison, name, gap, None if gap.ok else finding)
    gap, batch = comparison.once(_worst_batch)
    if gap.ok:
        return case_of(comparison, name, gap, None, batch)
    finding = diagnose(comparison, batch, gap)
    # Offered only where a rerun shows that it helps.
    with suppress(PadkitError), unpad(comparison.subject.model):
        if (rerun := comparison.finest.measure(replace(batch))).ok:
            other = (
                "Or call hf_padkit.unpad(trainer.model) before training, which gives each example what it gets alone."
            )
            fix = f"Either {finding.fix[0].lower()}{finding.fix[1:]} {other}"
            finding = replace(finding, fix=fix, diff_after_fix=rerun.value)
    return case_of(comparison, name, gap, finding, batch)


def _worst_batch(comparison: TrainerComparison) -> tuple[Gap, PlacedBatch]:
    measured = [(tried(comparison, seen.placed), seen.placed) for seen in comparison.subject.seen]
    return max(measured, key=lambda pair: pair[0].severity)


def _run_passes(subject: TrainerSubject, baseline: Baseline) -> Gap:
    pieces: list[torch.Tensor] = []
    for planned in subject.passes:
        inputs = {name: value for name, value in as_tensors(planned.inputs).items() if name not in LABEL_FIELDS}
        inputs |= inputs_of_a_decoder(subject.model, inputs, as_tensors(planned.inputs).get("labels"))
        with baseline.precision(), planned.strategy.active(subject.model, subject.rules, planned):
            output, layout = subject.run(inputs), planned.targets or planned.layout
        pieces += layout.split(output) if layout and subject.rules.output != "example" else list(output)
    return baseline.compare(range(len(pieces)), pieces)


def check_labels(comparison: TrainerComparison, name: str) -> Case:
    subject, task, looked = comparison.subject, comparison.subject.task, False
    for seen in subject.seen:
        labels = _learnt_tokens(seen) if task.is_causal and seen.learnt is not None else seen.labels
        given = all(subject.examples[member].own_labels for member in seen.placed.members) and not task.is_causal
        if labels is None or not (task.labels_each_token or (given and task.feeds_a_decoder)):
            continue
        batch, looked = seen.placed.changed(labels=labels), True
        for finding, mended in label_remedies(subject, batch, given):
            if finding.cause in _ABOUT_THE_LOSS and (wrong := mended != labels).any():
                in_the_batch = seen.labels if seen.labels is not None and seen.labels.shape == labels.shape else labels
                is_right = torch.equal(in_the_batch[wrong] == IGNORED, mended[wrong] == IGNORED)
                if in_the_batch is seen.labels and is_right:
                    fix = "The batch's labels are right, so have the loss use them, with ignore_index=-100."
                    finding = replace(finding, fix=fix)
                return mislabelled(comparison, batch, finding, mended, name)
    return Case(name, "pass") if looked else skipped(name, "The batches have no labels for their tokens.")


def _learnt_tokens(seen: SeenBatch) -> torch.Tensor:
    """Return the labels under which the model's own loss would learn from the same positions as the Trainer's does."""
    assert seen.learnt is not None
    ids, labels, learnt = seen.placed.inputs["input_ids"], seen.labels, seen.learnt.clone()
    if labels is not None and labels.shape == ids.shape and ((labels != ids) & (labels != IGNORED)).any():
        # The labels are shifted already, so an example's last token may have one of its own.
        for span in seen.placed.spans:
            learnt[span.row, span.start + span.length - 1] = False
    predicted = torch.nn.functional.pad(learnt[:, :-1], (1, 0))
    return ids.masked_fill(~predicted, IGNORED)  # type: ignore[no-any-return]


def check_accumulation(comparison: TrainerComparison, name: str) -> Case:
    """Compare a step that is accumulated over two batches with one batch of the same rows."""
    if comparison.subject.trainer.args.gradient_accumulation_steps == 1:
        return skipped(name, "The Trainer does not accumulate gradients.")
    try:
        whole, accumulated = _own_steps(comparison.subject) if comparison.subject.passes else _stock_steps(comparison)
        if not (expected := ExpectedGradient(comparison, whole)).is_usable:
            return skipped(name, "The gradient of one batch is zero or not finite.")
        gradient = cache(accumulated)
        gap = expected.gap(gradient)
        halved = expected.gap(lambda precision: {name: part / 2 for name, part in gradient(precision).items()})
    except Exception as error:
        return skipped(
            name, str(error) if isinstance(error, UnreadableError) else f"A step fails with {describe(error)}."
        )
    finding = _NOT_DIVIDED if halved.value < gap.value / 2 else _MISWEIGHTED
    return replace(case_of(comparison, name, gap, None if gap.ok else finding), first_module=None)


def _stock_steps(comparison: TrainerComparison) -> tuple[Step, Step]:
    """The halves have as many rows each, and counts of labels that are as unequal as these rows allow."""
    trainer, loaded = comparison.subject.trainer, comparison.subject.loaded
    batch, rows, collate = loaded[0]
    if rows and collate and len(rows) < 2:
        rows = sorted((row for other in loaded for row in other.rows or ()), key=_label_count)
        rows = [rows[0], rows[-1]][: len(rows)]
        batch = dict(collate(deepcopy(rows)))
    tensors = [value for value in batch.values() if torch.is_tensor(value)]
    count = len(rows or tensors[0])
    if count > 1 and len(tensors) == len(batch) and all(tensor.shape[:1] == (count,) for tensor in tensors):
        order = sorted(range(count), key=lambda at: _label_count({name: value[at] for name, value in batch.items()}))
        whole, *halves = ({name: value[part] for name, value in batch.items()} for part in _parts(order))
    elif count < 2 or not (rows and collate):
        raise UnreadableError("Its batches cannot be divided or joined.")
    elif not comparison.once(_worst_batch)[0].ok:
        raise UnreadableError("While examples see each other, any regrouping of them changes the gradient.")
    elif _collates_at_random(collate, rows):
        raise UnreadableError(_RANDOM_COLLATOR)
    else:
        whole, *halves = (dict(collate(deepcopy(part))) for part in _parts(sorted(rows, key=_label_count)))

    def step(batches: list[Batch], precision: Setting) -> Gradient:
        with borrowed(trainer, gradient_accumulation_steps=len(batches)):
            trainer.current_gradient_accumulation_steps = len(batches)
            samples, items = trainer.get_batch_samples(iter(deepcopy(batches)), len(batches), trainer.args.device)
            model = trainer.model
            return gradient_of(
                model, lambda: [trainer.training_step(model, batch, items) for batch in samples], precision
            )

    return partial(step, [whole]), partial(step, halves)


def _own_steps(subject: TrainerSubject) -> tuple[Step, Step]:
    """Return the steps of a PadkitTrainer that plans its own passes."""
    trainer = subject.trainer
    with borrowed(trainer):
        rows = list(islice(trainer.train_dataset, subject.max_examples))
        if len(rows) < 2:
            raise UnreadableError("It has only one row.")
        # PadkitTrainer seeds the masks of its own collator by the row.
        if not isinstance(trainer.data_collator, UnifiedCollator) and _collates_at_random(trainer.data_collator, rows):
            raise UnreadableError(_RANDOM_COLLATOR)
    rows = _parts(sorted(rows, key=_label_count))[0]

    def step(parts: int, precision: Setting) -> Gradient:
        with borrowed(trainer, gradient_accumulation_steps=parts):
            trainer.train_dataset, trainer.batch_sampler = rows, None
            trainer.current_gradient_accumulation_steps = parts
            set_train_batch_size(trainer, len(rows) // parts)
            first_step = first_step_of(trainer)
            assert first_step is not None
            return gradient_of(trainer.model, first_step.run, precision)

    return partial(step, 1), partial(step, 2)


def _parts(rows: list[Any]) -> list[list[Any]]:
    half = len(rows) // 2
    return [rows[:half] + rows[-half:], rows[:half], rows[-half:]]


def _label_count(row: Any) -> int:
    if not hasattr(row, "get"):
        return len(row)
    labels = row.get("labels")
    if labels is not None and np.ndim(labels := labels.cpu() if torch.is_tensor(labels) else labels):
        return int((np.asarray(labels) != IGNORED).sum())
    return len(row["input_ids"]) if "input_ids" in row else len(str(row))


def _collates_at_random(collate: Collate, rows: list[Any]) -> bool:
    try:
        first, second = (cast(Fields, collate(deepcopy(rows))) for _ in range(2))
    except Exception:  # the loader would have removed some columns first
        return False
    return any(torch.is_tensor(value) and not torch.equal(value, second[name]) for name, value in first.items())
