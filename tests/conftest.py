import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

# The models are tiny and the tests run in parallel, so more threads only contend.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Imports and model copies make objects by the million, and by default every 700 start a collection.
gc.set_threshold(50_000)


def pytest_collection_finish():
    # Every full collection would walk the millions of objects that the imports left.
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets that TORCHDROP_DATA names."""
    folder = os.environ.get("TORCHDROP_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set TORCHDROP_DATA to the folder of public data sets")
    return Path(folder)


@pytest.fixture
def performed(monkeypatch):
    """The runs that were done. They stay in this process, as a worker takes seconds to start."""
    from tests.in_process import InThisProcess
    from torchdrop.study.runner.local import LocalRunner

    def with_events(runner, timeout):
        return [worker for worker in runner._workers if worker.events]

    runs, threads = [], torch.get_num_threads()
    monkeypatch.setattr(LocalRunner, "_start_worker", lambda runner: InThisProcess(runs))
    monkeypatch.setattr(LocalRunner, "_wait_for_workers", with_events)
    yield runs
    torch.set_num_threads(threads)
