"""The trial of a loss, on a few of the user's rows: is a batch's loss the weighted mean of their single losses?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np
import torch
from torch import nn

from hf_padkit.layout.record import as_tensors
from hf_padkit.models.anatomy import device_of
from hf_padkit.models.probe.laboratory import Probe, examine
from hf_padkit.models.probe.specimen import CannotRunError
from hf_padkit.passes.planner import Pass, Planner
from hf_padkit.passes.runner import Runner
from hf_padkit.rows.field_table import Example, FieldTable
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Ragged
from hf_padkit.tasks import Reduction
from hf_padkit.training.weighting import items_per_row, loss_on_real_tokens

_LENGTHS = (6, 11, 20)


def measure_loss(model: nn.Module, planner: Planner, examples: Sequence[Example], usual: Reduction) -> Reduction | None:
    """The reduction that is exact under the planner's layout, or None where none is.

    Where the rows cannot tell, or the model computes no loss of its own, `usual` stands.
    """
    rules, collation, kind = planner.rules, planner.collation, planner.kind
    if rules.input_name != "input_ids" or not (kind == "flat" or rules.verdict(kind).safe):
        return usual
    labelled = [collation.joined([one]) for one in examples if (np.asarray(one.get("labels", 0)) != IGNORED).any()]
    labelled.sort(key=lambda table: table.lengths.max())
    chosen = [_shortened(table, length) for table, length in zip(labelled[-3:], _LENGTHS, strict=False)]
    if len(chosen) < 2 or np.any(rules.classes(kind, collation.lengths(chosen))):
        return usual
    singles, together = [planner.lay_out([one], [0], "right") for one in chosen], planner.lay_out(chosen, [0], kind)

    def trial(probe: Probe) -> Reduction | None:
        def loss_of(one: Pass) -> torch.Tensor:
            batch = as_tensors(one.inputs, device_of(probe.model))
            with loss_on_real_tokens(probe.model, rules, batch):
                outputs = probe.model(**batch)
            return torch.tensor(float(outputs["loss"] if isinstance(outputs, dict) else outputs[0]))

        def losses(passes: list[Pass]) -> list[torch.Tensor]:
            return [loss for _, loss in Runner(probe.model, rules).run(passes, loss_of)]

        alone = probe.specimen.reference(lambda: losses(singles), probe.rounding, least_size=1)
        [loss] = probe.specimen.reference(lambda: losses([together]), probe.rounding).results
        # A flat row is one row, so only a loss that counts labels can mean the same there.
        for reduction in (one for one in (usual, *get_args(Reduction)) if kind != "flat" or "labels" in one):
            items = torch.stack([items_per_row(single.inputs, reduction).sum() for single in singles])
            shares = torch.ones(len(items)) if reduction == "sum" else items / items.sum().clamp(min=1)
            if alone.explains(abs(float(loss - torch.stack(list(alone.results)) @ shares))):
                return reduction
        return None

    try:
        return examine(model, rules, trial)
    except CannotRunError:
        return usual


def _shortened(table: FieldTable, length: int) -> Example:
    """The tokens up to the last label, or the last ones. Whole rows in float32 might not fit in memory."""
    ends = table.lengths
    if "labels" in table.tokens:
        ends = np.maximum(np.nonzero(table.tokens["labels"] != IGNORED)[0][-1:] + 1, np.minimum(length, ends))
    places = [np.arange(size) - end for size, end in zip(table.lengths, ends, strict=True)]
    table = table.keeping(np.concatenate([(-length <= place) & (place < 0) for place in places]))
    targets = {name: Ragged(one.values[:length], one.lengths.clip(max=length)) for name, one in table.targets.items()}
    return replace(table, targets=targets).examples()[0]
