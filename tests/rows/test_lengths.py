import datasets
import numpy as np
import pytest
import torch
from datasets import Array2D, Dataset, DatasetDict, Features, concatenate_datasets
from torch.utils.data import Subset, TensorDataset

from hf_padkit import PadkitError, sequence_lengths
from hf_padkit.rows.lengths import part_lengths

LENGTHS = [3, 1, 5, 2]


def ids(length):
    return [9] * length


def grid(rows, columns):
    return [[0.5] * columns] * rows


ONE_PART = [[length] for length in LENGTHS]
ROW_KINDS = {
    "unlabelled": (lambda n: {"text": "a", "input_ids": ids(n)}, ONE_PART),
    "causal or tags": (lambda n: {"input_ids": ids(n), "labels": ids(n)}, ONE_PART),
    "class": (lambda n: {"input_ids": ids(n), "labels": 1}, ONE_PART),
    "float vector": (lambda n: {"input_ids": ids(n), "labels": [0.0, 1.0]}, ONE_PART),
    "multi-label": (lambda n: {"input_ids": ids(n), "labels": [0, 1, n % 2]}, ONE_PART),
    "seq2seq": (lambda n: {"input_ids": ids(n), "labels": ids(6 - n)}, [[n, 6 - n] for n in LENGTHS]),
    "decoder inputs": (lambda n: {"input_ids": ids(n), "decoder_input_ids": ids(n)}, [[n, n] for n in LENGTHS]),
    "multiple choice": (lambda n: {"input_ids": [ids(1), ids(n), ids(1)], "label": 0}, [[n] * 3 for n in LENGTHS]),
    "waveform": (lambda n: {"input_values": [0.5] * n, "labels": ids(7)}, ONE_PART),
    "frames first": (lambda n: {"input_features": grid(n, 80)}, ONE_PART),
    "frames last": (lambda n: {"input_features": grid(80, n)}, ONE_PART),
    "fixed frames": (lambda n: {"input_features": grid(4, 30)}, [[30]] * 4),
    "series": (lambda n: {"values": grid(n, 12), "label": 3}, ONE_PART),
    "the only sequence": (lambda n: {"reading": [0.5] * n, "words": ["a"], "label": 3}, ONE_PART),
    "length column": (lambda n: {"text": "a", "length": n}, ONE_PART),
    "stale length column": (lambda n: {"input_ids": ids(n), "length": 99}, ONE_PART),
}


@pytest.mark.parametrize("kind", ROW_KINDS)
def test_arrow_and_a_scan_agree_on_each_kind_of_row(kind, monkeypatch):
    make_row, expected = ROW_KINDS[kind]
    rows = [make_row(length) for length in LENGTHS]
    dataset = Dataset.from_list(rows)
    assert part_lengths(rows).tolist() == expected
    assert part_lengths(list(dataset.with_format("numpy"))).tolist() == expected
    monkeypatch.setattr(Dataset, "_getitem", lambda *_, **__: pytest.fail("a row was decoded"))
    assert part_lengths(dataset).tolist() == expected
    assert sequence_lengths(dataset.with_format("torch")).tolist() == [sum(parts) for parts in expected]


@pytest.mark.parametrize("kind", ["unlabelled", "seq2seq", "multiple choice", "length column"])
def test_views_of_a_dataset_are_respected(kind):
    dataset = Dataset.from_list([ROW_KINDS[kind][0](length) for length in LENGTHS * 3])
    views = [
        dataset.shuffle(seed=0),
        dataset.select([7, 2, 2, 9]),
        dataset.select(range(3, 9)),
        dataset.shuffle(seed=1).filter(lambda _, number: number % 3, with_indices=True),
        concatenate_datasets([dataset.select(range(5, 8)), dataset]),
    ]
    for view in views:
        assert sequence_lengths(view).tolist() == sequence_lengths(view.to_list()).tolist()


def test_a_transform_is_applied_and_shows_progress(capsys):
    dataset = Dataset.from_dict({"input_ids": [ids(n) for n in LENGTHS], "length": LENGTHS})
    cut = dataset.with_transform(lambda batch: {"input_ids": [row[:2] for row in batch["input_ids"]]})
    assert sequence_lengths(cut).tolist() == [2, 1, 2, 2]
    assert "Measuring lengths" in capsys.readouterr().err
    assert sequence_lengths(cut, column="length").tolist() == LENGTHS
    capped = dataset.with_transform(lambda batch: {"length": [min(n, 4) for n in batch["length"]]})
    assert sequence_lengths(capped, column="length").tolist() == [3, 1, 4, 2]


def test_a_named_column_counts_alone():
    rows = [{"input_ids": ids(2), "labels": ids(n), "text": "é" * n, "size": n} for n in LENGTHS]
    dataset = Dataset.from_list(rows)
    for column in ("labels", "text", "size"):
        assert sequence_lengths(rows, column).tolist() == sequence_lengths(dataset, column).tolist() == LENGTHS
        assert sequence_lengths(dataset[column]).tolist() == LENGTHS


def test_array_features_are_read_from_their_storage():
    features = Features({"values": Array2D((None, 2), "float32")})
    dataset = Dataset.from_dict({"values": [grid(n, 2) for n in LENGTHS]}, features=features)
    assert sequence_lengths(dataset).tolist() == LENGTHS


@pytest.mark.parametrize(
    "data",
    [
        LENGTHS,
        np.array(LENGTHS, dtype=np.uint8),
        np.array(LENGTHS, dtype=float),
        torch.tensor(LENGTHS),
        [ids(n) for n in LENGTHS],
        [tuple(ids(n)) for n in LENGTHS],
        [torch.zeros(n, 12) for n in LENGTHS],
        [(np.zeros((n, 12)), 1) for n in LENGTHS],
        [(ids(n), ids(n)) for n in LENGTHS],
        {"input_ids": [ids(n) for n in LENGTHS]},
        Subset([{"input_ids": torch.ones(n)} for n in [9, *LENGTHS]], [1, 2, 3, 4]),
    ],
)
def test_lists_arrays_and_torch_datasets(data):
    lengths = sequence_lengths(data)
    assert lengths.tolist() == LENGTHS and lengths.dtype == np.int64


def test_tensor_datasets_and_empty_data():
    assert sequence_lengths(TensorDataset(torch.zeros(2, 7), torch.zeros(2))).tolist() == [7, 7]
    assert len(sequence_lengths([])) == len(sequence_lengths(Dataset.from_dict({"input_ids": []}))) == 0


@pytest.mark.parametrize(
    ("make", "column", "message"),
    [
        (lambda: ["some text"], None, "Row 0 is text"),
        (lambda: Dataset.from_dict({"text": ["a"]}), None, "Tokenize them first"),
        (lambda: Dataset.from_dict({"input_ids": [[1], None]}), None, "Row 1 has a missing value"),
        (lambda: Dataset.from_dict({"input_ids": [[1]]}), "size", "no column 'size'"),
        (lambda: [{"input_ids": [1]}, {"text": "a"}], None, "Row 1 has no column 'input_ids'"),
        (lambda: [[1], {"input_ids": [1]}], None, "Row 1"),
        (lambda: DatasetDict(train=Dataset.from_dict({"input_ids": [[1]]})), None, "splits"),
        (lambda: datasets.IterableDataset.from_generator(lambda: iter([])), None, "LengthGroupedStream"),
        (lambda: iter([[1]]), None, "LengthGroupedStream"),
    ],
)
def test_what_has_no_lengths_is_named(make, column, message):
    with pytest.raises(PadkitError, match=message):
        sequence_lengths(make(), column)
