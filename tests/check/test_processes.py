"""Real workers. Each launch is slow, so each test checks several things."""

import os
import time

import psutil
import pytest
import torch
from torch import nn

from hf_padkit import PadkitError, check_consistency
from hf_padkit.check import worker
from hf_padkit.rnn import SequenceCollator
from tests.support.collators import padding
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.processes


def check_a_module_whose_second_worker(does, **options):
    """The class is local and the function a closure, which plain pickle could not send."""

    class Summing(nn.Embedding):
        def forward(self, batch):
            if os.environ.get("RANK") == "1" and len(batch.inputs) > 1:
                return does(super().forward(batch.inputs).sum(1))
            return super().forward(batch.inputs).sum(1)

    options |= {"inputs": token_rows([3, 8, 5, 2]), "collator": SequenceCollator(), "forward": lambda m, b: m(b)}
    return check_consistency(Summing(100, 4, padding_idx=0), num_processes=2, **options)


def workers_of_this_process():
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if worker.__name__ in command and str(os.getpid()) in command]


@pytest.mark.slow
def test_three_processes_with_the_trainer_and_the_users_collator():
    options = {"inputs": token_rows([4, 9, 2, 14, 6, 3]), "collator": padding("left", first_position=0)}
    report = check_consistency(tiny_model("gpt2"), cases=["collator"], trainer=True, num_processes=3, **options)
    results = [(case.name, case.status, case.world_size) for case in report.cases]
    assert results == [("collator", "pass", 1), ("trainer", "pass", 3), ("accelerate", "pass", 3)], report
    assert "stock_trainer_gradient" in [hazard.name for hazard in report.hazards]


@pytest.mark.slow
def test_a_result_that_is_wrong_on_one_process_only():
    here, shared = check_a_module_whose_second_worker(lambda output: output + 1).cases
    assert (here.status, shared.status, shared.world_size) == ("pass", "fail", 2)
    assert shared.max_abs_diff == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("does", "message"),
    [(lambda output: os._exit(7), "Worker 1 died with exit status 7"), (lambda output: time.sleep(600), "hangs")],
    ids=["dies", "hangs"],
)
@pytest.mark.slow
def test_a_lost_worker_is_an_error_and_leaves_no_process(does, message, tmp_path):
    def sign_and_get_lost(output):
        (tmp_path / "command").write_text("\n".join(psutil.Process().cmdline()))
        return does(output)

    with pytest.raises(PadkitError, match=message):
        check_a_module_whose_second_worker(sign_and_get_lost, timeout=3 if message == "hangs" else 120)
    # The search would have found this worker while it lived.
    assert {worker.__name__, str(os.getpid())} <= set((tmp_path / "command").read_text().splitlines())
    assert workers_of_this_process() == []


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus():
    report = check_consistency(tiny_model("llama").cuda(), cases=["trainer"], num_processes=2)
    assert [(case.status, case.world_size) for case in report.cases] == [("pass", 2)] * 2
