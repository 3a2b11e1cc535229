"""Labels, fields, sides and sizes, with the right values written out."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit import PadkitError, UnifiedCollator
from hf_padkit.batches.collation import Collation
from hf_padkit.errors import PadkitWarning
from hf_padkit.tasks import MASKED_LM
from tests.support.collating import CLS, SEP, as_lists, assembled, decoder_tokenizer, encoder_tokenizer, state_of
from tests.support.zoo import tiny_model

DECODER, ENCODER = decoder_tokenizer(), encoder_tokenizer()
EOS = DECODER.eos_token_id


def collate(rows, tokenizer=DECODER, **options):
    return as_lists(UnifiedCollator(tokenizer, **options)(rows))


def test_a_real_end_token_keeps_its_label_where_it_also_pads():
    batch = collate([{"input_ids": [5, 6, EOS]}, {"input_ids": [5, EOS]}], task="causal_lm")
    assert batch == {
        "input_ids": [[5, 6, EOS], [5, EOS, EOS]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[5, 6, EOS], [5, EOS, -100]],
    }


def test_rows_without_labels_or_a_task_get_none():
    assert set(collate([[5, 6], [7]])) == {"input_ids", "attention_mask"}


def test_own_labels_are_kept():
    assert collate([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}], task="causal_lm")["labels"] == [
        [-100, -100, 7]
    ]


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize("labelled", [False, True])
def test_loss_masks_are_honoured_and_kept_from_the_model(name, labelled):
    rows = [{"input_ids": [5, 6, 7], name: [0, 0, 1]}, {"input_ids": [8, 9], name: [False, True]}]
    batch = (
        collate([row | {"labels": row["input_ids"]} for row in rows]) if labelled else collate(rows, task="causal_lm")
    )
    assert batch["labels"] == [[-100, -100, 7], [-100, 9, -100]]
    assert name not in batch


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[5, 6, 7], [8, 9]], [[-100, 6, 7], [-100, -100, 9]]),
        ([[0, 1, 0], [2, 0]], [[0, 1, 0], [-100, 2, 0]]),
        ([[10], [11, 12]], [[10, -100], [11, 12]]),
        ([0, 1], [0, 1]),
        ([1, 2.5], [1.0, 2.5]),
        ([[0.0, 1.0], [1.0, 1.0]], [[0.0, 1.0], [1.0, 1.0]]),
    ],
    ids=["causal", "tags", "targets", "classes", "scores", "multi-label"],
)
def test_labels_tell_their_kind_under_left_padding(labels, expected):
    rows = [{"input_ids": ids, "labels": label} for ids, label in zip([[5, 6, 7], [8, 9]], labels, strict=True)]
    assert collate(rows, padding_side="left")["labels"] == expected


def test_left_padding_with_no_model_counts_positions_for_a_decoder_only():
    assert collate([[5, 6, 7], [8]], padding_side="left")["position_ids"] == [[0, 1, 2], [0, 0, 0]]
    collator = UnifiedCollator(ENCODER, padding_side="left")
    with pytest.warns(PadkitWarning, match="model=") as caught:
        batches = [collator([[5, 6, 7], [8]]) for _ in range(2)]
    assert len(caught) == 1
    assert "position_ids" not in batches[0]


def test_padding_that_a_row_brings_gets_no_label_and_no_position():
    rows = [{"input_ids": [EOS, 5, 6, EOS], "attention_mask": [0, 1, 1, 0]}, {"input_ids": [7, 8, 9, 10, 11]}]
    batch = collate(rows, task="causal_lm", padding_side="left")
    assert (batch["attention_mask"][0], batch["position_ids"][0]) == ([0, 0, 1, 1, 0], [0, 0, 0, 1, 0])
    assert batch["labels"][0] == [-100, -100, -100, 6, -100]
    flat = collate(rows, model=tiny_model("llama", attention="padkit"), padding_free=True)
    assert flat["input_ids"] == [[5, 6, 7, 8, 9, 10, 11]]


def test_each_field_is_padded_with_its_own_value():
    def row(length):
        return {
            "input_ids": [5] * length,
            "token_type_ids": [1] * length,
            "position_ids": list(range(4, 4 + length)),
            "special_tokens_mask": [0] * length,
            "bbox": [[1, 2, 3, 4]] * length,
            "loss_weights": [0.5] * length,
            "entity": [3] * length,
            "unnamed": [9] * length,
            "pixel_values": torch.ones(2, 1, 1),
            "weight": 2.0,
        }

    batch = collate([row(2), row(1)], ENCODER, pad_values={"entity": -1})
    assert {name: values[1] for name, values in batch.items()} == {
        "input_ids": [5, 0],
        "attention_mask": [1, 0],
        "token_type_ids": [1, 0],
        "position_ids": [4, 0],
        "special_tokens_mask": [0, 1],
        "bbox": [[1, 2, 3, 4], [0, 0, 0, 0]],
        "loss_weights": [0.5, 0.0],
        "entity": [3, -1],
        "unnamed": [9, 0],
        "pixel_values": [[[1.0]], [[1.0]]],
        "weight": 2.0,
    }


def test_fields_of_the_decoder_follow_the_targets():
    rows = [
        {"input_ids": [5], "labels": [6, 7], "decoder_input_ids": [1, 6], "loss_weights": [1.0, 2.0]},
        {"input_ids": [5, 6], "labels": [8], "decoder_input_ids": [1], "loss_weights": [3.0]},
    ]
    batch = collate(rows, padding_side="left")
    assert (batch["decoder_input_ids"][1], batch["loss_weights"][1]) == ([1, EOS], [3.0, 0.0])
    assert "position_ids" not in batch


def test_strings_and_bookkeeping_never_reach_the_model():
    extra = {"id": 7, "idx": 1, "length": 2, "example_id": 3, "title": "a", "words": ["a"], "meta": {"a": 1}, "x": None}
    row = {"input_ids": [5, 6], "offset_mapping": [(0, 1), (1, 2)], "word_ids": [None, 0], "ner_tags": [1], **extra}
    assert set(collate([row, {"input_ids": [5]}])) == {"input_ids", "attention_mask"}


def test_flags_stay_flags():
    batch = UnifiedCollator(DECODER)([{"input_ids": [5] * n, "is_name": [True] * n} for n in (1, 2)])
    torch.testing.assert_close(batch["is_name"], torch.tensor([[True, False], [True, True]]))


def test_a_field_that_fits_nothing_is_left_out_aloud():
    with pytest.warns(PadkitWarning, match="`spans` is left out"):
        assert "spans" not in collate([{"input_ids": [5], "spans": [1, 2]}, {"input_ids": [5], "spans": [1, 2, 3]}])


def test_rows_from_a_tokenizer_that_returned_tensors():
    texts = ["the cat", "the"]
    rows = [ENCODER(text, return_tensors="pt") for text in texts]
    assert collate(rows, ENCODER) == as_lists(encoder_tokenizer()(texts, padding=True))


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm"])
def test_rows_and_tokenizer_stay_as_they_were(task):
    tokenizer = decoder_tokenizer(mask_token="<|eom|>")
    tokenizer.backend_tokenizer.enable_truncation(3)
    rows = [{"input_ids": np.arange(10, 30)}, {"input_ids": torch.arange(10, 14)}, {"text": "a", "text_pair": "b c"}]
    before, state = deepcopy(rows), state_of(tokenizer)
    collator = UnifiedCollator(
        tokenizer, task=task, padding_side="left", max_length=9, truncation=True, mlm_probability=1
    )
    for batch in (rows, rows[:1], rows[1:2]):
        collator(batch)["input_ids"].zero_()
    assert repr(rows) == repr(before)
    assert state_of(tokenizer) == state


def test_numpy_batches():
    batch = UnifiedCollator(DECODER, return_tensors="np", label_pad_token_id=-1, task="causal_lm")([[5, 6], [7]])
    np.testing.assert_array_equal(batch["labels"], np.array([[5, 6], [7, -1]]), strict=True)


@given(st.text("abc ", min_size=1), st.text("abc ", min_size=1), st.integers(5, 9), st.sampled_from(["left", "right"]))
def test_truncation_equals_the_tokenizers(text, second, limit, side):
    tokenizer = encoder_tokenizer(truncation_side=side)
    options = {"max_length": limit, "truncation": True}
    assert collate([dict(tokenizer(text))], tokenizer, **options) == dict(tokenizer([text], **options))
    assert collate([{"text": text, "text_pair": second}], tokenizer, **options) == dict(
        tokenizer([text], [second], **options)
    )


def test_truncation_cuts_aligned_fields_together():
    row = {"input_ids": [CLS, 10, 11, 12, SEP], "labels": [-100, 0, 1, 2, -100], "loss_weights": [0.0, 1, 2, 3, 4]}
    batch = collate([row], ENCODER, max_length=3, truncation=True)
    assert [batch[name] for name in row] == [[[CLS, 10, SEP]], [[-100, 0, -100]], [[0, 1, 4]]]


def test_a_cut_keeps_the_end_token_of_a_target_but_not_of_a_causal_row():
    tokenizer, options = decoder_tokenizer(frame="$A </s>"), {"max_length": 2, "truncation": True}
    assert collate([[10, 11, 12, EOS]], tokenizer, task="causal_lm", **options)["labels"] == [[10, 11]]
    assert collate([{"input_ids": [9], "labels": [10, 11, EOS]}], tokenizer, **options)["labels"] == [[10, EOS]]


@pytest.mark.filterwarnings("ignore::hf_padkit.errors.PadkitWarning")
def test_answer_spans_move_with_their_tokens():
    def spans(tokenizer, **options):
        rows = [
            {"input_ids": [CLS, 10, 11, 12, 13, SEP], "start_positions": 3, "end_positions": 4},
            {"input_ids": [CLS, 10, SEP], "start_positions": 1, "end_positions": 1},
        ]
        batch = collate(rows, tokenizer, **options)
        return list(zip(batch["start_positions"], batch["end_positions"], strict=True))

    assert spans(ENCODER, padding_side="left") == [(3, 4), (4, 4)]
    assert spans(ENCODER, max_length=4, truncation=True) == [(0, 0), (1, 1)]
    assert spans(encoder_tokenizer(truncation_side="left"), max_length=4, truncation=True) == [(1, 2), (1, 1)]


def test_inference_makes_no_labels_and_keeps_the_other_fields():
    collation = Collation(tokenizer=ENCODER, task=MASKED_LM, use="run", mlm_probability=1)
    row = {"input_ids": [10, 11], "token_type_ids": [0, 1], "label": "spam", "special_tokens_mask": [0, 0]}
    batch, _ = assembled(collation, collation.prepare([row]), "right")
    assert as_lists(batch) == {"input_ids": [[10, 11]], "token_type_ids": [[0, 1]], "attention_mask": [[1, 1]]}


GOOD = {"input_ids": [5, 6], "labels": [0, 1], "token_type_ids": [0, 0]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (None, "Row 1 is None"),
        ({}, "Row 1 has no `input_ids`.*remove_unused_columns"),
        ({"label": 1}, "Row 1 has no `input_ids`.*remove_unused_columns"),
        ({"text": None}, "Row 1: `text` is None"),
        ({"text": "a\ud800"}, "Row 1: `text` has half of a surrogate"),
        (GOOD | {"input_ids": []}, "Row 1: `input_ids` is empty"),
        (GOOD | {"input_ids": None}, "Row 1: `input_ids` is None"),
        (GOOD | {"input_ids": 5}, "Row 1: `input_ids` is the single number"),
        (GOOD | {"input_ids": [5, None]}, r"Row 1: `input_ids` is \[5, None\]"),
        (GOOD | {"input_ids": ["a", "b"]}, "Row 1: `input_ids` is"),
        (GOOD | {"input_ids": [5.0, 6.0]}, "Row 1: `input_ids` holds floats"),
        (GOOD | {"input_ids": torch.ones(2)}, "Row 1: `input_ids` holds floats"),
        (GOOD | {"input_ids": [5, 100]}, "Row 1: `input_ids` holds 100, outside the vocabulary"),
        (GOOD | {"input_ids": [-1, 6]}, "Row 1: `input_ids` holds -1"),
        (GOOD | {"input_ids": [[5, 6], [7, 8]]}, "Row 1: `input_ids` has the shape"),
        (GOOD | {"labels": None}, "Row 1: `labels` is None"),
        (GOOD | {"labels": [0]}, "Row 1: `labels` has 1 values, but `input_ids` has 2"),
        (GOOD | {"token_type_ids": [0]}, "Row 1: `token_type_ids` has 1 values"),
        (GOOD | {"attention_mask": [1]}, "Row 1: `attention_mask` has 1 values"),
        (GOOD | {"attention_mask": [0, 0]}, "Row 1: `attention_mask` is all 0"),
        (GOOD | {"weight": 1.0}, "Row 0 has no `weight`"),
        ({"input_ids": [5], "token_type_ids": [0]}, "Row 1 has no `labels`"),
        (
            {name: cell * 3 for name, cell in GOOD.items()},
            r"Row 1: `input_ids` has 6 values, more than max_length \(4\)",
        ),
    ],
)
def test_bad_rows_are_named(row, message):
    with pytest.raises(PadkitError, match=message):
        collate([GOOD, row], ENCODER, task="token_classification", max_length=4)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "batch is empty"),
        (GOOD, {}, "list of rows"),
        ([{"input_ids": [5], "label": "spam"}], {}, "Row 0: `label` is the text 'spam'"),
        ([{"input_ids": [5], "label": 1}, {"input_ids": [5], "label": None}], {}, "Row 1: `label` is None"),
        ([{"input_ids": [5], "label": float("nan")}], {}, "Row 0: `label` holds nan"),
        ([{"input_ids": [[5], [6]]}, {"input_ids": [[5], [6], [7]]}], {}, "Row 1.*2 choices"),
        ([{"input_ids": [[5], [6]], "label": 2}], {}, "Row 0: `label` holds 2"),
        ([{"input_ids": [5], "start_positions": 0, "end_positions": 1}], {}, "Row 0: `end_positions` is 1"),
        ([{"input_ids": [5, 6], "labels": [5, 5000]}], {"task": "causal_lm"}, "Row 0: `labels` holds 5000"),
        ([{"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}], {"padding_free": True}, "Row 0.*has no mask"),
        ([{"input_ids": [5], "position_ids": [n]} for n in (0, 1)], {"padding_free": True}, "Row 1: `position_ids`"),
        ([{"input_ids": [5], "labels": [6, 7]}], {"padding_free": True}, "decoder's targets"),
        ([{"input_ids": [5], "label": 1}], {"padding_free": True}, "one label or answer each"),
        ([{"input_ids": [5], "labels": []}], {"task": "seq2seq"}, "Row 0: `labels` is empty"),
        ([{"input_ids": [5], "pixel_values": np.ones((n, 2))} for n in (2, 3)], {}, "Row 1: `pixel_values`"),
        ([[5]], {"task": "masked_lm"}, "mask token"),
        ([[5]], {"task": "translation"}, "task is 'translation'"),
        ([[5]], {"padding": False}, "padding is False"),
        ([[5]], {"padding": "max_length"}, "Pass max_length"),
        ([[5]], {"pad_to_multiple_of": 0}, "pad_to_multiple_of is 0"),
        ([[5]], {"padding_free": True, "pad_to_multiple_of": 8}, "never padded"),
    ],
)
def test_bad_batches_and_options_are_refused(rows, options, message):
    with pytest.raises(PadkitError, match=message):
        collate(rows, **options)


def test_errors_give_the_callers_row_numbers():
    with pytest.raises(PadkitError, match="Row 70: `input_ids` is empty"):
        Collation().prepare([{"input_ids": [5]}, {"input_ids": []}], numbers=[30, 70])


def test_tokens_that_are_added_later_are_known():
    tokenizer = encoder_tokenizer()
    collator = UnifiedCollator(tokenizer)
    collator([[5]])
    tokenizer.add_tokens(["new"])
    assert collator([[100]])["input_ids"].tolist() == [[100]]


@pytest.mark.parametrize("labels", [[-100, -100], [5, -100]])
def test_a_batch_with_nothing_to_score_warns(labels):
    with pytest.warns(PadkitWarning, match="NaN"):
        collate([{"input_ids": [5, 6], "labels": labels}])
