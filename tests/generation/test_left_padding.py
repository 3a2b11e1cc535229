import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_padkit import PadkitError, left_pad, position_ids_from_mask
from hf_padkit.errors import PadkitWarning
from tests.support.collating import encoder_tokenizer
from tests.support.zoo import tiny_model, token_rows

PROMPTS = token_rows([3, 14, 7])


@pytest.mark.parametrize(("name", "positions"), [("gpt2", True), ("llama", True), ("roberta", False), ("bloom", False)])
def test_one_batch_is_right_for_forward_and_for_generate(name, positions):
    model = tiny_model(name)
    model.generation_config.eos_token_id = None
    batch = left_pad(None, PROMPTS, model=model, pad_to_multiple_of=8)
    assert (batch["input_ids"].shape, "position_ids" in batch) == ((3, 16), positions)
    logits, sequences = model(**batch).logits, model.generate(**batch, max_new_tokens=5)
    for row, prompt in enumerate(PROMPTS):
        ids = torch.tensor([prompt])
        torch.testing.assert_close(logits[row, -len(prompt) :], model(ids).logits[0], atol=1e-4, rtol=0)
        assert sequences[row, -5:].tolist() == model.generate(ids, max_new_tokens=5)[0, -5:].tolist()


@pytest.mark.parametrize(
    ("pair", "cause"),
    [(("bart",), "wrong_position_ids"), (("rwkv",), "padding_leaks"), (("bert", "seq_cls"), "wrong_padding_side")],
)
def test_a_model_that_cannot_be_left_padded_is_refused_with_the_cause(pair, cause):
    with pytest.raises(PadkitError, match=f"{cause}.*hf_padkit.generate"):
        left_pad(None, PROMPTS, model=tiny_model(*pair))


def test_a_bare_encoders_pooler_is_pointed_out():
    with pytest.warns(PadkitWarning, match="pooler_output"):
        left_pad(None, PROMPTS, model=tiny_model("bert", "base"))


def test_a_model_whose_generate_reads_the_padding_is_refused():
    with pytest.raises(PadkitError, match="its generate reads the padding"):
        left_pad(None, PROMPTS, model=tiny_model("xlnet"))


@pytest.mark.parametrize(("name", "side"), [("t5", "left"), ("bart", "right")])
def test_a_source_is_padded_on_a_safe_side(name, side):
    model = tiny_model(name, "seq2seq")
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    batch = left_pad(None, PROMPTS, model=model)
    assert batch["attention_mask"][0, 0] == (side == "right")
    alone = [model.generate(torch.tensor([prompt]), max_new_tokens=5)[0].tolist() for prompt in PROMPTS]
    assert model.generate(**batch, max_new_tokens=5).tolist() == alone


@pytest.mark.parametrize("name", ["gpt2", "roberta"])
def test_positions_for_a_mask_with_holes(name):
    model, mask, ids = tiny_model(name), torch.tensor([[0, 1, 1, 0, 1, 0]]), torch.tensor(token_rows([6]))
    logits = model(ids, attention_mask=mask, position_ids=position_ids_from_mask(mask, model)).logits
    torch.testing.assert_close(logits[mask.bool()], model(ids[mask.bool()][None]).logits[0], atol=1e-4, rtol=0)
    assert position_ids_from_mask(mask).tolist() == [[0, 0, 1, 0, 2, 0]]


@pytest.mark.pretrained
def test_without_a_model_the_tokenizers_checkpoint_is_measured():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batch = left_pad(tokenizer, ["The baker opened the", "After a long and rainy week in the hills, the two hikers"])
    alone = model(**tokenizer("The baker opened the", return_tensors="pt")).logits[0]
    torch.testing.assert_close(model(**batch).logits[0, -4:], alone, atol=1e-3, rtol=0)
    assert tokenizer.decode(model.generate(**batch, max_new_tokens=4)[0, -4:]) == " door to the kitchen"
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "right")
    assert "position_ids" not in left_pad(AutoTokenizer.from_pretrained("FacebookAI/roberta-base"), ["a", "b c"])


def test_where_nothing_is_known_a_decoder_is_assumed():
    assert left_pad(None, [[11], [12, 13]])["position_ids"].tolist() == [[0, 0], [0, 1]]
    assert "position_ids" not in left_pad(encoder_tokenizer(), ["a", "b"])
    with pytest.raises(PadkitError, match="model="):
        left_pad(encoder_tokenizer(), ["a", "b c"])
