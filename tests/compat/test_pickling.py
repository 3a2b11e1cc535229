import copy
import pickle
import pickletools
import subprocess
import sys
import threading
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import hf_padkit
from hf_padkit import LengthGroupedBatchSampler, LengthGroupedStream, PadkitError
from hf_padkit.compat.pickling import RETIRED_MODULES, RetiredRecord, restored_values, versioned_state
from hf_padkit.rnn import SequenceCollator
from tests.released.observing import DATA, LENGTHS, ROWS, plain, two_epochs, weighted_draws


def resuming_sampler(sampler_class=LengthGroupedBatchSampler):
    first, second = (sampler_class(LENGTHS, batch_size=4, sampler=weighted_draws(), seed=1) for _ in range(2))
    first.set_epoch(2)
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    return second


def stream(stream_class=LengthGroupedStream):
    rows = stream_class(ROWS, max_batch_tokens=96, buffer_size=20, seed=1, num_replicas=2, rank=1)
    rows.set_epoch(2)
    return rows


def collator(collator_class=SequenceCollator):
    return collator_class(pad_value=-1, max_length=2, truncation=True)


def behaviour(value):
    return plain(value([[1, 2, 3], [4]])) if callable(value) else two_epochs(value)


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def padkit_names_in(value):
    # Protocol 2 writes each class as one "module name" string.
    strings = (argument for _, argument, _ in pickletools.genops(pickle.dumps(value, 2)) if isinstance(argument, str))
    return {string for string in strings if "hf_padkit" in string}


class OwnSampler(LengthGroupedBatchSampler):
    __slots__ = ("slot",)


class OwnStream(LengthGroupedStream):
    __slots__ = ("slot",)


@dataclass(frozen=True, kw_only=True)
class OwnCollator(SequenceCollator):
    scale: int = 3


class DropsFromTheState(LengthGroupedBatchSampler):
    def __getstate__(self):
        return {name: value for name, value in super().__getstate__().items() if name != "lock"}


class DropsFromItsDict(LengthGroupedBatchSampler):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


each_class = pytest.mark.parametrize("make", [resuming_sampler, stream, collator])
each_way = pytest.mark.parametrize("duplicate", [round_trip, copy.copy, copy.deepcopy])


def test_pickles_name_only_the_public_class():
    assert padkit_names_in(resuming_sampler()) == {"hf_padkit LengthGroupedBatchSampler"}
    assert padkit_names_in(stream()) == {"hf_padkit LengthGroupedStream"}
    assert padkit_names_in(collator()) == {"hf_padkit.rnn SequenceCollator"}
    assert padkit_names_in(collator()([[1]])) == {"hf_padkit.rnn SequenceBatch"}


@pytest.mark.parametrize("path", sorted((DATA / "pickles").iterdir()), ids=lambda path: path.stem)
def test_a_released_pickle_names_no_internal_module_once_pickled_again(path):
    modules = {name.split()[0] for name in padkit_names_in(pickle.loads(path.read_bytes()))}
    assert modules <= {"hf_padkit", "hf_padkit.rnn"}


@each_class
@each_way
def test_a_duplicate_behaves_alike(make, duplicate):
    assert behaviour(duplicate(make())) == behaviour(make())


@each_way
@pytest.mark.parametrize(
    ("make", "own"), [(resuming_sampler, OwnSampler), (stream, OwnStream), (collator, OwnCollator)]
)
def test_a_subclass_keeps_its_attributes(make, own, duplicate):
    value = make(own)
    attributes = {"slot": 5, "scale": 4, "version": "mine", "_private": [1]}
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    again = duplicate(value)
    assert type(again) is own and {name: getattr(again, name) for name in attributes} == attributes
    assert behaviour(again) == behaviour(make())


@pytest.mark.parametrize("own", [DropsFromTheState, DropsFromItsDict])
def test_a_subclass_can_leave_out_what_does_not_pickle(own):
    sampler = resuming_sampler(own)
    sampler.lock = threading.Lock()
    assert behaviour(round_trip(sampler)) == behaviour(resuming_sampler())


@each_class
def test_an_unknown_version_is_refused(make):
    value = make()
    state = value.__getstate__()
    state["_padkit_state"]["version"] = 99
    with pytest.raises(PadkitError, match=f"{type(value).__name__} was pickled with state version 99.*Upgrade"):
        object.__new__(type(value)).__setstate__(state)


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (
            resuming_sampler,
            "parts shuffle seed drop_last drawn resuming epoch_is_unstarted budget batch_size max_tokens padding_free "
            "multiple ranks num_replicas rank warned sharded_over progress epoch num_ranks batches earlier began_at "
            "draws sampler count row_count states generator",
        ),
        (
            stream,
            "source buffer_size seed column sharded_by_worker epoch was_read budget batch_size max_tokens "
            "padding_free multiple ranks num_replicas rank warned sharded_over",
        ),
        (
            collator,
            "pad_value label_pad_value per_step_labels padding max_length truncation packed sequence_key label_key",
        ),
    ],
    ids=["sampler", "stream", "collator"],
)
def test_version_1_keeps_its_keys(make, keys):
    (values,) = make().__getstate__().values()
    found = {*values, *(key for value in values.values() if isinstance(value, dict) for key in value)}
    assert (values["version"], found - {"version"}) == (1, set(keys.split())), "Raise the version, and migrate."


def test_only_a_state_without_a_version_is_migrated():
    def migrate(attributes):
        return {"size": attributes.pop("_old_size")}

    old, new = RetiredRecord(), RetiredRecord()
    assert restored_values(old, {"_old_size": 3, "tag": "a"}, 2, migrate) == {"size": 3}
    assert vars(old) == {"tag": "a"}
    old.cache = object()
    assert restored_values(new, versioned_state(old, 2, {"size": 4}, ["cache"]), 2, migrate) == {"size": 4}
    assert vars(new) == {"tag": "a"}


def test_a_rank_unpickles_before_its_process_group_starts(monkeypatch):
    def start_group():
        monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
        monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)

    start_group()
    sampler = LengthGroupedBatchSampler(LENGTHS, batch_size=4, rank=1)
    stored, batches = pickle.dumps(sampler), list(sampler)
    monkeypatch.undo()
    again = pickle.loads(stored)
    start_group()
    assert list(again) == batches


@pytest.mark.processes
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_set_epoch_reaches_the_persistent_workers_of_an_unpickled_stream(start):
    rows = round_trip(stream())
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader = DataLoader(rows, batch_size=None, collate_fn=list, **options)
    first = list(loader)
    assert first == list(stream())
    rows.set_epoch(5)
    assert first != list(loader) == list(rows)


@pytest.mark.parametrize("name", RETIRED_MODULES)
def test_a_retired_module_holds_public_names_and_records(name):
    path = Path(hf_padkit.__file__).parents[1].joinpath(*name.split("."))
    assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists(), "Old pickles need this path."
    for member in RETIRED_MODULES[name]:
        homes = (hf_padkit, hf_padkit.rnn, import_module("hf_padkit.engine.explanation"))
        today = next((getattr(home, member) for home in homes if hasattr(home, member)), RetiredRecord)
        assert getattr(import_module(name), member) is today


def test_other_modules_are_still_missing():
    with pytest.raises(ModuleNotFoundError):
        import_module("hf_padkit.data.never_existed")


@pytest.mark.processes
def test_retired_modules_resolve_without_torch():
    code = "import sys, hf_padkit.models.rules; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
