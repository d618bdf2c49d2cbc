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


def test_an_error_that_quotes_the_users_words_is_not_taken_for_a_lack_of_memory(tmp_path, capsys):
    flags = ["--model", "m", "--method", "none", "--out", str(tmp_path / "out")]
    assert main(["train", "--train", "out of memory.csv", *flags]) == 2
    assert "out of memory.csv" in capsys.readouterr().err
