"""Where a stock collator is right, the tensors are the same."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit import UnifiedCollator
from hf_padkit.collator.unified import collation_of
from tests.support.collating import assembled, assert_same_batch, decoder_tokenizer, encoder_tokenizer
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("ignore::hf_padkit.errors.PadkitWarning")

TOKENIZERS = {side: encoder_tokenizer(padding_side=side) for side in ("right", "left")}
DECODER = decoder_tokenizer(pad_token="<|eom|>")
LLAMA = tiny_model("llama")

ids = st.lists(st.integers(5, 99), min_size=1, max_size=9)
batches = st.lists(ids, min_size=1, max_size=5)
sides = st.sampled_from(["right", "left"])
sizes = st.fixed_dictionaries({"pad_to_multiple_of": st.sampled_from([None, 1, 4])}).flatmap(
    lambda size: st.sampled_from([size, size | {"padding": "max_length", "max_length": 10}])
)


def encoded(row):
    return {"input_ids": row, "token_type_ids": [token % 2 for token in row], "attention_mask": [1] * len(row)}


@given(batches, sides, sizes, st.sampled_from(["label", "labels", "label_ids"]), st.sampled_from([1, 0.5, [0.0, 1.0]]))
def test_with_padding(batch, side, size, name, label):
    rows = [encoded(row) | {name: label} for row in batch]
    stock = transformers.DataCollatorWithPadding(TOKENIZERS[side], **size)
    assert_same_batch(UnifiedCollator(TOKENIZERS[side], padding_side=side, **size)(rows), stock(rows))


@given(batches, sides, sizes)
def test_token_classification(batch, side, size):
    rows = [encoded(row) | {"labels": [token % 3 for token in row]} for row in batch]
    stock = transformers.DataCollatorForTokenClassification(TOKENIZERS[side], **size)
    assert_same_batch(UnifiedCollator(TOKENIZERS[side], padding_side=side, **size)(rows), stock(rows))


@given(st.lists(st.tuples(ids, ids, ids), min_size=1, max_size=3), sides, sizes)
def test_multiple_choice(batch, side, size):
    rows = [{name: [encoded(row)[name] for row in choices] for name in encoded([])} | {"label": 2} for choices in batch]
    stock = transformers.DataCollatorForMultipleChoice(TOKENIZERS[side], **size)
    assert_same_batch(UnifiedCollator(TOKENIZERS[side], padding_side=side, **size)(rows), stock(rows))


@given(batches, st.sampled_from([None, 4]))
def test_causal_language_modelling(batch, multiple):
    rows = [{"input_ids": [token + 1 for token in row]} for row in batch]
    stock = transformers.DataCollatorForLanguageModeling(DECODER, mlm=False, pad_to_multiple_of=multiple)
    assert_same_batch(UnifiedCollator(DECODER, task="causal_lm", pad_to_multiple_of=multiple)(rows), stock(rows))


@given(batches)
def test_flattening(batch):
    rows = [{"input_ids": row} for row in batch]
    ours = UnifiedCollator(DECODER, model=LLAMA, padding_free=True)(rows)
    assert ours.pop("use_cache") is False
    assert_same_batch(ours, transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows))


@pytest.mark.parametrize("architecture", ["t5", "bart", "plbart", "m2m_100"])
def test_seq2seq_with_each_rule_for_the_decoder_input(architecture):
    model = tiny_model(architecture, "seq2seq")
    tokenizer = encoder_tokenizer()
    tokenizer.pad_token_id = model.config.pad_token_id

    @given(st.lists(st.tuples(ids, ids), min_size=1, max_size=4), sizes)
    def check(pairs, size):
        rows = [{"input_ids": source, "labels": target} for source, target in pairs]
        stock = transformers.DataCollatorForSeq2Seq(tokenizer, model=model, **size)
        assert_same_batch(UnifiedCollator(tokenizer, model=model, **size)(rows), stock(rows))

    check()


@given(batches, sides, st.integers(0, 3), st.integers(0, 3))
def test_a_mask_that_the_row_brings(batch, side, before, after):
    first = {"input_ids": [0] * before + batch[0] + [0] * after}
    first["attention_mask"] = [int(token != 0) for token in first["input_ids"]]
    rows = [first, *({"input_ids": row, "attention_mask": [1] * len(row)} for row in batch[1:])]
    stock = transformers.DataCollatorWithPadding(TOKENIZERS[side])
    assert_same_batch(UnifiedCollator(TOKENIZERS[side], padding_side=side)(rows), stock(rows))


def test_targets_that_were_padded_to_the_width_of_their_source_stay_whole():
    rows = [{"input_ids": [5, 0, 0], "attention_mask": [1, 0, 0], "labels": [7, 8, 9]}]
    stock = transformers.DataCollatorForSeq2Seq(TOKENIZERS["right"])
    assert_same_batch(UnifiedCollator(TOKENIZERS["right"])(rows), stock(rows))


@given(batches, st.data())
def test_lists_arrays_and_tensors_mix(batch, data):
    forms = st.sampled_from(
        [list, tuple, np.array, lambda row: np.array(row, np.uint8), torch.tensor, lambda row: torch.tensor(row).int()]
    )
    rows = [encoded(row) | {"labels": row} for row in batch]
    mixed = [{name: data.draw(forms)(cell) for name, cell in row.items()} for row in rows]
    assert_same_batch(UnifiedCollator(DECODER)(mixed), UnifiedCollator(DECODER)(rows))


@given(
    batches,
    st.sampled_from(["right", "left", "flat"]),
    st.sampled_from(["causal_lm", "masked_lm", "token_classification", "question_answering", "seq2seq", None]),
    st.sampled_from([None, 4]),
)
def test_a_call_equals_prepare_and_assemble(batch, kind, task, max_length):
    extra = {
        "token_classification": lambda row: {"labels": [token % 3 for token in row]},
        "question_answering": lambda row: {"start_positions": len(row) // 2, "end_positions": len(row) - 1},
        "seq2seq": lambda row: {"labels": row * 2},
        None: lambda row: {"label": 0.5, "loss_weights": [0.25] * len(row), "image": np.ones((3, 2, 2))},
    }.get(task, lambda row: {})
    rows = [encoded(row) | extra(row) for row in batch]
    flat = kind == "flat" and task != "seq2seq"
    options = {"padding_free": True} if flat else {"padding_side": "left" if kind == "left" else "right"}
    tokenizer = decoder_tokenizer(mask_token="<|eom|>") if task == "masked_lm" else DECODER
    collator = UnifiedCollator(tokenizer, task=task, max_length=max_length or 99, truncation=True, **options)
    collation = collation_of(collator)
    torch.manual_seed(0)
    whole = collator(rows)
    torch.manual_seed(0)
    in_steps, _ = assembled(collation, collation.prepare(rows), "flat" if flat else collation.side)
    assert_same_batch(whole, in_steps)


def test_any_subset_of_prepared_examples_keeps_the_meaning_of_its_fields():
    collation = collation_of(UnifiedCollator(DECODER, pad_to_multiple_of=4))
    rows = [{"input_ids": row, "labels": [7, 8], "features": [0.5, 1.5]} for row in token_rows([2, 5])]
    examples = collation.prepare(rows)
    batch, layout = assembled(collation, examples[:1], "left")
    assert batch["labels"].tolist() == [[7, 8, -100, -100]]
    assert batch["features"].tolist() == [[0.5, 1.5]]
    assert layout.lengths.tolist() == [2]
    assert collation.lengths(examples).tolist() == [[2, 2], [5, 2]]


def test_a_collator_with_its_own_call_has_no_collation():
    class Plain(UnifiedCollator):
        pass

    class Changed(UnifiedCollator):
        def __call__(self, rows):
            return super().__call__(rows[::-1])

    assert collation_of(Plain(DECODER)) is not None
    assert collation_of(Changed(DECODER)) is None
    assert collation_of(transformers.default_data_collator) is None
