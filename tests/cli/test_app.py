import errno
import io
import subprocess
import sys
from contextlib import redirect_stdout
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


def test_a_file_that_is_nested_too_deeply_gives_one_message(tmp_path, capsys):
    (tmp_path / "deep.json").write_text('{"lr":' + "[" * 100_000 + "]" * 100_000 + "}")
    for words in (["train", "--config"], ["report"]):
        assert main([*words, str(tmp_path / "deep.json")]) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_full_disk_under_standard_output_gives_one_message(capsys):
    class Full(io.StringIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    with redirect_stdout(Full()):
        assert main(["--version"]) == 1
    assert capsys.readouterr().err.endswith("failed: No space left on device.\n")


def test_an_error_shows_a_files_control_characters_as_text(tmp_path, capsys):
    assert main(["report", str(tmp_path / "a\x1b[2J.csv")]) == 2
    assert "a\\x1b[2J.csv" in capsys.readouterr().err
