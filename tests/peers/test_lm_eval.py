"""PadkitLM against the stock HFLM at batch size 1."""

# ruff: noqa: E402

import importlib
import inspect
import json
import random
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers.processors import TemplateProcessing

from hf_padkit import PadkitError, PadkitWarning, harness
from hf_padkit.cli.main import run
from hf_padkit.harness import PadkitLM
from tests.support.checker_trial import word_tokenizer
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:Contexts that do not fit")

MODELS = [("gpt2", "causal_lm"), ("llama", "causal_lm"), ("t5", "seq2seq"), ("bart", "seq2seq")]


def text(length, seed=0):
    return " ".join(random.Random(length + 100 * seed).choices("abcdefghijklmnopqrstuvwxyz", k=length))


def ask(lm, kind, arguments):
    """The results, and what was filed for lm-eval's cache."""
    filed = {}
    lm.set_cache_hook(SimpleNamespace(add_partial=lambda kind, key, value: filed.update({f"{kind} {key}": value})))
    return getattr(lm, kind)([Instance(kind, {}, one, 0) for one in arguments], disable_tqdm=True), filed


def assert_like_hflm(model, kind, arguments, *, tokenizer=None, served=True, atol=2e-4, **options):
    options = {"pretrained": model, "tokenizer": tokenizer or word_tokenizer(), "max_length": 24} | options
    expected = ask(HFLM(**options, batch_size=1), kind, arguments)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_model_call", "_model_generate", "_detect_batch_size") * served:
            patch.setattr(HFLM, name, lambda *_, **__: pytest.fail("HFLM ran the model"))
        ours = ask(PadkitLM(**options, batch_size="auto" if served else 1), kind, arguments)
    if kind == "generate_until":
        assert ours == expected
    else:
        torch.testing.assert_close(ours, expected, atol=atol, rtol=0)
    return ours[0]


PAIRS = [(text(length), " " + text(n, 1)) for length in (0, 3, 12, 40) for n in (1, 2, 5)] + [("a", " " + text(24))]


@pytest.mark.parametrize(("model_type", "head"), MODELS)
def test_every_kind_of_request(model_type, head, monkeypatch):
    monkeypatch.setattr(harness, "_REQUESTS_AT_A_TIME", 7)
    model = tiny_model(model_type, head, **({"n_positions": 24} if model_type == "gpt2" else {}))
    assert_like_hflm(model, "loglikelihood", PAIRS)
    assert_like_hflm(model, "loglikelihood_rolling", [(text(n),) for n in (1, 24, 25, 70)], prefix_token_id=4)
    prompts = [text(3), text(3, 1), text(9), text(40)]
    free = assert_like_hflm(model, "generate_until", [(prompt, {"max_gen_toks": 6}) for prompt in prompts])
    stops = [" ".join(one.split()[2:4]) for one in free[1:3]]
    assert any(stops)
    stopped = [(prompt, {"max_gen_toks": 6, "until": stops}) for prompt in prompts]
    assert assert_like_hflm(model, "generate_until", stopped) != free


def test_the_greedy_continuation_is_told_from_others():
    model = tiny_model("llama")
    (greedy,) = assert_like_hflm(model, "generate_until", [(text(5), {"max_gen_toks": 1})])
    answers = assert_like_hflm(model, "loglikelihood", [(text(5), f" {greedy}"), (text(5), f" {greedy} a b c")])
    assert [is_greedy for _, is_greedy in answers] == [True, False]


def test_a_stop_string_that_begins_in_the_prompt_does_not_stop():
    model, prompts = tiny_model("llama"), [text(4), text(8)]
    free = assert_like_hflm(model, "generate_until", [(prompt, {"max_gen_toks": 4}) for prompt in prompts])
    options = {"max_gen_toks": 4, "until": [f"{prompts[0][-1]} {free[0].split()[0]}"]}
    assert assert_like_hflm(model, "generate_until", [(prompt, options) for prompt in prompts]) == free


def test_a_batch_mate_does_not_decide_on_the_bos():
    tokenizer = word_tokenizer()
    tokenizer.bos_token = "<b>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<b> $A", special_tokens=[("<b>", 4)])
    requests = [(prompt, {"max_gen_toks": 5}) for prompt in ("<b> " + text(9), text(2), text(1))]
    assert_like_hflm(tiny_model("gpt2"), "generate_until", requests, tokenizer=tokenizer)


def test_a_model_that_looks_ahead_does_not_see_the_last_token():
    assert_like_hflm(tiny_model("bert", is_decoder=False), "loglikelihood", PAIRS[3:6], backend="causal")


def test_sampling_and_mixed_precision_are_served():
    model, sampled = tiny_model("llama"), {"max_gen_toks": 5, "do_sample": True, "temperature": 0.7, "top_k": 1}
    assert_like_hflm(model, "generate_until", [(text(n), sampled) for n in (2, 7)])
    dtypes = set()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    lm = PadkitLM(pretrained=model, tokenizer=word_tokenizer(), mixed_precision_dtype="bfloat16")
    ask(lm, "loglikelihood", PAIRS[:3])  # the probe runs in float32 too
    dtypes.clear()
    ask(lm, "loglikelihood", PAIRS[:3])
    assert dtypes == {torch.bfloat16}


