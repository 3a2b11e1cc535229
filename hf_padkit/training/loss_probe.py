"""Measures, on a few of the user's own rows, whether a batch's loss is the weighted mean of their single losses."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from torch import nn

from hf_padkit.collate.collation import Collation
from hf_padkit.layout.record import Kind, as_tensors
from hf_padkit.models.anatomy import device_of
from hf_padkit.models.probe.laboratory import CannotRunError, examine
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.passes.choosing import own_pass
from hf_padkit.rows.field_table import SPAN_FIELDS
from hf_padkit.rows.fields import IGNORED
from hf_padkit.training.weighting import Reduction, items_per_row, loss_on_real_tokens

Fit = tuple[Kind, Reduction]

_LENGTHS = (6, 11, 20)


def measure_loss(
    model: nn.Module,
    rules: ModelRules,
    collation: Collation,
    examples: Sequence[dict[str, Any]],
    kinds: Sequence[Kind],
    usual: Reduction,
) -> Fit | None:
    """The reduction that is exact under padding (the last of `kinds`), and the first kind that keeps it so.

    None where no reduction fits. Where the rows cannot tell, or the model computes no loss of its own, the first
    kind and `usual` stand.
    """
    if rules.input_name != "input_ids" or not rules.verdict(kinds[-1]).safe:
        return kinds[0], usual
    labelled = [one for one in examples if (np.asarray(one.get("labels", 0)) != IGNORED).any()]
    labelled.sort(key=lambda one: np.shape(one["input_ids"])[-1])
    chosen = [_shortened(one, length, rules) for one, length in zip(labelled[-3:], _LENGTHS, strict=False)]
    if len(chosen) < 2 or np.any(rules.classes(kinds[-1], collation.lengths(chosen))):
        return kinds[0], usual

    def experiment(subject: nn.Module, rounding: float) -> Fit | None:
        def loss_of(members: list[dict[str, Any]], kind: Kind) -> float:
            batch = as_tensors(collation.assemble(members, kind)[0], device_of(subject))
            with own_pass(subject, rules, kind), loss_on_real_tokens(subject, rules, batch):
                outputs = subject(**batch)
            return float(outputs["loss"] if isinstance(outputs, dict) else outputs[0])

        try:
            alone = np.array([loss_of([one], kinds[-1]) for one in chosen])
            together = loss_of(chosen, kinds[-1])
        except Exception as error:
            raise CannotRunError(str(error)) from error
        if not np.isfinite(alone).all():
            return kinds[0], usual
        tolerance = rounding * (500 if rounding < 1e-6 else 4) * max(1, abs(together))
        singles = [collation.assemble([one], "right")[0] for one in chosen]
        for reduction in dict.fromkeys([usual, *get_args(Reduction)]):
            items = [int(items_per_row(single, reduction).sum()) for single in singles]
            expected = alone.sum() if reduction == "sum" else alone @ items / max(1, sum(items))
            if abs(together - expected) <= tolerance:
                # A flat row is one row, so only a loss that counts labels can mean the same there.
                may_be_flat = len(kinds) > 1 and "labels" in reduction
                flat = may_be_flat and abs(loss_of(chosen, kinds[0]) - expected) <= tolerance
                return kinds[0 if flat else -1], reduction
        return None

    try:
        return examine(model, experiment)
    except CannotRunError:
        return kinds[0], usual


def _shortened(example: dict[str, Any], length: int, rules: ModelRules) -> dict[str, Any]:
    """The tokens up to the last label, or the last ones. Whole rows in float32 might not fit in memory."""
    axis, width = np.ndim(example["input_ids"]) - 1, np.shape(example["input_ids"])[-1]
    labels = np.asarray(example.get("labels", 0))
    per_token = labels.shape == (width,) and rules.output in ("tokens", "other")
    end = max(int(np.flatnonzero(labels != IGNORED)[-1]) + 1, min(length, width)) if per_token else width
    kept = np.arange(max(0, end - length), end)
    short = {}
    for name, value in example.items():
        if name in SPAN_FIELDS:
            value = np.minimum(value, len(kept) - 1)
        elif name.startswith("decoder_") or (name == "labels" and rules.output == "targets"):
            value = value[:length]
        elif np.shape(value)[axis : axis + 1] == (width,) and (name != "labels" or per_token):
            value = np.take(value, kept, axis)
        short[name] = value
    return short
