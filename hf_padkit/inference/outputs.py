"""The readout of `predict`: logits or hidden states, for each example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal, cast

import torch
from torch import nn

from hf_padkit.compat.transformers_internals import flag_for_hidden_states
from hf_padkit.engine.readouts import for_each_example
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError
from hf_padkit.inference.pass_work import Readout
from hf_padkit.layout.pooling import Pooling, pool_one
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models import introspection
from hf_padkit.models.restoring import keeping_hooks
from hf_padkit.models.sparse_head import Projection, read_logits

Output = Literal["logits", "hidden_states"]


@dataclass(frozen=True)
class Outputs(Readout[torch.Tensor]):
    """Reads out each example's logits or hidden states, unpadded and on the CPU."""

    output: Output
    pooling: Pooling | None
    layer: int | Sequence[int] | None = None
    """Several layers are stacked on the axis before the last."""

    @property
    def uses_sparse_head(self) -> bool:
        return bool(self.pooling) and self.output == "logits" and self.rules.sparse_head.safe

    def outputs_of(self, single: Pass, *, sparse: bool) -> torch.Tensor:
        return self._read(single, sparse=sparse)[0]

    def paired(
        self, batch: Pass, result: list[torch.Tensor], place: int, alone: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return result[place], alone

    def __call__(self, batch: Pass) -> list[torch.Tensor]:
        return self._read(batch, sparse=self.uses_sparse_head)

    def _read(self, batch: Pass, *, sparse: bool) -> list[torch.Tensor]:
        inputs, count = as_tensors(batch.inputs, introspection.device_of(self.model)), len(batch.numbers)
        layout = None if self.output == "logits" and self.rules.output == "example" else batch.targets or batch.layout
        if sparse and layout and self._has_logits_for(inputs):
            inputs.pop("labels", None)
            read = partial(self._pooled_logits, layout, batch)
            return list(read_logits(self.model, self.rules, inputs, read, sparse=True))
        values = self._run(inputs)
        pieces = for_each_example(values, count, layout, 3)
        traced = pieces and (not layout or not layout.has_padding or values.shape[:2] == layout.shape)
        if not traced and count > 1:  # the model changes the length on the way, so only single runs can be told apart
            singles = map(self.planner.single_pass, batch.examples, batch.numbers)
            return [result for single in singles for result in self(single)]
        pieces = _kept(pieces or [values], batch)
        if self.pooling:
            pieces = [pool_one(piece, self.pooling) for piece in pieces]
        if len({piece.shape for piece in pieces}) == 1 and values.device.type != "cpu":
            pieces = list(torch.stack(pieces).cpu())  # one transfer
        return [piece.to("cpu", copy=True) for piece in pieces]

    def _has_logits_for(self, inputs: Batch) -> bool:
        return self.rules.input_name == "input_ids" and (self.rules.output == "tokens" or "decoder_input_ids" in inputs)

    def _pooled_logits(self, layout: Layout, batch: Pass, head: Projection, states: torch.Tensor) -> list[torch.Tensor]:
        slots = _kept(torch.as_tensor(layout.slots, device=states.device).split(layout.lengths.tolist()), batch)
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

    def _run(self, inputs: Batch) -> torch.Tensor:
        if self.rules.input_name != "input_ids":
            inputs[self.rules.input_name] = inputs[self.rules.input_name].to(next(self.model.parameters()).dtype)
        lacks_targets = self.rules.output == "targets" and not inputs.keys() & {"decoder_input_ids", "labels"}
        if lacks_targets and self.output == "hidden_states":
            encoder = introspection.core_of(self.model).get_encoder()
            return introspection.main_output(encoder(**inputs)) if self.layer is None else self._states(encoder, inputs)
        if self.output == "hidden_states" and introspection.setting_of(self.model, "return_dict") is False:
            inputs["return_dict"] = True
        if self.output == "hidden_states" and (self.rules.task.known or self.layer is not None):
            spare_the_head = {"logits_to_keep": 1} if introspection.takes(self.model, "logits_to_keep") else {}
            return self._states(self.model, inputs | spare_the_head)
        if self.rules.task.is_causal and self.rules.takes_use_cache:
            inputs["use_cache"] = False
        try:
            outputs = self.model(**inputs)
        except ValueError as error:
            if not lacks_targets:
                raise
            raise PadkitError(
                f"{self.rules.name} needs decoder_input_ids to give logits. Pass encoded rows that hold them, or "
                'output="hidden_states" for the encoder\'s states.'
            ) from error
        if self.output == "hidden_states" and isinstance(outputs, Mapping) and "last_hidden_state" not in outputs:
            return self._states(self.model, inputs)
        return introspection.main_output(outputs)

    def _states(self, module: nn.Module, inputs: Batch) -> torch.Tensor:
        wanted = list(self.layer) if isinstance(self.layer, Sequence) else [-1 if self.layer is None else self.layer]
        # A model that counts its layers in its own way may keep other ones than were asked for.
        for flag in (flag_for_hidden_states(wanted), True):
            with keeping_hooks(module):  # those by which Transformers collects the states cannot be pickled
                outputs = module(**inputs, output_hidden_states=flag)
            if not (layers := outputs.get("hidden_states") or outputs.get("decoder_hidden_states")):
                raise PadkitError('The model returns no hidden states. Use output="logits", or pass its base model.')
            if missing := [layer for layer in wanted if not -len(layers) <= layer < len(layers)]:
                raise PadkitError(
                    f"layer is {missing[0]}, but {self.rules.name} has {len(layers)} hidden states. Use 0 to "
                    f"{len(layers) - 1}, or count back from -1."
                )
            if all(layers[layer] is not None for layer in wanted):
                break
        states = [cast(torch.Tensor, layers[layer]) for layer in wanted]
        if len({own.shape for own in states}) > 1:
            raise PadkitError(f"The layers {wanted} of {self.rules.name} differ in size. Ask for one at a time.")
        return torch.stack([own.to(states[0]) for own in states], -2) if isinstance(self.layer, Sequence) else states[0]


def _kept(pieces: Sequence[torch.Tensor], batch: Pass) -> list[torch.Tensor]:
    """Return of each window only the tokens that get their results from it."""
    kept = list(pieces)
    for at, example in enumerate(batch.examples):
        if example.kept is None:
            continue
        if len(kept[at]) != len(example["input_ids"]):
            raise PadkitError(
                f"The model gives {len(kept[at])} outputs for a window of {len(example['input_ids'])} tokens of input "
                f"{example.number}, so windows cannot be joined. Pass truncation=True in place of overlap."
            )
        kept[at] = kept[at][example.kept.start : example.kept.stop]
    return kept
