"""``compare --budget``, with each run estimated at 100 seconds."""

import pytest

from torchdrop.study.budget import Clock
from torchdrop.study.comparison.preflight import Preflight

METHODS = ["--method", "rdrop", "--method", "eld", "--method", "moredrop", "--jobs", 1]


@pytest.fixture(autouse=True)
def slow_runs(monkeypatch):
    monkeypatch.setattr(Preflight, "seconds", lambda self, arm: 100.0)
    monkeypatch.setattr(Clock, "left", property(lambda self: self.budget + 5))


def budget(runs):
    return ["--max-steps", 1, "--budget", f"{runs * 115 + 50}s"]


def shape(found):
    return [arm["method"] for arm in found["arms"]][2:], len(found["seeds"])


def test_seeds_go_first_and_spare_time_buys_more(compare, tmp_path):
    found = compare(*METHODS, *budget(15))
    assert shape(found) == (["rdrop", "eld", "moredrop"], 3)
    assert "--budget had time for 3 of 5 seeds." in found["notes"]
    assert len(compare(*METHODS, *budget(100))["seeds"]) == 3  # a repeat only resumes
    (tmp_path / "out").rename(tmp_path / "first")
    assert len(compare("--method", "none", "--jobs", 1, *budget(12))["seeds"]) == 6


def test_arms_that_are_left_out_are_named_until_they_are_added(compare):
    found = compare(*METHODS, *budget(9))
    assert shape(found) == (["rdrop"], 3)
    assert any("--method eld --method moredrop." in note for note in found["notes"])
    found = compare(*METHODS, *budget(3))
    assert shape(found) == (["rdrop", "eld"], 3)
    assert [note for note in found["notes"] if "--method" in note] == [
        "--budget left no time for some arms. To add them, repeat with --method moredrop."
    ]


def test_too_small_a_budget_is_refused_before_any_run(compare, performed, capsys):
    compare(*METHODS, *budget(5), status=2)
    assert "3 arms with 2 seeds need about 12 minutes" in " ".join(capsys.readouterr().err.split())
    assert performed == []


def test_runs_that_outlast_their_estimate_are_stopped_and_resume(compare, performed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Clock, "left", property(lambda self: 1e4 if len(performed) < 4 else 0))
        found = compare("--method", "rdrop", "--seeds", 3, "--jobs", 1, *budget(9))
    assert any("runs have not finished" in note for note in found["notes"])
    assert len(performed) < 9
    found = compare("--method", "rdrop", "--seeds", 3, "--jobs", 1, *budget(9))
    assert all(None not in arm["scores"] for arm in found["arms"])
