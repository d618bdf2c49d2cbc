from tests.training.conftest import quick_start  # noqa: F401
