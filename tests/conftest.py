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
