import subprocess
import sys
import warnings
from copy import deepcopy

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit import PadkitError, UnifiedCollator, encode
from hf_padkit.errors import PadkitWarning
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tables import listed_rows
from tests.support.collating import assert_same_batch, decoder_tokenizer, encoder_tokenizer, state_of

TEMPLATE = "<s>{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
ENCODER, DECODER = encoder_tokenizer(), decoder_tokenizer(frame="<s> $A", chat_template=TEMPLATE)
FAMILIES = [decoder_tokenizer(), DECODER, decoder_tokenizer(sentencepiece=True, frame="<s> $A </s>")]
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat on the mat"}]
SHAPES = {
    "text": (ENCODER, {"text": "the cat sat", "label": 1}),
    "pair": (ENCODER, {"text": "the cat sat", "text_pair": "on", "label": 0.5}),
    "completion": (DECODER, {"prompt": "the", "completion": " cat sat on the other mat"}),
    "chat": (DECODER, {"messages": CHAT}),
    "chat completion": (DECODER, {"prompt": CHAT[:1], "completion": CHAT[1:]}),
    "translation": (ENCODER, {"source": "the cat", "target": "die katze"}),
    "words": (ENCODER, {"tokens": ["the", "cat", "sat"], "ner_tags": [0, 1, 2]}),
}


def labelled(row):
    return [label for label in row["labels"] if label != -100]


def test_texts_and_pairs_are_the_tokenizers_and_other_columns_stay():
    rows = [{"id": "a", "text": "the cat", "label": 1}, {"premise": "the cat", "hypothesis": "sat", "label": 0}]
    assert encode(rows, ENCODER) == [
        {"id": "a", **ENCODER("the cat"), "labels": 1},
        {**ENCODER("the cat", "sat"), "labels": 0},
    ]


def test_plain_text_gets_labels_from_the_task():
    row = {"text": "the cat", "label": 1}
    assert encode([row], DECODER, task="causal_lm")[0]["labels"] == DECODER("the cat").input_ids
    assert "labels" not in encode([row], ENCODER, task="masked_lm")[0]


pieces = st.lists(st.sampled_from(["the", "th", "e", " ", "yes", "Answer:", "\n", "re"]), min_size=1, max_size=4)


@given(st.sampled_from(FAMILIES), pieces.map("".join), pieces.map("".join))
def test_only_the_completion_and_its_end_token_get_labels(tokenizer, prompt, completion):
    [row] = encode([{"prompt": "a" + prompt, "completion": completion}], tokenizer)
    alone = [token for token in tokenizer("a" + prompt).input_ids if token != tokenizer.eos_token_id]
    assert row["labels"] == [-100] * len(alone) + row["input_ids"][len(alone) :]
    assert row["input_ids"][: len(alone)] == alone
    assert tokenizer.decode(row["input_ids"]) == tokenizer.decode(alone) + completion + "</s>"


def test_one_bos_and_one_eos():
    rows = encode([{"text": "<s>the"}, {"prompt": "<s>the", "completion": " cat</s>"}, {"messages": CHAT}], DECODER)
    assert [row["input_ids"].count(DECODER.bos_token_id) for row in rows] == [1, 1, 1]
    assert rows[1]["input_ids"].count(DECODER.eos_token_id) == 1


def test_the_task_decides_what_a_second_text_is():
    as_target = encode([{"prompt": "the", "completion": "cat"}], ENCODER, task="seq2seq")
    assert as_target == [{**ENCODER("the"), "labels": ENCODER("cat").input_ids}]
    as_completion = encode([{"source": "the", "target": " cat"}], DECODER, task="causal_lm")
    assert DECODER.decode(labelled(as_completion[0])) == " cat</s>"


def test_the_first_token_of_each_word_gets_its_tag():
    rows = [{"tokens": ["ab", "\u200b", "c"], "tags": ["X", "O", "Y"]}]
    assert encode(rows, ENCODER, label_names=["O", "X", "Y"])[0]["labels"] == [-100, 1, -100, 0, 2, -100]


def test_words_stay_apart_under_a_byte_level_tokenizer():
    [row] = encode([{"tokens": ["the", "cat"], "tags": [1, 2]}], FAMILIES[0])
    assert (FAMILIES[0].decode(row["input_ids"]), labelled(row)) == (" the cat", [1, 2])


def test_label_names_are_numbered_alike_in_every_split():
    splits = {"train": ["no", "yes", "maybe"], "test": ["yes"]}
    data = {name: datasets.Dataset.from_dict({"text": labels, "label": labels}) for name, labels in splits.items()}
    with pytest.warns(PadkitWarning, match=r"\['maybe', 'no', 'yes'\]"):
        encoded = encode(datasets.DatasetDict(data), ENCODER)
    assert (encoded["train"]["labels"], encoded["test"]["labels"]) == ([1, 2, 0], [2])
    assert encoded["test"].features["labels"].names == ["maybe", "no", "yes"]


@pytest.mark.parametrize("task", [None, "causal_lm"])
def test_mask_columns_become_labels(task):
    rows = [{"input_ids": [7, 8, 9], "completion_mask": [0, 1, 1]}]
    assert encode(rows, DECODER, task=task) == [{"input_ids": [7, 8, 9], "labels": [-100, 8, 9]}]


