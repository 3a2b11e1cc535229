import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from hf_padkit import UnifiedCollator
from hf_padkit.batches.collation import Collation
from hf_padkit.tasks import MASKED_LM
from tests.support.collating import CLS, MASK, SEP, UNK, encoder_tokenizer

TOKENIZER = encoder_tokenizer()
ROW = {"input_ids": [CLS, *range(10, 90), SEP]}


def masker(**options):
    return UnifiedCollator(TOKENIZER, task="masked_lm", **options)


def test_fifteen_percent_are_chosen_and_split_eighty_ten_ten():
    batch = masker(seed=0)([ROW] * 2000)
    chosen = batch["labels"] != -100
    ids, originals = batch["input_ids"], torch.tensor(ROW["input_ids"]).expand(2000, -1)
    assert torch.equal(batch["labels"][chosen], originals[chosen])
    assert torch.equal(ids[~chosen], originals[~chosen])
    assert chosen[:, 1:-1].float().mean() == pytest.approx(0.15, abs=0.004)
    assert (ids[chosen] == MASK).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (ids[chosen] == originals[chosen]).float().mean() == pytest.approx(0.1, abs=0.01)
    assert set(ids[chosen].tolist()) == {MASK, *range(5, 100)}


def test_pads_and_special_tokens_are_never_chosen():
    rows = [
        {"input_ids": [CLS, 10, UNK, 11, 12, SEP], "special_tokens_mask": [1, 0, 0, 1, 0, 1]},
        {"input_ids": [CLS, 10, 11], "attention_mask": [1, 1, 0], "special_tokens_mask": [0, 0, 0]},
    ]
    batch = masker(mlm_probability=1)(rows)
    assert batch["labels"].tolist() == [[-100, 10, -100, -100, 12, -100], [-100, 10, -100, -100, -100, -100]]
    assert set(batch) == {"input_ids", "attention_mask", "labels"}


def test_rows_with_labels_are_not_masked_again():
    row = {"input_ids": [CLS, MASK, 11], "labels": [-100, 10, -100]}
    batch = masker(mlm_probability=1)([row])
    assert {name: batch[name][0].tolist() for name in row} == row


def test_a_seed_repeats_the_masks_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    one, again, other = masker(seed=1), pickle.loads(pickle.dumps(masker(seed=1))), masker(seed=2)
    draws = [[collator([ROW])["labels"].tolist() for _ in range(2)] for collator in (one, again, other)]
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][1]
    assert torch.equal(state, torch.get_rng_state())


def test_a_rows_own_seed_decides_its_mask():
    collation = Collation(tokenizer=TOKENIZER, task=MASKED_LM)
    among_others = collation.prepare([{"input_ids": [10, 11]}, ROW], seeds=[1, 2])[1]
    assert among_others["labels"].tolist() == collation.prepare([ROW], seeds=[2])[0]["labels"].tolist()


def masks_from_workers(collator, context, epochs, workers=2):
    loader = DataLoader([ROW] * 4, num_workers=workers, collate_fn=collator, multiprocessing_context=context)
    return [tuple(batch["labels"][0].tolist()) for _ in range(epochs) for batch in loader]


@pytest.mark.processes
@pytest.mark.parametrize("seed", [None, 0])
def test_each_worker_and_epoch_has_its_own_masks(seed):
    assert len(set(masks_from_workers(masker(seed=seed), "fork", epochs=2))) == 8


@pytest.mark.processes
@pytest.mark.slow
def test_spawned_workers_repeat_what_forked_ones_drew():
    collator = masker(seed=0)
    drawn = [mask for start in ("spawn", "fork") for mask in masks_from_workers(collator, start, epochs=1, workers=1)]
    assert drawn == masks_from_workers(masker(seed=0), "fork", epochs=2, workers=1)
