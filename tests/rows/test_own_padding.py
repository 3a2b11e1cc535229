"""Ids that were padded before they came, and have no mask; and labels that come shifted."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import Trainer

from hf_padkit import PadkitTrainer, UnifiedCollator, encode, generate, left_pad, predict, score
from tests.support.collating import as_lists, decoder_tokenizer
from tests.support.training import arguments, assert_exact_steps, numeral_tokenizer, problem
from tests.support.zoo import tiny_model

TOKENIZER = numeral_tokenizer()
ALONE = [[64, 75], [11, 12, 13], [20, 0, 21, 22]]
PADDED = [[64, 75, 0, 0], [0, 11, 12, 13], [20, 0, 21, 22]]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_pads_at_the_ends_are_neither_attended_nor_learnt(form):
    rows = [{"input_ids": form(ids)} for ids in PADDED]
    batch = as_lists(UnifiedCollator(TOKENIZER, task="causal_lm")(rows))
    assert batch["attention_mask"] == [[1, 1, 0, 0], [0, 1, 1, 1], [1, 1, 1, 1]]
    assert batch["labels"] == [[64, 75, -100, -100], [-100, -100, 12, 13], [20, 0, 21, 22]]
    assert all(row.keys() == {"input_ids"} for row in rows)


def test_padded_choices():
    batch = UnifiedCollator(TOKENIZER)([{"input_ids": [[11, 12, 0], [13, 14, 15]], "label": 1}])
    assert batch["attention_mask"].tolist() == [[[1, 1, 0], [1, 1, 1]]]


def test_a_rows_own_mask_decides():
    batch = UnifiedCollator(TOKENIZER)([{"input_ids": [64, 0], "attention_mask": [1, 1]}])
    assert batch["attention_mask"].tolist() == [[1, 1]]


@pytest.mark.parametrize("pad", ["</s>", "<s>", "<|end|>", "!"])
def test_a_pad_token_that_may_be_text_keeps_its_label(pad):
    tokenizer = decoder_tokenizer(pad_token=pad)
    ids = [20, 21, tokenizer.pad_token_id]
    assert UnifiedCollator(tokenizer, task="causal_lm")([ids])["labels"].tolist() == [ids]


def test_inference_gives_what_the_ids_get_without_their_pads():
    model = tiny_model("gpt2")
    singles = [model(torch.tensor([ids])).logits[0] for ids in ALONE]
    torch.testing.assert_close(list(predict(model, TOKENIZER, PADDED)), singles, atol=1e-4, rtol=0)
    for result, logits, ids in zip(score(model, TOKENIZER, PADDED), singles, ALONE, strict=True):
        assert result.logprob == pytest.approx(logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum().item(), 1e-4)
    next_tokens = [int(logits[-1].argmax()) for logits in singles]
    assert [result.token_ids[0] for result in generate(model, TOKENIZER, PADDED, max_new_tokens=1)] == next_tokens
    assert model(**left_pad(TOKENIZER, PADDED)).logits[:, -1].argmax(-1).tolist() == next_tokens


def test_encode_gives_the_pads_no_label():
    rows = encode(Dataset.from_dict({"input_ids": [[11, 12]] * 1000 + PADDED[:1]}), TOKENIZER, task="causal_lm")
    assert rows[-1] == {"input_ids": PADDED[0], "labels": [64, 75, -100, -100]}


@pytest.mark.parametrize("name", ["classes", "seq2seq"])
def test_training_on_padded_ids_and_targets(tmp_path, name):
    model, rows = problem(name, count=4)
    padded = [{key: cell + [0] * 3 if isinstance(cell, list) else cell for key, cell in row.items()} for row in rows]
    trainer = PadkitTrainer(model, arguments(tmp_path), train_dataset=padded, processing_class=TOKENIZER)
    assert_exact_steps(trainer, [rows])


def test_shift_labels_are_padded_and_masked_as_labels_are():
    rows = [
        {"input_ids": [11, 12, 13, 14], "shift_labels": [12, 13, 14, 15], "loss_mask": [0, 0, 1, 1]},
        {"input_ids": [16, 17], "shift_labels": [17, -100], "loss_mask": [0, 1]},
    ]
    batch = as_lists(UnifiedCollator(TOKENIZER)(rows))
    assert batch["shift_labels"] == [[-100, 13, 14, 15], [17, -100, -100, -100]]
    assert batch["labels"] == [[-100, -100, 13, 14], [-100, 17, -100, -100]]


@pytest.mark.parametrize("kind", [Trainer, PadkitTrainer])
def test_training_on_shift_labels(tmp_path, kind):
    model, rows = problem("llama", count=4)
    shifted = [{"input_ids": row["input_ids"], "shift_labels": [*row["labels"][1:], -100]} for row in rows]
    assert_exact_steps(kind(model, arguments(tmp_path), UnifiedCollator(TOKENIZER), Dataset.from_list(shifted)), [rows])
