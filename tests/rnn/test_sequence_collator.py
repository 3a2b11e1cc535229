import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.data import DataLoader

from hf_padkit import LengthGroupedBatchSampler, PadkitError
from hf_padkit.rnn import SequenceBatch, SequenceCollator

SEQUENCES = [[4, 0], [1, 2, 3], [9]]
TAGGED = [([4, 0], [0, 1]), ([1, 2, 3], [2, 0, 1]), ([9], [5])]


@pytest.mark.parametrize("container", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize(
    "make_row",
    [
        lambda sequence, label: (sequence, label),
        lambda sequence, label: [sequence, label],
        lambda sequence, label: {"id": "a", "input_ids": sequence, "labels": label},
        lambda sequence, label: {"reading": sequence, "label": torch.tensor(label), "split": "test"},
    ],
)
def test_rows_stay_in_order_with_their_labels(container, make_row):
    rows = [make_row(container(sequence), label) for label, sequence in enumerate(SEQUENCES)]
    inputs, lengths, mask, labels = SequenceCollator()(rows)
    assert inputs.tolist() == [[4, 0, 0], [1, 2, 3], [9, 0, 0]]
    assert lengths.tolist() == [2, 3, 1] and lengths.dtype == inputs.dtype == labels.dtype == torch.int64
    assert mask.tolist() == [[True, True, False], [True, True, True], [True, False, False]]
    assert labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([np.ones((2, 3, 2)), np.ones((1, 3, 2))], torch.float64),
        ([np.ones(2, dtype=np.int16)[::-1], np.ones(1, dtype=np.int16)], torch.int16),
        ([torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(1, 3, dtype=torch.bfloat16)], torch.bfloat16),
        ([[torch.ones(3).half()] * 2, [torch.ones(3).half()]], torch.float16),
        ([[[1.0], [1.0]], [[1.0]]], torch.float32),
        ([[1, 1], [1.0]], torch.float32),
    ],
)
def test_the_dtype_is_kept(rows, dtype):
    batch = SequenceCollator(pad_value=-1)(rows)
    assert batch.inputs.dtype == dtype and batch.labels is None
    assert (batch.inputs[batch.mask] == 1).all() and (batch.inputs[1, 1] == -1).all()


def test_labels_per_step_are_padded():
    assert SequenceCollator()(TAGGED).labels.tolist() == [[0, 1, -100], [2, 0, 1], [5, -100, -100]]
    vectors = [([1, 2], [[0.5, 1], [1, 2]]), ([1], [[3.0, 4]])]
    assert SequenceCollator(label_pad_value=0)(vectors).labels.tolist() == [[[0.5, 1], [1, 2]], [[3, 4], [0, 0]]]
    flags = [([1, 2], [True, False]), ([1], [True])]
    assert SequenceCollator()(flags).labels.tolist() == [[1, 0], [1, -100]]


def test_fixed_vectors_are_stacked_and_the_option_settles_a_tie():
    assert SequenceCollator()([(sequence, [0.0, 1.0]) for sequence in SEQUENCES]).labels.shape == (3, 2)
    tie, fixed = [([1, 2], [0, 1])], {"padding": "max_length", "max_length": 3}
    assert SequenceCollator(**fixed)(tie).labels.tolist() == [[0, 1, -100]]
    assert SequenceCollator(**fixed, per_step_labels=False)(tie).labels.tolist() == [[0, 1]]


def test_truncation_cuts_step_labels_too():
    batch = SequenceCollator(max_length=2, truncation=True)(TAGGED)
    assert batch.inputs.tolist() == [[4, 0], [1, 2], [9, 0]] and batch.lengths.tolist() == [2, 2, 1]
    assert batch.labels.tolist() == [[0, 1], [2, 0], [5, -100]]


