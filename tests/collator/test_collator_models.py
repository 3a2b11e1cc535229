"""With a model, every example of a batch gets the result that it gets alone, or the batch is refused."""

import pickle
import warnings

import pytest
import torch

from hf_padkit import PadkitError, UnifiedCollator
from hf_padkit.errors import PadkitWarning
from tests.support.collating import assert_same_batch, decoder_tokenizer, encoder_tokenizer
from tests.support.zoo import tiny_model, token_rows

ROWS = token_rows([7, 3, 5])


def alone(model, **row):
    return model(**{name: torch.tensor([cell]) for name, cell in row.items()})


def assert_mean_loss(model, batch, rows, counts):
    losses = torch.stack([alone(model, **row).loss for row in rows])
    weights = torch.tensor(counts) / sum(counts)
    torch.testing.assert_close(model(**batch).loss, (losses * weights).sum())


@pytest.mark.filterwarnings("ignore:.*right on a padding-free row but slow")
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox"])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"padding_free": True}], ids=str)
def test_causal_loss(architecture, options):
    model = tiny_model(architecture)
    batch = UnifiedCollator(None, model=model, **options)(ROWS)
    assert_mean_loss(model, batch, [{"input_ids": row, "labels": row} for row in ROWS], [len(row) - 1 for row in ROWS])


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_tagging_loss(architecture, side):
    model = tiny_model(architecture, "token_cls")
    rows = [{"input_ids": row, "labels": [token % 2 for token in row]} for row in ROWS]
    batch = UnifiedCollator(None, model=model, padding_side=side)(rows)
    assert_mean_loss(model, batch, rows, [len(row) for row in ROWS])


@pytest.mark.parametrize("architecture", ["t5", "plbart"])
def test_seq2seq_loss_after_pickling_without_the_model(architecture):
    model = tiny_model(architecture, "seq2seq")
    rows = [{"input_ids": row, "labels": target} for row, target in zip(ROWS, token_rows([2, 6, 4], 1), strict=True)]
    collator = UnifiedCollator(None, model=model)
    expected, stored = collator(rows), pickle.dumps(collator)
    assert len(stored) < 4000
    assert "decoder_input_ids" in expected
    assert_same_batch(pickle.loads(stored)(rows), expected)
    assert_mean_loss(model, expected, rows, [2, 6, 4])


@pytest.mark.parametrize(
    ("settings", "labels", "read_as"),
    [
        ({"num_labels": 3}, [0, 2, 1], [0, 2, 1]),
        ({"num_labels": 1}, [0, 4, 1], [0.0, 4.0, 1.0]),
        ({"num_labels": 2}, [[0, 1], [1, 1], [0, 0]], [[0.0, 1.0], [1.0, 1.0], [0.0, 0.0]]),
        ({"id2label": {0: "no", 1: "yes"}}, ["yes", "no", "no"], [1, 0, 0]),
    ],
)
def test_classification_loss(settings, labels, read_as):
    model = tiny_model("bert", "seq_cls", **settings)
    batch = UnifiedCollator(None, model=model)(
        [{"input_ids": a, "label": b} for a, b in zip(ROWS, labels, strict=True)]
    )
    torch.testing.assert_close(batch["labels"], torch.tensor(read_as))
    assert_mean_loss(model, batch, [{"input_ids": a, "labels": b} for a, b in zip(ROWS, read_as, strict=True)], [1] * 3)


def test_multiple_choice_loss():
    model = tiny_model("bert", "multiple_choice")
    rows = [{"input_ids": ROWS, "label": 1}, {"input_ids": token_rows([2, 9, 4], 1), "label": 0}]
    scores = [[alone(model, input_ids=[choice]).logits.item() for choice in row["input_ids"]] for row in rows]
    expected = torch.nn.functional.cross_entropy(torch.tensor(scores), torch.tensor([1, 0]))
    torch.testing.assert_close(model(**UnifiedCollator(None, model=model)(rows)).loss, expected)


def test_answer_spans_point_at_the_same_logits_under_left_padding():
    model = tiny_model("bert", "qa")
    rows = [{"input_ids": row, "start_positions": 1, "end_positions": 2} for row in ROWS]
    batch = UnifiedCollator(None, model=model, padding_side="left")(rows)
    found = model(**batch).start_logits.gather(1, batch["start_positions"][:, None])[:, 0]
    torch.testing.assert_close(found, torch.stack([alone(model, input_ids=row).start_logits[0, 1] for row in ROWS]))


