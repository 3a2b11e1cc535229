"""Runs a model with its vocabulary projection applied only to the positions that are read, a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

import torch
from torch import nn

from hf_padkit.compat.torch_internals import is_compiled
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import core_of, main_output
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.restoring import overriding

Result = TypeVar("Result")

# Enough rows for the matrix product to run at full speed: 128 MB of logits on a CPU, and 512 MB elsewhere.
_LOGITS_AT_A_TIME = {"cpu": 1 << 25}
_LOGITS_AT_A_TIME_ELSEWHERE = 1 << 27


@dataclass(frozen=True)
class Projection:
    """The way from some of a pass's last hidden states to the model's own logits, in float32."""

    logits_of: Callable[[torch.Tensor], torch.Tensor]
    weights: list[torch.Tensor]
    """Those of its weights that take a gradient."""
    rows_at_a_time: int


def head_module_of(model: nn.Module) -> nn.Module | None:
    return getattr(core_of(model), "get_output_embeddings", lambda: None)()


def read_logits(
    model: nn.Module,
    rules: ModelRules,
    inputs: Batch,
    read: Callable[[Projection, torch.Tensor], Result],
    *,
    sparse: bool,
    caller: nn.Module | None = None,
) -> Result:
    """Runs one pass, and gives `read` the states of all its positions as `[positions, width]`.

    With `sparse`, `read` runs inside the head's one call, where sharded weights are whole. Otherwise the states are
    the full logits. `caller` is the model inside its distributed wrapper, if it has one.
    """
    if rules.task.generates and rules.takes_use_cache:
        inputs = inputs | {"use_cache": False}
    head, results = head_module_of(model), []
    if not sparse or head is None or is_compiled(model):
        logits = main_output((caller or model)(**inputs)).flatten(0, -2)
        return read(Projection(torch.Tensor.float, [], _rows_at_a_time(logits.shape[1], logits)), logits)
    forward, core = head.forward, core_of(model)

    def in_place_of_the_head(states: torch.Tensor) -> torch.Tensor:
        bias = attrgetter(rules.logit_bias)(core) if rules.logit_bias else None
        weights = [weight for weight in (*head.parameters(), bias) if weight is not None and weight.requires_grad]

        def logits_of(chunk: torch.Tensor) -> torch.Tensor:
            return finished(forward(chunk), rules, bias).to(chunk.device).float()

        # In a model that is spread over devices, the states move to the head, since its logits are far larger.
        states = states.to(next((weight.device for weight in head.parameters() if not weight.is_meta), states.device))
        size = rules.logit_count
        results.append(read(Projection(logits_of, weights, _rows_at_a_time(size, states)), states.flatten(0, -2)))
        # Wrappers that shard or reduce gradients follow the graph from the outputs, so it must lead through them.
        tie = results[0].sum().to(states.dtype) * 0 if isinstance(results[0], torch.Tensor) else 0
        return states.new_zeros(len(states), 1, size) + tie

    with overriding(head, forward=in_place_of_the_head):
        dummy_logits = main_output((caller or model)(**inputs))
    [result] = results
    if isinstance(result, torch.Tensor) and result.requires_grad:
        return result.to(dummy_logits.device) + dummy_logits[0, 0, 0].nan_to_num() * 0  # type: ignore[return-value]
    return result


def finished(logits: torch.Tensor, rules: ModelRules, bias: torch.Tensor | None) -> torch.Tensor:
    """What the model does to its head's output: Cohere and Granite scale it, Gemma 2 caps it, BART adds to it."""
    if rules.logit_scale != 1:
        logits = logits * rules.logit_scale
    if rules.logit_cap is not None:
        logits = (logits / rules.logit_cap).tanh() * rules.logit_cap
    return logits if bias is None else logits + bias.flatten().to(logits.device)


def _rows_at_a_time(vocabulary: int, like: torch.Tensor) -> int:
    return max(1, _LOGITS_AT_A_TIME.get(like.device.type, _LOGITS_AT_A_TIME_ELSEWHERE) // vocabulary)
