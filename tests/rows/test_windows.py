"""Long rows as windows. The oracles are the tokenizer's own overflowing windows and the labels of the whole row."""

import datasets
import pytest
import torch

from hf_padkit import LengthGroupedBatchSampler, PadkitError, PadkitTrainer, PadkitWarning, UnifiedCollator, encode
from tests.support.collating import CLS, decoder_tokenizer, encoder_tokenizer, state_of
from tests.support.training import arguments, assert_exact_steps, numeral_tokenizer, problem

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

ENCODER, BARE = encoder_tokenizer(), decoder_tokenizer()
OPENED, CLOSED = decoder_tokenizer(frame="<s> $A"), decoder_tokenizer(sentencepiece=True, frame="<s> $A </s>")
TEXT = "a quick brown fox jumps over my lazy dog"
HOLDERS = {
    "list": list,
    "dataset": datasets.Dataset.from_list,
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
}


def overflowing(tokenizer, *texts, size, overlap, **options):
    cut = "only_second" if len(texts) == 2 else True
    return tokenizer(*texts, truncation=cut, max_length=size, stride=overlap, return_overflowing_tokens=True, **options)


def learnt(rows, first=1):
    return [label for row in rows for label in row["labels"][first:] if label != -100]


@pytest.mark.parametrize("tokenizer", [BARE, OPENED, CLOSED])
@pytest.mark.parametrize("add_eos", [False, True])
@pytest.mark.parametrize("overlap", [0, 1, 5])
def test_texts_get_the_tokenizers_windows_and_each_label_once(tokenizer, overlap, add_eos):
    for length in range(1, len(TEXT), 3):
        text = TEXT[:length]
        rows = encode(
            [{"text": text + "x"}], tokenizer, task="causal_lm", max_length=8, overlap=overlap, add_eos=add_eos
        )
        text += "x</s>" if add_eos and tokenizer is not CLOSED else "x"
        windows = overflowing(tokenizer, text, size=8, overlap=overlap)
        assert [row["input_ids"] for row in rows] == windows["input_ids"]
        assert [row["attention_mask"] for row in rows] == windows["attention_mask"]
        loses_one_at_each_cut = tokenizer is BARE and not overlap
        whole = tokenizer(text).input_ids
        assert learnt(rows) == [token for at, token in enumerate(whole) if at and (at % 8 or not loses_one_at_each_cut)]
        assert all(
            label in (-100, token) for row in rows for token, label in zip(row["input_ids"], row["labels"], strict=True)
        )


@pytest.mark.parametrize("holder", HOLDERS)
def test_windows_keep_the_other_columns_and_the_number_of_their_row(holder):
    rows = [{"text": TEXT[: 1 + at % 13], "id": f"d{at}", "label": at % 3} for at in range(1030)]
    before = state_of(ENCODER)
    windows = list(encode(HOLDERS[holder](rows), ENCODER, max_length=8, overlap=2))
    assert state_of(ENCODER) == before
    expected = overflowing(encoder_tokenizer(), [row["text"] for row in rows], size=8, overlap=2)
    owners = expected.pop("overflow_to_sample_mapping")
    assert windows == [
        {name: cells[at] for name, cells in expected.items()}
        | {"id": f"d{owner}", "labels": owner % 3, "row_index": owner}
        for at, owner in enumerate(owners)
    ]


@pytest.mark.parametrize("overlap", [0, 3])
def test_a_tag_stays_on_the_first_token_of_its_word_in_the_first_window_that_holds_it(overlap):
    words = TEXT.split()
    rows = encode([{"tokens": words, "tags": list(range(len(words)))}], ENCODER, max_length=7, overlap=overlap)
    expected, seen = overflowing(ENCODER, words, size=7, overlap=overlap, is_split_into_words=True), {None}
    assert [row["input_ids"] for row in rows] == expected["input_ids"]
    for at, row in enumerate(rows):
        for word, label in zip(expected.word_ids(at), row["labels"], strict=True):
            assert label == (-100 if word in seen else word)
            seen.add(word)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_window_is_labelled_with_the_answer_if_it_holds_all_of_it(holder):
    spans = [(TEXT.index(text), text) for text in ("a", "fox jumps", "over", "dog")]
    answers = [*({"text": [text], "answer_start": [start]} for start, text in spans), {"text": [], "answer_start": []}]
    rows = [{"question": "who", "context": TEXT, "answers": one} for one in answers]
    windows = list(encode(HOLDERS[holder](rows), ENCODER, max_length=18, overlap=8))
    expected = overflowing(ENCODER, "who", TEXT, size=18, overlap=8, return_offsets_mapping=True)
    for number, (start, text) in enumerate([*spans, (-1, "")]):
        own = [window for window in windows if window["row_index"] == number]
        for name in ("input_ids", "token_type_ids"):
            assert [window[name] for window in own] == expected[name]
        for at, window in enumerate(own):
            parts = zip(expected["offset_mapping"][at], expected.sequence_ids(at), strict=True)
            context = [offsets for offsets, part in parts if part == 1]
            answer = window["input_ids"][window["start_positions"] : window["end_positions"] + 1]
            is_held = context[0][0] <= start and start + len(text) <= context[-1][1]
            assert answer == (ENCODER(text).input_ids[1:-1] if is_held else [CLS])
            assert window["answers"] == answers[number]


