"""Rows of several shapes in one table, and an instruction's earlier turns. The oracle is each row in a list alone."""

import datasets
import pandas as pd
import pytest

from hf_padkit import (
    LengthGroupedStream,
    PadkitError,
    PadkitTrainer,
    PadkitWarning,
    UnifiedCollator,
    encode,
    left_pad,
    sequence_lengths,
)
from tests.support.collating import assert_same_batch, decoder_tokenizer
from tests.support.training import arguments, assert_exact_steps, numeral_tokenizer, problem

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

TOKENIZER = numeral_tokenizer()


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


RAW = [
    {"messages": turns("10 11", "12"), "source": "web"},
    {"prompt": "13", "completion": " 14 15"},
    {"text": "16 17 18"},
    {"instruction": "19", "input": "20", "output": "21"},
]
ENCODED = [
    {"input_ids": [22, 23, 24], "attention_mask": [1, 1, 1], "labels": [-100, 23, 24]},
    {"input_ids": [25, 26, 27, 28], "loss_mask": [0, 0, 1, 1]},
    {"input_ids": [29, 30]},
]


def mixture(rows, stream=False):
    parts = [datasets.Dataset.from_list([row]) for row in rows]
    parts = [part.to_iterable_dataset() for part in parts] if stream else parts
    return datasets.interleave_datasets(parts, stopping_strategy="all_exhausted")


def alone(rows, task="causal_lm"):
    return ids_and_labels(encode([row], TOKENIZER, task=task)[0] for row in rows)


def ids_and_labels(rows):
    return [{"input_ids": row["input_ids"], "labels": row.get("labels")} for row in rows]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("rows", [RAW, ENCODED, [*RAW, *ENCODED]], ids=["raw", "encoded", "both"])
def test_a_null_column_is_an_absent_one(rows, stream):
    mixed, collator = mixture(rows, stream), UnifiedCollator(TOKENIZER, task="causal_lm")
    encoded = encode(mixed, TOKENIZER, task="causal_lm")
    assert ids_and_labels(encoded) == alone(rows)
    for data in (mixed, encoded):
        batch = collator(list(data))
        batch.pop("loss_mask", None)
        assert_same_batch(batch, collator(alone(rows)))
    lengths = [len(row["input_ids"]) for row in alone(rows)]
    for data in (encoded, mixed) if rows is ENCODED else (encoded,):
        assert sequence_lengths(list(data) if stream else data).tolist() == lengths
        assert sum(map(len, LengthGroupedStream(data, batch_size=2))) == len(rows)


@pytest.mark.parametrize("task", [None, "causal_lm"])
def test_shapes_that_first_come_in_a_later_batch(task):
    parts = [datasets.Dataset.from_list([RAW[2]] * 1001), *(datasets.Dataset.from_list([row]) for row in RAW)]
    encoded = encode(datasets.concatenate_datasets(parts), TOKENIZER, task=task)
    assert ids_and_labels(encoded.select(range(1001, 1005))) == alone(RAW, task)
    assert set(encoded.column_names) == {"source", *RAW[3], *encode(RAW[:1], TOKENIZER)[0]}


@pytest.mark.parametrize(("rows", "stream"), [(RAW, False), (RAW, True), ([*ENCODED, ENCODED[0]], False)])
def test_the_trainer_takes_a_mixture(rows, stream, tmp_path):
    args = arguments(tmp_path, max_steps=1)
    trainer = PadkitTrainer(problem("llama")[0], args, None, mixture(rows, stream), None, TOKENIZER)
    assert_exact_steps(trainer, [alone(rows)])


def test_a_mixture_in_a_dataframe_with_columns_of_other_names():
    table = pd.DataFrame([RAW[0], {"q": "13", "a": " 14 15"}])
    assert ids_and_labels(encode(table, TOKENIZER, columns={"prompt": "q", "completion": "a"})) == alone(RAW[:2])


