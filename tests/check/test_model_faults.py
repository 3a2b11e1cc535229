"""Faults planted in the model, and architectures that truly have one. No sound model may be blamed."""

import json
import math

import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM

from hf_padkit import UnifiedCollator, check_consistency, unpad
from tests.support.checker_trial import false_alarms
from tests.support.zoo import tiny_model, token_rows

SIDES = ["right_padding", "left_padding"]


def planted(change, model=None, where="model.layers.1.mlp"):
    model = model or tiny_model("llama")
    model.get_submodule(where).register_forward_hook(lambda module, inputs, output: change(output))
    return model


def by_name(report):
    return {case.name: case for case in report.cases}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda hidden: hidden + hidden.mean(1, keepdim=True), "padding_leaks"),
        (lambda hidden: hidden / hidden.shape[1], "padding_leaks"),
        (lambda hidden: hidden + hidden.mean(0), "examples_leak"),
        (lambda hidden: hidden * (1 + (hidden.shape[1] > 20)), "length_dependent"),
        (lambda hidden: nn.functional.dropout(hidden, 0.3), "nondeterministic"),
        (lambda hidden: hidden * math.nan, "non_finite"),
        (lambda hidden: hidden * (math.nan if len(hidden) > 1 else 1), "non_finite"),
    ],
    ids=["mean over time", "width", "mean over rows", "threshold", "dropout", "NaN alone", "NaN in a batch"],
)
def test_a_planted_fault_gets_its_cause_and_its_module(change, cause):
    report = check_consistency(planted(change), cases=SIDES)
    case = report.cases[0]
    assert not report.ok
    assert (case.cause, case.first_module) == (cause, "model.layers.1.mlp"), case
    json.dumps(report.to_dict(), allow_nan=False)


def test_nan_says_whether_the_single_run_has_it_too():
    alone = check_consistency(planted(lambda hidden: hidden * math.nan), cases=SIDES[:1])
    batched = check_consistency(planted(lambda h: h * (math.nan if len(h) > 1 else 1)), cases=SIDES[:1])
    assert "single run gives NaN or infinity too" in alone.cases[0].reason
    assert "the single runs do not" in batched.cases[0].reason


def test_a_leak_that_bfloat16_noise_would_hide_is_found():
    model = planted(lambda hidden: hidden + 0.01 * hidden.mean(1, keepdim=True)).bfloat16()
    case = check_consistency(model, cases=SIDES).cases[0]
    assert case.cause == "padding_leaks" and "float32" in case.reason


def test_a_leak_within_the_tolerance_is_found_by_changing_the_filler():
    sound = check_consistency(tiny_model("llama"), cases=SIDES[:1]).cases[0]
    size = sound.tolerance / 2

    def leak(logits):
        return logits + size * logits[:, -1:].sign() * (len(logits) > 1) / 2

    case = check_consistency(planted(leak, where="lm_head"), cases=SIDES[:1]).cases[0]
    assert case.cause == "padding_leaks"
    assert case.status != "pass" and case.tolerance < case.max_abs_diff < sound.tolerance


def test_a_loss_that_counts_the_padding_has_the_wrong_scale():
    class Miscounting(LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **options):
            outputs = super().forward(input_ids, labels=labels, **options)
            if labels is not None:
                outputs.loss = outputs.loss * (labels != -100).float().mean()
            return outputs

    cases = by_name(check_consistency(Miscounting(tiny_model("llama").config), cases=["right_padding", "loss"]))
    assert cases["right_padding"].status == "pass"
    assert (cases["loss"].status, cases["loss"].cause) == ("fail", "wrong_loss_scale")


def test_generation_that_goes_wrong_in_the_cached_steps_gives_the_token_and_its_margin():
    def wrong_in_wide_batches(logits):
        return -logits if logits.shape[:2] == (5, 1) else logits

    (case,) = check_consistency(planted(wrong_in_wide_batches, where="lm_head"), cases=["generate"]).cases
    parting = case.first_difference
    assert case.status == "fail" and not parting["near_tie"]
    assert parting["alone"] != parting["batched"] and parting["margin"] > parting["noise"]


def test_a_near_tie_is_no_fault():
    def tied(logits):
        top = torch.zeros_like(logits)
        top[..., 11], top[..., 12] = 5, 5 + (1e-6 if len(logits) > 1 else -1e-6)
        return top

    (case,) = check_consistency(planted(tied, where="lm_head"), cases=["generate"]).cases
    assert case.status == "pass"
    assert case.first_difference.items() >= {"step": 0, "alone": 11, "batched": 12, "near_tie": True}.items()


