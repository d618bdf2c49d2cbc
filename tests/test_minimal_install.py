"""The library with only torch and NumPy installed, and the lowest versions that are declared."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version

import torchdrop as td

ROOT = Path(__file__).parents[1]

USE_THE_LIBRARY = """
import importlib.util, inspect, pickle
import torch
import torchdrop as td
from tests.released import models

for name in "transformers", "scipy", "typer", "torchvision":
    assert importlib.util.find_spec(name) is None, name

for name in td.__all__:
    kind = getattr(td, name)
    if not (isinstance(kind, type) and issubclass(kind, td.Noise | td.Objective)):
        continue
    if kind in (td.Noise, td.Objective):
        continue
    method = kind(p=0.2) if "p" in inspect.signature(kind).parameters else kind()
    if name == "PatchDropout":  # neither model has patches, so its tokens stand in
        method = kind(0.5, target="layers.0")
    for_images = name in ("Cutout", "DropBlock", "SpatialDropout")
    model = models.Image() if for_images else models.Text()
    assert td.inspect(model, method)
    handle = td.apply(model, method, loss_fn=torch.nn.functional.cross_entropy)
    before = models.logits(model)
    models.train_step(model, has_loss_fn=True, seed=0)
    assert handle.sites and models.logits(pickle.loads(pickle.dumps(model))) != before, name
    x, _ = models.batch_for(model)
    assert td.mc_predict(model, x, samples=8).std.max() > 0, name
    assert td.shift(model, x, samples=8).abs().max() > 0, name
    print(name)
"""


def with_dependencies(*names):
    """The installed distributions that ``pip install NAMES`` would bring."""
    found, waiting = {}, [(name, "") for name in names]
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted in found:
            continue
        try:
            found[wanted] = distribution(name)
        except PackageNotFoundError:  # conda's builds leave some out
            continue
        for needed in map(Requirement, found[wanted].requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                waiting += [(needed.name, its_extra) for its_extra in ("", *needed.extras)]
    return found.values()


@pytest.fixture
def python_with(tmp_path):
    """Run a Python that sees only torchdrop, the named packages and their dependencies."""

    def run(packages, *arguments):
        links = {"torchdrop": Path(td.__file__).parent}
        for installed in with_dependencies(*packages):
            tops = {file.parts[0] for file in installed.files} - {"..", "__pycache__"}
            links |= {top: installed.locate_file(top) for top in tops}
        for name, target in links.items():
            (tmp_path / name).symlink_to(target)
        return subprocess.run(
            [sys.executable, "-S", *arguments],  # -S hides site-packages
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


def test_every_method_trains_with_only_torch_and_numpy(python_with):
    done = python_with(["torch", "numpy"], "-c", USE_THE_LIBRARY)
    assert done.returncode == 0, done.stderr
    assert {"UniDrop", "DropBlock", "MoReDrop", "WorstCaseDrop"} <= set(done.stdout.split())


@pytest.mark.parametrize(
    ("packages", "missing"),
    [(["torch", "numpy"], "typer"), (["torch", "numpy", "typer"], "transformers")],
)
def test_the_command_names_a_missing_package_in_one_line(python_with, packages, missing):
    done = python_with(packages, "-m", "torchdrop", "inspect", "--model", "scratch/vit")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert repr(missing) in line
    assert "pip install" in line


def test_the_oldest_stack_pins_the_lowest_version_of_each_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        lines
        for name, lines in project["optional-dependencies"].items()
        if name not in ("dev", "docs")
    ]
    *conda, pip = yaml.safe_load((ROOT / ".ci" / "oldest.yml").read_text())["dependencies"]
    pins = dict(
        line.replace("==", "=").split("=")[:2] for line in conda + pip["pip"] if "=" in line
    )
    pins["torch"] = pins["pytorch"]
    declared = [f"python{project['requires-python']}", *project["dependencies"]]
    for needed in map(Requirement, declared + [line for lines in extras for line in lines]):
        (lowest,) = (bound.version for bound in needed.specifier if bound.operator == ">=")
        assert Version(pins[needed.name].removesuffix(".*")) == Version(lowest), needed.name
