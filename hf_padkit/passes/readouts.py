"""The way back from a pass to one result for each example, and the readout of logits and hidden states."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

import numpy as np
import torch
from torch import nn
from transformers.utils import ModelOutput

from hf_padkit.errors import PadkitError
from hf_padkit.layout.pooling import Pooling, pool_one
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models import introspection
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.sparse_head import Projection, read_logits
from hf_padkit.passes.planner import Planner
from hf_padkit.strategies.strategy import Pass

Output = Literal["logits", "hidden_states"]
_SAMPLED_POSITIONS = 64


def for_each_example(values: torch.Tensor, count: int, layout: Layout | None, rank: int) -> list[torch.Tensor] | None:
    """Cut along `layout` where the tensor fits it and has `rank` axes, or else by rows. None if neither fits."""
    if layout is not None and values.ndim >= rank and (values.shape[:2], count) == (layout.shape, len(layout.lengths)):
        return layout.split(values)
    return list(values) if len(values) == count else None


@dataclass(frozen=True)
class Outputs:
    """Reads out each example's logits or last hidden states, unpadded and on the CPU."""

    model: nn.Module
    output: Output
    pooling: Pooling | None
    planner: Planner

    @property
    def rules(self) -> ModelRules:
        return self.planner.rules

    @property
    def uses_sparse_head(self) -> bool:
        return bool(self.pooling) and self.output == "logits" and self.rules.sparse_head.safe

    def alone(self, single: Pass, *, sparse: bool) -> torch.Tensor:
        return self._read(single, sparse=sparse)[0]

    def paired(self, single: Pass, result: torch.Tensor, alone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return result, alone

    def __call__(self, one: Pass) -> list[torch.Tensor]:
        return self._read(one, sparse=self.uses_sparse_head)

    def _read(self, one: Pass, *, sparse: bool) -> list[torch.Tensor]:
        inputs, count = as_tensors(one.inputs, introspection.device_of(self.model)), len(one.numbers)
        layout = None if self.output == "logits" and self.rules.output == "example" else one.targets or one.layout
        if sparse and layout and self._has_logits_for(inputs):
            inputs.pop("labels", None)
            return list(read_logits(self.model, self.rules, inputs, partial(self._pooled_logits, layout), sparse=True))
        values = self._run(inputs)
        pieces = for_each_example(values, count, layout, 3)
        traced = pieces and (not layout or not layout.has_padding or values.shape[:2] == layout.shape)
        if not traced and count > 1:  # the model changes the length on the way, so only single runs can be told apart
            singles = map(self.planner.single_pass, one.examples, one.numbers)
            return [result for single in singles for result in self(single)]
        pieces = pieces or [values]
        if self.pooling:
            pieces = [pool_one(piece, self.pooling) for piece in pieces]
        if len({piece.shape for piece in pieces}) == 1 and values.device.type != "cpu":
            pieces = list(torch.stack(pieces).cpu())  # one transfer
        return [piece.to("cpu", copy=True) for piece in pieces]

    def _has_logits_for(self, inputs: Batch) -> bool:
        return self.rules.input_name == "input_ids" and (self.rules.output == "tokens" or "decoder_input_ids" in inputs)

    def _pooled_logits(self, layout: Layout, head: Projection, states: torch.Tensor) -> list[torch.Tensor]:
        slots = torch.as_tensor(layout.slots, device=states.device).split(layout.lengths.tolist())
        if self.pooling in ("first", "last"):
            chosen = torch.stack([pool_one(own, self.pooling) for own in slots]).split(head.rows_at_a_time)
            return [row.to("cpu", states.dtype, copy=True) for chunk in chosen for row in head.logits_of(states[chunk])]
        pooled = []
        for own in slots:
            chunks = (head.logits_of(states[chunk]) for chunk in own.split(head.rows_at_a_time))
            if self.pooling == "max":
                pooled.append(reduce(torch.maximum, (logits.amax(0) for logits in chunks)))
            else:
                pooled.append(reduce(torch.add, (logits.sum(0) for logits in chunks)) / len(own))
        return [row.to("cpu", states.dtype) for row in pooled]

    def _run(self, batch: Batch) -> torch.Tensor:
        if self.rules.input_name != "input_ids":
            batch[self.rules.input_name] = batch[self.rules.input_name].to(next(self.model.parameters()).dtype)
        lacks_targets = self.rules.output == "targets" and not batch.keys() & {"decoder_input_ids", "labels"}
        if lacks_targets and self.output == "hidden_states":
            return introspection.main_output(introspection.core_of(self.model).get_encoder()(**batch))
        if self.output == "hidden_states" and introspection.setting_of(self.model, "return_dict") is False:
            batch["return_dict"] = True
        if self.output == "hidden_states" and self.rules.task.known:
            spare_the_head = {"logits_to_keep": 1} if introspection.takes(self.model, "logits_to_keep") else {}
            return _last_hidden_state(self.model(**batch, **spare_the_head, output_hidden_states=True))
        if self.rules.task.is_causal and self.rules.takes_use_cache:
            batch["use_cache"] = False
        try:
            outputs = self.model(**batch)
        except ValueError as error:
            if not lacks_targets:
                raise
            raise PadkitError(
                f"{self.rules.name} needs decoder_input_ids to give logits. Pass encoded rows that hold them, or "
                'output="hidden_states" for the encoder\'s states.'
            ) from error
        if self.output == "hidden_states" and isinstance(outputs, Mapping) and "last_hidden_state" not in outputs:
            return _last_hidden_state(self.model(**batch, output_hidden_states=True))
        return introspection.main_output(outputs)


def _last_hidden_state(outputs: ModelOutput) -> torch.Tensor:
    layers = outputs.get("hidden_states") or outputs.get("decoder_hidden_states")
    if not layers:
        raise PadkitError('The model returns no hidden states. Use output="logits", or pass its base model.')
    state: torch.Tensor = layers[-1]
    return state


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
