import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from hf_padkit import PadkitError
from hf_padkit.rnn import run_rnn

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {
    "lstm": nn.LSTM,
    "projected": lambda *sizes, **options: nn.LSTM(*sizes, proj_size=2, **options),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}


def parts_of(state):
    return list(state) if isinstance(state, tuple) else [state]


def state_of(parts):
    return None if not parts else tuple(parts) if len(parts) == 2 else parts[0]


def run_alone(rnn, inputs, lengths, state=None):
    outputs, finals = [], []
    for row, length in enumerate(lengths):
        initial = None if state is None else state_of([part[:, row].contiguous() for part in parts_of(state)])
        output, final = rnn(inputs[row, :length], initial)
        outputs.append(nn.functional.pad(output, (0, 0, 0, inputs.shape[1] - length)))
        finals.append(parts_of(final))
    return torch.stack(outputs), state_of([torch.stack(parts, dim=1) for parts in zip(*finals, strict=True)])


def assert_same_as_alone(rnn, lengths, *, with_state=False, spare_steps=0, lengths_device="cpu"):
    like = next(rnn.parameters())
    inputs = torch.randn(len(lengths), max(lengths) + spare_steps, rnn.input_size).to(like)
    for row, length in enumerate(lengths):
        inputs[row, length:] = torch.nan  # reading any padding would show everywhere
    inputs.requires_grad_()
    shapes = parts_of(run_alone(rnn, inputs, lengths)[1]) if with_state else []
    initial = [torch.randn_like(part, requires_grad=True) for part in shapes]
    results = []
    for run, given_lengths in ((run_rnn, torch.tensor(lengths, device=lengths_device)), (run_alone, lengths)):
        outputs, final = run(rnn, inputs, given_lengths, state_of(initial))
        values = [outputs, *parts_of(final)]
        loss = sum((value * torch.arange(value.numel()).to(value).sin().view(value.shape)).sum() for value in values)
        results.append((outputs, final, torch.autograd.grad(loss, [inputs, *initial, *rnn.parameters()])))
    assert_close(*results)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(
    lengths=st.lists(st.integers(1, 7), min_size=1, max_size=5),
    options=st.fixed_dictionaries(
        {"num_layers": st.integers(1, 3), **dict.fromkeys(["bidirectional", "batch_first", "bias"], st.booleans())}
    ),
    with_state=st.booleans(),
    spare_steps=st.integers(0, 2),
    training=st.booleans(),
)
def test_outputs_states_and_gradients_equal_each_sequence_alone(
    kind, dtype, lengths, options, with_state, spare_steps, training
):
    torch.manual_seed(0)
    rnn = KINDS[kind](3, 4, dtype=dtype, **options).train(training)
    assert_same_as_alone(rnn, lengths, with_state=with_state, spare_steps=spare_steps)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths_device", ["cpu", "cuda"])
def test_the_same_holds_on_a_gpu(kind, lengths_device):
    torch.manual_seed(0)
    rnn = KINDS[kind](3, 4, num_layers=2, bidirectional=True, dtype=torch.float64).cuda()
    assert_same_as_alone(rnn, [2, 7, 1, 7, 4], with_state=True, spare_steps=1, lengths_device=lengths_device)


class Doubled(nn.GRU):
    def forward(self, inputs, state=None):
        packed = not isinstance(inputs, torch.Tensor)
        return super().forward(inputs._replace(data=2 * inputs.data) if packed else 2 * inputs, state)


def pruned():
    rnn = nn.LSTM(3, 4, bidirectional=True)
    prune.l1_unstructured(rnn, "weight_hh_l0", 0.5)
    return rnn


@pytest.mark.parametrize(
    "build", [lambda: Doubled(3, 4), pruned, lambda: parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0")]
)
def test_subclasses_hooks_and_parametrizations_take_effect(build):
    torch.manual_seed(0)
    rnn = build()
    assert_same_as_alone(rnn, [2, 5, 3], with_state=True)


def test_dropout_acts_between_layers_in_training_only():
    torch.manual_seed(0)
    rnn = nn.LSTM(3, 4, num_layers=2, dropout=1.0, bidirectional=True)
    assert_same_as_alone(rnn, [2, 5, 3])  # at a rate of 1 the module itself is the oracle
    rnn.dropout = 0.5
    inputs = torch.randn(2, 5, 3)
    (first, (first_hidden, _)), (second, (second_hidden, _)) = (run_rnn(rnn, inputs, [5, 5]) for _ in range(2))
    assert not torch.equal(first, second) and first.all()
    assert torch.equal(first_hidden[:2], second_hidden[:2])
    assert_same_as_alone(rnn.eval(), [2, 5, 3])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_packed_inputs_and_inference(mode):
    rnn, inputs, lengths = nn.LSTM(3, 4, bidirectional=True).eval(), torch.randn(3, 5, 3), [2, 5, 3]
    packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
    with mode():
        assert_close(run_rnn(rnn, packed, lengths), run_alone(rnn, inputs, lengths))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [5, 0]}, "Row 1 has length 0"),
        ({"lengths": [6, 2]}, "Row 0 has length 6"),
        ({"lengths": [5, 2.5]}, "Row 1 has length 2.5"),
        ({"lengths": [5, 2, 2]}, "batch first"),
        ({"inputs": torch.zeros(2, 5)}, "Embed ids first"),
        ({"inputs": torch.zeros(2, 5, 3, dtype=torch.float64)}, r"inputs.to\(torch.float32\)"),
        ({"state": torch.zeros(1, 2, 4)}, "hidden, cell"),
        ({"rnn": nn.LSTMCell(3, 4)}, "LSTMCell"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(PadkitError, match=message):
        run_rnn(**{"rnn": nn.LSTM(3, 4), "inputs": torch.zeros(2, 5, 3), "lengths": [5, 2]} | changes)
