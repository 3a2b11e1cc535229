"""The way back from a pass to one output for each example."""

import numpy as np
import torch
from torch import nn

from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.layout.record import Layout, as_tensors
from hf_padkit.models import introspection
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.sparse_head import Projection, read_logits

_SAMPLED_POSITIONS = 64


def for_each_example(values: torch.Tensor, count: int, layout: Layout | None, rank: int) -> list[torch.Tensor] | None:
    """Cut along `layout` where the tensor fits it and has `rank` axes, or else by rows. None if neither fits."""
    if layout is not None and values.ndim >= rank and (values.shape[:2], count) == (layout.shape, len(layout.lengths)):
        return layout.split(values)
    return list(values) if len(values) == count else None


def sampled_outputs(
    model: nn.Module, rules: ModelRules, one: Pass, *, sparse: bool, caller: nn.Module
) -> list[torch.Tensor]:
    """Gives each example's main output. Of logits over a vocabulary, it takes some positions from first to last."""
    inputs, layout = as_tensors(one.inputs, introspection.device_of(model)), one.targets or one.layout
    assert layout is not None
    if rules.task.scores != "vocabulary" or rules.output not in ("tokens", "targets"):
        if rules.input_name != "input_ids":
            inputs[rules.input_name] = inputs[rules.input_name].to(next(model.parameters()).dtype)
        values = introspection.main_output(caller(**inputs))
        pieces = for_each_example(values, len(one.numbers), None if rules.output == "example" else layout, 2)
        return pieces or [values]
    if "decoder_input_ids" in inputs or not rules.encoder_decoder:
        inputs.pop("labels", None)
    chosen = [np.unique(np.linspace(0, length - 1, _SAMPLED_POSITIONS, dtype=int)) for length in layout.lengths]
    slots = np.concatenate([layout.slots[first + own] for first, own in zip(layout.offsets, chosen, strict=True)])

    def read(head: Projection, states: torch.Tensor) -> list[torch.Tensor]:
        logits = head.logits_of(states[torch.as_tensor(slots, device=states.device)])
        return list(logits.split([len(own) for own in chosen]))

    return read_logits(model, rules, inputs, read, sparse=sparse, caller=caller)
