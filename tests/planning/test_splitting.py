from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit import PadkitError
from hf_padkit.planning import splitting
from hf_padkit.planning.budget import Budget
from hf_padkit.planning.splitting import balance_across_ranks, split_cheapest, split_further


def length_arrays(most):
    length = st.integers(1, 60)
    return st.one_of(*(st.lists(row, min_size=1, max_size=most) for row in (length, st.tuples(length, length)))).map(
        np.array
    )


def budgets(padding_free):
    optional = lambda low, high: st.none() | st.integers(low, high)  # noqa: E731
    return st.builds(Budget, optional(1, 6), optional(20, 300), padding_free, st.sampled_from([None, 8]))


def fits(batch, lengths, budget):
    within_cap = budget.positions(lengths[batch]) <= (budget.max_tokens or np.inf)
    return len(batch) == 1 or (len(batch) <= (budget.batch_size or np.inf) and within_cap)


def cost(batches, lengths, budget, pass_cost):
    return sum(budget.positions(lengths[batch]) + pass_cost for batch in batches)


def test_positions_count_each_part_after_its_own_padding():
    assert Budget().positions([3, 5]) == 10
    assert Budget(multiple=4).positions([[3, 9], [5, 1]]) == 2 * (8 + 12)
    assert Budget(padding_free=True).positions([3, 6]) == 9
    assert Budget(padding_free=True, multiple=4).positions([3, 6]) == 12


@pytest.mark.parametrize("value", [0, -1, 2.5, True, "8"])
def test_a_limit_must_be_a_positive_whole_number(value):
    with pytest.raises(PadkitError, match="max_batch_tokens must be"):
        Budget(max_tokens=value)


@given(length_arrays(40), budgets(st.booleans()), st.integers(1, 3))
def test_batches_cover_fit_and_keep_classes_apart(lengths, budget, class_count):
    classes = np.arange(len(lengths)) % class_count
    batches = split_cheapest(lengths, budget, pass_cost=30, classes=classes)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(fits(batch, lengths, budget) and len(set(classes[batch])) == 1 for batch in batches)
    held = [budget.positions(lengths[batch]) for batch in batches]
    assert held == sorted(held, reverse=True)


@given(length_arrays(8), budgets(st.just(False)), st.integers(0, 100))
def test_no_cut_of_the_sorted_order_is_cheaper(lengths, budget, pass_cost):
    count = len(lengths)
    order = np.argsort(-lengths.reshape(count, -1).sum(axis=1), kind="stable")
    every_split = [
        [order[start:stop] for start, stop in pairwise([0, *cuts, count])]
        for number in range(count)
        for cuts in combinations(range(1, count), number)
    ]
    allowed = [split for split in every_split if all(fits(batch, lengths, budget) for batch in split)]
    found = split_cheapest(lengths, budget, pass_cost=pass_cost)
    assert cost(found, lengths, budget, pass_cost) == min(cost(split, lengths, budget, pass_cost) for split in allowed)


@pytest.mark.parametrize("budget", [Budget(), Budget(max_tokens=2048), Budget(batch_size=16, multiple=8)])
def test_many_examples_are_split_nearly_as_cheaply(budget, monkeypatch):
    lengths = np.random.default_rng(0).lognormal(4.5, 0.9, 3000).astype(int) + 1
    quick = split_cheapest(lengths, budget, pass_cost=100)
    assert sorted(np.concatenate(quick)) == list(range(3000))
    assert all(fits(batch, lengths, budget) for batch in quick)
    monkeypatch.setattr(splitting, "_EXACT_UP_TO", 3000)
    exact = split_cheapest(lengths, budget, pass_cost=100)
    assert cost(quick, lengths, budget, 100) <= 1.02 * cost(exact, lengths, budget, 100)


def test_padding_free_rows_are_few_and_even():
    lengths = np.random.default_rng(0).integers(1, 200, 64)
    loads = [lengths[row].sum() for row in split_cheapest(lengths, Budget(None, 1024, True), pass_cost=0)]
    assert len(loads) == -(-lengths.sum() // 1024)
    assert max(loads) - min(loads) < 30


@given(length_arrays(20), st.integers(1, 25))
def test_splitting_further_reaches_the_count(lengths, count):
    batches = split_cheapest(lengths, Budget(batch_size=6), pass_cost=1000)
    finer = split_further(batches, lengths, count)
    assert len(finer) == max(len(batches), min(count, len(lengths)))
    assert sorted(np.concatenate(finer)) == list(range(len(lengths)))
    assert all(any(set(piece) <= set(batch) for batch in batches) for piece in finer)


@given(length_arrays(30), st.integers(1, 8))
def test_dealing_covers_and_leaves_no_rank_idle(lengths, ranks):
    hands = balance_across_ranks(lengths, ranks)
    assert sorted(np.concatenate(hands)) == list(range(len(lengths)))
    assert sum(len(hand) > 0 for hand in hands) == min(ranks, len(lengths))


def test_dealing_counts_attention():
    hands = balance_across_ranks([8000] + [1000] * 16, 2)
    assert hands[0].tolist() == [0]
