"""`predict`: one unpadded tensor per input, as each gets alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from hf_padkit.collate.collation import Collation
from hf_padkit.errors import PadkitError
from hf_padkit.inference.prompts import prepare_inputs
from hf_padkit.inference.workload import run_workload
from hf_padkit.layout.pooling import Pooling, pool, require_pooling
from hf_padkit.layout.record import Kind, Layout, as_tensors
from hf_padkit.models import anatomy
from hf_padkit.models.locking import lock_of
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.restoring import evaluating
from hf_padkit.passes.choosing import fastest_kind, fit_a_flat_row, own_pass, pace_of
from hf_padkit.planning.budget import Budget
from hf_padkit.rows.tokenizing import Row

Output = Literal["logits", "hidden_states"]


def predict(
    model: nn.Module,
    tokenizer: Any,
    inputs: Iterable[Any],
    *,
    output: Output = "logits",
    pooling: Pooling | None = None,
    max_batch_tokens: int | None = None,
    accelerator: Any = None,
    truncation: bool = False,
    max_input_length: int | None = None,
) -> list[torch.Tensor]:
    """Runs the model over texts, pairs, chats, token ids or encoded rows, in the fastest safe batches.

    Returns one CPU tensor per input, in order: `[tokens, ...]` for per-token outputs, unless `pooling` reduces
    them. `output="hidden_states"` gives the last layer's states, which is also what a model without a head gives.
    """
    if output not in get_args(Output):
        raise PadkitError(f'There is no output called {output!r}. Use "logits" or "hidden_states".')
    if pooling is not None:
        require_pooling(pooling)
    model = anatomy.unwrap(model)
    collation, rows = prepare_inputs(
        tokenizer, inputs, model, truncation=truncation, max_input_length=max_input_length, opens_answer=False
    )
    if not rows:
        return []
    rules = rules_for(model)
    if pooling and output == "logits" and rules.output == "example":
        raise PadkitError(
            f"{rules.name} gives one row of logits per input, so there is nothing to pool. Leave out pooling, or pass "
            'output="hidden_states".'
        )
    kind = fastest_kind(model, rules) if fit_a_flat_row(rows) else rules.padded_kind()
    lengths, pace = collation.lengths(rows), pace_of(model, rules)
    forward = _Forward(model, rules, collation, kind, output, pooling)
    with lock_of(model), evaluating(model):
        return run_workload(
            model,
            lambda batch: forward.results([rows[index] for index in batch]),
            lengths,
            Budget(
                max_tokens=pace.tokens if max_batch_tokens is None else max_batch_tokens, padding_free=kind == "flat"
            ),
            pass_cost=pace.pass_cost,
            classes=rules.classes(kind, lengths, traceable=True),
            accelerator=accelerator,
            unit="input",
        )


@dataclass(frozen=True)
class _Forward:
    model: nn.Module
    rules: ModelRules
    collation: Collation
    kind: Kind
    output: Output
    pooling: Pooling | None

    def results(self, rows: list[Row]) -> list[torch.Tensor]:
        batch, layout = self.collation.assemble(rows, self.kind)
        with own_pass(self.model, self.rules, self.kind):
            values = self._run(as_tensors(batch, anatomy.device_of(self.model)))
        if targets := _targets_in(rows[0]):
            layout = Layout.of("right", [len(row[targets]) for row in rows])
        per_example = self.output == "logits" and self.rules.output == "example"
        if not per_example and values.ndim > 2 and values.shape[:2] == layout.shape:
            pieces = layout.split(values)
        elif per_example or (len(values) == len(rows) and not layout.has_padding):
            pieces = list(values)
        else:  # the model changes the length on the way, so its outputs cannot be traced to the tokens
            return [result for row in rows for result in self.results([row])]
        if self.pooling:
            real = Layout.of("right", [len(piece) for piece in pieces]).real
            pieces = list(pool(pad_sequence(pieces, batch_first=True), torch.from_numpy(real), self.pooling))
        if len({piece.shape for piece in pieces}) == 1 and values.device.type != "cpu":
            pieces = list(torch.stack(pieces).cpu())  # one transfer
        return [piece.to("cpu", copy=True) for piece in pieces]

    def _run(self, batch: dict[str, Any]) -> torch.Tensor:
        if self.rules.input_name != "input_ids":
            batch[self.rules.input_name] = batch[self.rules.input_name].to(next(self.model.parameters()).dtype)
        lacks_targets = self.rules.output == "targets" and not _targets_in(batch)
        if lacks_targets and self.output == "hidden_states":
            return anatomy.main_output(anatomy.core_of(self.model).get_encoder()(**batch))
        if self.output == "hidden_states" and anatomy.setting_of(self.model, "return_dict") is False:
            batch["return_dict"] = True
        if self.output == "hidden_states" and self.rules.task is not None:
            spare_the_head = {"logits_to_keep": 1} if anatomy.takes(self.model, "logits_to_keep") else {}
            return _last_hidden_state(self.model(**batch, **spare_the_head, output_hidden_states=True))
        if self.rules.task == "causal_lm" and self.rules.takes_use_cache:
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
        return anatomy.main_output(outputs)


def _targets_in(fields: Mapping[str, Any]) -> str | None:
    return next((name for name in ("decoder_input_ids", "labels") if name in fields), None)


def _last_hidden_state(outputs: Mapping[str, Any]) -> torch.Tensor:
    layers = outputs.get("hidden_states") or outputs.get("decoder_hidden_states")
    if not layers:
        raise PadkitError('The model returns no hidden states. Use output="logits", or pass its base model.')
    state: torch.Tensor = layers[-1]
    return state
