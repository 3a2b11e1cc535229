import json
import pickle
import warnings
from itertools import count, islice

import numpy as np
import pytest
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from hf_padkit import LengthGroupedStream, PadkitError
from hf_padkit.errors import PadkitWarning


def make_rows(row_count):
    lengths = np.random.default_rng(0).integers(1, 40, row_count)
    return [{"id": number, "input_ids": [1] * length} for number, length in enumerate(lengths)]


def ids_of(batches):
    return sorted(row["id"] for batch in batches for row in batch)


def positions(batch):
    return len(batch) * max(len(row["input_ids"]) for row in batch)


class ShardsItself(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = get_worker_info()
        yield from self.rows if worker is None else self.rows[worker.id :: worker.num_workers]


limits = st.sampled_from([(1, None), (4, None), (7, None), (None, 40), (None, 200), (5, 120)])


@settings(max_examples=200)
@given(st.integers(0, 120), limits, st.integers(1, 60), st.integers(1, 4))
def test_every_row_comes_once_within_the_limits(row_count, limits, buffer_size, ranks):
    rows, (batch_size, cap) = make_rows(row_count), limits
    options = {"batch_size": batch_size, "max_batch_tokens": cap, "buffer_size": buffer_size, "num_replicas": ranks}
    with warnings.catch_warnings(record=True, action="always") as caught:
        shares = [list(LengthGroupedStream(iter(rows), **options, rank=rank)) for rank in range(ranks)]
        batches = list(LengthGroupedStream(rows, **options))
    assert ids_of(batches) == list(range(row_count))
    assert shares == [batches[rank::ranks] for rank in range(ranks)]
    assert all(len(batch) <= (batch_size or np.inf) and positions(batch) <= (cap or np.inf) for batch in batches)
    assert bool(len(batches) % ranks) == bool(caught)
    assert not caught or batch_size == 1 or cap == 40 or row_count < ranks


def test_an_endless_stream_is_read_no_further_than_the_buffer():
    numbers = count()
    source = ({"input_ids": [1] * (1 + number % 17)} for number in numbers)
    yielded = sum(map(len, islice(LengthGroupedStream(source, batch_size=8, buffer_size=100), 40)))
    assert yielded == 320 and next(numbers) <= yielded + 100


def test_batches_are_full_and_pad_little():
    batches = list(LengthGroupedStream(make_rows(3001), batch_size=16, buffer_size=1000))
    assert len(batches) == 188
    assert sum(len(row["input_ids"]) for batch in batches for row in batch) > 0.95 * sum(map(positions, batches))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "make_source",
    [
        list,
        ShardsItself,
        lambda rows: Dataset.from_list(rows).to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=10),
        lambda rows: Dataset.from_list(rows).to_iterable_dataset(num_shards=1),
    ],
)
def test_workers_neither_repeat_nor_drop(make_source, ranks):
    source, shares = make_source(make_rows(131)), []
    for rank in range(ranks):
        stream = LengthGroupedStream(source, batch_size=4, buffer_size=30, num_replicas=ranks, rank=rank)
        shares.append(list(DataLoader(stream, batch_size=None, num_workers=2, collate_fn=list)))
    assert ids_of(batch for share in shares for batch in share) == list(range(131))
    assert len(shares[0]) == len(shares[-1])


def test_a_stream_split_by_node_is_not_split_again():
    source = Dataset.from_list(make_rows(40)).to_iterable_dataset(num_shards=2)
    streams = [
        LengthGroupedStream(split_dataset_by_node(source, rank, 2), batch_size=4, num_replicas=2, rank=rank)
        for rank in range(2)
    ]
    assert ids_of(batch for stream in streams for batch in stream) == list(range(40))


def test_set_epoch_reaches_persistent_workers_and_the_source():
    source = Dataset.from_list(make_rows(60)).to_iterable_dataset()
    stream = LengthGroupedStream(source, batch_size=4)
    loader = DataLoader(stream, batch_size=None, num_workers=1, persistent_workers=True, collate_fn=list)
    first = list(loader)
    assert first == list(loader)
    stream.set_epoch(1)
    assert first != list(loader) == list(stream) and source.epoch == 1


