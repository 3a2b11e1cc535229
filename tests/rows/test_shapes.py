"""Rows as people hold them. What is learnt is read back as text, and spans are checked on the characters."""

import warnings
from contextlib import nullcontext

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import DataCollatorForLanguageModeling

from hf_padkit import (
    PadkitError,
    PadkitWarning,
    UnifiedCollator,
    encode,
    generate,
    left_pad,
    predict,
    sequence_lengths,
)
from hf_padkit.rnn import SequenceCollator
from tests.support.collating import MASK, assert_same_batch, decoder_tokenizer, encoder_tokenizer
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
PLAIN, CHATTY, ENCODER = decoder_tokenizer(), decoder_tokenizer(chat_template=TEMPLATE), encoder_tokenizer()
MODEL = tiny_model("llama", vocab_size=len(PLAIN))
ASKED, ANSWERED = {"role": "user", "content": "x"}, {"role": "assistant", "content": "Hi"}


def read_and_learnt(row, tokenizer=PLAIN, **options):
    [encoded] = encode([row], tokenizer, **options)
    pairs = list(zip(encoded["input_ids"], encoded["labels"], strict=True))
    return [tokenizer.decode([token for token, label in pairs if (label != -100) == has]) for has in (False, True)]


def asked(row, tokenizer=PLAIN, **options):
    return tokenizer.decode(left_pad(tokenizer, [row], **options)["input_ids"][0])


@pytest.mark.parametrize("task", [None, "causal_lm"])
@pytest.mark.parametrize("name", ["response", "answer", "output"])
def test_an_answer_by_another_name_is_learnt_and_kept(name, task):
    row = {"prompt": "2+2=", name: "4"}
    assert read_and_learnt(row, task=task) == ["2+2=", "4</s>"]
    assert encode([row], PLAIN, task=task)[0][name] == "4"
    assert asked(row) == "2+2="
    assert read_and_learnt({"prompt": [ASKED], name: "4"}, CHATTY, task=task)[1] == "4<|end|>"
    assert_same_batch(UnifiedCollator(PLAIN, task=task)([row]), UnifiedCollator(PLAIN)(encode([row], PLAIN)))


@pytest.mark.parametrize("answer", [4, ["4"]])
def test_an_answer_that_is_no_text_is_refused(answer):
    with pytest.raises(PadkitError, match="never see its `answer`"):
        read_and_learnt({"prompt": "2+2=", "answer": answer}, task="causal_lm")


def test_a_missing_answer_is_not_learnt_and_that_is_said():
    with pytest.warns(PadkitWarning, match="never sees `answer`.*columns="):
        assert read_and_learnt({"prompt": "2+2=", "answer": None}, task="causal_lm") == ["", "2+2="]


def test_predict_reads_the_prompt_beside_an_answer_and_warns():
    with pytest.warns(PadkitWarning, match="`answer`"):
        [logits] = predict(MODEL, PLAIN, [{"prompt": "2+2=", "answer": "4"}])
    torch.testing.assert_close(logits, MODEL(torch.tensor([PLAIN("2+2=").input_ids])).logits[0])


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Greet", "output": "Hi", "source": "web"}, "Greet"),
        ({"instruction": "Greet", "input": "", "output": "Hi"}, "Greet"),
        ({"instruction": "Greet", "input": None, "output": "Hi"}, "Greet"),
        ({"instruction": "Greet", "input": "Ada", "output": "Hi"}, "Greet\n\nAda"),
        ({"instruction": "Greet", "context": "Ada", "response": "Hi", "category": "open"}, "Greet\n\nAda"),
    ],
)
def test_instructions(row, prompt):
    assert read_and_learnt(row) == [asked(row), "Hi</s>"] == [f"{prompt}\n\n", "Hi</s>"]
    chat = f"<|user|>{prompt}<|end|><|assistant|>"
    assert read_and_learnt(row, CHATTY) == [asked(row, CHATTY), "Hi<|end|>"] == [chat, "Hi<|end|>"]
    [as_target] = encode([row], ENCODER, task="seq2seq")
    assert (as_target["input_ids"], as_target["labels"]) == (ENCODER(prompt).input_ids, ENCODER("Hi").input_ids)


def test_a_row_with_text_is_read_from_it():
    instruction = "Please greet the reader warmly"
    row = {"instruction": instruction, "output": "Hello there, dear reader!"}
    text = f"{instruction}: {row['output']}"
    assert read_and_learnt(row | {"text": text}, task="causal_lm") == ["", text]


