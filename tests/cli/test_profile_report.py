import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit import LengthGroupedBatchSampler, PadkitError
from hf_padkit.cli.profile_report import build_profile

LONG_TAILED = np.random.default_rng(0).lognormal(4, 1, 2000).astype(int) + 1


def profile_of(lengths, **options):
    report = build_profile(np.array(lengths).reshape(len(lengths), -1), **{"batch_size": 8} | options)
    return report, {strategy["name"]: strategy for strategy in report["strategies"]}


def test_figures_worked_out_by_hand():
    report, strategies = profile_of([2, 10, 2, 6], batch_size=2)
    assert (report["format"], report["rows"], report["tokens"]) == (1, 4, 20)
    assert [report["lengths"][name] for name in ("min", "median", "p95", "max")] == [2, 4, 9.4, 10]
    assert list(strategies) == ["fixed", "random", "grouped", "token_budget", "padding_free"]
    assert (strategies["fixed"]["padding_fraction"], strategies["fixed"]["batches"]) == (0.5, 2)
    assert strategies["padding_free"]["padding_fraction"] == 0
    assert report["truncation"]["4"] == {"rows": 2, "row_fraction": 0.5, "tokens": 8, "token_fraction": 0.4}
    assert report["truncation"]["16"]["rows"] == 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grouped", {"batch_size": 8}),
        ("token_budget", {"max_batch_tokens": 1024}),
        ("padding_free", {"max_batch_tokens": 1024, "padding_free": True}),
    ],
)
def test_figures_are_those_of_the_sampler(name, options):
    kept = np.minimum(LONG_TAILED, 500)
    held = [
        kept[batch].sum() if name == "padding_free" else len(batch) * kept[batch].max()
        for batch in LengthGroupedBatchSampler(kept, **options)
    ]
    strategy = profile_of(LONG_TAILED, max_length=500, max_batch_tokens=1024)[1][name]
    assert (strategy["batches"], strategy["largest_batch"]) == (len(held), max(held))
    assert strategy["padding_fraction"] == pytest.approx(1 - kept.sum() / sum(held))


def test_random_batches_are_shuffled_even_if_the_file_is_sorted():
    shuffles = np.random.default_rng(1).permuted(np.tile(LONG_TAILED, (20, 1)), axis=1)
    expected = 1 - shuffles.sum() / (8 * shuffles.reshape(-1, 8).max(axis=1).sum())
    assert profile_of(np.sort(LONG_TAILED))[1]["random"]["padding_fraction"] == pytest.approx(expected, abs=0.02)


def test_sources_and_targets_are_padded_and_cut_separately():
    report, strategies = profile_of([[10, 2], [2, 10]], max_length=8)
    assert strategies["random"]["positions"] == 32
    assert (report["truncation"]["8"]["rows"], report["truncation"]["8"]["tokens"]) == (2, 4)


@pytest.mark.parametrize(
    ("lengths", "name"),
    [([100, 101] * 50, "random"), (list(range(1, 60)) * 20, "grouped"), (LONG_TAILED, "token_budget")],
)
def test_the_simplest_strategy_that_does_well_is_recommended(lengths, name):
    assert profile_of(lengths)[0]["recommended"] == name


def test_the_tokenizers_limit_is_a_candidate_and_rows_over_it_are_noted():
    report, _ = profile_of([5, 600], tokenizer_limit=514)
    assert report["truncation"]["514"]["tokens"] == 86
    assert "--max-length 514" in report["notes"][0]
    assert profile_of([5, 600], tokenizer_limit=514, max_length=514)[0]["notes"] == []


def test_a_budget_below_the_longest_row_is_refused():
    with pytest.raises(PadkitError, match="600 tokens, more than --max-batch-tokens 512"):
        profile_of([5, 600], max_batch_tokens=512)


@given(lengths=st.lists(st.integers(0, 30) | st.integers(0, 10**6), min_size=1).filter(any), rows=st.integers(1, 40))
def test_any_lengths_give_a_consistent_report(lengths, rows):
    report, strategies = profile_of(lengths, batch_size=rows)
    json.dumps(report, allow_nan=False)
    for bar in report["histogram"]:
        assert bar["rows"] == sum(bar["min"] <= length <= bar["max"] for length in lengths)
    assert sum(bar["rows"] for bar in report["histogram"]) == len(lengths)
    assert len(report["histogram"]) <= 16
    assert all(0 <= strategy["padding_fraction"] < 1 for strategy in strategies.values())
