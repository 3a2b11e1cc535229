"""The stand-in for a GPU must refuse what a GPU refuses, or the tests that run on it would show nothing."""

from contextlib import suppress

import pytest
import torch
from torch.nn import functional

from hf_padkit import predict
from tests.support import pretend_cuda
from tests.support.processes import run_forked
from tests.support.zoo import tiny_model, token_rows


@pytest.mark.pretend_cuda
def test_devices_do_not_mix_and_work_is_counted():
    values = torch.ones(3, device="cuda")
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="Expected one device"):
            values + torch.ones(3, device=other)
    with pretend_cuda.counting() as cost:
        assert (values + 1)[1:].sum().item() == 4
    assert (cost.launches, cost.waits) == (2, 1)


INDEXING = {
    "embedding": lambda table, at: functional.embedding(at, table),
    "embedding_bag": lambda table, at: functional.embedding_bag(at[None], table),
    "indexing": lambda table, at: table[at],
    "indexing by a list": lambda table, at: table[:, at.tolist()],
    "assignment": lambda table, at: table.index_put_((at,), table[:1].clone()),
    "gather": lambda table, at: table.gather(1, at[None]),
    "take": lambda table, at: table[0].take(at),
    "index_select": lambda table, at: table.index_select(0, at),
    "index_select of columns": lambda table, at: table.index_select(1, at),
    "scatter": lambda table, at: table.scatter(1, at[None], 0.0),
    "scatter_add": lambda table, at: table.scatter_add(1, at[None], table),
    "index_add": lambda table, at: table.index_add(0, at, table[:1]),
    "index_copy": lambda table, at: table.index_copy(0, at, table[:1]),
    "index_fill": lambda table, at: table.index_fill(0, at, 0.0),
    "a class label": lambda table, at: functional.cross_entropy(table[:1], at),
    "one_hot": lambda table, at: functional.one_hot(at, len(table)),
}


@pytest.mark.pretend_cuda
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_index_out_of_bounds_cannot_be_caught(mode):
    for name, look_up in INDEXING.items():
        with mode():
            table = torch.ones(3, 3, device="cuda")
            look_up(table, torch.tensor([2], device="cuda"))
            with pytest.raises((IndexError, RuntimeError)):
                look_up(table.cpu(), torch.tensor([3]))
            with pretend_cuda.expecting_a_device_side_assert(), suppress(Exception):
                print(name, look_up(table, torch.tensor([3], device="cuda")))


@pytest.mark.pretend_cuda
def test_nothing_works_on_the_device_after_an_assert():
    values = torch.ones(3, device="cuda")
    for use in (values.sum, values.tolist, values.cpu, torch.ones(1).cuda, lambda: torch.ones(1, device="cuda:1")):
        with suppress(BaseException):
            values[[3]]
        assert torch.ones(2).sum() == 2
        with pretend_cuda.expecting_a_device_side_assert():
            use()


@pytest.mark.pretend_cuda
def test_a_fault_that_the_host_sees_is_an_ordinary_error():
    values, first = torch.ones(3, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    for fault in (
        lambda: values[3],
        lambda: values.gather(1, first),
        lambda: values[:0][first],
        lambda: values.topk(4),
    ):
        with pytest.raises((IndexError, RuntimeError)):
            fault()
    assert values.sum() == 3


@pytest.mark.pretend_cuda
def test_a_model_runs_on_two_devices():
    model, rows = tiny_model("llama"), token_rows([7, 3, 12])
    alone = [model(torch.tensor([ids])).logits[0] for ids in rows]
    pretend_cuda.spread_over_two_devices(model)
    assert {str(weight.device) for weight in model.parameters()} == {"cuda:0", "cuda:1"}
    torch.testing.assert_close(predict(model, None, rows), alone, atol=1e-4, rtol=0)


def test_a_failure_in_the_forked_process_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        run_forked(lambda: 1 / 0)
