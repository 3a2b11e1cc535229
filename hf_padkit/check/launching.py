"""Starts workers on loopback under torch's launcher, hands them the subject, and leaves none of them behind."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import dill  # type: ignore[import-untyped]
import psutil  # type: ignore[import-untyped]
import torch

from hf_padkit.check.report import Results
from hf_padkit.check.subjects import ModelSubject, ModuleSubject
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.introspection import device_of

JOB, RESULTS, HEARTBEAT, ERRORS, LOG = "job.pt", "results.pickle", "heartbeat", "errors", "log"
_LAUNCHER_SETTINGS: tuple[str, ...] = (
    "ACCELERATE_",
    "TORCHELASTIC_",
    "MASTER_",
    "LOCAL_",
    "GROUP_",
    "ROLE_",
    "RANK",
    "WORLD_SIZE",
)
_LAUNCHER_SETTINGS += ("PMI_SIZE", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_")
# Importing torch and Transformers in every worker at once is slow, and no sign of a hang.
_SECONDS_TO_START = 180
_SECONDS_TO_STOP = 10


def launched_world_size() -> int:
    """How many processes a launcher such as torchrun has started this one among."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def without_a_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(_LAUNCHER_SETTINGS)}


def leave_the_group() -> None:
    """A process that ends while it is in a group may be aborted by the group's threads."""
    if launched_world_size() > 1 and torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def run_on_workers(subject: ModelSubject | ModuleSubject, names: Sequence[str], count: int, timeout: float) -> Results:
    """`timeout` is how many seconds may pass without any worker running any module."""
    on_gpus = device_of(subject.model).type == "cuda"
    if on_gpus and count > torch.cuda.device_count():
        raise PadkitError(
            f"{count} processes need a GPU each, and there are {torch.cuda.device_count()}. "
            "Ask for fewer processes, or check the model on the CPU."
        )
    with TemporaryDirectory(prefix="padkit-") as name:
        folder = Path(name)
        _write_job(folder / JOB, subject, names)
        (folder / ERRORS).mkdir()
        with (folder / LOG).open("wb") as log:
            command, environment = _command(folder, count, "cuda" if on_gpus else "cpu"), _environment(count, on_gpus)
            launcher = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _supervise(launcher, folder, timeout)
        if launcher.returncode or not (folder / RESULTS).exists():
            raise PadkitError(_cause_of_death(folder))
        results: Results = pickle.loads((folder / RESULTS).read_bytes())
        return results


def _write_job(path: Path, subject: ModelSubject | ModuleSubject, names: Sequence[str]) -> None:
    """dill carries lambdas, closures and the classes of a script or notebook, which pickle cannot."""
    subject = replace(subject)  # without any batch that it remembers
    parts = [subject.collator, subject.forward, *subject.model.modules()]
    try:
        with _by_value({getattr(part, "__module__", None) or "" for part in parts}):
            torch.save((subject, list(names)), path, pickle_module=dill)
    except Exception as error:
        raise PadkitError(
            f"The model and the collator cannot be sent to other processes ({describe(error)}). "
            "Call the check from a script that torchrun or accelerate launch has started instead."
        ) from error


@contextmanager
def _by_value(modules: set[str]) -> Iterator[None]:
    """Hide the modules that a worker could not import, such as a test file, so that dill copies their code."""
    lost = [name for name in modules if name in sys.modules and name != "__main__" and not _is_importable(name)]
    # Their packages too, since dill would find a module as an attribute of its package.
    names = {name.rsplit(".", depth)[0] for name in lost for depth in range(name.count(".") + 1)}
    hidden, recurse = {name: sys.modules[name] for name in names if name in sys.modules}, dill.settings["recurse"]
    sys.modules.update({name: ModuleType(name) for name in hidden})
    dill.settings["recurse"] = True  # only the globals that a function uses
    try:
        yield
    finally:
        dill.settings["recurse"] = recurse
        sys.modules.update(hidden)


def _is_importable(name: str) -> bool:
    """Whether a new process would find this module, which one that was loaded from a file's path is not."""
    top, *parts = name.split(".")
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    if spec is None or spec.origin is not None:
        return spec is not None
    # A mere folder of that name, such as `tests`, need not be the one that holds the module.
    places = (Path(folder, *parts) for folder in spec.submodule_search_locations or ())
    return any(place.is_dir() or place.with_suffix(".py").exists() for place in places)


def _command(folder: Path, count: int, device: str) -> list[str]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={count}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", f"--log-dir={folder / 'launcher'}"]
    return [*launcher, "-m", "hf_padkit.check.worker", str(folder), str(os.getpid()), device]


def _environment(count: int, on_gpus: bool) -> dict[str, str]:
    environment = without_a_launcher(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // count))
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return environment if on_gpus else environment | {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}


def _supervise(launcher: "subprocess.Popen[bytes]", folder: Path, timeout: float) -> None:
    # The launcher gives each worker a session of its own, so they are tracked one by one.
    family, started, heartbeat = {psutil.Process(launcher.pid)}, time.time(), folder / HEARTBEAT
    try:
        while launcher.poll() is None and not any((folder / ERRORS).iterdir()):
            with suppress(psutil.Error):
                family.update(psutil.Process(launcher.pid).children(recursive=True))
            due = heartbeat.stat().st_mtime + timeout if heartbeat.exists() else started + _SECONDS_TO_START + timeout
            if time.time() > due:
                doing = heartbeat.read_text() if heartbeat.exists() else "start-up"
                raise PadkitError(
                    f"A worker hangs in {doing}: nothing has run for {timeout:g} seconds. Look for a collective that "
                    "only some processes reach, or raise the timeout."
                )
            time.sleep(0.1)
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(_SECONDS_TO_STOP)  # its summary tells how each worker ended
    finally:
        with suppress(psutil.Error):
            family.update(psutil.Process(launcher.pid).children(recursive=True))
        # Workers first, while the launcher is still there to collect them.
        workers = [process for process in family if process.pid != launcher.pid]
        for process in workers:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(workers, timeout=5)
        launcher.kill()
        launcher.wait()


def _cause_of_death(folder: Path) -> str:
    log = (folder / LOG).read_text(errors="replace")
    # A worker that is killed writes no report, and the others then report only that they lost their connection to it.
    for rank, code in re.findall(r"\(local_rank: (\d+)\)\s+exitcode\s*: (-?\d+)", log):
        if int(code) != -signal.SIGTERM and not (folder / ERRORS / rank).exists():
            return f"Worker {rank} died with {f'signal {code[1:]}' if int(code) < 0 else f'exit status {code}'}."
    if reports := sorted((folder / ERRORS).iterdir(), key=lambda path: path.stat().st_mtime_ns):
        return f"Worker {reports[0].name} failed with {reports[0].read_text()}"
    return f"The workers ended without a result. Their last words: {log.strip()[-400:]}"
