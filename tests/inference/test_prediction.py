from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCTC,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Wav2Vec2Config,
    Wav2Vec2FeatureExtractor,
)

from hf_padkit import PadkitError, predict
from tests.support.zoo import shared_model, tiny_model, token_rows

ROWS = token_rows([3, 14, 7, 7, 1, 10])
POOLED = {None: lambda s: s, "mean": lambda s: s.mean(0), "max": lambda s: s.amax(0), "last": lambda s: s[-1]}


def assert_close(results, expected):
    torch.testing.assert_close(results, [tensor.cpu() for tensor in expected], atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("pooling", POOLED)
@pytest.mark.parametrize(
    "pair", [("bert", "base"), ("bert", "seq_cls"), ("llama", "causal_lm"), ("xlnet", "seq_cls"), ("fnet", "base")]
)
def test_hidden_states(pair, pooling, device):
    model = shared_model(*pair) if device == "cpu" else tiny_model(*pair).to(device)
    states = [model(torch.tensor([ids]).to(device), output_hidden_states=True).hidden_states[-1][0] for ids in ROWS]
    results = predict(model, None, ROWS, output="hidden_states", pooling=pooling, max_batch_tokens=30)
    assert_close(results, [POOLED[pooling](state) for state in states])


@pytest.mark.parametrize("name", ["t5", "bart", "m2m_100"])
@pytest.mark.parametrize("output", ["logits", "hidden_states"])
def test_labels_stand_in_for_the_decoders_input(name, output):
    model = shared_model(name, "seq2seq")
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(ROWS, reversed(ROWS), strict=True)]
    singles = [model(**{key: torch.tensor([row[key]]) for key in row}, output_hidden_states=True) for row in rows]
    expected = [(one.logits if output == "logits" else one.decoder_hidden_states[-1])[0] for one in singles]
    assert_close(predict(model, None, rows, output=output), expected)


def test_hidden_states_of_a_model_that_returns_tuples():
    model = tiny_model("bert", "seq_cls", return_dict=False)
    expected = [model.bert(torch.tensor([ids]))[0][0] for ids in ROWS]
    assert_close(predict(model, None, ROWS, output="hidden_states"), expected)


@pytest.mark.pretrained
def test_a_raw_row_is_run_with_its_answer():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model, pairs = tiny_model("t5", "seq2seq", vocab_size=len(tokenizer)), [("a", "b c d"), ("e f g h", "i")]
    expected = [model(**tokenizer(one, text_target=other, return_tensors="pt")).logits[0] for one, other in pairs]
    assert_close(predict(model, tokenizer, [{"source": one, "target": other} for one, other in pairs]), expected)

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = tiny_model("llama", vocab_size=len(tokenizer))
    expected = model(**tokenizer("Open the door<|endoftext|>", return_tensors="pt")).logits
    assert_close(predict(model, tokenizer, [{"prompt": "Open the", "completion": " door"}]), expected)


def test_threads_can_share_a_model():
    model = tiny_model("llama")
    expected = [model(torch.tensor([ids])).logits[0] for ids in ROWS]
    with ThreadPoolExecutor(4) as threads:
        for results in threads.map(lambda _: predict(model, None, ROWS, max_batch_tokens=20), range(12)):
            assert_close(results, expected)
    assert model.config._attn_implementation == "sdpa"


def test_answers_choices_and_a_rows_other_fields():
    model = tiny_model("bert", "qa", num_labels=2)
    rows = [{"input_ids": ids, "token_type_ids": [at % 2 for at in range(len(ids))]} for ids in ROWS]
    outputs = [model(**{name: torch.tensor([value]) for name, value in row.items()}) for row in rows]
    assert_close(predict(model, None, rows), [torch.cat([o.start_logits, o.end_logits]).T for o in outputs])
    model, rows = tiny_model("bert", "multiple_choice"), [{"input_ids": token_rows([size] * 3)} for size in (4, 9)]
    assert_close(predict(model, None, rows), [model(torch.tensor([row["input_ids"]])).logits[0] for row in rows])