def test_what_padkit_does_not_serve_goes_to_hflm():
    model = tiny_model("llama")
    options = [{"num_beams": 2}, {}, {"max_length": 12}, {"return_dict_in_generate": False}]
    requests = [(text(n), {"max_gen_toks": 4} | one) for n in (3, 8) for one in options]
    assert_like_hflm(model, "generate_until", requests, served=False)
    assert_like_hflm(model, "loglikelihood", PAIRS[:4], served=False, softmax_dtype="bfloat16", atol=0)
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_like_hflm(tuned, "loglikelihood", PAIRS[:4], served=False)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("loglikelihood_rolling", [(text(5),), (text(30),)]),
        ("generate_until", [(text(n), {"max_gen_toks": 3}) for n in (2, 7)]),
    ],
)
def test_a_refusal_goes_to_hflm_with_a_warning(kind, arguments, monkeypatch):
    def refuse(*_, **__):
        raise PadkitError("for a reason")

    monkeypatch.setattr(harness, "scoring_rules", refuse)
    monkeypatch.setattr(harness, "generate", refuse)
    with pytest.warns(PadkitWarning, match="one at a time.*for a reason"):
        assert_like_hflm(tiny_model("gpt2"), kind, arguments, served=False)


def test_a_cut_warns_and_an_empty_continuation_raises():
    lm = PadkitLM(pretrained=tiny_model("gpt2"), tokenizer=word_tokenizer(), max_length=8)
    with pytest.warns(PadkitWarning, match="lose their beginning"):
        ask(lm, "loglikelihood", [(text(9), " a")])
    with pytest.raises(PadkitError, match="Request 1 has 1 tokens of context and 0 of continuation"):
        ask(lm, "loglikelihood", [("a", " b"), ("a", "")])
    assert lm.loglikelihood([]) == lm.loglikelihood_rolling([]) == lm.generate_until([]) == []


def write_a_task(tmp_path):
    rows = [{"q": text(3 + n), "choices": [text(k, n) for k in (1, 2, 3)], "gold": n % 3} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "letters",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "letters.yaml").write_text(json.dumps(task))


@pytest.mark.parametrize("named", [[], ["--model", "hf"], ["--model=padkit"]])
def test_the_command_line_gives_what_lm_evals_own_does(tmp_path, monkeypatch, named):
    from lm_eval.__main__ import cli_evaluate

    write_a_task(tmp_path)
    for part in (tiny_model("llama"), word_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    words = f"--model_args pretrained={tmp_path}/model --tasks {tmp_path}/letters.yaml --device cpu --num_fewshot 2 -s"
    monkeypatch.setattr(sys, "argv", ["lm_eval", "--model", "hf", *words.split(), "-o", str(tmp_path / "theirs")])
    cli_evaluate()
    monkeypatch.setattr(
        PadkitLM,
        "_loglikelihood_tokens",
        spy := create_autospec(PadkitLM._loglikelihood_tokens, side_effect=PadkitLM._loglikelihood_tokens),
    )
    assert run(["lm-eval", *named, *words.split(), "-o", str(tmp_path / "ours")]) == 0 and spy.called

    def logprobs(folder):
        [file] = (tmp_path / folder).rglob("samples_*.jsonl")
        return [
            [float(each[0]) for each in json.loads(line)["filtered_resps"]] for line in file.read_text().splitlines()
        ]

    assert len(logprobs("ours")) == 6
    torch.testing.assert_close(logprobs("ours"), logprobs("theirs"), atol=2e-4, rtol=0)


def test_a_run_keeps_its_beginnings_from_call_to_call():
    lm = PadkitLM(pretrained=tiny_model("llama"), tokenizer=word_tokenizer())
    ask(lm, "loglikelihood", [(text(20), " a")])
    ask(lm, "generate_until", [(text(20) + " b", {"until": ["z"], "max_gen_toks": 2})])
    assert lm.prefix_cache.reused_tokens >= 20


def test_a_local_task_gets_the_scores_of_hflm(tmp_path):
    write_a_task(tmp_path)
    model, results = tiny_model("llama"), []
    for lm_class in (HFLM, PadkitLM):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        lm = lm_class(pretrained=model, tokenizer=word_tokenizer())
        results.append(
            lm_eval.simple_evaluate(model=lm, tasks=["letters"], num_fewshot=2, task_manager=manager, bootstrap_iters=0)
        )
    assert results[0]["results"] == results[1]["results"]
    theirs, ours = ([sample["filtered_resps"] for sample in one["samples"]["letters"]] for one in results)
    assert len(ours) == 6
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def test_hflm_has_the_private_names_that_are_overridden():
    for name in ("_loglikelihood_tokens", "_model_generate", "tok_batch_encode"):
        theirs, ours = (
            [
                one.name
                for one in inspect.signature(getattr(cls, name)).parameters.values()
                if one.kind != one.VAR_KEYWORD
            ]
            for cls in (HFLM, PadkitLM)
        )
        assert ours == theirs
    assert callable(HFLM._model_call) and isinstance(HFLM.batch_size, property)


def test_without_lm_eval_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "hf_padkit.harness")
    monkeypatch.setitem(sys.modules, "lm_eval.api.instance", None)
    with pytest.raises(ImportError, match=r'install "\.\[lm-eval\]"'):
        importlib.import_module("hf_padkit.harness")
