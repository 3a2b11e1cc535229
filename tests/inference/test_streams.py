"""Run as a script, this file is one of two processes that share three streams."""

from itertools import count, islice

import pytest
import torch
from accelerate import Accelerator

from hf_padkit import PadkitError, PadkitWarning, generate_iter, predict_iter, score_iter
from tests.support.processes import run_on_processes
from tests.support.zoo import tiny_model, token_rows

ROWS = token_rows([3, 14, 7, 7, 2, 10, 5, 9, 4, 6, 8])
POISON = 5


def last_logits(model, ids):
    return model(torch.tensor([ids])).logits[0, -1].detach()


def assert_predicted(model, ids, result):
    torch.testing.assert_close(result, last_logits(model, ids), atol=1e-4, rtol=0)


def assert_scored(model, ids, result):
    assert result.logprob == pytest.approx(
        -model(row := torch.tensor([ids]), labels=row).loss.item() * (len(ids) - 1), abs=1e-3
    )


def assert_generated(model, ids, result):
    assert result.token_ids == [int(last_logits(model, ids).argmax())]


STREAMS = {
    "predict": (lambda *given, **more: predict_iter(*given, pooling="last", **more), assert_predicted),
    "score": (score_iter, assert_scored),
    "generate": (lambda *given, **more: generate_iter(*given, max_new_tokens=1, **more), assert_generated),
}
each_stream = pytest.mark.parametrize(("iterate", "assert_right"), STREAMS.values(), ids=STREAMS)


def poisoned_model():
    def refuse(_, inputs):
        if (inputs[0] == POISON).sum() > 2:
            raise KeyError("poison")

    model = tiny_model("llama")
    model.get_input_embeddings().register_forward_pre_hook(refuse)
    return model


@each_stream
def test_skipped_inputs_are_not_read_and_the_others_keep_their_indices(iterate, assert_right):
    model, rows = tiny_model("llama").train(), [None, *ROWS[1:]]
    results = {}
    for index, result in iterate(model, None, iter(rows), skip={0, 4}):
        assert model.training and torch.is_grad_enabled()
        results[index] = result
    assert sorted(results) == [1, 2, 3, *range(5, 11)]
    for index, result in results.items():
        assert_right(model, ROWS[index], result)


@each_stream
def test_an_endless_source_is_read_a_bounded_way_ahead(iterate, assert_right):
    model, read = tiny_model("llama"), count()
    source = (ROWS[next(read) % len(ROWS)] for _ in count())
    for index, result in islice(iterate(model, None, source), 3):
        assert_right(model, ROWS[index % len(ROWS)], result)
    assert next(read) <= 4096


@each_stream
@pytest.mark.filterwarnings("ignore:A batch failed with")
def test_bad_inputs_give_errors_in_their_places(iterate, assert_right):
    bad = {1: [], 4: [20, *[POISON] * 3, 21], 5: None, 9: [20, 10**6]}
    model, rows = poisoned_model(), [bad.get(index, row) for index, row in enumerate(ROWS)]
    results = list(iterate(model, None, rows, errors="yield"))
    assert sorted(index for index, _ in results) == list(range(len(ROWS)))
    for index, result in results:
        if index in bad:
            assert isinstance(result, PadkitError) and f" {index}" in str(result)
        else:
            assert_right(model, ROWS[index], result)
    assert isinstance(dict(results)[4], KeyError)


@each_stream
@pytest.mark.filterwarnings("ignore:A batch failed with")
def test_by_default_an_input_that_fails_in_the_model_is_named_after_the_others(iterate, assert_right):
    done = []
    with pytest.raises(PadkitError, match=r" 2 .*poison"):
        for index, _ in iterate(poisoned_model(), None, [*ROWS[:2], [20, *[POISON] * 3, 21], ROWS[3]]):
            done.append(index)
    assert sorted(done) == [0, 1, 3]


@each_stream
def test_no_number_of_bad_inputs_ends_a_stream_that_yields_them(iterate, assert_right):
    results = dict(iterate(model := tiny_model("llama"), None, [[]] * 100 + ROWS[:1], errors="yield"))
    assert len(results) == 101
    assert_right(model, ROWS[0], results[100])


@each_stream
@pytest.mark.parametrize("wrong", [{"errors": "ignore"}, {"skip": 3}, {"max_input_length": 0}, {"max_batch_tokens": 0}])
def test_wrong_arguments_are_refused_at_the_call(iterate, assert_right, wrong):
    with pytest.raises(PadkitError, match=next(iter(wrong))):
        iterate(tiny_model("llama"), None, ROWS, **{"errors": "yield"} | wrong)


def test_a_wrong_model_is_not_blamed_on_each_input():
    with pytest.raises(PadkitError, match="generates text"):
        score_iter(tiny_model("bert", "seq_cls"), None, ROWS, errors="yield")


def test_a_stream_goes_on_safely_after_the_audit_has_found_a_fault():
    model = tiny_model("llama")
    # The probe's rows are short, so only the audit can see that long rows change each other.
    model.model.norm.register_forward_hook(lambda _, __, out: out + out.mean((0, 1)) * (out.shape[:2].numel() > 60))
    with pytest.warns(PadkitWarning, match="falls back"):
        results = dict(predict_iter(model, None, rows := token_rows([20, 25, 30, 22]), pooling="last"))
    for index, row in enumerate(rows):
        assert_predicted(model, row, results[index])


@pytest.mark.processes
def test_on_two_processes():
    run_on_processes(2, __file__)


if __name__ == "__main__":
    accelerator, bad = Accelerator(), {1: [], 4: [20, *[POISON] * 3, 21]}
    for iterate, assert_right in STREAMS.values():
        model, rows = poisoned_model(), (bad.get(index, ROWS[index % len(ROWS)]) for index in range(600))
        results = dict(iterate(model, None, rows, accelerator=accelerator, errors="yield", skip=range(20, 70)))
        assert sorted(results) == [*range(20), *range(70, 600)]
        assert {index for index, result in results.items() if isinstance(result, PadkitError)} == set(bad)
        for index in (0, 2, 300, 599):
            assert_right(model, ROWS[index % len(ROWS)], results[index])
