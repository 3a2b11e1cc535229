import pickle

import pytest
import torch

from hf_padkit import PadkitError, PadkitWarning, choose, generate, predict, score
from tests.support.chat_templates import assistant, user
from tests.support.collating import decoder_tokenizer
from tests.support.counting import positions_embedded_by, positions_returned_by
from tests.support.vision import alone, image_rows, tiny_vlm
from tests.support.zoo import tiny_model

CHATML = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ cue }}{% endif %}"
)
INST = (
    "{% for m in messages %}"
    "{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content + '</s>' }}{% endfor %}"
)
PROMPTS = ["the cat sat on the", "Answer:", "then there"]
CHOICES = [" yes", " no", " the other one"]


def build(name="llama", head="causal_lm", **options):
    return tiny_model(name, head, vocab_size=300), decoder_tokenizer(**options)


def logprob(model, context, tokens):
    if model.config.is_encoder_decoder:
        return -model(torch.tensor([context]), labels=torch.tensor([tokens])).loss.item() * len(tokens)
    logprobs = model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(tokens)), tokens].sum().item()


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("name", ["llama", pytest.param("lfm2", marks=pytest.mark.newest), "t5"])
@pytest.mark.parametrize("form", [str, lambda text: {"prompt": text}, "ids"], ids=["text", "row", "ids"])
def test_each_choice_gets_its_own_log_probability(name, form):
    model, tokenizer = build(name, "seq2seq" if name == "t5" else "causal_lm")
    prompts = [ids_of(tokenizer, one) if form == "ids" else form(one) for one in PROMPTS]
    for prompt, result in zip(PROMPTS, choose(model, tokenizer, prompts, CHOICES), strict=True):
        expected = torch.tensor([logprob(model, ids_of(tokenizer, prompt), ids_of(tokenizer, one)) for one in CHOICES])
        assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        assert result.probabilities == pytest.approx(expected.softmax(0).tolist(), abs=1e-3)
        assert (result.index, result.text) == (expected.argmax(), CHOICES[expected.argmax()])
        assert pickle.loads(pickle.dumps(result)) == result


def test_each_distinct_token_is_computed_once_and_one_row_of_logits_for_each_prompt():
    model, tokenizer = build()
    beginning = list(range(10, 90))
    computed, logits = positions_embedded_by(model), positions_returned_by(model.lm_head)
    choose(model, tokenizer, [[*beginning, 100 + at, 7] for at in range(6)], ["a", "b", "c", "d"])
    assert sum(computed) == 80 + 6 * 2
    assert sum(logits) <= 6 + 1


def test_each_prompt_may_have_its_own_choices():
    model, tokenizer = build()
    results = choose(model, tokenizer, PROMPTS[:2], [CHOICES, CHOICES[1:2]])
    assert [len(one.logprobs) for one in results] == [3, 1]
    assert (results[1].text, results[1].probabilities) == (" no", [1.0])


@pytest.mark.parametrize(
    ("template", "chat", "context", "answer"),
    [
        (CHATML, [user("the cat")], "<|user|>the cat<|end|><|assistant|>!", "yes"),
        (CHATML, [user("the cat"), assistant("Answer:")], "<|user|>the cat<|end|><|assistant|>Answer:", "yes"),
        (INST, [user("the cat")], "[I] the cat [/I]", " yes"),
    ],
)
def test_a_chats_answer_is_scored_as_the_template_writes_it_and_with_no_end_token(template, chat, context, answer):
    (model, tokenizer), options = build(chat_template=template), {"chat_template_kwargs": {"cue": "!"}}
    expected = logprob(model, ids_of(tokenizer, context), tokens := ids_of(tokenizer, answer))
    [scored] = score(model, tokenizer, [(chat, "yes")], **options)
    assert (scored.token_ids, scored.logprob) == (tokens, pytest.approx(expected, abs=1e-3))
    assert choose(model, tokenizer, [chat], ["yes", "no"], **options)[0].logprobs[0] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.newest
def test_a_prompt_with_an_image():
    (model, processor), rows = tiny_vlm("llava"), image_rows("llava", (1, 0))
    results = choose(model, processor, [row["messages"][:1] for row in rows], ["20", "31"])
    for row, result in zip(rows, results, strict=True):
        logprobs = model(**alone(processor, row, as_prompt=True)).logits[0, -1].log_softmax(-1)
        expected = logprobs[processor.tokenizer.convert_tokens_to_ids(["20", "31"])]
        assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_cut_leaves_all_choices_the_same_prompt():
    (model, tokenizer), prompt = build(), list(range(10, 50))
    tokens = [ids_of(tokenizer, one) for one in CHOICES]
    kept = prompt[max(map(len, tokens)) - 20 :]
    [result] = choose(model, tokenizer, [prompt], CHOICES, truncation=True, max_input_length=20)
    assert result.logprobs == pytest.approx([logprob(model, kept, own) for own in tokens], abs=1e-3)
    with pytest.raises(PadkitError, match=r"Input 0 .*max_input_length"):
        choose(model, tokenizer, [prompt], CHOICES, max_input_length=20)