def test_an_answer_that_falls_between_windows_is_reported_by_its_row():
    answers = [{"text": [text], "answer_start": [TEXT.index(text)]} for text in ("quick", "fox")]
    with pytest.warns(PadkitWarning, match=r"1 of 2 rows have an answer that no window holds whole.*row 1\)"):
        encode(
            [{"question": "who", "context": TEXT, "answers": one} for one in answers], ENCODER, max_length=18, overlap=0
        )


def test_a_mask_goes_with_its_tokens():
    ids = OPENED(TEXT).input_ids
    mask = [at % 2 for at in range(len(ids))]
    rows = encode([{"text": TEXT, "loss_mask": mask}], OPENED, max_length=8, overlap=2)
    assert learnt(rows) == ids[1::2]
    assert (UnifiedCollator(OPENED)(rows)["labels"] != -100).sum() == sum(mask)


@pytest.mark.parametrize("tokenizer", [BARE, OPENED, CLOSED])
@pytest.mark.parametrize("text", ["the cat", "the cat</s>", ""])
def test_a_text_ends_with_one_eos(tokenizer, text):
    rows = [{"text": "the" + text}, {"prompt": "the", "completion": " cat"}]
    for row in encode(rows, tokenizer, task="causal_lm", add_eos=True):
        assert row["input_ids"].index(tokenizer.eos_token_id) == len(row["input_ids"]) - 1
        assert row["labels"][-1] == tokenizer.eos_token_id
        assert row["attention_mask"] == [1] * len(row["input_ids"])


def test_a_text_that_is_cut_does_not_end():
    with pytest.warns(PadkitWarning, match="were cut"):
        [row] = encode([TEXT], OPENED, task="causal_lm", max_length=5, add_eos=True)
    assert row["labels"] == OPENED(TEXT).input_ids[:5]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "Row 1 holds a prompt and its completion"),
        ({"messages": [{"role": "user", "content": "a"}]}, {}, "Row 1 holds a chat"),
        ({"text": "a", "text_pair": "b"}, {}, "Row 1 holds a pair of texts"),
        ({"source": "a", "target": "b"}, {}, "Row 1 holds a source and its target"),
        ({"instruction": "a", "output": "b"}, {}, "Row 1 holds an instruction"),
        ({"input_ids": [5]}, {}, "Row 1 holds token ids"),
        ({"text": "a", "row_index": 7}, {}, "Row 1 has a `row_index`"),
        ({"question": "who is", "context": TEXT, "answers": []}, {}, "Row 1: .* question .* take 8 of a window's 9"),
        (TEXT, {"overlap": 7}, "Row 1: the special tokens .* take 2"),
        ("a", {"overlap": 9}, "larger max_length"),
        ("a", {"max_length": None}, "larger max_length"),
        ("a", {"overlap": -1}, "overlap must be a whole number"),
        ("a", {"add_eos": True}, "the tokenizer has none"),
    ],
)
def test_what_cannot_be_split_is_named(row, options, message):
    with pytest.raises(PadkitError, match=message):
        encode(["a", row], ENCODER, **{"max_length": 9, "overlap": 2} | options)


def test_windows_train_under_a_token_budget(tmp_path):
    tokenizer, model = numeral_tokenizer(), problem("llama")[0]
    texts = datasets.Dataset.from_dict({"text": [" ".join(map(str, range(10, end))) for end in (13, 40)]})
    windows = encode(texts, tokenizer, task="causal_lm", max_length=12, overlap=2, add_eos=True)
    rows = list(windows.select_columns(["input_ids", "labels"]))
    batch = UnifiedCollator(tokenizer)(list(windows))
    assert set(batch) == {"input_ids", "attention_mask", "labels"} and torch.is_tensor(batch["labels"])
    sampler = LengthGroupedBatchSampler(windows, max_batch_tokens=24, padding_free=True)
    steps = [[rows[at] for at in step] for step in sampler]
    args = arguments(tmp_path, remove_unused_columns=False, gradient_accumulation_steps=1)
    assert_exact_steps(PadkitTrainer(model, args, None, windows, None, tokenizer, batch_sampler=sampler), steps)
