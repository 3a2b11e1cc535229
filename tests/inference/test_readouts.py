"""What evaluators read beside a score, and how results and inputs come and go. The oracle is each input alone."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from hf_padkit import PadkitError, choose, choose_iter, generate, predict, predict_iter, score, score_iter
from tests.support.training import numeral_tokenizer
from tests.support.zoo import tiny_model, token_rows

MODEL, TOKENIZER = tiny_model("llama"), numeral_tokenizer()
ROWS = token_rows([9, 4, 30, 9])
FIGURES = {"top_logprobs": 3, "entropies": True}


def assert_figures(result, logits):
    top, entropies = logits.log_softmax(-1).topk(3), torch.distributions.Categorical(logits=logits).entropy()
    assert torch.as_tensor(result.top_token_ids).equal(top.indices)
    torch.testing.assert_close(torch.as_tensor(result.top_logprobs), top.values, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.as_tensor(result.entropies), entropies, atol=1e-4, rtol=0)


@torch.no_grad()
def logits_of(ids):
    return MODEL(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("options", [{}, {"requires_grad": True}, {"bitwise": True}])
def test_the_figures_of_a_score(options, monkeypatch):
    monkeypatch.setattr("hf_padkit.models.sparse_head._LOGITS_AT_A_TIME", {"cpu": 128 * 5})
    for ids, result in zip(ROWS, score(MODEL, None, ROWS, **FIGURES, **options), strict=True):
        assert_figures(result, logits_of(ids)[:-1])
    assert score(MODEL, None, ROWS)[0].entropies is None
    [windowed] = score(MODEL, None, ROWS[2:3], stride=5, max_input_length=12, **FIGURES)
    assert windowed.top_token_ids.shape == (29, 3) and windowed.entropies.shape == (29,)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "temperature": 3.0}, {"bitwise": True}])
@pytest.mark.parametrize("count", [1, 4])
def test_the_figures_of_a_generation_are_the_models_own(options, count):
    results = generate(MODEL, None, ROWS[:count], max_new_tokens=3, repetition_penalty=2.0, **FIGURES, **options)
    for ids, result in zip(ROWS, results, strict=False):
        assert_figures(result, logits_of(ids + result.token_ids)[len(ids) - 1 : -1])
        assert result.logprobs is None


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_several_layers_come_from_one_pass(pooling):
    options = {"output": "hidden_states", "pooling": pooling, "normalize": True}
    each = zip(*(predict(MODEL, None, ROWS, layer=layer, **options) for layer in (0, 1, -1)), strict=True)
    torch.testing.assert_close(predict(MODEL, None, ROWS, layer=[0, 1, -1], **options), list(map(torch.stack, each)))


def test_a_choice_that_extends_another_can_win():
    model = tiny_model("llama")
    model.lm_head.weight.data[10:100] *= 40
    ids = torch.tensor([ROWS[0]])
    words = model.generate(ids, max_new_tokens=3, do_sample=False)[0, -3:]
    choices = ["".join(f" {word}" for word in words[:count].tolist()) for count in (1, 2, 3)] + [" 99 98"]
    [result] = choose(model, TOKENIZER, ROWS[:1], choices)
    short, middle, long, other = np.exp(result.logprobs)
    expected = np.array([short - middle, middle - long, long, other])
    np.testing.assert_allclose(result.probabilities, expected / expected.sum(), atol=1e-6)
    assert result.index == expected.argmax() > 0 and short > middle >= long


def test_choose_as_a_stream():
    choices = [[" 11", " 12"], [" 13"], [" 14", " 15"], [""]]
    found = dict(choose_iter(MODEL, TOKENIZER, iter([*ROWS, ROWS[0]]), choices, skip={1}, errors="yield"))
    assert [found[at].text for at in (0, 2)] == [
        one.text for one in choose(MODEL, TOKENIZER, ROWS[:3:2], choices[:3:2])
    ]
    assert found.keys() == {0, 2, 3, 4} and isinstance(found[3], PadkitError) and isinstance(found[4], PadkitError)


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda rows: score(MODEL, None, rows, **FIGURES), "top_token_ids"),
        (lambda rows: generate(MODEL, TOKENIZER, rows, max_new_tokens=2, logprobs=True), "text"),
        (lambda rows: choose(MODEL, TOKENIZER, rows, [" 11", " 12"]), "index"),
    ],
)
def test_every_result_can_be_returned_from_map(call, field):
    rows = Dataset.from_dict({"ids": ROWS})
    expected = [np.asarray(getattr(result, field)).tolist() for result in call(ROWS)]
    batched = rows.map(lambda batch: {"result": call(batch["ids"])}, batched=True, batch_size=3)
    assert (
        [row["result"][field] for row in batched]
        == expected
        == list(rows.map(lambda row: call([row["ids"]])[0])[field])
    )


def test_what_a_source_gave_before_it_failed_is_not_lost():
    def source():
        yield from ROWS
        raise OSError("The disk is gone.")

    found = {}
    with pytest.raises(OSError, match="disk"):
        found.update(score_iter(MODEL, None, source()))
    assert found.keys() == {0, 1, 2, 3}


def test_each_result_of_a_stream_has_a_graph_of_its_own():
    model, oracle = tiny_model("llama"), tiny_model("llama")
    for index, result in score_iter(model, None, ROWS, requires_grad=True):
        result.token_logprobs.mean().neg().backward()
        oracle(ids := torch.tensor([ROWS[index]]), labels=ids).loss.backward()
    torch.testing.assert_close(model.lm_head.weight.grad, oracle.lm_head.weight.grad)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: generate(MODEL, None, ROWS, logprobs=5), "top_logprobs=5"),
        (lambda: generate(MODEL, None, ROWS, top_logprobs=500), "the model has 128 tokens"),
        (lambda: score(MODEL, None, ROWS, top_logprobs=500), "the model has 128 tokens"),
        (lambda: score(MODEL, TOKENIZER, ("11 12", " 13")), "one pair"),
        (lambda: score(MODEL, TOKENIZER, DataLoader(["11 12"] * 4, batch_size=2)), "DataLoader"),
        (lambda: score_iter(MODEL, TOKENIZER, DataLoader(["11 12"] * 4, batch_size=2)), "DataLoader"),
        (lambda: score_iter(MODEL, None, ROWS, skip=[True, False]), "indices"),
        (lambda: score_iter(MODEL, None, ROWS, skip=torch.tensor([True, False])), "indices"),
        (lambda: predict_iter(MODEL, None, ROWS, output="hidden_states", layer=99, errors="yield"), "layer is 99"),
        (lambda: score("gpt2", TOKENIZER, ROWS), "Load it first"),
        (lambda: generate(TOKENIZER, MODEL, ROWS), "Pass the model first"),
        (lambda: predict(MODEL, None, ROWS, max_batch_tokens=10**30), "too large"),
    ],
)
def test_mistakes_are_refused_at_the_call(call, message):
    with pytest.raises(PadkitError, match=message):
        call()
