"""Planted faults in a user's collator. Each must be caught with its one cause, and no right collator blamed."""

from functools import cache

import pytest
import torch
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, DataCollatorWithFlattening

from hf_padkit import PadkitError, UnifiedCollator, check_consistency
from tests.support.checker_trial import word_tokenizer
from tests.support.collators import by_position, flattening, padding, targets, without_first
from tests.support.zoo import tiny_model, token_rows

EOS = 2
MODELS = {
    "gpt2": lambda: tiny_model("gpt2", eos_token_id=EOS),
    "gpt2 in bfloat16": lambda: tiny_model("gpt2", eos_token_id=EOS).bfloat16(),
    "llama": lambda: tiny_model("llama", eos_token_id=EOS),
    "mamba": lambda: tiny_model("mamba", eos_token_id=EOS),
    "bert": lambda: tiny_model("bert", "masked_lm"),
    "roberta": lambda: tiny_model("roberta", "masked_lm", pad_token_id=1),
    "bert classifier": lambda: tiny_model("bert", "seq_cls"),
    "llama classifier": lambda: tiny_model("llama", "seq_cls", pad_token_id=0),
    "t5": lambda: tiny_model("t5", "seq2seq", eos_token_id=EOS),
}


def longest_first(rows):
    return sorted(rows, key=len, reverse=True)


def by_pad_id(ids, real):
    return ids.masked_fill(ids == EOS, -100)


def classes_by_pad_id(rows):
    labels = torch.tensor([row["labels"] for row in rows])
    return padding()(rows) | {"labels": labels.masked_fill(labels == 0, -100)}


FAULTS = {
    "no mask": ("bert", padding(mask=None), "missing_attention_mask"),
    "mask of ones": ("bert classifier", padding(mask="ones"), "missing_attention_mask"),
    "inverted mask": ("bert", padding(mask="inverted"), "missing_attention_mask"),
    "no mask on the left": ("llama", padding("left", mask=None), "missing_attention_mask"),
    "neither mask nor positions": ("gpt2", padding("left", mask=None), "missing_attention_mask"),
    "ones over EOS pads": ("gpt2", padding("left", EOS, mask="ones", first_position=0), "missing_attention_mask"),
    "no mask for an encoder-decoder": ("t5", padding(mask=None), "missing_attention_mask"),
    "no positions": ("gpt2", padding("left"), "wrong_position_ids"),
    "no positions in bfloat16": ("gpt2 in bfloat16", padding("left"), "wrong_position_ids"),
    "positions from 1": ("gpt2", padding("left", first_position=1), "wrong_position_ids"),
    "RoBERTa's positions from 0": ("roberta", padding(pad=1, first_position=0), "wrong_position_ids"),
    "classifier on the left": ("bert classifier", padding("left"), "wrong_padding_side"),
    "classifier on the left with positions": (
        "bert classifier",
        padding("left", first_position=0),
        "wrong_padding_side",
    ),
    "another pad id": ("llama classifier", padding(pad=5), "pad_id_mismatch"),
    "class 0 taken for padding": ("bert classifier", classes_by_pad_id, "pad_id_mismatch"),
    "labels on padding": ("gpt2", padding(labels=lambda ids, real: ids), "labels_on_padding"),
    "labels on EOS pads": ("gpt2", padding(pad=EOS, labels=lambda ids, real: ids), "labels_on_padding"),
    "a pad predicts the first token": ("llama", padding("left", labels=by_position), "labels_on_padding"),
    "targets padded with the pad id": ("t5", targets(pad=0), "labels_on_padding"),
    "EOS masked": ("gpt2", padding(pad=EOS, labels=by_pad_id), "eos_label_masked"),
    "targets' EOS masked": ("t5", targets(change=lambda ids: by_pad_id(ids, None)), "eos_label_masked"),
    "stock collator": ("gpt2", DataCollatorForLanguageModeling(word_tokenizer("</s>"), mlm=False), "eos_label_masked"),
    "sorted rows": ("gpt2", padding(order=longest_first), "wrong_order"),
    "reversed rows": ("bert classifier", padding(order=lambda rows: rows[::-1]), "wrong_order"),
    "a row dropped": ("gpt2", padding(order=lambda rows: rows[:-1]), "wrong_order"),
    "flat with a cache": ("llama", flattening(), "examples_leak"),
    "flat with a mask": ("llama", flattening(use_cache=False, attention_mask=True), "examples_leak"),
    "flat without positions": ("gpt2", flattening(first_position=None, use_cache=False), "examples_leak"),
    "flat on a recurrent model": ("mamba", flattening(use_cache=False), "examples_leak"),
    "stock flattening": ("llama", DataCollatorWithFlattening(), "examples_leak"),
    "a neighbour predicts the first token": (
        "llama",
        flattening(hides_first_labels=False, use_cache=False),
        "examples_leak",
    ),
    "flat positions from 2": ("gpt2", flattening(first_position=2, use_cache=False), "wrong_position_ids"),
}
CORRECT = {
    "right": ("gpt2", padding(pad=EOS, labels=by_position)),
    "left": ("gpt2", padding("left", EOS, first_position=0, labels=without_first)),
    "left in bfloat16": ("gpt2 in bfloat16", padding("left", first_position=0)),
    "left, rotary": ("llama", padding("left")),
    "no mask that nobody needs": ("gpt2", padding(mask=None)),
    "flat": ("llama", flattening(use_cache=False)),
    "RoBERTa": ("roberta", padding(pad=1, first_position=2)),
    "stock masking": ("bert", DataCollatorForLanguageModeling(word_tokenizer(), mlm_probability=0.4)),
    "stock seq2seq": ("t5", DataCollatorForSeq2Seq(word_tokenizer())),
    "truncating": ("gpt2", padding(order=lambda rows: [row[:6] for row in rows], labels=by_position)),
    "wider than needed": ("gpt2", UnifiedCollator(word_tokenizer(), task="causal_lm", pad_to_multiple_of=16)),
    "NumPy": ("bert classifier", UnifiedCollator(word_tokenizer(), return_tensors="np")),
}


