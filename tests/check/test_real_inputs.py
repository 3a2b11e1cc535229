"""What people really train on: images, further fields, raw rows, frozen adapters, and equal bits."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_padkit import UnifiedCollator, check_consistency
from tests.support.checker_trial import word_tokenizer
from tests.support.vision import IMAGE, KINDS, image_rows, tiny_vlm
from tests.support.zoo import tiny_model, token_rows


def statuses(report):
    return {case.name: case.status for case in report.cases}


@pytest.mark.newest
@pytest.mark.parametrize("family", KINDS)
def test_it_makes_images_of_its_own(family):
    report = check_consistency(*tiny_vlm(family))
    assert "fail" not in statuses(report).values() and report.ok == (family != "mllama"), report
    assert statuses(report)["generate"] == statuses(report)["score"] == "pass"
    assert "2 of them with images" in report.verdict
    assert "qwen" not in family or report.hazards[0].name == "plain_positions_with_images"


@pytest.mark.newest
def test_without_a_processor_the_verdict_says_that_images_were_not_checked():
    report = check_consistency(tiny_vlm("llava")[0], cases=["right_padding"])
    assert report.ok and report.verdict.endswith("images.") and "0 of them" in report.verdict


@pytest.mark.newest
def test_a_collator_that_gives_an_image_plain_positions():
    model, processor = tiny_vlm("qwen2_vl")
    sound = UnifiedCollator(processor, model=model)

    def careless(rows):
        batch = sound(rows)
        return {**batch, "position_ids": batch["attention_mask"].cumsum(1) - 1}

    options = {"inputs": image_rows("qwen2_vl"), "cases": ["collator"]}
    assert check_consistency(model, processor, collator=sound, trainer=True, **options).ok
    [case] = check_consistency(model, processor, collator=careless, **options).cases
    assert (case.status, case.cause, case.fix) == ("fail", "wrong_position_ids", "Leave out position_ids.")


@pytest.mark.newest
def test_a_model_whose_image_positions_depend_on_the_batch():
    model, processor = tiny_vlm("qwen2_vl")
    stock = model.model.get_rope_index

    def shifted(input_ids, *arguments, **options):
        positions, deltas = stock(input_ids, *arguments, **options)
        return positions + (input_ids == IMAGE) * (len(input_ids) - 1), deltas

    model.model.get_rope_index = shifted
    assert not check_consistency(model, processor, cases=["right_padding", "left_padding"]).ok


@pytest.mark.slow
def test_further_fields_reach_the_model():
    model, seen = tiny_model("longformer", "masked_lm"), []
    rows = [
        {"input_ids": ids, "global_attention_mask": [1] + [0] * (len(ids) - 1), "mood": 3}
        for ids in token_rows([5, 21, 12])
    ]
    model.register_forward_pre_hook(
        lambda _, __, given: seen.append("global_attention_mask" in given), with_kwargs=True
    )
    report = check_consistency(model, inputs=rows)
    assert report.ok and any(seen) and "does not take mood" in report.notes[0]

    def forgetful(rows):
        return UnifiedCollator(None, model=model)(
            [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows]
        )

    assert not check_consistency(model, inputs=rows, collator=forgetful, cases=["collator"]).ok


@pytest.mark.parametrize(
    ("side", "by_id", "cause"),
    [("right", False, None), ("left", False, "wrong_position_ids"), ("right", True, "eos_label_masked")],
)
@pytest.mark.parametrize("inputs", [None, [{"text": "a b c d e f"}, {"text": "g"}, {"text": "h i j"}]])
def test_a_collator_of_raw_rows(side, by_id, cause, inputs):
    tokenizer = word_tokenizer(pad_token="</s>")

    def collate(rows):
        batch = tokenizer(
            [f"z {row['text']} </s>" for row in rows], padding=True, padding_side=side, return_tensors="pt"
        )
        padding = batch["input_ids"] == tokenizer.pad_token_id if by_id else batch["attention_mask"] == 0
        return {**batch, "labels": batch["input_ids"].masked_fill(padding, -100)}

    [case] = check_consistency(tiny_model("gpt2"), tokenizer, inputs=inputs, collator=collate, cases=["collator"]).cases
    assert (case.status, case.cause) == ("fail" if cause else "pass", cause)


def test_a_frozen_adapter_has_a_gradient_and_stays_frozen():
    model = get_peft_model(tiny_model("llama"), LoraConfig(task_type="CAUSAL_LM", r=2, inference_mode=True))
    assert not any(weight.requires_grad for weight in model.parameters())
    [case] = check_consistency(model, cases=["trainer"]).cases
    assert case.status == "pass" and "gradient " in case.reason and "No weight" not in case.reason
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(("model_type", "head"), [("llama", "causal_lm"), ("bert", "seq_cls"), ("t5", "seq2seq")])
def test_equal_bits(model_type, head):
    [case] = check_consistency(tiny_model(model_type, head).bfloat16(), cases=["bitwise"]).cases
    assert (case.status, case.max_abs_diff, case.tolerance) == ("pass", 0, 0)


def test_one_bit_is_enough_to_fail():
    def nudge(module, inputs, output):  # at a size that padkit's own trial does not have
        return torch.nextafter(output, output + 1) if output.shape[:2].numel() in (43, 45) else output

    model = tiny_model("llama")
    model.lm_head.register_forward_hook(nudge)
    report = check_consistency(model, inputs=token_rows([20, 23]), cases=["right_padding"], bitwise=True)
    assert statuses(report) == {"right_padding": "pass", "bitwise": "fail"}
