import random

import numpy as np
import pytest
import torch
from torch.utils.data import WeightedRandomSampler

from hf_padkit.sampling.draws import SamplerDraws, _can_draw_for, seeded_generators


def draw():
    return random.random(), np.random.random(), float(torch.rand(()))


@pytest.mark.parametrize("seed", [0, np.int64(7), 2**32 + 5, 2**70 + 5])
def test_any_seed_repeats_its_draws(seed):
    with seeded_generators(seed):
        drawn = draw()
    whole = int(seed)
    own = torch.Generator().manual_seed(whole % 2**64)
    expected = random.Random(whole).random(), np.random.RandomState(whole % 2**32).random_sample()
    assert drawn == (*expected, float(torch.rand((), generator=own)))


def test_the_generators_are_restored_even_after_an_error():
    with seeded_generators(1):
        expected = draw()
    with seeded_generators(1):
        with pytest.raises(KeyError), seeded_generators(2):
            draw()
            raise KeyError
        assert draw() == expected


@pytest.mark.parametrize("power", [0, 1, 30])
def test_weighted_draws_are_those_of_the_sampler_itself(power):
    weights = torch.rand(5000, generator=torch.Generator().manual_seed(1)).round(decimals=1) ** power
    ours, theirs = (
        WeightedRandomSampler(weights, 20_000, generator=torch.Generator().manual_seed(2)) for _ in range(2)
    )
    draws = SamplerDraws.of(ours, 5000, seed=0, num_ranks=1)
    assert _can_draw_for(ours) and [draws.of_epoch(epoch).tolist() for epoch in (0, 1)] == [list(theirs), list(theirs)]
