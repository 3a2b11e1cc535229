import inspect
import json
import os
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from hf_padkit import PadkitError, assert_consistent, check_consistency
from tests.support.checker_trial import word_tokenizer
from tests.support.collators import padding
from tests.support.metrics import Recording
from tests.support.zoo import tiny_model, token_rows

CASE_KEYS = {"name", "status", "max_abs_diff", "tolerance", "cause", "fix", "first_module", "world_size"}


def test_the_default_report():
    model, tokenizer = tiny_model("gpt2"), word_tokenizer(pad_token=None)
    model.transformer.h[0].attn.c_attn.weight.register_hook(lambda _: pytest.fail("a gradient of the whole model"))
    report = assert_consistent(model, tokenizer)
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (plain["format"], plain["ok"]) == (1, True) and tokenizer.pad_token is None
    assert [case["name"] for case in plain["cases"]] == [
        "right_padding",
        "left_padding",
        "padding_free",
        "generate",
        "loss",
        "score",
        "unpad",
        "predict",
        "stock_trainer",
    ]
    for case in plain["cases"]:
        assert case.keys() >= CASE_KEYS and case["status"] == "pass" and case["max_abs_diff"] <= case["tolerance"]
    assert {hazard["name"]: hazard["cause"] for hazard in plain["hazards"]} == {
        "left_without_positions": "wrong_position_ids",
        "no_attention_mask": "missing_attention_mask",
        "plain_flat_row": "examples_leak",
        "generate_right_padded": "wrong_padding_side",
        "labels_by_pad_id": "eos_label_masked",
        "stock_trainer_gradient": "wrong_loss_scale",
    }


def test_assert_consistent_raises_with_the_cause_and_the_fix():
    with pytest.raises(AssertionError, match=r"(?s)wrong_position_ids.*position_ids_from_mask"):
        assert_consistent(tiny_model("gpt2"), collator=padding("left"), cases=["collator"])


def test_the_model_and_the_process_are_left_as_found():
    model = tiny_model("bert", "seq_cls", hidden_dropout_prob=0.3).train()
    model.bert.embeddings.eval().requires_grad_(False)
    gradient = model.classifier.weight.grad = torch.ones_like(model.classifier.weight)

    def state():
        modules = [(m.training, set(vars(m)), len(m._forward_hooks)) for m in model.modules()]
        weights = [(w.tolist(), w.requires_grad, w.grad is None) for w in model.parameters()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        settings = deepcopy(model.config.to_dict()), dict(os.environ), set(AcceleratorState._shared_state)
        return modules, weights, generators, settings

    before = state()
    report = check_consistency(model, trainer=True)
    assert report.ok and report.cases[-1].status == "pass"
    assert state() == before
    assert model.classifier.weight.grad is gradient and (gradient == 1).all()


@pytest.mark.parametrize(
    ("model_type", "head", "hazard"), [("t5", "seq2seq", "gradient"), ("llama", "causal_lm", "eval_loss")]
)
def test_the_trainer_case_lists_what_the_stock_trainer_gets_wrong(model_type, head, hazard):
    report = check_consistency(tiny_model(model_type, head), cases=["trainer"])
    assert report.cases[0].status == "pass" and "gradient" in report.cases[0].reason
    assert f"stock_trainer_{hazard}" in [hazard.name for hazard in report.hazards]


def test_the_trainer_case_fails_on_a_gradient_that_depends_on_the_pass():
    def scale_the_gradient(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * gradient.shape[:2].numel())

    model = tiny_model("llama")
    model.lm_head.register_forward_hook(scale_the_gradient)
    (case,) = check_consistency(model, cases=["trainer"]).cases
    assert (case.status, case.cause) == ("fail", "wrong_loss_scale")


def test_another_thread_keeps_its_random_numbers_and_its_warnings():
    def meanwhile():
        warnings.warn("heard", stacklevel=1)
        return torch.randint(2**62, ()).item()

    with ThreadPoolExecutor(1) as other, pytest.warns(UserWarning) as caught:
        drawn, filters = [], list(warnings.filters)
        model = tiny_model("bert", "seq_cls")
        torch.manual_seed(7)
        check_consistency(model, progress=lambda _: drawn.append(other.submit(meanwhile).result()))
        assert warnings.filters == filters
    assert [str(warning.message) for warning in caught] == ["heard"] * len(drawn)
    torch.manual_seed(7)
    assert drawn == [torch.randint(2**62, ()).item() for _ in drawn]


def test_under_a_launcher_the_default_check_waits_for_no_other_process(monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "ACCELERATE_USE_FSDP": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: pytest.fail("it joins the group"))
    (case,) = check_consistency(tiny_model("llama"), cases=["stock_trainer"]).cases
    assert (case.status, case.engine, os.environ["WORLD_SIZE"]) == ("pass", None, "2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("model_type", "head"), [("bert", "seq_cls"), ("t5", "seq2seq")])
def test_the_stock_trainer_case_fails_where_the_batches_are_not_weighted(model_type, head, dtype, monkeypatch):
    model = tiny_model(model_type, head).to(dtype)
    report = check_consistency(model, cases=["stock_trainer"])
    assert report.cases[0].status == "pass" and {weight.dtype for weight in model.parameters()} == {dtype}
    assert "The stock Trainer's accumulation with another collator: gradient off by" in str(report)
    monkeypatch.setattr(transformers.Trainer, "training_step", inspect.unwrap(transformers.Trainer.training_step))
    (case,) = check_consistency(model, cases=["stock_trainer"]).cases
    assert (case.status, case.cause) == ("fail", "wrong_loss_scale") and case.max_abs_diff > 0.1


def test_the_stock_trainer_case_is_unsupported_where_the_collator_refuses():
    report = check_consistency(tiny_model("fnet", "masked_lm"), cases=["stock_trainer"])
    assert (report.cases[0].status, report.cases[0].cause) == ("unsupported", "padding_leaks")
    assert report.hazards[0].name == "plain_right_padding"


def test_skipped_cases_are_listed_once():
    report = check_consistency(tiny_model("bert", "base"))
    assert "Skipped generate, score: The model does not generate." in report.verdict
    for text in (str(report), report._repr_html_()):
        assert text.count("score") == text.count("stock_trainer") == 1


def test_a_peft_model():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.5, init_lora_weights=False)
    report = check_consistency(get_peft_model(tiny_model("llama"), config).train(), trainer=True)
    assert [case.status for case in report.cases] == ["pass"] * 10


def speech_model(kind, **changes):
    torch.manual_seed(0)
    if kind == "whisper":
        sizes = {f"{part}coder_{name}": 2 for part in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        config = transformers.WhisperConfig(vocab_size=128, d_model=16, max_source_positions=20, **sizes, **tokens)
        return transformers.WhisperForConditionalGeneration(config)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[8] * 7, **sizes, **changes))


