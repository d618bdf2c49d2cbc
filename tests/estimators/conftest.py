from tests.inference.conftest import command, run_of  # noqa: F401
from tests.study.fitting.conftest import jobs  # noqa: F401
from tests.training.conftest import setups  # noqa: F401