@pytest.mark.filterwarnings("ignore::hf_padkit.errors.PadkitWarning")
@pytest.mark.parametrize("max_length", [None, 6])
@pytest.mark.parametrize("shape", SHAPES)
def test_lists_datasets_streams_and_the_collator_agree(shape, max_length):
    tokenizer, row = SHAPES[shape]
    rows, state = [deepcopy(row) | {"id": number} for number in range(2)], state_of(tokenizer)
    encoded, table = encode(rows, tokenizer, max_length=max_length), datasets.Dataset.from_list(rows)
    assert list(encode(table, tokenizer, max_length=max_length)) == encoded
    assert list(encode(table.to_iterable_dataset(), tokenizer, max_length=max_length)) == encoded
    collator = UnifiedCollator(tokenizer, max_length=max_length, truncation=max_length is not None)
    assert_same_batch(collator(rows), UnifiedCollator(tokenizer)(encoded))
    assert (rows[0], state_of(tokenizer)) == (row | {"id": 0}, state)


def test_cut_and_unlabelled_rows_are_counted_also_from_the_cache(tmp_path):
    rows = {"prompt": ["a", "a", "a b c d e f"], "completion": ["b", "b c d e f g", "g"]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path)
    files = []
    for _ in range(2):
        with pytest.warns(PadkitWarning, match=r"2 of 3 rows were cut to 5 .*row 1.* 1 of 3 rows .* no label .*row 2"):
            encoded = encode(datasets.load_from_disk(tmp_path), DECODER, max_length=5)
        files.append([(path, path.stat().st_mtime_ns) for path in sorted(tmp_path.glob("cache-*"))])
    assert files[0] == files[1] != []
    assert [len(ids) for ids in encoded["input_ids"]] == [4, 5, 5]
    with warnings.catch_warnings(action="error", category=PadkitWarning):
        assert len(encode(datasets.load_from_disk(tmp_path), DECODER)[2]["input_ids"]) > 5


def test_a_datasets_format_is_kept():
    dataset = datasets.Dataset.from_list([{"messages": CHAT}]).with_format("torch")
    assert isinstance(encode(dataset, DECODER)[0]["labels"], torch.Tensor)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "a"}, r"Row 1001 has no `input_ids`.*\['body'\]"),
        ({"prompt": "a", "completion": None}, "Row 1001: `completion` is None"),
        ({"messages": []}, "Row 1001: `messages` is"),
        ({"messages": [{"from": "human"}]}, "Row 1001: message 0"),
        ({"tokens": ["a", "b"], "tags": [0]}, "Row 1001: `tags` has 1 tags, but there are 2 words"),
        ({"tokens": ["a"], "tags": ["X"]}, "Row 1001: `tags` holds 'X'"),
        ({"text": "a", "label": None}, "Row 1001: `label` is None"),
    ],
)
def test_bad_rows_are_named(row, message):
    with pytest.raises(PadkitError, match=message):
        encode([{"text": "a"}] * 1001 + [row], DECODER, label_names=["O"])


def test_encoded_rows_that_cannot_be_cut_right_are_refused():
    with pytest.raises(PadkitError, match="Row 0: `labels` is not as long"):
        encode([{"input_ids": [5, 6, 7], "labels": [1]}], ENCODER, task="token_classification")
    with pytest.raises(PadkitError, match="Row 0: `input_ids` holds choices"):
        encode([{"input_ids": [[5, 6, 7], [5]], "label": 1}], ENCODER, max_length=2)


def test_encoding_loads_no_torch():
    code = "import sys, hf_padkit.rows.encoding; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def prompt_ids(tokenizer, prompts):
    rows = listed_rows(prompts)
    rows = RowReader(tokenizer, use="prompt").read(rows, range(len(rows)))
    return [row | {"input_ids": np.asarray(row["input_ids"]).tolist()} for row in rows]


def test_every_form_of_prompt():
    ids = DECODER("the cat").input_ids
    rendered = DECODER.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    chat = DECODER(rendered, add_special_tokens=False).input_ids
    padded = {"input_ids": [2, *ids], "attention_mask": [0] + [1] * len(ids)}
    plain = [
        "the cat",
        {"text": "the cat"},
        ids,
        np.array(ids),
        torch.tensor([ids]),
        DECODER("the cat", return_tensors="pt"),
    ]
    rows = prompt_ids(DECODER, [*plain, CHAT[:1], rendered, ("the", "cat"), padded])
    assert [row["input_ids"] for row in rows[:-1]] == [*[ids] * 6, chat, chat, DECODER("the", "cat").input_ids]
    assert rows[-1] == padded


@pytest.mark.parametrize(
    ("tokenizer", "prompts", "message"),
    [
        (DECODER, "the cat", "one string"),
        (DECODER, CHAT, "Prompt 0 is a single message"),
        (DECODER, ["a", None], "Prompt 1 is None"),
        (DECODER, ["a", [1.5]], r"Prompt 1 is \[1.5\]"),
        (FAMILIES[0], ["a", ""], "Prompt 1 has no tokens"),
        (FAMILIES[0], ["a", CHAT], "1 is a chat, but the tokenizer has no chat template"),
        (None, [[5], "a"], "Prompt 1 holds text"),
    ],
)
def test_bad_prompts_are_named(tokenizer, prompts, message):
    with pytest.raises(PadkitError, match=message):
        prompt_ids(tokenizer, prompts)
