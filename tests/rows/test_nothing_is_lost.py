"""Columns and forms of a row that have a meaning. Each is read alike by every entry point, or refused."""

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset
from transformers import (
    MBart50Tokenizer,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    WhisperFeatureExtractor,
)

from hf_padkit import (
    PadkitError,
    PadkitTrainer,
    PadkitTrainerMixin,
    PadkitWarning,
    UnifiedCollator,
    choose,
    encode,
    generate,
    predict,
    score,
)
from hf_padkit.rows.branches import each_branch
from tests.support.chat_templates import assistant, labelled, tokenizer_for, tokenizer_with, user
from tests.support.collating import decoder_tokenizer, encoder_tokenizer
from tests.support.training import arguments, numeral_tokenizer
from tests.support.vision import IMAGE, picture, template, tiny_vlm
from tests.support.zoo import tiny_model

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize(
    ("beside", "named"),
    [
        ({"documents": [{"title": "Trains", "text": "At six"}]}, "documents"),
        ({"tools": [{"type": "function", "function": {"name": "look", "parameters": {}}}]}, "tools"),
    ],
)
def test_what_the_template_never_prints_is_refused(beside, named):
    with pytest.raises(PadkitError, match=f"Row 0: the chat template drops the row's {named}"):
        encode([{"messages": [user("When?"), assistant("Soon.")]} | beside], tokenizer_with(CHATML))


@pytest.mark.newest
@pytest.mark.parametrize("name", ["gemma3", "llama3_1", "phi3", "qwen3"])
def test_a_system_message_that_is_printed_in_another_turn_counts_as_printed(name):
    tokenizer = tokenizer_for(name)
    [row] = encode([{"system": "Be brief", "messages": [user("When?"), assistant("Soon.")]}], tokenizer)
    assert "Be brief" in tokenizer.decode(row["input_ids"])


def test_a_system_message_that_is_printed_with_the_last_question_is_learnt_from_in_each_turn():
    """As Mistral's templates do it: only while that question ends the chat."""
    tokenizer = tokenizer_with(
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    chat = [user("When?"), assistant("Soon."), user("Where?"), assistant("Here.")]
    [row] = encode([{"system": "Be brief", "messages": chat}], tokenizer)
    assert [(tokenizer.decode(one["input_ids"]), labelled(tokenizer, one)) for one in each_branch(row, 0)] == [
        ("[INST]Be brief\n\nWhen?[/INST]Soon.</s>", ["Soon.</s>"]),
        ("[INST]When?[/INST]Soon.</s>[INST]Be brief\n\nWhere?[/INST]Here.</s>", ["Here.</s>"]),
    ]


@pytest.mark.parametrize(
    "row", [{"title": "cat", "content": "the mat"}, {"question": "which", "A": "cat", "answer": "A"}]
)
def test_a_likely_part_of_the_text_is_named(row):
    with pytest.warns(PadkitWarning, match="`title`|`A`"):
        encode([row], decoder_tokenizer())


def test_predict_reads_a_response():
    tokenizer = decoder_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer))
    [logits] = predict(model, tokenizer, [{"prompt": "the cat", "response": " sat on"}])
    assert len(logits) >= len(tokenizer("the cat sat on")["input_ids"])


def classifier(*names):
    return tiny_model(
        "bert", "seq_cls", id2label=dict(enumerate(names)), label2id={name: at for at, name in enumerate(names)}
    )


@pytest.mark.parametrize("kind", [Trainer, PadkitTrainer])
@pytest.mark.parametrize("encoded", [False, True])
def test_classes_are_matched_with_the_models_by_name(tmp_path, kind, encoded):
    tokenizer, model, texts = encoder_tokenizer(), classifier("NEGATIVE", "POSITIVE"), ["good", "bad film", "fine"]
    rows = Dataset.from_dict({"text": texts, "label": [0, 1, 0]})
    rows = rows.cast_column("label", ClassLabel(names=["positive", "negative"]))
    losses = [
        model(**tokenizer(text, return_tensors="pt"), labels=torch.tensor([label])).loss.item()
        for text, label in zip(texts, [1, 0, 1], strict=True)
    ]
    trainer = kind(model, arguments(tmp_path), UnifiedCollator(tokenizer))
    found = trainer.evaluate(encode(rows, tokenizer) if encoded else rows)["eval_loss"]
    assert found == pytest.approx(np.mean(losses), rel=1e-5)