@pytest.mark.parametrize("more", [{"prompt": "a"}, {}, {"instruction": "a", "output": "b"}])
def test_preference_rows_are_refused_where_labels_are_made(more):
    with pytest.raises(PadkitError, match=r"Row 0.*DPOTrainer.*unpad"):
        encode([more | {"chosen": "b", "rejected": "c"}], PLAIN, task="causal_lm")
    row = {"prompt": "a", "chosen": "b", "rejected": "c"}
    assert (asked(row), read_and_learnt(row, columns={"completion": "chosen"})) == ("a", ["a", "b</s>"])


@pytest.mark.parametrize(
    "other",
    [
        {"query": "boats"},
        {"summary": "Ships"},
        {"body2": "x"},
        {"remark": "It is a boat with two masts"},
        {"title": "The story of the ketch"},
    ],
)
def test_unread_text_is_named_once(other):
    rows = [{"text": "A ketch has two masts"} | other] * 40
    for data in (rows, datasets.Dataset.from_list(rows)):
        with pytest.warns(PadkitWarning, match=f"`{next(iter(other))}`.*columns=") as caught:
            encode(data, PLAIN)
        assert len(caught) == 1


def test_metadata_raises_no_alarm():
    metadata = {"id": "a b c d e", "url": "https://a.example/b", "source": "web"}
    metadata |= {"label_text": "boats", "language_code": "en", "created_at": "1 May 2020, 10:00", "score": 0.5}
    assert encode([{"text": "A ketch", **metadata}], PLAIN)[0].items() >= metadata.items()


def test_columns_by_other_names():
    row, columns = {"q": "2+2=", "a": "4", "text": "Something else entirely here"}, {"prompt": "q", "completion": "a"}
    assert read_and_learnt(row, columns=columns) == ["2+2=", "4</s>"]
    assert encode([row], PLAIN, columns=columns)[0]["text"] == row["text"]
    assert asked(row, columns=columns) == asked({"q": "2+2="}, columns=columns) == "2+2="
    usual = {"prompt": "2+2=", "completion": "4"}
    assert_same_batch(UnifiedCollator(PLAIN, columns=columns)([row]), UnifiedCollator(PLAIN)([usual]))
    assert torch.equal(predict(MODEL, PLAIN, [row], columns=columns)[0], predict(MODEL, PLAIN, [usual])[0])
    assert generate(MODEL, PLAIN, [row], columns=columns) == generate(MODEL, PLAIN, ["2+2="])
    reviews = datasets.Dataset.from_dict({"review": ["a", "b"], "stars": ["one", "two"]})
    with pytest.warns(PadkitWarning, match="numbered"):
        encoded = encode(reviews, ENCODER, columns={"text": "review", "label": "stars"})
    assert (encoded["labels"], encoded.features["labels"].names) == ([0, 1], ["one", "two"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"q": "prompt"}, "keys are padkit's names"), ({"text": "body"}, "Row 0 has no column `body`"), ("q", "a dict")],
)
def test_wrong_columns_are_named(columns, message):
    with pytest.raises(PadkitError, match=message):
        encode([{"q": "a", "text": "b"}], PLAIN, columns=columns)


def test_the_advice_on_an_unknown_shape_fits_the_caller():
    for call, mentions_trainer in ((lambda rows: encode(rows, PLAIN), False), (UnifiedCollator(PLAIN), True)):
        with pytest.raises(PadkitError, match="columns=") as error:
            call([{"body": "a"}])
        assert ("Trainer" in str(error.value)) == mentions_trainer


@pytest.mark.parametrize("hold", [pd.DataFrame, dict])
def test_tables_are_rows(hold):
    columns = {"prompt": ["a", "the cat", "yes"], "completion": ["b", " sat", "no"]}
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    assert generate(MODEL, PLAIN, hold(columns)) == generate(MODEL, PLAIN, columns["prompt"])
    assert len(predict(MODEL, PLAIN, hold(columns))) == 3
    assert encode(hold(columns), PLAIN) == encode(rows, PLAIN)
    assert_same_batch(UnifiedCollator(PLAIN)(hold(columns)), UnifiedCollator(PLAIN)(rows))
    ids = hold({"input_ids": [[5, 6], [7]]})
    assert sequence_lengths(ids).tolist() == SequenceCollator()(ids).lengths.tolist() == [2, 1]


def test_a_dataframe_from_parquet(tmp_path):
    rows = [{"messages": [ASKED, ANSWERED]}, {"instruction": "a", "input": np.nan, "output": "b"}]
    pd.DataFrame(rows[:1]).to_parquet(tmp_path / "chats.parquet")
    assert encode(pd.read_parquet(tmp_path / "chats.parquet"), CHATTY) == encode(rows[:1], CHATTY)
    assert encode(pd.DataFrame(rows[1:]), PLAIN)[0]["input_ids"] == PLAIN("a\n\nb</s>").input_ids


