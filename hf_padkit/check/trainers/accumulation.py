"""Whether a step that a Trainer accumulates over several batches has the gradient of one batch of the same rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from hf_padkit.check.cases.trainer_runs import lending_gradients, take_gradient
from hf_padkit.check.diagnosis.causes import Finding
from hf_padkit.check.diagnosis.single_runs import FLOAT32_UNIT, rounding_differently, tolerance_for
from hf_padkit.check.diagnosis.verdicts import skipped
from hf_padkit.check.inputs.subject import Setting
from hf_padkit.check.report import Case
from hf_padkit.check.trainers.batches import Loaded
from hf_padkit.check.trainers.copying import copy_of
from hf_padkit.collator.unified import UnifiedCollator
from hf_padkit.compat.trainer_internals import set_train_batch_size
from hf_padkit.errors import describe
from hf_padkit.layout.record import Batch
from hf_padkit.models.precision import in_float32, rounding_of
from hf_padkit.rows.fields import IGNORED
from hf_padkit.training.trainer import first_step_of

NAME = "accumulation"
_MISWEIGHTED = Finding(
    "wrong_loss_scale",
    "A step that is accumulated over two batches has another gradient than one batch of the same rows. That happens "
    "where each batch takes its own mean, where a sum is divided twice, and where rows affect each other's loss.",
    "Sum the loss over the labels and divide it by num_items_in_batch, as a compute_loss_func may. PadkitTrainer "
    "weights a mean over labels or examples by itself.",
)
_NOT_DIVIDED = Finding(
    "wrong_loss_scale",
    "A step that is accumulated over two batches has about twice the gradient of one batch of the same rows. The "
    "Trainer leaves it to the loss to divide by num_items_in_batch, and the loss ignores that.",
    "Use PadkitTrainer, or divide the summed loss by num_items_in_batch. Where every row has one label, it is enough "
    "to set trainer.model_accepts_loss_kwargs = False.",
)

Gradient = dict[str, torch.Tensor]
Step = Callable[[Setting], Gradient]
"""It computes a step's gradient under a setting."""


def check_accumulation(trainer: Trainer, loaded: Sequence[Loaded], own_rows: list[Any] | None, *, leaks: bool) -> Case:
    """`own_rows` are given for a PadkitTrainer that makes its own passes."""
    if trainer.args.gradient_accumulation_steps == 1:
        return skipped(NAME, "The Trainer does not accumulate gradients.")
    try:
        steps = _own_steps(trainer, own_rows) if own_rows else _stock_steps(trainer, loaded, leaks=leaks)
        if isinstance(steps, str):
            return skipped(NAME, steps)
        unit = rounding_of(trainer.model, None)
        with suppress(Exception) if unit > FLOAT32_UNIT else nullcontext():  # some kernels have no float32
            return _compared(trainer, *steps, partial(in_float32, trainer.model), unit)
        return _compared(trainer, *steps, nullcontext, unit)
    except Exception as error:
        return skipped(NAME, f"A step fails with {describe(error)}.")


def _compared(trainer: Trainer, whole: Step, accumulated: Step, precision: Setting, unit: float) -> Case:
    @contextmanager
    def jittered() -> Iterator[None]:
        with precision(), rounding_differently(trainer.model):
            yield

    expected, ours = whole(precision), accumulated(precision)
    moved = _relative_gap(whole(jittered), expected)
    if not any(part.any() for part in expected.values()) or not np.isfinite(moved):
        return skipped(NAME, "The gradient of one batch is zero or not finite.")
    gap, tolerance = _relative_gap(ours, expected), tolerance_for(max(unit, moved), unit)
    case = Case(NAME, "pass", gap, tolerance)
    if gap <= tolerance:
        return case
    is_doubled = _relative_gap({name: part / 2 for name, part in ours.items()}, expected) < gap / 2
    return replace(case, status="fail", **asdict(_NOT_DIVIDED if is_doubled else _MISWEIGHTED))


