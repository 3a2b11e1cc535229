import json
import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from hf_padkit import LengthGroupedBatchSampler, PadkitError
from hf_padkit.errors import PadkitWarning
from tests.support.processes import ROOT, run_on_processes

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.8, 203).astype(int) + 1
LIMITS = [{"batch_size": 8}, {"max_batch_tokens": 600}, {"max_batch_tokens": 600, "padding_free": True}]


def held(lengths, options):
    """The positions of one batch, worked out apart from the library."""
    step = options.get("pad_to_multiple_of") or 1
    columns = np.reshape(lengths, (len(lengths), -1)).T.tolist()
    if options.get("padding_free"):
        return sum(-(-sum(column) // step) * step for column in columns)
    return len(lengths) * sum(-(-max(column) // step) * step for column in columns)


def in_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def rows_of(batches):
    return sorted(row for batch in batches for row in batch)


@st.composite
def problems(draw):
    shape = draw(st.integers(1, 150)), *draw(st.sampled_from([(), (), (2,)]))
    lengths = np.random.default_rng(draw(st.integers(0, 999))).integers(1, draw(st.sampled_from([2, 9, 300])), shape)
    options = {
        "padding_free": draw(st.booleans()),
        "pad_to_multiple_of": draw(st.sampled_from([None, 8])),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 5)),
        "num_replicas": draw(st.integers(1, 5)),
        "batch_size": draw(st.none() | st.integers(1, 12)),
    }
    if options["batch_size"] is None or draw(st.booleans()):
        longest = max(held(lengths[[row]], options) for row in range(len(lengths)))
        options["max_batch_tokens"] = draw(st.integers(longest, 8 * longest))
    return lengths, options


def build_or_reject(lengths, options):
    try:
        return LengthGroupedBatchSampler(lengths, **options)
    except PadkitError as error:
        assert "drop_last" in str(error) and len(lengths) % options["num_replicas"]
        assume(False)


@settings(max_examples=300)
@given(problems())
def test_every_epoch_keeps_every_promise(problem):
    lengths, options = problem
    sampler, ranks = build_or_reject(lengths, options), options["num_replicas"]
    count = len(sampler)
    for epoch in range(3):
        batches = in_epoch(sampler, epoch)
        assert rows_of(batches) == list(range(len(lengths)))
        assert len(batches) == count == len(sampler) and count % ranks == 0
        assert all(1 <= len(batch) <= (options["batch_size"] or np.inf) for batch in batches)
        positions = [held(lengths[batch], options) for batch in batches]
        assert positions[0] == max(positions) <= options.get("max_batch_tokens", np.inf)
    for rank in range(ranks):
        share = LengthGroupedBatchSampler(lengths, **options, rank=rank)
        assert in_epoch(share, 2) == batches[rank::ranks] and len(share) == count // ranks
    assert options["shuffle"] or batches == in_epoch(sampler, 0)


@settings(max_examples=150)
@given(problems())
@pytest.mark.filterwarnings("ignore:drop_last=True leaves no batch")
def test_drop_last_always_works_and_drops_less_than_a_step(problem):
    lengths, options = problem
    sampler = LengthGroupedBatchSampler(lengths, **options, drop_last=True)
    for epoch in range(3):
        batches = in_epoch(sampler, epoch)
        rows = rows_of(batches)
        assert len(set(rows)) == len(rows) and len(batches) == len(sampler)
        assert len(batches) % options["num_replicas"] == 0
        assert all(held(lengths[batch], options) <= options.get("max_batch_tokens", np.inf) for batch in batches)
        if options["batch_size"]:
            assert len(lengths) - len(rows) < options["batch_size"] * options["num_replicas"]
        if "max_batch_tokens" not in options:
            assert all(len(batch) == options["batch_size"] for batch in batches)


@pytest.mark.parametrize("limits", [*LIMITS, {"batch_size": 8, "padding_free": True}])
@pytest.mark.parametrize("shape", [(70_001,), (70_001, 2)])
def test_large_data_keeps_the_promises(limits, shape):
    lengths = np.random.default_rng(0).lognormal(3.5, 0.8, shape).astype(int).clip(1, 300)
    sampler = LengthGroupedBatchSampler(lengths, **limits, num_replicas=24)
    first, second = in_epoch(sampler, 0), in_epoch(sampler, 1)
    assert rows_of(second) == list(range(len(lengths))) and len(first) == len(second) == len(sampler)
    positions = [held(lengths[batch], limits) for batch in second]
    assert positions[0] == max(positions) <= limits.get("max_batch_tokens", np.inf)
    assert lengths.sum() / sum(positions) > 0.9
    mates = [{frozenset(batch) for batch in epoch if len(batch) > 1} for epoch in (first, second)]
    assert len(mates[0] & mates[1]) < 0.1 * len(mates[0])


@pytest.mark.parametrize("limits", LIMITS)
def test_order_depends_on_seed_and_epoch_alone(limits):
    def order(seed, epoch):
        return in_epoch(LengthGroupedBatchSampler(LENGTHS, **limits, seed=seed), epoch)

    used = LengthGroupedBatchSampler(LENGTHS, **limits)
    assert in_epoch(used, 4) == in_epoch(used, 4) != in_epoch(used, 1) == order(0, 1) != order(1, 0)


@pytest.mark.parametrize("limits", [{"batch_size": 4}, *LIMITS[1:]])
def test_batch_mates_change_even_without_equal_lengths(limits):
    sampler = LengthGroupedBatchSampler(range(1, 121), **limits)
    first, second = (set(map(frozenset, in_epoch(sampler, epoch))) for epoch in range(2))
    assert len(first & second) < 0.75 * len(first)


def test_batch_width_has_no_period():
    lengths = np.random.default_rng(0).integers(1, 500, 16_000)
    widths = np.array([lengths[batch].max() for batch in LengthGroupedBatchSampler(lengths, batch_size=8)])
    assert max(abs(np.corrcoef(widths[:-lag], widths[lag:])[0, 1]) for lag in range(1, 200)) < 0.1


def test_equal_lengths_fill_the_cap_exactly():
    assert {len(batch) for batch in LengthGroupedBatchSampler([512] * 64, max_batch_tokens=4096)} == {8}


def test_drop_last_drops_other_rows_each_epoch():
    sampler = LengthGroupedBatchSampler(LENGTHS, batch_size=8, drop_last=True)
    assert len({row for epoch in range(3) for row in rows_of(in_epoch(sampler, epoch))}) == len(LENGTHS)


@pytest.mark.parametrize("limits", [{"batch_size": 8}, {"max_batch_tokens": 16_384, "padding_free": True}])
def test_batches_of_a_step_cost_about_the_same(limits):
    lengths = np.random.default_rng(0).integers(20, 2048, 6000)
    batches = list(LengthGroupedBatchSampler(lengths, **limits, num_replicas=4))
    for power in (1, 2):
        costs = np.reshape([(lengths[batch] ** power).sum() for batch in batches], (-1, 4))
        assert costs.sum() / (4 * costs.max(axis=1).sum()) > 0.98


def test_the_cap_holds_for_source_and_target_padded_apart():
    rows = [{"input_ids": [5] * (1 + number), "labels": [7] * (40 - number)} for number in range(40)]
    for batch in LengthGroupedBatchSampler(rows, max_batch_tokens=170):
        widths = [max(len(rows[row][key]) for row in batch) for key in ("input_ids", "labels")]
        assert len(batch) * sum(widths) <= 170


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 4], {}, "batch_size, max_batch_tokens or both"),
        ([3, 99], {"max_batch_tokens": 50}, "Row 1 takes 99 .* at least 99"),
        ([3, 49], {"max_batch_tokens": 50, "pad_to_multiple_of": 8}, "Row 1 takes 56"),
        ([3, 0], {"batch_size": 2}, "Row 1 has length 0"),
        ([3, -2], {"batch_size": 2}, "Row 1 is -2"),
        (np.array([3, np.nan]), {"batch_size": 2}, "Row 1 is nan"),
        ([3, 2.5], {"batch_size": 2}, "Row 1 is 2.5"),
        ([3, None], {"batch_size": 2}, "Row 1 is None"),
        ([], {"batch_size": 2}, "no rows"),
        ([3, 4], {"batch_size": 0}, "batch_size must be"),
        ([3, 4], {"batch_size": 2, "seed": -1}, "seed must be"),
        ([3, 4], {"batch_size": 2, "num_replicas": 2, "rank": 2}, "rank=2 does not exist"),
        ([3, 4, 5], {"batch_size": 1, "num_replicas": 2}, "drop_last=True"),
        ([3], {"batch_size": 4, "num_replicas": 2}, "drop_last=True"),
        ([3, 4], {"max_batch_tokens": 9, "sampler": [0]}, "goes with batch_size"),
        ([3, 4], {"batch_size": 2, "sampler": [0, 2]}, "drew row 2"),
        ([3, 4], {"batch_size": 2, "sampler": iter([0])}, "needs a length"),
        ([3, 4], {"batch_size": 1, "num_replicas": 2, "sampler": DistributedSampler(range(2), 2, 0)}, "twice"),
    ],
)
def test_what_cannot_be_met_is_named(lengths, options, message):
    with pytest.raises(PadkitError, match=message):
        list(LengthGroupedBatchSampler(lengths, **options))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(2, 5), st.booleans())