def test_rows_that_come_padded_or_with_holes_in_their_mask():
    model = tiny_model("gpt2")
    rows = [
        {"input_ids": [0, 0, 11, 12], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [11, 12, 13, 14, 15], "attention_mask": [1, 0, 1, 1, 1]},
    ]
    holed = model(**{name: torch.tensor([value]) for name, value in rows[1].items()}).logits[0]
    assert_close(predict(model, None, rows), [model(torch.tensor([[11, 12]])).logits[0], holed])


def test_an_encoder_decoder_without_targets():
    model = tiny_model("t5", "seq2seq")
    states = [model.get_encoder()(torch.tensor([ids])).last_hidden_state[0] for ids in ROWS]
    assert_close(predict(model, None, ROWS, output="hidden_states"), states)
    with pytest.raises(PadkitError, match="needs decoder_input_ids"):
        predict(model, None, ROWS)


def test_a_decoder_classifier_with_no_pad_id_or_an_unusual_one():
    for pad_id in (None, 77):
        model = tiny_model("gpt2", "seq_cls", pad_token_id=pad_id)
        assert_close(predict(model, None, ROWS), [model(torch.tensor([ids])).logits[0] for ids in ROWS])


def test_speech():
    sizes = {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 4], "num_conv_pos_embeddings": 16}
    config = Wav2Vec2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, **sizes)
    model = AutoModelForCTC.from_config(config).eval()
    clips = [np.random.default_rng(0).standard_normal(size, dtype=np.float32) for size in (900, 2000, 900)]
    alone = [model(torch.from_numpy(clip)[None]).logits[0] for clip in clips]
    assert_close(predict(model, None, [{"input_values": clip} for clip in clips]), alone)
    assert_close(predict(model, Wav2Vec2FeatureExtractor(do_normalize=False), clips), alone)


@pytest.mark.parametrize("message", ["DefaultCPUAllocator: can't allocate memory", "Invalid buffer size: 14.40 GB"])
def test_running_out_of_memory_halves_the_batch_and_names_a_row_that_never_fits(message):
    model, limit = tiny_model("bert", "seq_cls").train(), 10_000

    def run_out(module, inputs, options):
        if options["input_ids"].numel() > limit:
            raise RuntimeError(message)

    model.register_forward_pre_hook(run_out, with_kwargs=True)
    expected, limit = predict(model, None, ROWS), 15
    assert_close(predict(model, None, ROWS), expected)
    limit = 12
    with pytest.raises(PadkitError, match="Input 1 does not fit in memory"):
        predict(model, None, ROWS)
    assert model.training


def test_limits_and_bad_arguments():
    model = tiny_model("bert", "seq_cls")
    assert predict(model, None, []) == []
    with pytest.raises(PadkitError, match="Input 1 has 14 tokens"):
        predict(model, None, ROWS, max_input_length=10)
    cut = predict(model, None, ROWS, max_input_length=5, truncation=True)
    assert_close(cut, [model(torch.tensor([ids[:5]])).logits[0] for ids in ROWS])
    with pytest.raises(PadkitError, match="nothing to pool"):
        predict(model, None, ROWS, pooling="mean")


@pytest.mark.pretrained
def test_texts_and_pairs_on_a_real_model():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name)
    inputs = [
        ("Dull.",),
        ("A warm and funny film about two hikers.",),
        ("Is it good?", "Not at all."),
        ("long " * 600,),
    ]
    results = predict(model, tokenizer, [texts if len(texts) > 1 else texts[0] for texts in inputs], truncation=True)
    assert_close(
        results, [model(**tokenizer(*texts, truncation=True, return_tensors="pt")).logits[0] for texts in inputs]
    )


def test_choices_count_towards_the_budget():
    model, rows = (
        tiny_model("bert", "multiple_choice"),
        [{"input_ids": token_rows([10] * 4, seed)} for seed in range(8)],
    )
    sizes = []
    model.register_forward_pre_hook(lambda _, __, inputs: sizes.append(inputs["input_ids"].numel()), with_kwargs=True)
    results = predict(model, None, rows, max_batch_tokens=80)
    assert max(sizes) == 80
    assert_close(results, [model(input_ids=torch.tensor([row["input_ids"]])).logits[0] for row in rows])
