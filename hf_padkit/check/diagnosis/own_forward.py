"""Tells a fault in the user's `forward=` function from a fault of the model that it calls."""

from contextlib import suppress
from dataclasses import replace

import torch

from hf_padkit.check.diagnosis.causes import Finding, beside_its_like, diagnose
from hf_padkit.check.diagnosis.single_runs import Comparison
from hf_padkit.check.inputs.subject import Fields, PlacedBatch, Subject, at_its_best
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Kind

_AGREE = "The model's outputs agree with the single runs, but your forward function"


def fault_of_the_forward(comparison: Comparison[Subject], batch: PlacedBatch) -> Finding | None:
    """It is None where there is no such function, or the model itself is at fault."""
    if comparison.subject.forward is None:
        return None
    try:
        plain = comparison.once(_of_the_model_itself)
    except PadkitError:
        return None
    as_called = replace(batch, inputs=_passed_to_the_model(comparison.subject, batch) or batch.inputs)
    if (gap := plain.measure(as_called)).ok:
        return _misreading(comparison, batch)
    if not plain.measure(batch).ok:
        return None
    finding = diagnose(plain, as_called, gap)
    reason = "The batch is right, but your forward function does not pass it to the model as it is."
    return replace(finding, reason=f"{reason} {finding.reason}")


def _of_the_model_itself(comparison: Comparison[Subject]) -> Comparison[Subject]:
    return Comparison(replace(comparison.subject, forward=None))


def _passed_to_the_model(subject: Subject, batch: PlacedBatch) -> Fields | None:
    calls: list[Fields] = []
    name = subject.rules.input_name

    def record(_: object, arguments: tuple[object, ...], options: dict[str, object]) -> None:
        given = dict(zip((name, "attention_mask"), arguments, strict=False)) | options
        calls.append({key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in given.items()})

    with suppress(Exception), subject.model.register_forward_pre_hook(record, with_kwargs=True), batch.setting():
        subject.run(batch.inputs)
    return calls[0] if calls and getattr(calls[0].get(name), "shape", None) == batch.inputs[name].shape else None


def _misreading(comparison: Comparison[Subject], batch: PlacedBatch) -> Finding:
    subject, baseline = comparison.subject, comparison.finest
    if not baseline.measure(beside_its_like(subject, batch.by_length[-1].member)).ok:
        reason = f"{_AGREE} lets the rows of a batch change each other, even without padding."
        return Finding("examples_leak", reason, "Look for a sum, a mean or an index over the batch's axis.")
    if batch.kind == "flat":
        reason = f"{_AGREE} takes a row that holds several examples for one."
        return Finding("examples_leak", reason, "Split the row at the examples' boundaries, or pad the batch.")
    other: Kind = "left" if batch.kind == "right" else "right"
    if baseline.measure(at_its_best(subject, batch.members, other)).ok:
        column, mode = (
            ("the last column", "last") if batch.kind == "right" else ("a column counted from the first", "first")
        )
        reason = f"{_AGREE} reads {column}, which holds a pad in the shorter rows."
        fix = f'Read each row at its {mode} token with pool(outputs, attention_mask, "{mode}"), or pad on the {other}.'
        return Finding("wrong_padding_side", reason, fix)
    reason = f"{_AGREE} averages the padding into its result, or pools over it in some other way."
    return Finding("padding_leaks", reason, 'Use pool(hidden_states, attention_mask, "mean"), which leaves it out.')
