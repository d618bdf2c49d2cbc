import json
import shlex

import numpy as np
import pytest
from scipy.stats import t
from typer.main import get_command

from scripts.evidence import running
from scripts.evidence.claims import Ratio
from scripts.evidence.designs import DESIGNS, Design
from scripts.evidence.judging import arm_of, compared
from scripts.evidence.pages import RESULTS, pages
from scripts.evidence.studies import STUDIES, TITLES, command
from torchdrop.cli.app import app
from torchdrop.report import as_text
from torchdrop.study.comparison.arms import gather


def test_the_tables_in_the_docs_are_those_of_the_result_files():
    assert [path.name for path, text in pages().items() if path.read_text("utf-8") != text] == []


@pytest.mark.parametrize("name", STUDIES)
def test_each_result_is_that_of_its_command(name):
    compare = get_command(app).commands["compare"]
    flags = compare.make_context("compare", shlex.split(" ".join(command(name)))[2:]).params
    found = json.loads((RESULTS / f"{name}.json").read_bytes())
    for key in ("model", "train", "test", "limit", "lr", "epochs", "max_steps", "eval_every"):
        assert flags[key] is None or str(flags[key]) == str(found["settings"][key])
    assert [arm["method"] for arm in found["arms"]] == gather(flags["method"])
    lacking = [arm["method"] for arm in found["arms"] if None in arm["scores"]]
    assert (len(found["seeds"]), lacking) == (flags["seeds"], ["none"] if name == "cola" else [])
    assert "Recommended" in as_text(found)


@pytest.mark.parametrize("name", [name for name in TITLES if name in DESIGNS])
def test_each_baseline_overfits(name):
    curves = compared(name)["arms"][0]["curves"]
    assert curves["dense_loss"][-1] < curves["eval_loss"][-1] / 2


def test_a_cost_has_the_interval_of_its_log_ratio():
    runs = [running.read(running.runs_file("cifar10", seed)) for seed in range(3)]
    spec = running.chosen("cifar10")["MoReDropL"]
    logs = np.log([run[spec]["seconds"] / run["default"]["seconds"] for run in runs])
    low, high = np.exp(t.interval(0.95, 2, logs.mean(), logs.std(ddof=1) / 3**0.5))
    limits = {high + 0.01: "better", (low + high) / 2: "unclear", low - 0.01: "worse"}
    for limit, verdict in limits.items():
        found = Ratio("", "cifar10", "MoReDropL", "Untouched", limit).outcome()
        assert found[1:] == (f"[{low:.2f}, {high:.2f}]", verdict)


@pytest.fixture
def small_study(setups, tmp_path, monkeypatch):
    """Adds the study "small", of two steps a run, whose files go to a temporary folder."""
    model, data = setups["bert"].model, setups["bert"].train
    flags = (f"--model {model} --train {data} --max-steps 2",)
    monkeypatch.setattr(running, "RESULTS", tmp_path)
    monkeypatch.chdir(tmp_path)

    def add(methods, **more):
        monkeypatch.setitem(DESIGNS, "small", Design(flags, "", f"--test {data}", methods, **more))

    return add


def test_a_study_with_short_timed_runs_takes_its_costs_from_them(small_study, monkeypatch):
    small_study({"Dropout": "dropout:p=0.1", "R-Drop": "rdrop"}, seeds=1, timing="--max-steps 1")
    running.run("small", 0)
    running.time_methods("small", 0)
    monkeypatch.setattr(running, "trained", None)
    running.time_methods("small", 0)
    seconds = running.read(running.timing_file("small"))["0"]
    cost = arm_of(compared("small"), "R-Drop")["cost"]
    assert cost == pytest.approx(seconds["rdrop"] / seconds["dropout:p=0.1"])


def test_a_study_tunes_then_runs_the_best_setting_and_resumes(small_study, monkeypatch):
    small_study({"Dropout": "dropout:p=0.1/0.2"})
    running.add(running.tuning_file("small"), "dropout:p=0.1", -1)
    running.tune("small")
    running.run("small", 0)
    (record,) = running.read(running.runs_file("small", 0)).items()
    assert record[0] == "dropout:p=0.2"
    assert 0 <= record[1]["score"] <= 1
    assert (record[1]["rows"], record[1]["eval"]["rows"]) == (60, 12)
    monkeypatch.setattr(running, "trained", None)
    running.tune("small")
    running.run("small", 0)


def test_a_run_is_kept_until_its_score_is_recorded(setups, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = f"--model {setups['bert'].model} --train {setups['bert'].train} --max-steps 2"
    with pytest.raises(OSError), running.trained(flags, "--method none", seed=0) as (_, first):
        raise OSError
    monkeypatch.setattr(running, "main", None)
    with running.trained(flags, "--method none", seed=0) as (out, again):
        assert again == first
    assert not out.exists()
