"""The folders of the releases, and the checks that several test files make on them."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from pytest import approx

from torchdrop.cli import main

FIRST, LATER = (Path(__file__).parent / name for name in ("format_1", "format_1_a9aeed7"))


def only(release):
    """Mark tests of something that only one release's folder holds."""
    return pytest.mark.parametrize("release", [release], ids=[release.name])


def command(line):
    return main(shlex.split(line))


def read(path):
    return json.loads(Path(path).read_text())


def assert_predicts_as_it_did(stored):
    assert command(f"{stored['predict']} --out new.csv") == 0
    with Path("new.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))[::4]
    for row, old in zip(rows, stored["every_fourth_row"], strict=True):
        assert _values(row) == [approx(each, abs=1e-3) for each in _values(old)]


def _values(row):
    """A predicted row with its numbers parsed, and then its entities if it has any."""
    row = row | {name: float(row[name]) for name in ("confidence", "uncertainty") if name in row}
    entities = json.loads(row.pop("prediction")) if row["prediction"].startswith("[") else []
    return [row, *entities]
