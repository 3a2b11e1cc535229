import os
from collections import defaultdict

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
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run few cases of each test, and none that is slow to start")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases = defaultdict(list)
    for item in items:
        if not (item.get_closest_marker("pretrained") or item.get_closest_marker("processes")):
            cases[item.nodeid.partition("[")[0]].append(item)
    # The first and the last case of a test tend to differ most.
    kept = {item for own in cases.values() for item in (own[0], own[-1] if len(own) > 3 else own[0])}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
