"""The reference is the same call with one input, and the plain model shows that the result is right."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from hf_padkit import PadkitWarning, generate, predict, score
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error:With bitwise=True")

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
STEM = token_rows([12], seed=9)[0]
ROWS = [*token_rows([2, 33, 7, 7, 3, 18]), [*STEM, 11, 12], [*STEM, 13]]
TEXTS = [
    "Hi there",
    "The baker opened the",
    "The baker opened the door, and after a long and rainy week she saw the sun.",
]


def assert_same_bits(call, inputs):
    """`call` gives a list of tensors, or of plain values."""

    def bits(inputs, **options):
        return [one.tolist() if isinstance(one, torch.Tensor) else one for one in call(inputs, bitwise=True, **options)]

    alone = [bits([one])[0] for one in inputs]
    assert bits(inputs) == alone
    assert bits(inputs[::-1], max_batch_tokens=48) == alone[::-1]


def assert_a_decoder_keeps_its_bits(model, tokenizer, rows):
    assert_same_bits(lambda rows, **own: [one.token_logprobs for one in score(model, tokenizer, rows, **own)], rows)
    assert_same_bits(lambda rows, **own: predict(model, tokenizer, rows, pooling="last", **own), rows)
    options = {"max_new_tokens": 5, "logprobs": True, "repetition_penalty": 1.3}
    assert_same_bits(lambda rows, **own: generate(model, tokenizer, rows, **options, **own), rows)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma2"])
def test_decoders(name, dtype):
    assert_a_decoder_keeps_its_bits(tiny_model(name).to(dtype), None, ROWS)


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_samples_at_odd_widths(threads):
    model, before = tiny_model("llama", intermediate_size=77), torch.get_num_threads()
    options = {
        "do_sample": True,
        "num_return_sequences": 3,
        "max_new_tokens": 6,
        "logprobs": True,
        "eos_token_id": list(range(20, 128, 5)),
    }
    torch.set_num_threads(threads)
    try:
        assert_same_bits(lambda rows, **own: generate(model, None, rows, seed=[1] * len(rows), **options, **own), ROWS)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "head"), [("bert", "base"), ("bert", "seq_cls"), ("roberta", "masked_lm")])
def test_encoders(name, head, dtype):
    model = tiny_model(name, head).to(dtype)
    assert_same_bits(lambda rows, **own: predict(model, None, rows, **own), ROWS)


def test_the_results_are_those_of_the_plain_model():
    model = tiny_model("llama")
    for row, logits, new in zip(
        ROWS,
        predict(model, None, ROWS, bitwise=True),
        generate(model, None, ROWS, max_new_tokens=5, bitwise=True),
        strict=True,
    ):
        torch.testing.assert_close(logits, model(torch.tensor([row])).logits[0], atol=1e-4, rtol=0)
        assert new.token_ids == model.generate(torch.tensor([row]), max_new_tokens=5)[0, len(row) :].tolist()


def test_a_model_whose_bits_follow_the_batch_runs_one_at_a_time_and_says_so():
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(
        lambda _, __, states: states * (1 + 2**-22 * (states.numel() // states.shape[-1] % 3))
    )
    with pytest.warns(PadkitWarning, match="one input at a time.*round otherwise"):
        assert_a_decoder_keeps_its_bits(model, None, ROWS)


def test_beams_run_one_at_a_time_and_say_so():
    model = tiny_model("t5", "seq2seq").bfloat16()
    with pytest.warns(PadkitWarning, match="one input at a time.*own loop"):
        assert_same_bits(
            lambda rows, **own: generate(model, None, rows, num_beams=2, max_new_tokens=4, logprobs=True, **own), ROWS
        )


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:With bitwise=True")
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_gpu(dtype):
    assert_a_decoder_keeps_its_bits(tiny_model("llama").to("cuda", dtype), None, ROWS)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("distilbert/distilgpt2", torch.float32), ("HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16)],
)
@pytest.mark.slow
def test_real_decoders(name, dtype):
    assert_a_decoder_keeps_its_bits(
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name), TEXTS
    )


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", DTYPES)
def test_real_embeddings(dtype):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModel.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
    assert_same_bits(lambda rows, **own: predict(model, tokenizer, rows, pooling="mean", normalize=True, **own), TEXTS)
