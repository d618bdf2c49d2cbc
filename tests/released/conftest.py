import json
import shutil

import pytest

from tests.released.checks import FIRST, LATER


@pytest.fixture(params=[FIRST, LATER], ids=lambda folder: folder.name)
def release(request):
    """The folder of what one release stored. Tests only read it."""
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    """Work in a copy of the release's folder, where its relative paths hold."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