CONTEXT = "the cat sat on the mat"


@pytest.mark.parametrize(
    ("answers", "max_length", "expected"),
    [
        ({"text": ["the mat", "mat"], "answer_start": [15, 19]}, None, "the mat"),
        ([{"text": " sat", "answer_start": 7}], 18, "sat"),
        ({"text": ["the mat"], "answer_start": [15]}, 21, "[CLS]"),
        ({"text": [], "answer_start": []}, None, "[CLS]"),
    ],
)
def test_extractive_answers(answers, max_length, expected):
    row = {"id": "7", "question": "mat", "context": CONTEXT, "answers": answers}
    with pytest.warns(PadkitWarning, match="were cut") if max_length else nullcontext():
        [encoded] = encode([row], ENCODER, max_length=max_length)
    cut = {"max_length": max_length, "truncation": "only_second"} if max_length else {}
    assert encoded["input_ids"] == ENCODER("mat", CONTEXT, **cut).input_ids
    assert ENCODER.decode(encoded["input_ids"][encoded["start_positions"] : encoded["end_positions"] + 1]) == expected
    collator = UnifiedCollator(ENCODER, task="question_answering", max_length=max_length, truncation=bool(max_length))
    assert_same_batch(collator([row]), collator([encoded]))


def test_an_answer_that_is_not_where_it_says_is_named_and_a_generator_learns_its_text():
    row = {"question": "mat", "context": CONTEXT, "answers": {"text": ["cat"], "answer_start": [0]}}
    with pytest.raises(PadkitError, match=r"Row 0.*'cat' is not at character 0"):
        encode([row], ENCODER)
    assert read_and_learnt(row, task="causal_lm") == [f"mat\n\n{CONTEXT}\n\n", "cat</s>"]


def test_predict_reads_what_encode_reads():
    rows = [{"prompt": "x", "messages": [ASKED, ANSWERED]}, {"sentence": "a b"}, {"premise": "a", "hypothesis": "b"}]
    for logits, row in zip(predict(MODEL, CHATTY, rows), encode(rows, CHATTY), strict=True):
        torch.testing.assert_close(logits, MODEL(torch.tensor([row["input_ids"]])).logits[0])
    assert asked(rows[0], CHATTY) == "<|user|>x<|end|><|assistant|>"


def test_an_option_of_the_template_is_sent_to_its_place():
    with pytest.raises(PadkitError, match=r"chat_template_kwargs=\{'enable_thinking': False\}"):
        generate(MODEL, CHATTY, [[ASKED]], enable_thinking=False)


@pytest.mark.parametrize("kind", ["raw", "offsets", "ids"])
@pytest.mark.parametrize("sentencepiece", [None, False, True])
def test_whole_words_are_masked_together(kind, sentencepiece):
    tokenizer = ENCODER
    if sentencepiece is not None:
        tokenizer = decoder_tokenizer(sentencepiece=sentencepiece, mask_token="<|eom|>")
    text = " ".join(["quick brown foxes jump"] * 50)
    encoded = tokenizer(text, return_offsets_mapping=True)
    row = {"raw": {"text": text}, "offsets": dict(encoded), "ids": {"input_ids": encoded.input_ids}}[kind]
    batch = UnifiedCollator(tokenizer, task="masked_lm", whole_word_mask=True, mlm_probability=0.3, seed=0)([row])
    chosen, words = (batch["labels"][0] != -100).tolist(), encoded.word_ids()
    by_word = {(word, masked) for word, masked in zip(words, chosen, strict=True) if word is not None}
    assert len(by_word) == 200
    assert 40 < sum(masked for _, masked in by_word) < 80
    assert (batch["input_ids"][0][chosen] == tokenizer.mask_token_id).all()
    assert "offset_mapping" not in batch


def test_whole_words_are_the_stock_collators():
    row = dict(ENCODER("abc d ef " * 30, return_offsets_mapping=True, return_special_tokens_mask=True))
    with warnings.catch_warnings(action="ignore"):
        stock = DataCollatorForLanguageModeling(ENCODER, whole_word_mask=True, mlm_probability=0.5, seed=0)
    ours = UnifiedCollator(ENCODER, task="masked_lm", whole_word_mask=True, mlm_probability=0.5, seed=0)
    # Two neighbours are of one word if no draw ever parts them.
    parted = [(collate([row] * 40)["input_ids"] == MASK).diff().any(0) for collate in (ours, stock)]
    assert torch.equal(*parted)
