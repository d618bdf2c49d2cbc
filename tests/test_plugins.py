import json
import os
import subprocess
import sys

import pytest

import torchdrop as td
from tests import own_plugins
from tests.own_plugins import NAMES, SPEC, plugin_folder, used_by, write_plugins  # noqa: F401
from tests.training.conftest import setups  # noqa: F401
from torchdrop.cli import main


@pytest.fixture
def folder(plugin_folder):  # noqa: F811
    return plugin_folder


@pytest.fixture
def command(setups, tmp_path):  # noqa: F811
    def command(name, *flags):
        setup = setups["bert"]
        shared = ["--model", setup.model, "--train", setup.train, "--max-steps", 2]
        return main(list(map(str, [name, *shared, "--out", tmp_path / "out", *flags])))

    return command


def test_a_file_a_module_and_an_entry_point_reach_train(command, folder):
    assert command("train", "--method", SPEC, *write_plugins(folder)) == 0
    assert used_by(folder, os.getpid()) == NAMES


def test_they_reach_the_workers_of_compare_and_report_needs_none(command, folder, tmp_path):
    flags = ["--method", SPEC, "--baseline", SPEC, "--seeds", 1, "--jobs", 1]
    assert command("compare", *flags, *write_plugins(folder)) == 0
    (worker,) = own_plugins.other_processes(folder)
    assert used_by(folder, worker) == NAMES

    file = tmp_path / "out/comparison.json"
    written = json.loads(file.read_text())
    assert (written["failures"], written["apply"]) == ([], f'td.apply(model, "{SPEC}")')
    file.unlink()
    folder.rename(tmp_path / "gone")
    subprocess.run([sys.executable, "-m", "torchdrop", "report", file.parent], check=True)
    assert json.loads(file.read_text()) == written


@pytest.mark.parametrize("name", ["train", "compare"])
@pytest.mark.parametrize(
    ("plugin", "source", "message"),
    [
        ("missing.py", None, "--plugin missing.py: there is no such file"),
        ("not_installed", None, "No module named 'not_installed'"),
        ("typo.py", "def f(:", "--plugin typo.py could not be imported: SyntaxError"),
        ("raises.py", "1 / 0", "could not be imported: ZeroDivisionError"),
        ("script.py", "raise SystemExit(0)", "could not be imported: SystemExit"),
        ("empty.py", "", "There is no method 'mine'"),
    ],
)
def test_a_bad_plugin_is_refused_before_training(
    command, tmp_path, monkeypatch, capsys, name, plugin, source, message
):
    monkeypatch.chdir(tmp_path)
    if source is not None:
        (tmp_path / plugin).write_text(source)
    assert command(name, "--method", "mine", "--plugin", plugin) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_installed_plugins_load_only_for_unknown_names_and_a_broken_one_warns(folder):
    (folder / "own_package.py").write_text("import not_installed")
    own_plugins.declare(folder, "own_package")
    assert td.parse("none+R-Drop")[1] == td.RDrop()  # a warning would be an error here
    with (
        pytest.warns(td.TorchdropWarning, match="'own_package'.*No module named 'not_installed'"),
        pytest.raises(td.TorchdropError, match=r"no method 'mine'.*--plugin"),
    ):
        td.parse("mine")
