"""A folder goes on with what its command meant when it began, whatever the defaults are now."""

import csv
import shutil
from pathlib import Path

import pytest
from pytest import approx

from tests.released.checks import FIRST, command, read
from tests.released.make_copies import COMPARE, TRAIN
from tests.released.test_folders import arms, history
from torchdrop.scoring.answers import unpack

pytestmark = pytest.mark.usefixtures("copy")


@pytest.fixture
def release():
    return FIRST.with_name("format_1_copies")


def held_out(run):
    return unpack(Path(run, "answers.npz"))["eval"]["row"].tolist()


def keeps_copies_together(run):
    """Row n + 15 of the file is a copy of row n."""
    return 2 * len({row % 15 for row in held_out(run)}) == len(held_out(run))


@pytest.mark.parametrize("flags", ["", "--overwrite --lr 1e-4"])
def test_an_unfinished_run_resumes_on_its_rows_with_its_rate(flags):
    checkpoint = max(Path("unfinished").glob(".*/checkpoints/checkpoint-*"))
    logged = read(checkpoint / "trainer_state.json")["log_history"][0]
    assert command(f"{TRAIN} {flags} --out unfinished") == 0
    assert history("unfinished", "seconds")[logged["step"]] == logged["seconds"]
    assert history("unfinished", "eval_loss") == approx(history("finished", "eval_loss"), abs=1e-4)
    settings = read("unfinished/result.json")["settings"]
    assert (settings["copies"], settings["lr"]) == ("anywhere", 1e-4)


@pytest.mark.parametrize("change", ["--epochs 1", ""])
def test_a_run_that_replaces_it_gets_todays_defaults(change):
    assert command(f"{TRAIN.removesuffix('--epochs 3')} {change} --overwrite --out unfinished") == 0
    assert read("unfinished/result.json")["settings"]["lr"] < 1e-4
    assert keeps_copies_together("unfinished")


def test_asking_for_todays_default_is_a_difference(capsys):
    assert command(f"{TRAIN} --copies together --out unfinished") == 2
    assert "--copies" in capsys.readouterr().err


def test_a_finished_run_is_repeated_on_its_rows():
    assert command("train --config finished/result.json --out again") == 0
    with Path("pairs.csv").open(newline="") as file:
        reader = csv.reader(file)
        last_lines = [reader.line_num for _ in reader]
    # The stored numbers are those of the lines on which the rows start.
    assert [last_lines[row - 2] + 1 for row in held_out("again")] == held_out("finished")
    settings = read("again/result.json")["settings"]
    assert (settings["features"], settings["read_as"]) == ("pooled", "pair")


@pytest.mark.usefixtures("performed")
def test_a_comparison_joins_its_old_folds_to_new_ones_and_takes_more_seeds():
    before = arms("comparison")
    shutil.rmtree("comparison/runs/default/seed-1-fold-2")
    assert command(f"{COMPARE} --out comparison") == 0
    rows = [row for k in (1, 2) for row in held_out(f"comparison/runs/default/seed-1-fold-{k}")]
    assert sorted(rows) == list(range(2, 32))
    for method, arm in arms("comparison").items():
        assert arm["scores"] == approx(before[method]["scores"])
        assert arm["interval"] == approx(before[method]["interval"])
    assert command(f"{COMPARE} --seeds 3 --out comparison") == 0
    assert not keeps_copies_together("comparison/runs/default/seed-2-fold-1")


@pytest.mark.usefixtures("performed")
def test_a_new_comparison_keeps_copies_together_and_counts_them_once(capsys):
    line = f"{COMPARE} --seeds 1 --max-length 9 --out new"
    assert command(line) == 0
    assert keeps_copies_together("new/runs/default/seed-0-fold-1")
    comparison = read("new/comparison.json")
    assert (comparison["rows"], comparison["distinct_rows"]) == (30, 15)
    assert command(line.replace("--max-length 9", "")) == 2  # the user chose it, and not the run
    assert "--max-length (was 9)" in capsys.readouterr().err
