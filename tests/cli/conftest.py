from tests.study.fitting.conftest import jobs  # noqa: F401
from tests.training.conftest import setups  # noqa: F401