def test_ranks_are_refused_only_when_no_split_evens_them(lengths, ranks, padding_free):
    options = {"max_batch_tokens": 20, "padding_free": padding_free}
    try:
        LengthGroupedBatchSampler(lengths, **options, num_replicas=ranks)
    except PadkitError:
        fewest, batch = 1, []
        for length in sorted(lengths):
            fits = held([*batch, length], options) <= 20
            fewest, batch = (fewest, [*batch, length]) if fits else (fewest + 1, [length])
        assert fewest > len(lengths) // ranks * ranks


def test_an_empty_epoch_warns():
    with pytest.warns(PadkitWarning, match="leaves no batch"):
        assert list(LengthGroupedBatchSampler([3, 4], batch_size=4, drop_last=True)) == []


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("ranks", [{}, {"num_replicas": 3}, {"num_replicas": 3, "rank": 1}])
def test_resume_is_exact_from_every_step(limits, ranks):
    sampler = LengthGroupedBatchSampler(LENGTHS, **limits, **ranks)
    following, whole = in_epoch(sampler, 2), in_epoch(sampler, 1)
    sampler.set_epoch(1)
    running = iter(sampler)
    for done in range(len(whole) + 1):
        stored = json.dumps(sampler.state_dict())
        assert len(stored) < 300
        resumed = LengthGroupedBatchSampler(LENGTHS, **limits, **ranks)
        resumed.load_state_dict(json.loads(stored))
        assert (in_epoch(resumed, 1) if done % 2 else list(resumed)) == whole[done:]
        assert list(resumed) == following and in_epoch(resumed, 1) == whole
        next(running, None)