def test_with_a_stride_a_choice_gets_what_score_gives():
    (model, tokenizer), options = build(), {"stride": 2, "max_input_length": 4}
    expected = [one.logprob for one in score(model, tokenizer, [(PROMPTS[0], one) for one in CHOICES], **options)]
    assert choose(model, tokenizer, PROMPTS[:1], CHOICES, **options)[0].logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "choices", ["yes", [], [" yes", ""], [1, 2], [CHOICES], {"a", "b"}, None, [CHOICES, [], CHOICES]]
)
def test_wrong_choices_are_refused(choices):
    with pytest.raises(PadkitError, match="choices"):
        choose(*build(), PROMPTS, choices)


@pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")
def test_predict_opens_the_assistants_turn_unless_the_chat_ends_in_an_answer():
    (model, tokenizer), chat = build(chat_template=CHATML), [user("the cat")]

    def assert_read_as(text, row, **options):
        expected = model(torch.tensor([ids_of(tokenizer, text)])).logits[0]
        torch.testing.assert_close(predict(model, tokenizer, [row], **options)[0], expected, atol=1e-4, rtol=0)

    closed = "<|user|>the cat<|end|>"
    assert_read_as(f"{closed}<|assistant|>", {"prompt": chat})
    assert_read_as(f"{closed}<|assistant|>?", chat, add_generation_prompt=True, chat_template_kwargs={"cue": "?"})
    assert_read_as(closed, {"prompt": chat}, add_generation_prompt=False)
    assert_read_as(f"{closed}<|assistant|>no<|end|>", [*chat, assistant("no")])
    for form in (chat, {"messages": chat}):
        assert_read_as(f"{closed}<|assistant|>", form)


def test_a_generated_text_keeps_its_first_space_unless_it_answers_a_chat():
    model, tokenizer = build(sentencepiece=True, chat_template=CHATML)
    only_the = {"max_new_tokens": 1, "sequence_bias": [[[tokenizer.convert_tokens_to_ids("▁the")], 1e3]]}
    prompts = ["cat", ids_of(tokenizer, "cat"), [user("cat")]]
    assert [one.text for one in generate(model, tokenizer, prompts, **only_the)] == [" the", " the", "the"]
    begun = [user("cat"), assistant("on")]
    assert generate(model, tokenizer, [begun], continue_final_message=True, **only_the)[0].text == " the"


@pytest.mark.parametrize(
    ("option", "advice"),
    [("batch_size", "max_batch_tokens"), ("max_tokens", "max_new_tokens"), ("stop", "stop_strings"),
     ("return_token_timestamps", "model.generate"), ("return_segments", "model.generate")],
)  # fmt: skip
def test_an_option_of_another_library_is_refused_with_padkits_way(option, advice):
    with pytest.raises(PadkitError, match=f"{option}.*{advice}"):
        generate(*build(), PROMPTS, **{option: 4})


@pytest.mark.parametrize(
    ("column", "advice"), [("temperature", "generation_kwargs"), ("max_tokens", "max_new_tokens"), ("seed", "seed=")]
)
def test_a_column_that_looks_like_an_option_is_not_ignored_in_silence(column, advice):
    with pytest.warns(PadkitWarning, match=f"Prompt 1 .*`{column}`.*{advice}"):
        generate(*build(), [{"prompt": "a", column: None}, {"prompt": "a", column: 1}], max_new_tokens=1)


@pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")
def test_a_question_with_its_answer_is_a_prompt_with_its_completion():
    (model, tokenizer), row = build(), {"question": "the cat", "answer": " sat"}
    assert score(model, tokenizer, [row])[0].token_ids == [*ids_of(tokenizer, " sat"), tokenizer.eos_token_id]
    assert generate(model, tokenizer, [row], max_new_tokens=2) == generate(
        model, tokenizer, ["the cat"], max_new_tokens=2
    )
    with pytest.raises(PadkitError, match="columns="):
        score(model, tokenizer, [row | {"choices": [" sat", " ran"]}])


@pytest.mark.parametrize("call", [predict, score, lambda *given: generate(*given, max_new_tokens=1)])
@pytest.mark.parametrize(("side", "pad"), [("right", "<|eom|>"), ("left", "</s>")])
@pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")
def test_padded_ids_without_their_mask_are_refused(call, side, pad):
    model, tokenizer = build(pad_token=pad, padding_side=side)
    padded = tokenizer(PROMPTS, padding=True)
    with pytest.raises(PadkitError, match="padding would be read as text"):
        call(model, tokenizer, padded["input_ids"])
    call(model, tokenizer, padded)
    call(model, tokenizer, [[20, 21, 2], [22, 23, 2]])
