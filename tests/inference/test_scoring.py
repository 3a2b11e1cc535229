"""The oracle is the log-softmax of each input's full logits, alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy

from hf_padkit import PadkitError, encode, predict, score
from hf_padkit.models import sparse_head
from hf_padkit.models.running_pass import running_pass
from tests.support.collating import decoder_tokenizer
from tests.support.counting import positions_embedded_by, positions_returned_by
from tests.support.training import gradient_of, relative_error
from tests.support.zoo import shared_model, tiny_model, token_rows

SHOTS, *QUESTIONS = token_rows([20, 6, 3, 9], seed=1)
PAIRS = [(SHOTS + question, answer) for question in QUESTIONS for answer in token_rows([1, 4, 2], seed=len(question))]
PAIRS += [PAIRS[1], (SHOTS[:5], SHOTS[5:9]), ([11], [12, 13])]
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TOKENIZER = decoder_tokenizer(frame="<s> $A", chat_template=TEMPLATE)


def alone(model, context, continuation):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([context]), labels=torch.tensor([continuation])).logits[0]
    else:
        logits = model(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
    logprobs = -cross_entropy(logits, torch.tensor(continuation, dtype=torch.int64), reduction="none")
    return logprobs, logits.argmax(-1).tolist() == continuation


def assert_as_alone(results, model, pairs):
    for result, (context, continuation) in zip(results, pairs, strict=True):
        logprobs, greedy = alone(model, context, continuation)
        torch.testing.assert_close(result.token_logprobs, logprobs.detach(), atol=2e-4, rtol=0)
        assert (result.token_ids, result.is_greedy) == (continuation, greedy)
        assert result.logprob == pytest.approx(logprobs.sum().item(), abs=1e-3)


@pytest.mark.parametrize("budget", [None, 30])
@pytest.mark.parametrize(
    "pair",
    [
        *(
            (name, "causal_lm")
            for name in ("llama", "gpt2", "gemma2", "cohere", "granite", "mixtral", "bloom", "mamba")
        ),
        ("t5", "seq2seq"),
        ("marian", "seq2seq"),
        ("m2m_100", "seq2seq"),
        ("nllb-moe", "seq2seq"),
        ("seamless_m4t", "seq2seq"),
    ],
    ids="-".join,
)
def test_pairs(pair, budget):
    model = shared_model(*pair)
    assert_as_alone(score(model, None, PAIRS, max_batch_tokens=budget), model, PAIRS)


WINDOWED = tiny_model("mistral", sliding_window=14)


@given(st.lists(st.lists(st.integers(10, 11), min_size=2, max_size=9), min_size=2, max_size=8), st.integers(8, 200))
def test_any_tree_under_a_sliding_window(paths, budget):
    rows = [[token for step in path for token in range(step, step + 40, 8)] for path in paths]
    assert_as_alone(score(WINDOWED, None, rows, max_batch_tokens=budget), WINDOWED, [(r[:1], r[1:]) for r in rows])


def test_each_distinct_token_is_computed_once_and_only_what_is_read_reaches_the_head(monkeypatch):
    model = tiny_model("llama")
    embedded = positions_embedded_by(model)
    score(model, None, PAIRS)
    embedded.clear()
    projected, linear = [], torch.nn.functional.linear

    def counting(states, weight, *rest):
        projected.extend(
            [states.shape[:-1].numel()] * (weight is model.lm_head.weight and not running_pass().is_a_check)
        )
        return linear(states, weight, *rest)

    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    monkeypatch.setitem(sparse_head._LOGITS_AT_A_TIME, "cpu", 4 * model.config.vocab_size)
    results = score(model, None, PAIRS)
    read = {tuple((one + other)[:end]) for one, other in PAIRS for end in range(len(one), len(one) + len(other))}
    assert sum(embedded) == len({beginning[:end] for beginning in read for end in range(1, len(beginning) + 1)})
    assert (sum(projected), max(projected)) == (len(read), 4)
    assert_as_alone(results, model, PAIRS)


def test_rows_with_a_loss_mask_share_their_beginnings():
    model = tiny_model("llama")
    rows = [{"input_ids": one + other, "loss_mask": [0] * len(one) + [1] * len(other)} for one, other in PAIRS]
    embedded, results = positions_embedded_by(model), score(model, None, rows)
    assert sum(embedded) < sum(len(row["input_ids"]) for row in rows) / 2
    assert_as_alone(results, model, PAIRS)


def test_a_model_whose_head_does_more_gets_its_own_logits():
    model = tiny_model("llama")
    model.register_forward_hook(lambda _, __, output: output.logits.clamp_(max=1.0) is None or None)
    assert_as_alone(score(model, None, PAIRS), model, PAIRS)


def test_long_rows_under_dynamic_rope_share_with_none_of_another_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    results = score(tiny_model("llama", rope_parameters=rope, max_position_embeddings=26), None, PAIRS)
    for result, pair in zip(results, PAIRS, strict=True):
        assert_as_alone([result], tiny_model("llama", rope_parameters=rope, max_position_embeddings=26), [pair])


def test_texts_pairs_rows_and_chats_in_one_call():
    model = tiny_model("llama", vocab_size=len(TOKENIZER))
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
    rows = [{"prompt": "the cat", "response": " sat", "score": 0.5}, {"messages": chat}]
    *first, as_row, as_chat = score(model, TOKENIZER, ["the cat sat", ("the cat", " sat"), rows[0], chat])
    whole, context = TOKENIZER("the cat sat").input_ids, TOKENIZER("the cat").input_ids
    assert_as_alone(first, model, [(whole[:1], whole[1:]), (context, whole[len(context) :])])
    for result, row in zip((as_row, as_chat), encode(rows, TOKENIZER), strict=True):
        loss = model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss
        assert -result.token_logprobs.mean().item() == pytest.approx(loss.item(), rel=1e-5)
        assert result.token_ids == [label for label in row["labels"] if label != -100]


def test_an_encoder_decoder_scores_its_target_without_an_end_token():
    tokenizer = decoder_tokenizer(frame="$A </s>")
    model = tiny_model("t5", "seq2seq", vocab_size=len(tokenizer))
    expected = [(tokenizer("the cat").input_ids, tokenizer("sat").input_ids[:-1])]
    assert_as_alone(score(model, tokenizer, [("the cat", "sat")]), model, expected)
    with pytest.raises(PadkitError, match="Input 0 has no target"):
        score(model, tokenizer, ["the cat"])


@pytest.mark.parametrize("length", [5, 16, 17, 22, 41])
def test_a_sliding_window_scores_each_token_once(length):
    model, [ids] = tiny_model("gpt2", n_positions=16), token_rows([length])
    [result], expected, done = score(model, None, [ids], stride=6), [], 1
    for start in range(0, length, 6):
        if done < (end := min(start + 16, length)):
            expected.append(alone(model, ids[start:done], ids[done:end])[0])
            done = end
    assert result.token_ids == ids[1:]
    torch.testing.assert_close(result.token_logprobs, torch.cat(expected).detach(), atol=1e-4, rtol=0)


def test_a_cut_takes_the_beginning_of_the_context():
    model, (context, continuation) = tiny_model("gpt2", n_positions=16), PAIRS[1]
    with pytest.raises(PadkitError, match="hard limit"):
        score(model, None, [PAIRS[1]])
    assert_as_alone(score(model, None, [PAIRS[1]], truncation=True), model, [(context[-12:], continuation)])


@pytest.mark.parametrize("adapted", [False, True])
def test_gradients(adapted):
    model = tiny_model("llama", tie_word_embeddings=not adapted).train()
    if adapted:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))
    results = score(model, None, PAIRS, requires_grad=True, max_batch_tokens=40)
    sum(weight * result.token_logprobs.sum() for weight, result in enumerate(results)).backward()
    ours = gradient_of(model)
    model.zero_grad()
    sum(weight * alone(model, *pair)[0].sum() for weight, pair in enumerate(PAIRS)).backward()
    assert relative_error(ours, gradient_of(model)) < 1e-4
    assert model.training


@pytest.mark.parametrize("pooling", [None, "mean", "max", "first", "last"])
@pytest.mark.parametrize("pair", [("llama", "causal_lm"), ("gemma2", "causal_lm"), ("bert", "masked_lm")], ids="-".join)
def test_predict_shares_beginnings_and_pools_logits_without_holding_them(pair, pooling, monkeypatch):
    model, rows = tiny_model(*pair), [context + continuation for context, continuation in PAIRS]
    monkeypatch.setitem(sparse_head._LOGITS_AT_A_TIME, "cpu", 7 * model.config.vocab_size)
    returned = positions_returned_by(model.get_output_embeddings())
    predict(model, None, rows, pooling=pooling)
    returned.clear()
    results = predict(model, None, rows, pooling=pooling)
    assert max(returned) <= len(rows) or not pooling
    reduce = {"mean": lambda s: s.mean(0), "max": lambda s: s.amax(0), "first": lambda s: s[0], "last": lambda s: s[-1]}
    expected = [reduce.get(pooling, lambda s: s)(model(torch.tensor([ids])).logits[0]) for ids in rows]
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([("a", "b"), ("", "b")], {}, "Input 1 has an empty context"),
        ([([5], [])], {}, "Input 0 has an empty continuation"),
        ([("a", [5])], {}, "one form"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], {}, "preference"),
        (["a"], {"stride": 8, "max_input_length": 8}, "less than the window"),
        ([([5], [6] * 9)], {"truncation": True, "max_input_length": 8}, "Input 0 has a continuation of 9"),
    ],
)
def test_bad_inputs_are_named(inputs, options, message):
    with pytest.raises(PadkitError, match=message):
        score(tiny_model("llama", vocab_size=len(TOKENIZER)), TOKENIZER, inputs, **options)


def test_a_model_that_does_not_generate_is_refused():
    with pytest.raises(PadkitError, match="AutoModelForCausalLM"):
        score(tiny_model("bert", "masked_lm"), None, [[11, 12]])
