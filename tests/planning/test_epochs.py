import numpy as np
import pytest

from hf_padkit.planning.budget import Budget
from hf_padkit.planning.epochs import plan_epoch


@pytest.mark.parametrize("ranks", [1, 7, 64, 101])
def test_copies_of_a_packing_pattern_cover_fit_and_balance(ranks):
    lengths = np.random.default_rng(0).integers(1, 2048, 200_003)
    plan = plan_epoch(lengths, Budget(max_tokens=32_768, padding_free=True), num_ranks=ranks)
    assert np.array_equal(np.sort(plan.indices), np.arange(len(lengths)))
    tokens = np.reshape([lengths[batch].sum() for batch in plan], (-1, ranks))
    assert tokens.max() <= 32_768 and tokens.mean() > 0.97 * 32_768
    assert tokens.sum() > 0.99 * ranks * tokens.max(axis=1).sum()


def test_the_most_attention_follows_the_most_positions():
    lengths = np.random.default_rng(0).integers(1, 100, 161)
    lengths[77] = 400
    first, second, *_ = plan_epoch(lengths, Budget(batch_size=8))
    assert lengths[first].max() == 99 and second == [77]


def test_costs_match_the_budget_batch_by_batch():
    parts = np.random.default_rng(0).integers(1, 300, (500, 2))
    for budget in (Budget(7, multiple=8), Budget(None, 2000, padding_free=True, multiple=8)):
        plan = plan_epoch(parts, budget, num_ranks=5)
        assert plan.costs(parts, budget)[0].tolist() == [budget.positions(parts[batch]) for batch in plan]