def test_a_bad_row_is_named_by_its_place_in_the_stream():
    rows = make_rows(50)
    for bad, message in [([1] * 99, "Row 37 takes 99"), ([], "Row 37 has length 0"), (None, "Row 37 is None")]:
        rows[37]["input_ids"] = bad
        with pytest.raises(PadkitError, match=message):
            list(LengthGroupedStream(rows, max_batch_tokens=80, buffer_size=10, num_replicas=2))


def test_a_used_up_iterator_is_not_an_empty_epoch():
    stream = LengthGroupedStream(iter(make_rows(5)), batch_size=2)
    assert len(list(stream)) == 3
    with pytest.raises(PadkitError, match="used up"):
        list(stream)


def test_ranks_that_cannot_be_evened_warn_and_lose_nothing():
    with pytest.warns(PadkitWarning, match="one fewer"):
        assert ids_of(LengthGroupedStream(make_rows(5), batch_size=1, num_replicas=2)) == list(range(5))


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"max_batch_tokens": 90, "num_replicas": 2, "rank": 1}])
def test_a_state_resumes_at_every_batch(options):
    def stream():
        source = Dataset.from_list(make_rows(30)).to_iterable_dataset().shuffle(0, buffer_size=7)
        return LengthGroupedStream(source, buffer_size=11, **options)

    first = stream()
    first.set_epoch(2)
    states, batches = [first.state_dict()], []
    for batch in first:
        batches.append(batch)
        states.append(first.state_dict())
    for done, state in enumerate(states):
        (again := stream()).load_state_dict(json.loads(json.dumps(state)))
        again = pickle.loads(pickle.dumps(again))
        assert again.state_dict() == state
        assert list(again) == batches[done:]
    assert list(again) == list(first) != batches


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.processes)])
def test_a_stateful_loader_resumes_the_stream(workers):
    def loader():
        stream = LengthGroupedStream(make_rows(30), batch_size=3, buffer_size=11)
        return StatefulDataLoader(stream, batch_size=None, collate_fn=list, num_workers=workers)

    first = loader()
    batches, states = zip(*[(batch, first.state_dict()) for batch in first], strict=True)
    finished = first.state_dict()
    for state, rest in ((states[4], batches[5:]), (finished, tuple(first))):
        (again := loader()).load_state_dict(state)
        assert tuple(again) == rest
    if workers:
        with pytest.raises(PadkitError, match="StatefulDataLoader"):
            first.dataset.state_dict()


def test_a_state_that_does_not_fit_is_refused():
    stream = LengthGroupedStream(make_rows(30), batch_size=3)
    next(iter(stream))
    state = stream.state_dict()
    with pytest.raises(PadkitError, match="format 2"):
        stream.load_state_dict(state | {"format": 2})
    with pytest.raises(PadkitError, match="settings have changed"):
        LengthGroupedStream(make_rows(30), batch_size=4).load_state_dict(state)
    (other := LengthGroupedStream(make_rows(30)[::-1], batch_size=3)).load_state_dict(state)
    with pytest.raises(PadkitError, match="other rows"):
        list(other)


def test_a_dict_of_columns_streams_as_rows():
    batches = LengthGroupedStream({"input_ids": [[5], [6, 7]], "label": [0, 1]}, batch_size=2)
    assert sorted(row["label"] for batch in batches for row in batch) == [0, 1]


def test_the_next_epoch_follows_a_finished_one():
    source = Dataset.from_dict({"input_ids": [[1] * length for length in range(1, 44)]})
    free, told = (LengthGroupedStream(source.to_iterable_dataset(4).shuffle(0), batch_size=4) for _ in range(2))
    epochs = []
    for epoch in range(3):
        told.set_epoch(epoch)
        epochs.append(list(told))
        next(iter(free))  # a look at the first batch spends no epoch
        assert list(free) == epochs[-1]
    assert epochs[0] != epochs[1] != epochs[2]
    free.set_epoch(2)
    assert list(free) == epochs[2]
