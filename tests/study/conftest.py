from tests.training.conftest import setups  # noqa: F401