def _relative_gap(ours: Gradient, theirs: Gradient) -> float:
    gaps = [(ours.get(name, 0) - theirs.get(name, 0)).norm() for name in ours | theirs]  # type: ignore[union-attr]
    return float(torch.tensor(gaps).norm() / torch.tensor([part.norm() for part in theirs.values()]).norm())


def _stock_steps(trainer: Trainer, loaded: Sequence[Loaded], *, leaks: bool) -> tuple[Step, Step] | str:
    """The halves have as many rows each, and counts of labels that are as unequal as these rows allow."""
    first = loaded[0]
    if first.rows and first.collate and len(first.rows) < 2:
        rows = sorted((row for one in loaded for row in one.rows or ()), key=_label_count)
        rows = [rows[0], rows[-1]][: len(rows)]
        first = Loaded(dict(first.collate(deepcopy(rows))), rows, first.collate)
    tensors = [value for value in first.batch.values() if torch.is_tensor(value)]
    count = len(first.rows or tensors[0])
    if count > 1 and len(tensors) == len(first.batch) and all(one.shape[:1] == (count,) for one in tensors):
        order = sorted(
            range(count), key=lambda at: _label_count({name: value[at] for name, value in first.batch.items()})
        )
        whole, *halves = ({name: value[part] for name, value in first.batch.items()} for part in _parts(order))
    elif count < 2 or not (first.rows and first.collate):
        return "Its batches cannot be divided or joined."
    elif leaks:
        return "While examples see each other, any regrouping of them changes the gradient."
    elif _collates_at_random(first.collate, first.rows):
        return "Its collator draws random numbers, so no two batches hold the same examples."
    else:
        whole, *halves = (dict(first.collate(deepcopy(part))) for part in _parts(sorted(first.rows, key=_label_count)))
    return partial(_stock_gradient, trainer, [whole]), partial(_stock_gradient, trainer, halves)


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


def _collates_at_random(collate: Callable[[list[Any]], Any], rows: list[Any]) -> bool:
    first, second = (collate(deepcopy(rows)) for _ in range(2))
    return any(torch.is_tensor(value) and not torch.equal(value, second[name]) for name, value in first.items())


def _stock_gradient(trainer: Trainer, batches: list[Batch], setting: Setting) -> Gradient:
    with copy_of(trainer, gradient_accumulation_steps=len(batches)) as twin, lending_gradients(twin.model):
        twin.current_gradient_accumulation_steps = len(batches)
        samples, count = twin.get_batch_samples(iter(deepcopy(batches)), len(batches), twin.args.device)
        with setting():
            for batch in samples:
                twin.training_step(twin.model, batch, count)
        return take_gradient(twin.model)


def _own_steps(trainer: Trainer, rows: list[Any]) -> tuple[Step, Step] | str:
    if len(rows) < 2:
        return "It has only one row."
    with copy_of(trainer) as twin, suppress(Exception):
        # PadkitTrainer seeds the masks of its own collator by the row.
        if not isinstance(twin.data_collator, UnifiedCollator) and _collates_at_random(twin.data_collator, rows):
            return "Its collator draws random numbers, so no two batches hold the same examples."
    rows = _parts(sorted(rows, key=_label_count))[0]
    return partial(_own_gradient, trainer, rows, 1), partial(_own_gradient, trainer, rows, 2)


def _own_gradient(trainer: Trainer, rows: list[Any], parts: int, setting: Setting) -> Gradient:
    with copy_of(trainer, gradient_accumulation_steps=parts) as twin:
        twin.train_dataset, twin.batch_sampler, twin.current_gradient_accumulation_steps = rows, None, parts
        set_train_batch_size(twin, len(rows) // parts)
        step = first_step_of(twin)
        assert step is not None
        with lending_gradients(twin.model):
            with setting():
                step.run()
            return take_gradient(twin.model)
