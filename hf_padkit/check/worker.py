"""One of the processes that `launching` starts: `python -m hf_padkit.check.worker FOLDER PARENT DEVICE`."""

import os
import pickle
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import dill  # type: ignore[import-untyped]
import psutil  # type: ignore[import-untyped]
import torch
from accelerate.state import PartialState

from hf_padkit.check.api import run_cases, without_a_trace
from hf_padkit.check.comparison import Comparison
from hf_padkit.check.launching import ERRORS, HEARTBEAT, JOB, RESULTS


def main(folder: Path, parent: int, device: str) -> None:
    threading.Thread(target=_end_with, args=[psutil.Process(parent), folder], daemon=True).start()
    try:
        _work(folder, device)
    except BaseException as error:
        draft = folder / f"error-{os.environ['RANK']}"
        draft.write_text(f"{type(error).__name__}: {error}", errors="backslashreplace")
        draft.rename(folder / ERRORS / os.environ["RANK"])
        raise


def _work(folder: Path, device: str) -> None:
    state, heartbeat = PartialState(cpu=device == "cpu"), folder / HEARTBEAT
    subject, names = torch.load(folder / JOB, map_location="cpu", pickle_module=dill, weights_only=False)
    subject.model.to(state.device)
    state.wait_for_everyone()
    heartbeat.write_text("the single runs")
    torch.nn.modules.module.register_module_forward_hook(lambda *_: heartbeat.touch())
    with without_a_trace(subject.model):
        comparison, count = Comparison(subject), state.num_processes
        results = run_cases(comparison, names, lambda name: heartbeat.write_text(f"the {name} case"), count)
    if state.is_main_process:
        (folder / RESULTS).write_bytes(pickle.dumps(results))
    state.wait_for_everyone()
    state.destroy_process_group()


def _end_with(parent: psutil.Process, folder: Path) -> None:
    """A check that is killed can neither stop its workers nor remove their files, so they see to both."""
    with suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