def test_text_labels_get_the_models_numbers_after_encode_too():
    tokenizer, rows = encoder_tokenizer(), [{"text": "a", "label": "pos"}, {"text": "b", "label": "neg"}]
    with pytest.warns(PadkitWarning, match="numbered in this order"):
        encoded = encode(rows, tokenizer)
    batch = UnifiedCollator(tokenizer, model=classifier("pos", "neg"))(encoded)
    assert batch["labels"].tolist() == [0, 1] and "label_names" not in batch
    with pytest.warns(PadkitWarning, match="numbered in this order"):
        numerals = encode([{"text": "a", "label": str(number)} for number in range(11)], tokenizer)
    assert UnifiedCollator(tokenizer)(numerals)["labels"].tolist() == list(range(11))


def test_a_row_names_its_languages():
    words = [(word, 0.0) for word in ("<s>", "<pad>", "</s>", "<unk>", "▁Katze", "▁chat")]
    tokenizer = MBart50Tokenizer(vocab=words, src_lang="en_XX", tgt_lang="ro_RO")
    theirs = MBart50Tokenizer(vocab=words, src_lang="de_DE", tgt_lang="fr_XX")("Katze", text_target="chat")
    plain = {"source": "Katze", "target": "chat"}
    named, unnamed = encode([plain | {"src_lang": "de_DE", "tgt_lang": "fr_XX"}, plain], tokenizer)
    assert (named["input_ids"], named["labels"]) == (theirs["input_ids"], theirs["labels"])
    assert unnamed["labels"] == tokenizer(text_target="chat")["input_ids"] != theirs["labels"]
    assert (tokenizer.src_lang, tokenizer.tgt_lang) == ("en_XX", "ro_RO")
    model = tiny_model("m2m_100", "seq2seq", vocab_size=len(tokenizer))
    [answer] = generate(model, tokenizer, [{"source": "Katze", "tgt_lang": "fr_XX"}], max_new_tokens=3)
    assert answer.token_ids[0] == theirs["labels"][0]
    with pytest.raises(PadkitError, match="Row 0: `src_lang` is 'de'"):
        encode([plain | {"src_lang": "de"}], tokenizer)
    with pytest.raises(PadkitError, match="never see its `tgt_lang`"):
        encode([plain | {"tgt_lang": "fr_XX"}], encoder_tokenizer())


@pytest.mark.parametrize("given", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_whole_numbers_are_the_same_sound_as_floats(given):
    samples, extractor = (8000 * np.sin(np.arange(4000) / 9)).astype(np.int16), WhisperFeatureExtractor(chunk_length=1)
    batch = UnifiedCollator(extractor)([{"audio": {"array": given(samples), "sampling_rate": 16000}}])
    expected = extractor(samples / 32768, sampling_rate=16000, return_tensors="pt")["input_features"]
    torch.testing.assert_close(batch["input_features"], expected)


def test_an_encoded_row_is_a_prompt_without_its_answer(tmp_path):
    class Generating(PadkitTrainerMixin, Seq2SeqTrainer):
        pass

    tokenizer, model = numeral_tokenizer(), tiny_model("llama")
    rows = [{"prompt": "11 12 13", "completion": " 14 15"}, {"prompt": "21 22", "completion": " 23"}]
    expected = [one.token_ids for one in generate(model, tokenizer, ["11 12 13", "21 22"], max_new_tokens=4)]
    encoded = encode(rows, tokenizer)
    assert [one.token_ids for one in generate(model, tokenizer, encoded, max_new_tokens=4)] == expected
    args = arguments(tmp_path, Seq2SeqTrainingArguments, predict_with_generate=True)
    found = Generating(model, args, processing_class=tokenizer).predict(rows, max_new_tokens=4).predictions
    for row, prompt, answer in zip(found.tolist(), ([11, 12, 13], [21, 22]), expected, strict=True):
        assert [token for token in row if token > 0] == [token for token in prompt + answer if token > 0]


def test_generate_stops_where_the_template_ends_a_turn():
    tokenizer = tokenizer_with(CHATML)
    model = tiny_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    chat = [user("Cat in Dutch?")]
    script = tokenizer("kat<|im_end|>\n<|im_start|>user\nmore")["input_ids"]

    def answer(prompt, length):
        def speak(ids, scores):
            return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(script[ids.shape[1] - length]), 0)

        return generate(model, tokenizer, [prompt], logits_processor=[speak], max_new_tokens=len(script))[0].text

    assert answer(chat, len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])) == "kat"
    assert answer("Cat", 3) == "kat\nuser\nmore"