def test_speech():
    report = check_consistency(speech_model("wav2vec2"), transformers.Wav2Vec2FeatureExtractor())
    assert not report.ok and report.cases[0].cause == "padding_leaks"
    assert report.cases[0].first_module.endswith("conv_layers.0.layer_norm")
    assert check_consistency(speech_model("wav2vec2", feat_extract_norm="layer", do_stable_layer_norm=True)).ok
    report = check_consistency(speech_model("whisper"))
    assert report.ok and [case.name for case in report.cases if case.status == "pass"] == [
        "right_padding",
        "generate",
        "loss",
        "predict",
        "stock_trainer",
    ]


def test_many_long_inputs_are_sampled_and_cut_with_a_note():
    rows = token_rows([*range(2, 30), 90])
    report = check_consistency(tiny_model("gpt2", n_positions=40), inputs=rows, max_examples=4)
    assert report.ok and report.environment["examples"] == 4
    assert report.notes == [
        "The cases run 4 of the 29 inputs, from the shortest to the longest.",
        "Cut 1 of the inputs to at most 40 tokens (first: 28).",
    ]


def test_inputs_that_are_all_cut_still_test_the_padding():
    options = {"inputs": token_rows([30, 40]), "max_length": 10, "cases": ["collator"]}
    report = check_consistency(tiny_model("gpt2"), collator=padding("left"), **options)
    assert not report.ok and report.cases[0].cause == "wrong_position_ids"


def test_a_metric_alone_and_batched():
    model, rows = tiny_model("bert", "seq_cls", num_labels=3), token_rows(range(2, 42))
    with torch.no_grad():
        model.classifier.bias -= torch.cat([model(torch.tensor([row])).logits for row in rows]).mean(0)
        inputs = [{"input_ids": row, "label": int(model(torch.tensor([row])).logits.argmax())} for row in rows]
    options = {"inputs": inputs, "metric": Recording(keep_in_memory=True), "cases": ["right_padding"]}
    scores = check_consistency(model, **options).metric
    assert (scores["examples"], scores["alone"], scores["batched"]) == (40, {"accuracy": 1}, {"accuracy": 1})
    assert check_consistency(model, collator=padding("left"), **options).metric["batched"]["accuracy"] < 0.9
    with pytest.raises(PadkitError, match="input 0 has no label"):
        check_consistency(model, **options | {"inputs": rows})


def test_users_text_stays_text():
    model = tiny_model("gpt2")
    model.config.name_or_path = "<script>\x1b[31m"
    options = {"inputs": ["<b> <b> <b> <b>", "<b>"], "collator": padding("left"), "cases": ["collator"]}
    report = check_consistency(model, word_tokenizer(), **options)
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    assert "\x1b" not in str(report) and r"\x1b" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cases": ["left"]}, "no case called 'left'"),
        ({"cases": []}, "cases is empty"),
        ({"inputs": "one text"}, "at least two"),
        ({"inputs": [[11], []]}, r"Input 1 is \[\]"),
        ({"inputs": [[11], [12, 5000]]}, "Input 1 holds token ids"),
        ({"inputs": ["a", "b c"]}, "tokenizer"),
        ({"num_processes": 0}, "num_processes.* 0"),
        ({"task": "poetry"}, "task is 'poetry'"),
        ({"collator": "mine"}, "collator is 'mine'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(PadkitError, match=message):
        check_consistency(tiny_model("gpt2"), **options)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("model_type", "head"), [("gpt2", "causal_lm"), ("t5", "seq2seq"), ("bert", "seq_cls")])
def test_on_a_gpu(model_type, head, dtype):
    model = tiny_model(model_type, head).to("cuda", dtype)
    assert_consistent(model, trainer=True)
    report = check_consistency(model, collator=padding("left", mask=None), cases=["collator"])
    assert not report.ok
