import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit import PadkitError, pool
from hf_padkit.layout.record import Layout

EXAMPLES = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=9), min_size=1, max_size=6)


@given(EXAMPLES, st.sampled_from(["right", "left", "flat"]), st.sampled_from([None, 4]))
def test_split_undoes_place_even_where_tokens_equal_the_filler(examples, kind, multiple):
    layout = Layout.of(kind, [len(example) for example in examples], multiple=multiple)
    placed = torch.from_numpy(layout.place(np.concatenate(examples), 0))
    assert [piece.tolist() for piece in layout.split(placed)] == examples
    positions = layout.split(torch.from_numpy(layout.positions(2)))
    assert [piece.tolist() for piece in positions] == [list(range(2, len(example) + 2)) for example in examples]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("right", [[1, 2, 3], [4, -1, -1]]), ("left", [[-1, 2, 3], [-1, -1, -1]]), ("flat", [[-1, 2, 3, -1]])],
)
def test_no_pad_or_neighbour_predicts_a_first_label(kind, expected):
    layout = Layout.of(kind, [3, 1])
    layout.hide_first_labels(labels := layout.place(np.arange(1, 5), -1), -1)
    assert labels.tolist() == expected


@pytest.mark.parametrize("kind", ["right", "left"])
def test_pooling_ignores_what_the_padding_holds(kind):
    states = [torch.randn(length, 4, generator=torch.Generator().manual_seed(length)) - 3 for length in (1, 5, 3)]
    layout = Layout.of(kind, [1, 5, 3], multiple=4)
    padded, mask = torch.from_numpy(layout.place(torch.cat(states).numpy(), np.nan)), torch.from_numpy(layout.real)
    alone = {"mean": lambda s: s.mean(0), "max": lambda s: s.amax(0), "first": lambda s: s[0], "last": lambda s: s[-1]}
    for mode, reduce in alone.items():
        torch.testing.assert_close(pool(padded, mask.long(), mode), torch.stack([reduce(one) for one in states]))


def test_pooling_refuses_an_empty_row_and_an_unknown_mode():
    with pytest.raises(PadkitError, match="Row 1 has no real token"):
        pool(torch.ones(2, 2, 3), torch.tensor([[1, 0], [0, 0]]), "mean")
    with pytest.raises(PadkitError, match="mean, max, first, last"):
        pool(torch.ones(1, 2, 3), torch.ones(1, 2), "sum")