@pytest.mark.parametrize("limits", LIMITS)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 1)), min_size=1, max_size=3), st.integers(1, 4))
@settings(max_examples=15)
def test_resume_on_other_ranks_covers_the_rest_once(limits, stretches, last_ranks):
    seen, state = [], None
    for ranks, steps in [*stretches, (last_ranks, 999)]:
        shares = [LengthGroupedBatchSampler(LENGTHS, **limits, num_replicas=ranks, rank=rank) for rank in range(ranks)]
        taken = []
        for share in shares:
            if state:
                share.load_state_dict(state)
            taken.append([batch for _, batch in zip(range(steps), share, strict=False)])
        assert len({len(batches) for batches in taken}) == 1
        seen += [batch for batches in taken for batch in batches]
        state = shares[-1].state_dict()
    assert rows_of(seen) == list(range(len(LENGTHS)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", ["first", "middle", "last", "after"])
@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_stateful_data_loader_resumes(workers, stop):
    def build():
        sampler = LengthGroupedBatchSampler(LENGTHS, batch_size=32)
        return sampler, StatefulDataLoader(range(203), batch_sampler=sampler, num_workers=workers, collate_fn=list)

    sampler, loader = build()
    whole, following = in_epoch(sampler, 1), in_epoch(sampler, 2)
    sampler.set_epoch(1)
    states = [loader.state_dict(), *(loader.state_dict() for _ in loader), loader.state_dict()]
    done = {"first": 0, "middle": 3, "last": len(whole), "after": len(whole) + 1}[stop]
    sampler, loader = build()
    loader.load_state_dict(states[done])
    if stop == "after":
        sampler.set_epoch(2)
    assert list(loader) == (following if stop == "after" else whole[done:])
    if stop == "after":
        sampler, loader = build()
        loader.load_state_dict(states[done])
        assert list(loader) == following


def test_batches_done_allows_for_a_loader_that_reads_ahead():
    def build():
        sampler = LengthGroupedBatchSampler(LENGTHS, batch_size=8, num_replicas=2, rank=1)
        return sampler, DataLoader(range(203), batch_sampler=sampler, num_workers=1, collate_fn=list)

    sampler, loader = build()
    whole, seen = list(build()[0]), []
    for _ in range(2):
        seen += [batch for _, batch in zip(range(3), loader, strict=False)]
        state = sampler.state_dict(batches_done=3)
        sampler, loader = build()
        sampler.load_state_dict(state)
    assert seen + list(loader) == whole
    with pytest.raises(PadkitError, match="has yielded 7 batches"):
        sampler.state_dict(batches_done=8)


def test_a_state_of_other_data_settings_or_format_is_refused():
    sampler = LengthGroupedBatchSampler(LENGTHS, batch_size=8)
    state = sampler.state_dict()
    with pytest.raises(PadkitError, match="lengths have changed"):
        LengthGroupedBatchSampler(LENGTHS[::-1], batch_size=8).load_state_dict(state)
    with pytest.raises(PadkitError, match="settings have changed"):
        LengthGroupedBatchSampler(LENGTHS, batch_size=8, seed=1).load_state_dict(state)
    with pytest.raises(PadkitError, match="format 2"):
        sampler.load_state_dict(state | {"format": 2})


def test_discarding_a_loaded_state_warns():
    sampler = LengthGroupedBatchSampler(LENGTHS, batch_size=8)
    sampler.set_epoch(3)
    next(iter(sampler))
    sampler.load_state_dict(sampler.state_dict())
    with pytest.warns(PadkitWarning, match=r"set_epoch\(3\)"):
        sampler.set_epoch(0)


def weighted(seed):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return WeightedRandomSampler(np.where(np.arange(203) < 10, 20.0, 1.0), 150, generator=generator)


def test_each_drawn_index_comes_once_over_the_ranks():
    shares = [
        LengthGroupedBatchSampler(LENGTHS, batch_size=8, sampler=weighted(7), num_replicas=2, rank=rank)
        for rank in range(2)
    ]
    reference = weighted(7)
    for epoch in range(3):
        batches = [batch for share in shares for batch in in_epoch(share, epoch)]
        assert Counter(rows_of(batches)) == Counter(reference) and len(batches) == 2 * len(shares[0])


@pytest.mark.parametrize("seed", [7, None])
def test_draws_resume_in_a_later_epoch_and_leave_the_global_generator_alone(seed):
    sampler = LengthGroupedBatchSampler(LENGTHS, batch_size=8, sampler=weighted(seed))
    before = torch.get_rng_state()
    first, _, third = (in_epoch(sampler, epoch) for epoch in range(3))
    assert rows_of(first) != rows_of(third) and torch.equal(before, torch.get_rng_state())
    sampler.set_epoch(2)
    next(iter(sampler))
    resumed = LengthGroupedBatchSampler(LENGTHS, batch_size=8, sampler=weighted(seed))
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == third[1:]
    with pytest.raises(PadkitError, match="draws other rows"):
        LengthGroupedBatchSampler(LENGTHS, batch_size=8, sampler=weighted(8)).load_state_dict(sampler.state_dict())


def test_a_plain_data_loader_pads_little():
    rows = [torch.ones(length) for length in LENGTHS]
    with warnings.catch_warnings(action="error"):
        sampler = LengthGroupedBatchSampler(rows, batch_size=8)
        padded = list(DataLoader(rows, batch_sampler=sampler, collate_fn=torch.nn.utils.rnn.pad_sequence))
    assert len(padded) == 26 and sum(batch.sum() for batch in padded) == LENGTHS.sum()
    assert LENGTHS.sum() / sum(batch.numel() for batch in padded) > 0.9


def test_grouping_and_recurrent_helpers_do_not_import_transformers():
    program = (
        "import sys, hf_padkit as p, hf_padkit.rnn;"
        "list(p.LengthGroupedBatchSampler([[1], [1, 2]], batch_size=2));"
        "list(p.LengthGroupedStream([[1]], batch_size=2));"
        "assert not {'transformers', 'datasets', 'accelerate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.processes
def test_two_real_processes(tmp_path):
    run_on_processes(2, ROOT / "tests/sampling/sampler_on_ranks.py", tmp_path)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert all("Pass rank=" in report.pop("warning") for report in reports)
    assert len(reports[0]) == 9
    for name in reports[0]:
        for epoch in range(2):
            left, right = (report[name][epoch] for report in reports)
            assert len(left) == len(right) and rows_of(left + right) == list(range(101)), name
        assert reports[0][name][0] != reports[0][name][1], name


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"num_replicas": 2, "rank": 1}])
def test_the_next_epoch_follows_a_finished_one(options):
    free, told = (LengthGroupedBatchSampler(list(range(1, 44)), batch_size=4, **options) for _ in range(2))
    loader, epochs = DataLoader(range(43), batch_sampler=free, collate_fn=list), []
    for epoch in range(3):
        told.set_epoch(epoch)
        epochs.append(list(told))
        next(iter(loader))  # a look at the first batch spends no epoch
        assert list(loader) == epochs[-1]
    assert epochs[0] != epochs[1] != epochs[2]
    free.set_epoch(2)
    assert list(free) == epochs[2]


def test_the_largest_budget_and_any_seed_of_torchs_are_taken():
    [batch] = LengthGroupedBatchSampler([3, 4, 5], max_batch_tokens=2**63 - 1, seed=2**64 - 1)
    assert sorted(batch) == [0, 1, 2]