def test_packing_changes_only_the_inputs():
    padded, packed = SequenceCollator()(TAGGED), SequenceCollator(packed=True)(TAGGED)
    assert isinstance(packed.inputs, PackedSequence)
    torch.testing.assert_close((pad_packed_sequence(packed.inputs, batch_first=True)[0], *packed[1:]), tuple(padded))


def test_keys_can_be_named():
    rows = [{"ids": sequence, "upos": tags} for sequence, tags in TAGGED]
    torch.testing.assert_close(SequenceCollator(label_key="upos")(rows), SequenceCollator()(TAGGED))
    assert SequenceCollator(sequence_key="upos")(rows).inputs[2].tolist() == [5, 0, 0]


def test_moving_a_batch_leaves_the_lengths_on_the_cpu():
    batch = SequenceCollator()(TAGGED).to("meta")
    assert [part.device.type for part in batch] == ["meta", "cpu", "meta", "meta"]


@pytest.mark.parametrize("packed", [False, True])
def test_the_sampler_and_workers_keep_rows_with_their_labels(packed):
    rows = [(np.full((length, 2), length, dtype=np.float32), length) for length in range(1, 21)]
    sampler = LengthGroupedBatchSampler(rows, batch_size=4)
    batches = list(DataLoader(rows, batch_sampler=sampler, collate_fn=SequenceCollator(packed=packed), num_workers=1))
    assert all(isinstance(batch, SequenceBatch) and torch.equal(batch.labels, batch.lengths) for batch in batches)
    assert sorted(torch.cat([batch.labels for batch in batches])) == list(range(1, 21))


@pytest.mark.cuda
@pytest.mark.parametrize("packed", [False, True])
def test_pinning_and_moving_to_a_gpu(packed):
    [batch] = DataLoader(TAGGED, batch_size=3, collate_fn=SequenceCollator(packed=packed), pin_memory=True)
    assert isinstance(batch, SequenceBatch) and batch.inputs.is_pinned() and batch.labels.is_pinned()
    assert batch.pin_memory().mask.is_pinned()
    moved = batch.to("cuda", non_blocking=True)
    assert moved.inputs.is_cuda and moved.mask.is_cuda and moved.labels.is_cuda and not moved.lengths.is_cuda


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        ([[1], []], {}, "Row 1 .* length 0"),
        ([np.ones((2, 3)), np.ones((0, 3))], {}, "Row 1 .* length 0"),
        ([[1], 5], {}, "Row 1 .* single number"),
        ([np.ones((2, 3)), np.ones((2, 4))], {}, r"Row 1 .* \(4,\), but row 0 has \(3,\)"),
        ([[[1, 2], [3, 4], [5]]], {}, "row 0 .* no regular array"),
        ([[1], ["a"]], {}, "row 1 .* no regular array"),
        ([([1], 0), [1]], {}, "label in row 1"),
        ([([1], "cat")], {}, "label in row 0"),
        ([([1], 0, 0)], {}, "tuple of 3"),
        ([{"a": [1], "b": [2]}], {}, "sequence_key"),
        ([{"values": [1]}], {"label_key": "kind"}, "label_key"),
        ([([1], [0]), ([1, 2], [0, 0, 0])], {}, "Row 1 .* 2 steps"),
        ([([1], 0)], {"per_step_labels": True}, "Row 0 .* 1 steps"),
        (TAGGED, {"per_step_labels": False}, "Row 1 .* label of shape"),
        (SEQUENCES, {"max_length": 2}, "Row 1 .* truncation=True"),
        (SEQUENCES, {"truncation": True}, "Pass max_length"),
        (SEQUENCES, {"padding": "left"}, "padding must be"),
        (SEQUENCES, {"pad_value": 0.5}, "does not fit"),
        ([np.ones(2, dtype=np.uint8)], {"pad_value": -1}, "does not fit"),
    ],
)
def test_bad_rows_and_options_are_named(rows, options, message):
    with pytest.raises(PadkitError, match=message):
        SequenceCollator(**options)(rows)
