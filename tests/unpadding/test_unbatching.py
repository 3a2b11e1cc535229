"""The oracle is the list of examples from which each batch was made."""

import numpy as np
import pytest
import torch

from hf_padkit.batches.unbatching import Relayout, unbatch
from hf_padkit.layout.record import Layout

EXAMPLES = [[11, 12], [13, 14, 15], [16]]
FLAT = {"input_ids": [[11, 12, 13, 14, 15, 16]]}
BATCHES = {
    "both sides and a gap": {
        "input_ids": [[0, 0, 11, 12], [13, 0, 14, 15], [0, 16, 0, 0]],
        "attention_mask": [[0, 0, 1, 1], [1, 0, 1, 1], [0, 1, 0, 0]],
    },
    "packed and padded": {
        "input_ids": [[11, 12, 13, 14, 15], [0, 0, 0, 0, 16]],
        "attention_mask": [[1] * 5, [0, 0, 0, 0, 1]],
        "position_ids": [[0, 1, 0, 1, 2], [0] * 5],
    },
    "position_ids": FLAT | {"position_ids": [[0, 1, 0, 1, 2, 0]]},
    "seq_idx": FLAT | {"seq_idx": [[0, 0, 1, 1, 1, 2]], "position_ids": [list(range(6))]},
    "cu_seq_lens_q": FLAT | {"cu_seq_lens_q": [0, 2, 5, 6]},
    "seq_lengths": FLAT | {"seq_lengths": [2, 3, 1]},
}


def tensors(batch):
    return {name: torch.tensor(value) for name, value in batch.items()}


@pytest.mark.parametrize("name", BATCHES)
def test_the_examples_go_into_another_layout_and_back_with_their_gradients(name):
    batch = tensors(BATCHES[name])
    ids, found = batch["input_ids"], unbatch(batch)
    assert [part.tolist() for part in found.split(ids.numpy())] == EXAMPLES and not found.has_other_positions(0)
    embeds = ids[..., None].float().requires_grad_()
    move = Relayout(found, np.array([2, 0, 1]), Layout.of("left", [1, 2, 3]))
    moved = move.forth(embeds, fill=-1)
    assert moved[..., 0].tolist() == [[-1, -1, 16], [-1, 11, 12], [13, 14, 15]]
    (back := move.back(moved**2)).sum().backward()
    assert torch.equal(back, embeds**2) and torch.equal(embeds.grad, 2 * embeds)


def test_what_is_unusual_about_a_batch():
    batch = tensors(BATCHES["both sides and a gap"])
    assert unbatch(batch).has_gaps and unbatch(batch).layout_of(3) is None
    assert unbatch(batch | {"position_ids": torch.arange(4)[None]}).has_other_positions(0)
    assert not unbatch(batch | {"attention_mask": batch["attention_mask"] / 2}).has_plain_mask
    numbered = unbatch(
        {"input_ids": torch.ones(2, 5), "attention_mask": torch.tensor([[1, 1, 2, 3, 0], [0, 1, 1, 1, 2]])}
    )
    assert numbered.lengths.tolist() == [2, 1, 1, 3, 1]
    assert unbatch(batch | {"attention_mask": torch.ones(3, 1, 4, 4)}) is None
    assert unbatch(tensors(BATCHES["position_ids"])).layout_of(3).starts.tolist() == [0, 2, 5]
