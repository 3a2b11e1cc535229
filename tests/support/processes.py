"""Runs a script on real gloo processes over loopback, or a function in a forked process.

Importing the libraries takes longer than most scripts. So one process for each rank is launched once, imports them, and
forks for every script. Each script still starts from a clean state, and the ranks share no hash seed.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ROOT = Path(__file__).parents[2]


def run_on_processes(count, *command, timeout=600):
    """Run a script with its arguments on each rank. `-m module ...` runs under torch's own launcher."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    run = _under_torchrun if command[0] == "-m" else _on_forked_ranks
    done = run(count, list(map(str, command)), port, timeout)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-12000:]
    return done


def _environment():
    return os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "ACCELERATE_USE_CPU": "true",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def _under_torchrun(count, command, port, timeout):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={count}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.run(launcher + command, env=_environment(), capture_output=True, text=True, timeout=timeout)


@cache
def _server_of(rank):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    server = subprocess.Popen([sys.executable, "-m", "tests.support.processes"], env=_environment(), **pipes)
    atexit.register(server.kill)
    return server


def _on_forked_ranks(count, command, port, timeout):
    servers = [_server_of(rank) for rank in range(count)]
    with TemporaryDirectory() as folder:
        logs = [{stream: f"{folder}/{stream}{rank}" for stream in ("stdout", "stderr")} for rank in range(count)]
        for rank, server in enumerate(servers):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            environment = _environment() | {name: str(value) for name, value in place.items()}
            job = {"command": command, "environment": environment, "folder": str(Path.cwd()), **logs[rank]}
            server.stdin.write(json.dumps(job).encode() + b"\n")
        failure = _wait_for_ranks([server.stdout for server in servers], timeout)
        stdout = "".join(Path(log["stdout"]).read_text() for log in logs)
        stderr = "".join(f"\nRank {rank}:\n{Path(log['stderr']).read_text()[-5000:]}" for rank, log in enumerate(logs))
    return subprocess.CompletedProcess(command, int(bool(failure)), stdout, stderr + failure)


def _wait_for_ranks(replies, timeout):
    """Return what went wrong, or "". Once a rank has failed the others are killed, since they may wait for it."""
    running, deadline = {reply: int(reply.readline()) for reply in replies}, time.monotonic() + timeout
    try:
        while running:
            if not (ended := select.select(list(running), [], [], max(0, deadline - time.monotonic()))[0]):
                return f"The ranks had not ended after {timeout} s."
            del running[ended[0]]
            if status := int(ended[0].readline()):
                return f"Rank {replies.index(ended[0])} ended with status {status}."
        return ""
    finally:
        for reply, process in running.items():
            with suppress(ProcessLookupError):
                os.killpg(process, signal.SIGKILL)
            reply.readline()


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


def _serve():
    """For each job on stdin, fork, and reply with the child's id and later with its exit status."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the imports print is no reply
    for module in ("torch._dynamo", "datasets", "peft", "transformers.trainer"):
        import_module(module)
    gc.freeze()
    for line in sys.stdin:
        job = json.loads(line)
        logs = [os.open(job[stream], os.O_WRONLY | os.O_CREAT) for stream in ("stdout", "stderr")]
        if not (child := os.fork()):
            replies.close()
            _run_job(job, logs)
        os.setpgid(child, child)  # so that a kill reaches its workers too
        print(child, file=replies)
        for log in logs:
            os.close(log)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)


def _run_job(job, logs):
    """Run the script, and skip the interpreter's shutdown, in which gloo's threads now and then abort the process."""
    status = 1
    try:
        for stream, file in enumerate([os.open(os.devnull, os.O_RDONLY), *logs]):
            os.dup2(file, stream)
        os.environ.clear()
        os.environ.update(job["environment"])
        os.chdir(job["folder"])
        sys.argv = job["command"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
            distributed.barrier()
            time.sleep(0.5)  # until the others have left the barrier too
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    _serve()
