"""Runs a stock recurrent module on a padded batch as if each sequence were alone."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from hf_padkit.errors import PadkitError
from hf_padkit.rnn.steps import Steps
from hf_padkit.rnn.stretches import run_in_stretches

Inputs = Tensor | PackedSequence
Lengths = Tensor | Sequence[int] | NDArray[Any]
LSTMState = tuple[Tensor, Tensor]


@overload
def run_rnn(
    rnn: nn.LSTM, inputs: Inputs, lengths: Lengths, state: LSTMState | None = None
) -> tuple[Tensor, LSTMState]: ...
@overload
def run_rnn(
    rnn: nn.GRU | nn.RNN, inputs: Inputs, lengths: Lengths, state: Tensor | None = None
) -> tuple[Tensor, Tensor]: ...
def run_rnn(
    rnn: nn.RNNBase, inputs: Inputs, lengths: Lengths, state: Tensor | LSTMState | None = None
) -> tuple[Tensor, Tensor | LSTMState]:
    """Runs an `nn.LSTM`, `nn.GRU` or `nn.RNN` without reading the padding.

    Args:
        inputs: `[batch, steps, features]`, padded on the right and in any order, whatever the module's `batch_first`.
        lengths: The real steps of each row, on any device.
        state: The initial state, shaped as the module takes it.

    Returns:
        The outputs `[batch, steps, directions * size]`, zero on padding, and the state after each row's last step.
    """
    if not isinstance(rnn, nn.RNNBase):
        raise PadkitError(f"run_rnn runs an nn.LSTM, nn.GRU or nn.RNN, but got a {type(rnn).__name__}.")
    if isinstance(inputs, PackedSequence):
        inputs = pad_packed_sequence(inputs, batch_first=True)[0]
    _check_inputs(rnn, inputs)
    steps = Steps.of(_checked_lengths(lengths, inputs), inputs.shape[1])
    rows = steps.rows.to(inputs.device)
    initial = [part.index_select(1, rows) for part in _initial_state(rnn, state, inputs)]
    run = run_in_stretches if inputs.device.type == "cpu" and _is_stock(rnn) else _run_packed
    outputs, final = run(rnn, steps.gather(inputs), steps, initial)
    final = [part.index_select(1, rows.argsort()) for part in final]
    return steps.scatter(outputs), (final[0], final[1]) if rnn.mode == "LSTM" else final[0]


def _run_packed(rnn: nn.RNNBase, flat: Tensor, steps: Steps, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    is_lstm = rnn.mode == "LSTM"
    outputs, final = rnn(PackedSequence(flat, steps.running), tuple(state) if is_lstm else state[0])
    return outputs.data, list(final) if is_lstm else [final]


def _is_stock(rnn: nn.RNNBase) -> bool:
    """Whether the weights say all there is. Hooks, such as pruning's, and a custom `forward` need a real call."""
    hooks = rnn._forward_pre_hooks, rnn._forward_hooks, rnn._backward_pre_hooks, rnn._backward_hooks
    forward = getattr(rnn.forward, "__func__", None)
    return forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward) and not any(hooks)


def _check_inputs(rnn: nn.RNNBase, inputs: Tensor) -> None:
    if inputs.ndim != 3 or inputs.shape[2] != rnn.input_size or not len(inputs):
        raise PadkitError(
            f"inputs must be [batch, steps, {rnn.input_size}] with at least one row, but are {list(inputs.shape)}. "
            "Embed ids first, and give a series of single numbers a last axis with unsqueeze(-1)."
        )
    dtype = next(rnn.parameters(), inputs).dtype
    if inputs.dtype != dtype and not torch.is_autocast_enabled(inputs.device.type):
        raise PadkitError(f"inputs are {inputs.dtype}, but the module is {dtype}. Pass inputs.to({dtype}).")


def _checked_lengths(lengths: Lengths, inputs: Tensor) -> Tensor:
    values = torch.as_tensor(lengths, device="cpu")
    row_count, width = inputs.shape[:2]
    if values.shape != (row_count,):
        raise PadkitError(
            f"lengths has shape {list(values.shape)}, but the inputs have {row_count} rows. Pass one length for each "
            "row, and inputs with the batch first, whatever the module's batch_first."
        )
    whole = values.long()
    if len(bad := ((whole < 1) | (whole > width) | (whole != values)).nonzero()):
        row = int(bad[0])
        raise PadkitError(
            f"Row {row} has length {values[row].item()}, but a length must be a whole number from 1 to the inputs' "
            f"{width} steps. Filter out empty rows, and count lengths after any truncation."
        )
    return whole


def _initial_state(rnn: nn.RNNBase, state: Tensor | LSTMState | None, inputs: Tensor) -> list[Tensor]:
    sizes = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size] if rnn.mode == "LSTM" else [rnn.hidden_size]
    shapes = [(rnn.num_layers * (2 if rnn.bidirectional else 1), len(inputs), size) for size in sizes]
    if state is None:
        return [inputs.new_zeros(shape) for shape in shapes]
    parts = [state] if isinstance(state, Tensor) else list(state)
    if (found := [tuple(part.shape) for part in parts]) != shapes:
        raise PadkitError(
            f"The initial state has the shapes {found}, but this module and batch need {shapes}: "
            "[layers * directions, batch, size], and for an LSTM the pair (hidden, cell)."
        )
    return parts
