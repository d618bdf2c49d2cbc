from tests.study.fitting.conftest import jobs, suggest  # noqa: F401
from tests.training.conftest import setups  # noqa: F401