@cache
def model_named(name):
    return MODELS[name]()


def collator_case(name, collator, **options):
    report = check_consistency(model_named(name), collator=collator, cases=["collator"], **options)
    (case,) = report.cases
    assert report.ok == (case.status == "pass")
    return case


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_gets_its_cause(fault):
    name, collator, cause = FAULTS[fault]
    case = collator_case(name, collator)
    assert (case.status, case.cause) == ("fail", cause), case
    assert case.fix and case.first_module
    assert case.max_abs_diff > case.tolerance


@pytest.mark.parametrize("recipe", CORRECT)
def test_a_correct_collator_passes(recipe):
    case = collator_case(*CORRECT[recipe])
    assert case.status == "pass", case


def test_the_diagnosis_names_the_module_the_token_and_a_fix_that_was_rerun():
    rows = token_rows([9, 3, 6], end=EOS)
    case = collator_case("gpt2", padding("left"), inputs=rows)
    with torch.no_grad():
        together = model_named("gpt2")(**padding("left")([{"input_ids": row} for row in rows])).logits
        alone = [model_named("gpt2")(torch.tensor([row])).logits[0] for row in rows]
    gaps = [(ours[-len(own) :] - own).abs().amax(1) for ours, own in zip(together, alone, strict=True)]
    worst = max(range(3), key=lambda row: gaps[row].max())
    assert (case.worst_example, case.worst_token) == (worst, gaps[worst].argmax())
    assert case.max_abs_diff == pytest.approx(float(gaps[worst].max()), rel=1e-4)
    assert case.first_module == "transformer.wpe"
    assert "position_ids" in case.fix and case.diff_after_fix <= case.tolerance


def test_the_collator_gets_ids_and_a_mask_and_causal_rows_end_in_eos():
    seen = []
    collator_case("gpt2", lambda rows: seen.extend(rows) or padding()(rows), inputs=[[11, 12, 13], [14, EOS]])
    assert seen == [
        {"input_ids": [11, 12, 13, EOS], "attention_mask": [1, 1, 1, 1]},
        {"input_ids": [14, EOS], "attention_mask": [1, 1]},
    ]


def test_rows_that_repeat_or_contain_each_other_are_found_in_place():
    rows = [[11, EOS], [EOS, 11, EOS, 11, EOS], [11, EOS], [EOS]]
    assert collator_case("gpt2", padding("left", EOS, first_position=0), inputs=rows).status == "pass"
    assert collator_case("llama", flattening(use_cache=False), inputs=rows).status == "pass"


@pytest.mark.parametrize(
    ("collator", "message"), [(lambda rows: 1 / 0, "ZeroDivisionError"), (lambda rows: rows, "must return a mapping")]
)
def test_a_collator_that_gives_no_batch_cannot_be_checked(collator, message):
    with pytest.raises(PadkitError, match=message):
        collator_case("gpt2", collator)
