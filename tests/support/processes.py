"""Runs a script on real gloo processes over loopback, or a function in a forked process."""

import os
import runpy
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_on_processes(count, *command, timeout=600, check=True):
    """Starts `command` (a script and its arguments, or `-m module ...`) under torch's launcher."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "ACCELERATE_USE_CPU": "true",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={count}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = command if command[0] == "-m" else ("-m", "tests.support.processes", *command)
    done = subprocess.run(
        [*launcher, *address, *map(str, command)], env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def run_forked(function):
    """The child has this process's imports, and whatever it changes ends with it. Its failure fails the test."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with os.fdopen(writer, "w") as report:
                try:
                    function()
                    report.write("passed")
                except pytest.skip.Exception as reason:
                    report.write(f"skipped {reason}")
                except BaseException:
                    report.write(traceback.format_exc())
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as report:
        outcome = report.read()
    status = os.waitpid(child, 0)[1]
    if outcome.startswith("skipped "):
        pytest.skip(outcome.removeprefix("skipped "))
    if outcome != "passed":
        pytest.fail(outcome or f"The forked process died with status {status}.", pytrace=False)


def run_script():
    """Skips the interpreter's shutdown, in which gloo's threads now and then abort the process."""
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.barrier()
        time.sleep(0.5)  # until the others have left the barrier too
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    run_script()