def test_the_space_after_a_context_goes_with_the_word():
    tokenizer = decoder_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer))
    ours, expected = score(model, tokenizer, [("the cat sat on ", "the mat"), ("the cat sat on", " the mat")])
    torch.testing.assert_close(ours.token_logprobs, expected.token_logprobs)


def test_the_three_forms_of_a_chat_are_read_alike():
    tokenizer = tokenizer_with(CHATML)
    model = tiny_model("llama", vocab_size=len(tokenizer))
    chat = [user("France?"), assistant("The capital is")]
    ids = tokenizer("<|im_start|>user\nFrance?<|im_end|>\n<|im_start|>assistant\nThe capital is Paris")["input_ids"]
    expected = model(torch.tensor([ids])).logits[0, -7:-1].log_softmax(-1)[range(6), ids[-6:]].sum().item()
    for choice in choose(model, tokenizer, [chat, {"messages": chat}, {"prompt": chat}], [" Paris", " Rome"]):
        assert float(choice.logprobs[0]) == pytest.approx(expected, abs=1e-3)
    for messages in (chat, chat[:1]):
        first, *others = predict(model, tokenizer, [messages, {"messages": messages}, {"prompt": messages}])
        torch.testing.assert_close(others, [first, first])


def test_image_tags_put_each_image_in_its_turn():
    _, processor = tiny_vlm("gemma3")
    images = [picture(16, 16, seed) for seed in (1, 2)]
    tagged = [user("<image>11"), assistant("12"), user("<image>13"), assistant("14")]
    in_parts = [
        message | {"content": [{"type": "image"}] * (message["role"] == "user") + [{"type": "text", "text": text}]}
        for message, text in zip(tagged, ["11", "12", "13", "14"], strict=True)
    ]
    expected = processor(images, processor.apply_chat_template(in_parts), return_tensors="pt")
    batch = UnifiedCollator(processor, task="causal_lm")([{"messages": tagged, "images": images}])
    for name in ("input_ids", "pixel_values"):
        torch.testing.assert_close(batch[name], expected[name])


@pytest.mark.parametrize("encoded", [False, True])
def test_each_branch_sees_the_images_before_it(encoded):
    model, processor = tiny_vlm("llava")
    thought = "{{ m.reasoning_content ~ ' ' if m.reasoning_content and loop.last }}{% for part"
    processor.chat_template = template("<image>").replace("{% for part", thought)
    images = [picture(16, 16, seed) for seed in (1, 2)]
    chat = [user("<image>11"), assistant("12", reasoning_content="31"), user("<image>13")]
    chat += [assistant("14", reasoning_content="32")]
    rows = [{"messages": chat, "images": images}]
    alone = [{"messages": chat[:2], "images": images[:1]}, rows[0]]
    expected = score(model, processor, encode(alone, processor, train_on="last"))
    rows = encode(rows, processor) if encoded else rows
    if encoded:
        assert [list(branch["input_ids"]).count(IMAGE) for branch in each_branch(rows[0], 0)] == [16, 32]
    [found] = score(model, processor, rows)
    torch.testing.assert_close(found.token_logprobs, torch.cat([one.token_logprobs for one in expected]))
    loss = model(**UnifiedCollator(processor, model=model)(rows)).loss
    torch.testing.assert_close(loss, -found.token_logprobs.mean())
