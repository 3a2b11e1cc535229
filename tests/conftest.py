import gc
import logging
import os
from collections import defaultdict
from functools import partial

# Test workers share few cores, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "padkit", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("padkit")


def pytest_runtest_setup(item):
    real, pretend = map(item.get_closest_marker, ("cuda", "pretend_cuda"))
    if real and not pretend and not _has_a_gpu():
        pytest.skip("needs a GPU")
    if pretend and not real and _has_a_gpu():
        pytest.skip("pretend CUDA needs a machine without a GPU, or CUDA_VISIBLE_DEVICES set to nothing")


def pytest_runtest_logfinish():
    """Every `Trainer.train` collects garbage, which takes a third of a second if it walks all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Pretend CUDA patches torch for good, so each of its tests runs in a forked process."""
    test = pyfuncitem.obj
    if (marker := pyfuncitem.get_closest_marker("pretend_cuda")) and not _has_a_gpu():
        pyfuncitem.obj = partial(_on_pretend_cuda, test, marker.kwargs)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


def _on_pretend_cuda(test, options, /, **fixtures):
    from tests.support import pretend_cuda
    from tests.support.processes import run_forked

    def run():
        pretend_cuda.install(**options)
        test(**fixtures)
        pretend_cuda.require_a_working_device()  # or something has swallowed a device-side assert

    pretend_cuda.import_what_tests_need()
    run_forked(run)


def _has_a_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run few cases of each test, and none that is slow to start")
    parser.addoption("--every", type=int, default=1, metavar="N", help="with --quick, run every Nth of those cases")
    parser.addoption("--complete-tables", action="store_true", help="fail if a library has outgrown a test's table")


@pytest.fixture
def missing_from_a_table(request):
    """A function to end a test with, after its other checks, when a library has gained something that a table lacks."""
    return pytest.fail if request.config.getoption("complete_tables") else pytest.skip


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases = defaultdict(list)
    for item in items:
        if not (item.get_closest_marker("pretrained") or item.get_closest_marker("processes")):
            cases[item.nodeid.partition("[")[0]].append(item)
    # The first and the last case of a test tend to differ most.
    kept = {item for own in cases.values() for item in (own[0], own[-1] if len(own) > 3 else own[0])}
    kept = set([item for item in items if item in kept][:: config.getoption("every")])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps one state for the process, and other tests may have left theirs."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()


@pytest.fixture(autouse=True)
def failed_audits(caplog):
    """An audit that cannot run lets the call go on, which would hide a broken audit. A test may clear the list."""
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record) if record.getMessage().startswith("An audit") else None
    with caplog.at_level(logging.INFO, "hf_padkit"):
        logging.getLogger("hf_padkit").addHandler(handler)
        yield records
        logging.getLogger("hf_padkit").removeHandler(handler)
    assert not records, logging.Formatter().format(records[0])
