"""Runs a stock recurrent module on a padded batch as if each sequence were alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from hf_padkit.compat.torch_internals import hooks_of
from hf_padkit.errors import PadkitError

Inputs = Tensor | PackedSequence
Lengths = Tensor | Sequence[int] | NDArray[np.number]
LSTMState = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Steps:
    """The order of a `PackedSequence`: by time, and within one time by row, longest row first.

    For rows a, b and c of lengths 1, 4 and 2 that is `b0 c0 a0 | b1 c1 | b2 b3`. Between two bars the same rows are
    running, so each such stretch is a dense `[steps, rows, features]` block as it lies.
    """

    rows: Tensor
    """The row numbers, longest first."""
    lengths: Tensor
    """Their lengths, in that order."""
    running: Tensor
    """How many rows are running at each time."""
    time: Tensor
    place: Tensor
    """With `time`, for each step, its row's place in `rows`."""
    width: int

    @classmethod
    def of(cls, lengths: Tensor, width: int) -> "_Steps":
        lengths, rows = lengths.sort(descending=True, stable=True)
        is_real = torch.arange(int(lengths[0]), device="cpu")[:, None] < lengths
        time, place = is_real.nonzero(as_tuple=True)
        return cls(rows, lengths, is_real.sum(dim=1), time, place, width)

    def gather(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._padded_positions(padded.device))

    def scatter(self, flat: Tensor) -> Tensor:
        """The inverse of `gather`, with zeros on the padding."""
        padded = flat.new_zeros(len(self.rows) * self.width, flat.shape[1])
        return padded.index_copy_(0, self._padded_positions(flat.device), flat).view(len(self.rows), self.width, -1)

    def mirror(self) -> Tensor:
        """The permutation that reverses each row within its own length. It is its own inverse."""
        starts = self.running.cumsum(0) - self.running
        return starts[self.lengths[self.place] - 1 - self.time] + self.place

    def stretches(self) -> list[tuple[int, int]]:
        """The number of steps and of rows in each stretch."""
        rows, steps = self.running.unique_consecutive(return_counts=True)
        return list(zip(steps.tolist(), rows.tolist(), strict=True))

    def _padded_positions(self, device: torch.device) -> Tensor:
        return (self.rows[self.place] * self.width + self.time).to(device)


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
        rnn: The module, with any number of layers and directions.
        inputs: `[batch, steps, features]`, padded on the right and in any order, whatever the module's `batch_first`.
        lengths: The real steps of each row, on any device.
        state: The initial state, shaped as the module takes it.

    Returns:
        The outputs `[batch, steps, directions * size]`, zero on padding, and the state after each row's last step.

    Raises:
        PadkitError: For another kind of module, or lengths that do not fit the inputs.

    Example:
        >>> outputs, state = run_rnn(torch.nn.GRU(3, 8), torch.randn(2, 5, 3), [5, 2])
        >>> outputs.shape, bool(outputs[1, 2:].any())
        (torch.Size([2, 5, 8]), False)
    """
    if not isinstance(rnn, nn.RNNBase):
        raise PadkitError(f"run_rnn runs an nn.LSTM, nn.GRU or nn.RNN, but got a {type(rnn).__name__}.")
    if isinstance(inputs, PackedSequence):
        inputs = pad_packed_sequence(inputs, batch_first=True)[0]
    _check_inputs(rnn, inputs)
    steps = _Steps.of(_checked_lengths(lengths, inputs), inputs.shape[1])
    rows = steps.rows.to(inputs.device)
    initial = [part.index_select(1, rows) for part in _initial_state(rnn, state, inputs)]
    run = _run_stretches if inputs.device.type == "cpu" and _is_stock(rnn) else _run_packed
    outputs, final = run(rnn, steps.gather(inputs), steps, initial)
    final = [part.index_select(1, rows.argsort()) for part in final]
    return steps.scatter(outputs), (final[0], final[1]) if rnn.mode == "LSTM" else final[0]


def _run_packed(rnn: nn.RNNBase, flat: Tensor, steps: _Steps, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    is_lstm = rnn.mode == "LSTM"
    outputs, final = rnn(PackedSequence(flat, steps.running), tuple(state) if is_lstm else state[0])
    return outputs.data, list(final) if is_lstm else [final]


def _run_stretches(rnn: nn.RNNBase, flat: Tensor, steps: _Steps, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Runs each layer and direction as one dense pass per stretch. The state's rows are in the order of `steps`.

    This is for the CPU, where a `PackedSequence` gets no fused kernel and a backward pass quadratic in its length.
    """
    stretches = steps.stretches()
    mirror = steps.mirror()
    weights = cast(list[list[Tensor]], rnn.all_weights)
    finals: list[list[Tensor]] = []
    for layer in range(rnn.num_layers):
        if layer:
            flat = nn.functional.dropout(flat, rnn.dropout, rnn.training)
        outputs = []
        for backward in (False, True) if rnn.bidirectional else (False,):
            number = len(finals)
            initial = [part[number : number + 1] for part in state]
            source = flat.index_select(0, mirror) if backward else flat
            output, final = _run_one_way(rnn, weights[number], source, stretches, initial)
            outputs.append(output.index_select(0, mirror) if backward else output)
            finals.append(final)
        flat = torch.cat(outputs, dim=1) if rnn.bidirectional else outputs[0]
    return flat, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _run_one_way(
    rnn: nn.RNNBase, weights: list[Tensor], flat: Tensor, stretches: list[tuple[int, int]], state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    kernel = getattr(torch, rnn.mode.lower())  # lstm, gru, rnn_tanh or rnn_relu
    blocks = flat.split([steps * rows for steps, rows in stretches])
    rows_going_on = [rows for _, rows in stretches[1:]] + [0]
    outputs, ended = [], []
    for block, shape, going_on in zip(blocks, stretches, rows_going_on, strict=True):
        output, *state = kernel(
            block.unflatten(0, shape),
            state if rnn.mode == "LSTM" else state[0],
            weights,
            has_biases=rnn.bias,
            num_layers=1,
            dropout=0.0,
            train=rnn.training,
            bidirectional=False,
            batch_first=False,
        )
        outputs.append(output.flatten(0, 1))
        ended.append([part[:, going_on:] for part in state])
        state = [part[:, :going_on] for part in state]
    return torch.cat(outputs), [torch.cat(parts, dim=1) for parts in zip(*reversed(ended), strict=True)]


def _is_stock(rnn: nn.RNNBase) -> bool:
    """Whether the weights say all there is. Hooks, such as pruning's, and a custom `forward` need a real call."""
    forward = getattr(rnn.forward, "__func__", None)
    return forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward) and not hooks_of(rnn, backward=True)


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
