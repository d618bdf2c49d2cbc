"""The frozen score beside the arms, and the flags that apply to some arms only."""

from dataclasses import replace

import pytest

from torchdrop.study.comparison.collecting import collect
from torchdrop.study.comparison.plan import Plan, RunId
from torchdrop.training.folder import read_result


def test_the_frozen_score_is_shown_with_advice_only_where_it_leads(compare, tmp_path):
    notes = compare("--method", "default", "--seeds", 1)["notes"]
    plan = Plan.load(tmp_path / "out")
    assert f"frozen model has accuracy {plan.frozen['accuracy']:.4g}. That is ahead" in notes[-1]
    assert "--head probe" in notes[-1]
    assert "torchdrop fit" in notes[-1]
    behind = collect(replace(plan, frozen={"accuracy": 0.0}), tmp_path / "out")
    assert behind["notes"][-1].endswith("has accuracy 0.")


def test_each_arm_gets_the_flags_that_apply_to_it(compare, setups, tmp_path):
    arm, out = "consistency:p=0.2", tmp_path / "out"
    flags = ["--unlabelled", setups["bert"].train, "--strength", 0.5, "--head", "probe"]
    notes = compare("--method", arm, "--seeds", 1, *flags)["notes"]
    plain, taught = (read_result(RunId(method, 0).path(out)) for method in ("default", arm))
    assert (plain["unlabelled"], plain["strength"]) == (None, None)
    assert (taught["unlabelled"]["rows"], taught["strength"]) == (60, 0.5)
    assert Plan.load(out).frozen == plain["frozen_metrics"]
    assert f"--strength multiplied the rates. Its mean for each arm: {arm} 0.5." in notes


def test_the_default_arms_use_unlabelled_rows(compare, setups, monkeypatch):
    monkeypatch.setattr("torchdrop.study.comparison.preflight._SUGGESTED", ())
    arms = compare("--seeds", 1, "--unlabelled", setups["bert"].train)["arms"]
    assert arms[-1]["method"] == "unidrop:structure=0+consistency"
    assert None not in arms[-1]["scores"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--holdout", 0], "compare needs rows to evaluate on"),
        (["--holdout", 0.3, "--folds", 2], "--holdout and --folds"),
        (["--method", "consistency"], "--unlabelled PATH"),
        (["--report-to", "nowhere"], "--report-to cannot be"),
    ],
)
def test_bad_flags_are_refused_before_any_run(compare, performed, capsys, flags, message):
    compare(*flags, status=2)
    assert message in capsys.readouterr().err
    assert performed == []
