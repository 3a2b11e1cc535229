"""The stand-in for a GPU must refuse what a GPU refuses, or the tests that run on it would show nothing."""

import pytest
import torch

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