def test_a_class_or_a_number_of_some_rows_does_not_stop_the_batch():
    rows, collator = [RAW[2] | {"label": 1, "stars": 4.5}, RAW[2]], UnifiedCollator(TOKENIZER, task="causal_lm")
    with pytest.warns(PadkitWarning, match="`stars` is left out"):
        assert_same_batch(collator(list(mixture(rows))), collator([RAW[2]] * 2))


@pytest.mark.parametrize(
    ("row", "name"),
    [({"prompt": "13"}, "completion"), ({"instruction": "19"}, "output"), ({"source": "web"}, "text")],
)
def test_a_row_that_lacks_a_part_is_still_named(row, name):
    with pytest.raises(PadkitError, match=f"Row 4: `{name}` is None"):
        encode(mixture([*RAW, row]), TOKENIZER, task="causal_lm")


ALPACA = {"instruction": "13", "input": "14", "output": "15", "system": "9"}
CHAT = [{"role": "system", "content": "9"}, *turns("10", "11", "13\n\n14", "15")]


@pytest.mark.parametrize("history", [[["10", "11"]], '[["10", "11"]]', turns("10", "11")])
@pytest.mark.parametrize("train_on", ["all", "last"])
def test_history_is_earlier_turns(history, train_on):
    rows = [ALPACA | {"history": history}, ALPACA | {"history": None}]
    expected = ids_and_labels(encode([CHAT, [CHAT[0], *CHAT[3:]]], TOKENIZER, train_on=train_on))
    assert ids_and_labels(encode(datasets.Dataset.from_list(rows), TOKENIZER, train_on=train_on)) == expected
    assert_same_batch(left_pad(TOKENIZER, rows[:1]), left_pad(TOKENIZER, [CHAT[:-1]]))


def test_history_without_a_template_leads_up_to_the_instruction():
    plain = decoder_tokenizer()
    [row] = encode([{"instruction": "Dog?", "output": "Hund", "history": [["Cat?", "Katze"]]}], plain)
    assert plain.decode(row["input_ids"]) == "Cat?\n\nKatze\n\nDog?\n\nHund</s>"
    assert plain.decode([label for label in row["labels"] if label != -100]) == "Hund</s>"


def test_the_advice_on_history_beside_a_prompt_can_be_followed():
    row = {"prompt": "13", "response": "15", "history": [["10", "11"]]}
    with pytest.raises(PadkitError, match=r'never see its `history`.*"instruction"'):
        encode([row], TOKENIZER)
    encoded = encode([row], TOKENIZER, columns={"instruction": "prompt", "output": "response"})
    assert ids_and_labels(encoded) == alone([turns("10", "11", "13", "15")])


@pytest.mark.parametrize("history", [["10", "11"], [["10"]], [["10", None]], "[["])
def test_a_bad_history_is_named(history):
    with pytest.raises(PadkitError, match="Row 0: `history` is"):
        encode([ALPACA | {"history": history}], TOKENIZER)


def test_the_trainer_reads_a_dataset_of_raw_and_encoded_rows(tmp_path):
    rows = [{"input_ids": [11, 12, 13], "text": None}, {"input_ids": None, "text": "14 15 16 17"}]
    trainer = PadkitTrainer(
        problem("llama")[0], arguments(tmp_path), None, datasets.Dataset.from_list(rows), None, TOKENIZER
    )
    expected = [dict.fromkeys(("input_ids", "labels"), ids) for ids in ([11, 12, 13], [14, 15, 16, 17])]
    assert_exact_steps(trainer, [expected])


def test_the_trainer_sees_a_mark_on_a_row_of_an_encoded_dataset(tmp_path):
    rows = datasets.Dataset.from_dict({"input_ids": [[11, 12], [13, 14]], "train": [True, False]})
    with pytest.raises(PadkitError, match="Row 1: `train` is False"):
        PadkitTrainer(problem("llama")[0], arguments(tmp_path), train_dataset=rows).train()
