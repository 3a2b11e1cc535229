"""The route for the CPU, where a `PackedSequence` gets no fused kernel and a backward pass quadratic in its length."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_padkit.rnn.steps import Steps

_KERNELS: dict[str, Any] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


def run_in_stretches(rnn: nn.RNNBase, flat: Tensor, steps: Steps, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Runs each layer and direction as one dense pass per stretch. The state's rows are in the order of `steps`."""
    stretches = steps.stretches()
    mirror = steps.mirror()
    weights: Any = rnn.all_weights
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
    blocks = flat.split([steps * rows for steps, rows in stretches])
    rows_going_on = [rows for _, rows in stretches[1:]] + [0]
    outputs, ended = [], []
    for block, shape, going_on in zip(blocks, stretches, rows_going_on, strict=True):
        output, *state = _KERNELS[rnn.mode](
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
