import subprocess
import sys
from importlib.metadata import version

import pytest

from torchdrop.cli import main

HEAVY = {"torch", "transformers", "datasets", "sklearn", "numpy", "pyarrow"}


@pytest.mark.parametrize(
    "arguments",
    [["-m", "torchdrop", "train", "--help"], ["-c", "import torchdrop.data.corpus"]],
)
def test_help_and_the_readers_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "torchdrop.errors" in imported
    assert not imported & HEAVY


def test_version_is_the_installed_one(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"torchdrop {version('torchdrop')}\n"