@pytest.mark.parametrize(
    ("model_type", "head", "name", "cause"),
    [
        ("fnet", "masked_lm", "right_padding", "padding_leaks"),
        ("rwkv", "causal_lm", "left_padding", "padding_leaks"),
        ("bart", "causal_lm", "left_padding", "wrong_position_ids"),
        ("bert", "seq_cls", "left_padding", "wrong_padding_side"),
        ("mamba", "causal_lm", "padding_free", "examples_leak"),
    ],
)
def test_an_unsupported_layout_is_really_tried(model_type, head, name, cause):
    (case,) = check_consistency(tiny_model(model_type, head), cases=[name]).cases
    assert (case.status, case.cause) == ("unsupported", cause)
    assert case.max_abs_diff > 0.01 and case.diff_after_fix <= case.tolerance
    assert case.fix and case.first_module


def test_a_decoder_classifier_without_a_pad_id_is_told_how_to_get_one():
    report = check_consistency(tiny_model("llama", "seq_cls", pad_token_id=None))
    case = report.cases[0]
    assert not report.ok and case.cause == "pad_id_mismatch"
    assert "ensure_pad_token" in case.fix and case.diff_after_fix <= case.tolerance


def test_dynamic_rope_is_a_hazard_on_short_inputs_and_a_cause_on_long_ones():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=32)
    report = check_consistency(model, cases=SIDES)
    assert report.ok and "length_dependent" in [hazard.cause for hazard in report.hazards]
    report = check_consistency(model, inputs=token_rows([6, 70, 12]), cases=SIDES)
    assert not report.ok and {case.cause for case in report.cases} == {"length_dependent"}


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        *((name, "causal_lm") for name in ("gpt2", "mixtral", "bloom", "mamba", "gemma2")),
        *((name, "masked_lm") for name in ("roberta", "convbert")),
        *((name, "seq_cls") for name in ("llama", "bart")),
        *((name, "seq2seq") for name in ("t5", "fsmt")),
    ],
)
@pytest.mark.slow
def test_no_false_alarm(model_type, head):
    assert false_alarms(model_type, head) == []


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_no_false_alarm_in_other_dtypes(dtype):
    assert {case.status for case in check_consistency(tiny_model("llama").to(dtype)).cases} == {"pass"}


@pytest.mark.parametrize("head", ["token_cls", "multiple_choice", "base"])
def test_other_heads_pass(head):
    cases = by_name(check_consistency(tiny_model("bert", head), trainer=True))
    assert cases["right_padding"].status == "pass"
    assert cases["loss"].status == cases["trainer"].status == ("skipped" if head == "base" else "pass"), cases
    assert "fail" not in [case.status for case in cases.values()]


def test_a_question_answering_loss_is_reported_as_the_user_gets_it():
    model = tiny_model("bert", "qa")
    rows = [{"input_ids": ids, "start_positions": 1, "end_positions": 2} for ids in token_rows([3, 40])]
    batch = UnifiedCollator(None, model=model)(rows)
    with torch.no_grad():
        alone = sum(model(**{name: torch.tensor([cell]) for name, cell in row.items()}).loss for row in rows) / 2
        off_by = {"loss": abs(model(**batch).loss - alone)}
        with unpad(model):
            off_by["unpad"] = abs(model(**batch).loss - alone)
    cases = by_name(check_consistency(model, inputs=rows, trainer=True))
    assert off_by["loss"] > 0.1 and cases["loss"].cause == "padding_leaks"
    for name, size in off_by.items():
        assert cases[name].status == ("fail" if size > 1e-3 else "pass")
        assert cases[name].max_abs_diff == pytest.approx(float(size), abs=1e-3)
    assert {cases[name].status for name in ("right_padding", "predict", "stock_trainer", "trainer")} == {"pass"}


def test_a_flat_row_that_needs_padkits_attention_is_not_called_right_without_it():
    (case,) = check_consistency(tiny_model("modernbert", "masked_lm"), cases=["padding_free"]).cases
    assert case.status == "unsupported" and 'attn_implementation="padkit"' in case.fix
    model = tiny_model("modernbert", "masked_lm", attention="padkit")
    assert check_consistency(model, cases=["padding_free"]).cases[0].status == "pass"
