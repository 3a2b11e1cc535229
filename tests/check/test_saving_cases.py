"""The cases `predict`, `score` and `unpad`: they pass where those are right, and fail where a path is broken."""

from dataclasses import replace

import pytest

from hf_padkit import check_consistency, predict
from hf_padkit.check.cases import entry_points
from hf_padkit.inference import scoring
from hf_padkit.layout.record import Layout
from hf_padkit.unpadding.head import PaddedHeadCall
from hf_padkit.unpadding.installing import UnpadHandle
from tests.support.zoo import tiny_model, token_rows

CASES = ["score", "unpad"]


@pytest.fixture(scope="module")
def gpt2():
    """Already probed, so that padkit trusts the paths that a test then breaks."""
    model = tiny_model("gpt2")
    assert [case.status for case in check_consistency(model, cases=CASES).cases] == ["pass", "pass"]
    return model


@pytest.mark.parametrize(
    ("model_type", "head", "statuses"),
    [
        ("t5", "seq2seq", ["pass", "pass"]),
        ("fsmt", "seq2seq", ["pass", "unsupported"]),
        ("bert", "seq_cls", ["skipped", "pass"]),
    ],
)
def test_sound_models_pass_and_keep_their_forward(model_type, head, statuses):
    model = tiny_model(model_type, head)
    cases = check_consistency(model, cases=CASES).cases
    assert [case.status for case in cases] == statuses
    assert all(case.reason for case in cases if case.status == "skipped")
    assert not any("forward" in vars(module) for module in model.modules())


def test_with_a_forward_of_the_users_they_are_skipped(gpt2):
    report = check_consistency(gpt2, forward=lambda model, batch: model(**batch).logits, cases=CASES)
    assert [(case.status, "forward=" in case.reason) for case in report.cases] == [("skipped", True)] * 2


def test_predict_fails_on_results_in_another_order(gpt2, monkeypatch):
    monkeypatch.setattr(entry_points, "predict", lambda *given, **options: predict(*given, **options)[::-1])
    (case,) = check_consistency(gpt2, inputs=token_rows([5, 5]), cases=["predict"]).cases
    assert case.status == "fail" and case.max_abs_diff > 0.1


def test_score_fails_on_wrong_log_probabilities(gpt2, monkeypatch):
    right = scoring.label_logprobs
    monkeypatch.setattr(scoring, "label_logprobs", lambda *given: (right(*given)[0] + 0.01, right(*given)[1]))
    report = check_consistency(gpt2, cases=["score"])
    assert not report.ok and report.cases[0].max_abs_diff == pytest.approx(0.01, abs=1e-4)


def test_score_fails_on_other_tokens(gpt2, monkeypatch):
    def one_short(*given):
        return [replace(one, token_ids=one.token_ids[1:]) for one in scoring.score(*given)]

    monkeypatch.setattr(entry_points, "score", one_short)
    (case,) = check_consistency(gpt2, cases=["score"]).cases
    assert case.status == "fail" and "other tokens" in case.reason


def test_both_fail_on_a_broken_prefix_tree_although_the_inputs_share_nothing(gpt2, monkeypatch):
    right = Layout.positions
    monkeypatch.setattr(Layout, "positions", lambda self, *given: right(self, *given) + (self.shared is not None))
    cases = check_consistency(gpt2, inputs=token_rows([5, 14, 9]), cases=CASES).cases
    assert [(case.status, "begin alike" in case.reason) for case in cases] == [("fail", True)] * 2


def test_unpad_fails_where_it_does_nothing(gpt2, monkeypatch):
    monkeypatch.setattr(entry_points, "unpad", lambda model: UnpadHandle())
    (case,) = check_consistency(gpt2, cases=["unpad"]).cases
    assert case.status == "fail" and "left padding" in case.reason


def test_unpad_fails_where_a_pad_predicts_the_first_token(gpt2, monkeypatch):
    monkeypatch.setattr(PaddedHeadCall, "run", lambda self, call: self.forward(**call | {"use_cache": False}))
    (case,) = check_consistency(gpt2, cases=["unpad"]).cases
    assert (case.status, case.cause) == ("fail", "wrong_loss_scale")


def test_a_model_that_unpad_refuses_is_unsupported():
    report = check_consistency(tiny_model("fnet", "masked_lm"), cases=["unpad"])
    (case,) = report.cases
    assert report.ok and (case.status, case.cause) == ("unsupported", "padding_leaks") and case.fix
