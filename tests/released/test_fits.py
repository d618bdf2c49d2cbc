"""Finished and interrupted fits of earlier releases open, predict and resume."""

import itertools
from pathlib import Path

import pytest

import torchdrop as td
from tests.released.checks import LATER, assert_predicts_as_it_did, command, only, read
from torchdrop.cli import main
from torchdrop.study.budget import Clock
from torchdrop.study.fitting.journal import TrialJournal
from torchdrop.study.fitting.recipes import Recipe

pytestmark = [pytest.mark.usefixtures("copy"), only(LATER)]


@pytest.fixture(autouse=True)
def _ticking_clock(monkeypatch):
    """Each look at the clock takes a millisecond, so that no test depends on the machine."""
    ticks = itertools.count(step=0.001)
    monkeypatch.setattr("torchdrop.cli.fit.Clock", lambda budget: Clock(budget, ticks.__next__))
    monkeypatch.setattr("torchdrop.study.fitting.search.MOST_TRIALS", 3)


each_fit = pytest.mark.parametrize("out", ["fit", "unfinished_fit"])


def fit_again(expected, out, more_seconds=0):
    stored = expected["runs"][out]
    budget = stored["budget"] + more_seconds
    assert command(f"{stored['fit']} --budget {budget}s --out {out}") == 0
    result = read(f"{out}/result.json")["fit"]
    assert result["finished"] and result["budget"] == budget
    return result


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_search_is_kept(before):
    """Only the state may be rewritten. The journal may grow."""
    for file, content in before.items():
        assert file.name == "state.json" or file.read_bytes().startswith(content), file


@each_fit
def test_a_fit_predicts_as_it_did(expected, out):
    assert_predicts_as_it_did(expected["runs"][out])


@each_fit
def test_a_fit_has_a_report(out):
    assert command(f"report {out}") == 0
    page = Path(out, "report.html").read_text("utf-8")
    assert all(step["name"] in page for step in read(f"{out}/result.json")["ladder"])


def test_the_same_command_changes_nothing_in_a_finished_fit(expected):
    before = files("fit")
    fit_again(expected, "fit")
    before.pop(Path("fit/search/state.json"))  # its clock may move
    assert before.items() <= files("fit").items()


def test_a_larger_budget_searches_on_from_a_finished_fit(expected):
    search, before = files("fit/search"), read("fit/result.json")["fit"]
    assert fit_again(expected, "fit", more_seconds=2)["seconds"] > before["seconds"]
    assert_search_is_kept(search)
    assert command("predict fit reviews.csv") == 0
    earlier = TrialJournal(Path("fit/search"), ["encoder"]).earlier_winners(Recipe("encoder"))
    assert earlier and set(earlier) <= set(TrialJournal(Path("fit/search"), ["encoder"]).recipes())


def test_the_same_command_finishes_an_interrupted_fit(expected, capsys):
    search, spent = (
        files("unfinished_fit/search"),
        read("unfinished_fit/search/state.json")["spent"],
    )
    assert not read("unfinished_fit/result.json")["fit"]["finished"]
    assert fit_again(expected, "unfinished_fit")["seconds"] > spent
    assert f"after {spent:.0f} of 10 seconds" in "".join(capsys.readouterr())
    assert_search_is_kept(search)
    assert command("predict unfinished_fit reviews.csv") == 0


def test_a_released_fit_serves_python_and_sees_that_its_file_has_grown(capsys):
    assert set(td.load("fit").classes_) == {"bad", "fair", "good"}
    assert main(["review", "fit", "--out", "a.csv"]) == 0
    with Path("reviews.csv").open("a") as file:
        file.write("a new film was great,good\n")
    assert main(["review", "fit", "--out", "b.csv"]) == 2
    assert "has changed" in capsys.readouterr().err
