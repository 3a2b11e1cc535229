"""Measures, on a few of the user's own rows, whether a batch's loss is the weighted mean of their single losses."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from torch import nn

from hf_padkit.data.collation import Collation
from hf_padkit.layout.record import Kind, as_tensors
from hf_padkit.models.anatomy import device_of
from hf_padkit.models.laboratory import CannotRunError, examine
from hf_padkit.models.passes import own_pass
from hf_padkit.models.rules import ModelRules
from hf_padkit.training.weighting import Reduction, items_per_row, loss_on_real_tokens

Fit = tuple[Kind, Reduction]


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
    labelled = [one for one in examples if items_per_row(collation.assemble([one], "right")[0], usual).sum() > 0]
    lengths = collation.lengths(labelled).reshape(len(labelled), -1) if labelled else np.zeros((0, 1), np.int64)
    shortest = np.unique(lengths.sum(1), return_index=True)[1][:3]
    classes = rules.classes(kinds[-1], lengths[shortest]) if len(shortest) else None
    if len(shortest) < 2 or (classes is not None and classes.any()):
        return kinds[0], usual
    chosen = [labelled[index] for index in shortest]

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
