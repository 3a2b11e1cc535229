import random

import numpy as np
import pytest
import torch

from hf_padkit.sampling.draws import seeded_generators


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
