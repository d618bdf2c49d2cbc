from tests.study.conftest import quick_start  # noqa: F401
