"""A user's own methods, offered in each of the three ways."""

import os
import sys

import pytest

from torchdrop.plugins import load_entry_points

SPEC = "fromfile:p=0.2+frommodule+frompackage"
NAMES = ("FromFile", "FromModule", "FromPackage")
_SOURCE = """
import os
from dataclasses import dataclass
from pathlib import Path

import torch

import torchdrop as td


@dataclass(frozen=True)
class NAME(td.Noise):
    p: float = 0.1

    def matches(self, module):
        return type(module).__name__ == "PART"

    def drop(self, x, rate):
        Path(__file__).with_name(f"NAME.{os.getpid()}").touch()
        return x * (1 + rate * torch.randn_like(x))
"""


def write_plugins(folder):
    """Write the plugins, and return their flags. ``folder`` must then be put on the import path."""
    files = ("my method.py", "own_module.py", "own_package.py")
    parts = ("BertIntermediate", "BertSelfOutput", "BertPooler")
    for file, name, part in zip(files, NAMES, parts, strict=True):
        (folder / file).write_text(_SOURCE.replace("NAME", name).replace("PART", part))
    declare(folder, "own_package")
    return ["--plugin", str(folder / files[0]), "--plugin", "own_module"]


def declare(folder, module):
    """Make ``module`` look like an installed package that offers methods."""
    info = folder / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[torchdrop.methods]\n{module} = {module}\n")


def used_by(folder, pid):
    """Return the methods that have dropped something in that process."""
    return tuple(name for name in NAMES if (folder / f"{name}.{pid}").exists())


def other_processes(folder):
    return {int(file.suffix[1:]) for file in folder.glob("FromFile.*")} - {os.getpid()}


@pytest.fixture
def plugin_folder(tmp_path, monkeypatch):
    """An empty folder on the import path. Modules from it are forgotten afterwards."""
    (folder := tmp_path / "plugins").mkdir()
    monkeypatch.syspath_prepend(folder)
    load_entry_points.cache_clear()
    yield folder
    for module in "own_module", "own_package":
        sys.modules.pop(module, None)
