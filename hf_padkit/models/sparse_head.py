"""Runs a model with its vocabulary projection applied only to the positions that are read, a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import TypeVar

import torch
from torch import nn

from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import core_of, is_compiled, main_output
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import as_this_thread_calls, patch, patch_method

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

    With `sparse`, the head is applied only where `read` asks for it. Otherwise the states are the full logits.
    `caller` is the model inside its distributed or compiled wrapper, if it has one.
    """
    if rules.task.generates and rules.takes_use_cache:
        inputs = inputs | {"use_cache": False}
    caller = model if caller is None else caller
    head, run = head_module_of(model), partial(caller, **inputs)
    if not sparse or head is None:
        logits = main_output(run()).flatten(0, -2)
        return read(Projection(torch.Tensor.float, [], _rows_at_a_time(logits.shape[1], logits)), logits)
    forward, core = as_this_thread_calls(head, "forward"), core_of(model)

    def read_states(states: torch.Tensor) -> Result:
        bias = attrgetter(rules.logit_bias)(core) if rules.logit_bias else None
        weights = [weight for weight in (*head.parameters(), bias) if weight is not None and weight.requires_grad]

        def logits_of(chunk: torch.Tensor) -> torch.Tensor:
            return finished(forward(chunk), rules, bias).to(chunk.device).float()

        # In a model that is spread over devices, the states move to the head, since its logits are far larger.
        states = states.to(next((weight.device for weight in head.parameters() if not weight.is_meta), states.device))
        return read(Projection(logits_of, weights, _rows_at_a_time(rules.logit_count, states)), states.flatten(0, -2))

    if is_compiled(caller) and not is_sharded(model):
        result, dummy_logits = _after_the_call(head, run, read_states, rules.logit_count)
    else:
        result, dummy_logits = _inside_the_head(head, run, read_states, rules.logit_count)
    if isinstance(result, torch.Tensor) and result.requires_grad:
        return result.to(dummy_logits.device) + dummy_logits[0, 0, 0].nan_to_num() * 0  # type: ignore[return-value]
    return result


def _inside_the_head(
    head: nn.Module, run: Callable[[], object], read: Callable[[torch.Tensor], Result], vocabulary: int
) -> tuple[Result, torch.Tensor]:
    """Reads the states during the head's one call, where sharded weights are whole."""
    results = []

    def in_place_of_the_head(_head: nn.Module, _forward: object, states: torch.Tensor) -> torch.Tensor:
        results.append(result := read(states))
        # Wrappers that shard or reduce gradients follow the graph from the outputs, so it must lead through them.
        tie = result.sum().to(states) * 0 if isinstance(result, torch.Tensor) else 0
        return states.new_zeros(len(states), 1, vocabulary) + tie

    with patch_method([head], torch.compiler.disable(in_place_of_the_head)):
        dummy_logits = main_output(run())
    [result] = results
    return result, dummy_logits


def _after_the_call(
    head: nn.Module, run: Callable[[], object], read: Callable[[torch.Tensor], Result], vocabulary: int
) -> tuple[Result, torch.Tensor]:
    """Lets a compiled model hand out its states, since reading them inside it would break its graph."""
    forward, kept = head.forward, []
    # DDP takes a weight for unused unless the outputs depend on it.
    needs_the_weights = (
        torch.is_grad_enabled() and torch.distributed.is_available() and torch.distributed.is_initialized()
    )

    def in_place_of_the_head(states: torch.Tensor) -> torch.Tensor:
        kind = states.device.type
        kept.append((states, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None))
        logits: torch.Tensor = (
            forward(states[:, :1]) if needs_the_weights else states[:, :1, :1].repeat(1, 1, vocabulary)
        )
        return logits

    with patch(head, forward=in_place_of_the_head):
        dummy_logits = main_output(run())
    [(states, autocast)] = kept
    with torch.autocast(states.device.type, autocast, enabled=autocast is not None):
        return read(states), dummy_logits


def finished(logits: torch.Tensor, rules: ModelRules, bias: torch.Tensor | None) -> torch.Tensor:
    """What the model does to its head's output: Cohere and Granite scale it, Gemma 2 caps it, BART adds to it."""
    if rules.logit_scale != 1:
        logits = logits * rules.logit_scale
    if rules.logit_cap is not None:
        logits = (logits / rules.logit_cap).tanh() * rules.logit_cap
    return logits if bias is None else logits + bias.flatten().to(logits.device)


def _rows_at_a_time(vocabulary: int, like: torch.Tensor) -> int:
    return max(1, _LOGITS_AT_A_TIME.get(like.device.type, _LOGITS_AT_A_TIME_ELSEWHERE) // vocabulary)
