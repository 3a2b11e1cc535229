import pytest
import torch

from hf_padkit import ensure_pad_token
from tests.support.collating import decoder_tokenizer, encoder_tokenizer
from tests.support.zoo import tiny_model


def model_for(tokenizer, spare=0, **changes):
    return tiny_model("llama", **{"vocab_size": len(tokenizer) + spare, "pad_token_id": None} | changes)


def assert_in_step(tokenizer, model, pad_id):
    assert pad_id == tokenizer.pad_token_id == model.config.pad_token_id == model.generation_config.pad_token_id


def test_the_end_token_is_reused():
    tokenizer = decoder_tokenizer()
    model, size = model_for(tokenizer), len(tokenizer)
    assert_in_step(tokenizer, model, ensure_pad_token(tokenizer, model))
    assert (tokenizer.pad_token, len(tokenizer), model.config.vocab_size) == ("</s>", size, size)


@pytest.mark.parametrize(("own", "expected"), [(5, "<|eom|>"), (50, "</s>")], ids=["special", "ordinary"])
def test_the_models_pad_id_is_taken_if_it_is_a_special_token(own, expected):
    tokenizer = decoder_tokenizer()
    model = model_for(tokenizer, pad_token_id=own)
    assert_in_step(tokenizer, model, ensure_pad_token(tokenizer, model))
    assert tokenizer.pad_token == expected


@pytest.mark.parametrize("spare", [0, 8])
def test_a_new_token_grows_the_embeddings_only_if_it_must(spare):
    tokenizer = decoder_tokenizer()
    model, size, ids = model_for(tokenizer, spare), len(tokenizer), torch.tensor([[10, 11]])
    before = model(ids).logits
    for _ in range(2):
        assert_in_step(tokenizer, model, ensure_pad_token(tokenizer, model, pad_token="<pad>"))
    assert (tokenizer.pad_token_id, model.get_input_embeddings().num_embeddings) == (size, size + max(spare, 1))
    torch.testing.assert_close(model(ids).logits[..., : size + spare], before)


def test_a_tokenizer_with_nothing_to_reuse_gets_a_new_token():
    tokenizer = decoder_tokenizer()
    tokenizer.eos_token, size = None, len(tokenizer)
    assert ensure_pad_token(tokenizer) == size
    assert tokenizer(["a", "a b"], padding=True)["input_ids"][0][-1] == size


def test_an_existing_pad_token_stays_and_reaches_the_model():
    tokenizer = encoder_tokenizer()
    model = model_for(tokenizer, pad_token_id=9)
    assert ensure_pad_token(tokenizer, model) == 0
    assert_in_step(tokenizer, model, 0)