def test_a_decoder_classifier_is_padded_with_the_id_that_it_looks_for():
    model = tiny_model("gpt2", "seq_cls", pad_token_id=7)
    logits = model(**UnifiedCollator(decoder_tokenizer(), model=model)(ROWS)).logits
    torch.testing.assert_close(logits, torch.cat([alone(model, input_ids=row).logits for row in ROWS]))


def test_an_unsafe_side_is_refused_if_asked_for_and_avoided_if_not():
    model, tokenizer = tiny_model("bert", "seq_cls"), encoder_tokenizer(padding_side="left")
    with pytest.raises(PadkitError, match=r"left padding.*Use right padding"):
        UnifiedCollator(tokenizer, model=model, padding_side="left")(ROWS)
    with pytest.raises(PadkitError, match="left padding"):
        UnifiedCollator(tokenizer, model=model)([{"input_ids": [0, 11], "attention_mask": [0, 1]}])
    assert UnifiedCollator(tokenizer, model=model)(ROWS)["attention_mask"][1].tolist() == [1, 1, 1, 0, 0, 0, 0]


def test_a_model_that_hears_all_padding_takes_equal_lengths_only():
    collator = UnifiedCollator(None, model=tiny_model("fnet", "seq_cls"))
    assert collator(token_rows([4, 4]))["input_ids"].shape == (2, 4)
    with pytest.raises(PadkitError, match="equal length"):
        collator(ROWS)


def test_a_row_that_was_padded_on_the_left_before_gets_its_own_logits():
    model = tiny_model("gpt2")
    batch = UnifiedCollator(None, model=model)(
        [{"input_ids": [0, 0, *ROWS[1]], "attention_mask": [0, 0, 1, 1, 1]}, ROWS[0]]
    )
    torch.testing.assert_close(model(**batch).logits[0, 2:5], alone(model, input_ids=ROWS[1]).logits[0])


@pytest.mark.parametrize(("architecture", "head"), [("mamba", "causal_lm"), ("bloom", "causal_lm"), ("t5", "seq2seq")])
def test_padding_free_is_refused_where_examples_would_see_each_other(architecture, head):
    with pytest.raises(PadkitError, match="padding-free"):
        UnifiedCollator(None, model=tiny_model(architecture, head), padding_free=True)


def test_padding_free_with_an_encoders_tokenizer_needs_the_model():
    with pytest.raises(PadkitError, match="model="):
        UnifiedCollator(encoder_tokenizer(), padding_free=True)([[11, 12], [13]])


@pytest.mark.parametrize(("attention", "expected"), [("sdpa", 1), ("padkit", 0)])
def test_padding_free_warns_once_on_plain_sdpa(attention, expected):
    with warnings.catch_warnings(record=True, action="always", category=PadkitWarning) as caught:
        collator = UnifiedCollator(None, model=tiny_model("llama", attention=attention), padding_free=True)
        collator(ROWS), collator(ROWS)
    assert sum('attn_implementation="padkit"' in str(warning.message) for warning in caught) == expected


def test_the_hard_limit_bounds_rows_and_widths_but_a_rotary_model_has_none():
    model, long = tiny_model("gpt2", n_positions=30), token_rows([31])
    with pytest.raises(PadkitError, match=r"Row 0.*31 values.*hard limit of GPT2LMHeadModel \(30\)"):
        UnifiedCollator(None, model=model)(long)
    assert UnifiedCollator(None, model=model, truncation=True, pad_to_multiple_of=8)(long)["input_ids"].shape == (1, 30)
    assert UnifiedCollator(None, model=tiny_model("llama", max_position_embeddings=30))(long)["input_ids"].shape == (
        1,
        31,
    )


def test_ids_and_labels_that_the_model_lacks_are_named():
    collator = UnifiedCollator(None, model=tiny_model("bert", "seq_cls", num_labels=2))
    with pytest.raises(PadkitError, match=r"Row 1: `label` holds 2, but there are only the labels 0 to 1"):
        collator([{"input_ids": [11], "label": 1}, {"input_ids": [11], "label": 2}])
    with pytest.raises(PadkitError, match=r"Row 0.*vocabulary of BertForSequenceClassification"):
        collator([[10**6]])
