"""The tests on several processes make their assertions there, so the launcher must pass on every failure."""

import pytest

from tests.support.processes import run_on_processes

pytestmark = pytest.mark.processes
JOINING = "import os, time, torch\ntorch.distributed.init_process_group('gloo')\nrank = torch.distributed.get_rank()\n"


def test_a_failure_or_a_hang_fails_the_test_and_the_next_script_starts_clean(tmp_path):
    def run(code, **options):
        (script := tmp_path / "script.py").write_text(JOINING + code)
        return run_on_processes(2, script, **options)

    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run("torch.planted = True\n1 / 0 if rank else time.sleep(600)")
    with pytest.raises(AssertionError, match="had not ended"):
        run("time.sleep(600)", timeout=0.1)
    summing = (
        "torch.distributed.all_reduce(total := torch.ones(()))\nprint(rank, int(total), hasattr(torch, 'planted'))"
    )
    assert run(summing).stdout == "0 2 False\n1 2 False\n"
