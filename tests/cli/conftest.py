from tests.training.conftest import quick_start, setups  # noqa: F401
