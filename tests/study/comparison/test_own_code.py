import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import torchdrop as td
from torchdrop.cli import main
from torchdrop.study import compare
from torchdrop.study.comparison.own_scores import judge_table


def score(spec, seed):
    noise = np.random.default_rng([seed, *spec.encode()]).normal(0, 0.002)
    return 0.8 + seed / 100 + 0.05 * (spec == "rdrop:p=0.3") + noise


def test_a_function_and_a_table_of_its_scores_give_the_same_comparison(tmp_path, capsys):
    found = td.study.compare(score, "rdrop:p=0.1/0.3", out=tmp_path / "code")
    assert found == json.loads((tmp_path / "code/comparison.json").read_text())
    assert "td.apply(model, td.RDrop(p=0.3))" in str(found)
    rows = [f"{a['method']},{s},{x!r}" for a in found["arms"] for s, x in enumerate(a["scores"])]
    (tmp_path / "scores.csv").write_text("\n".join(["method,seed,score", *rows]))
    for _ in range(2):
        assert main(["report", str(tmp_path / "scores.csv")]) == 0
    assert "td.RDrop(p=0.3)" in capsys.readouterr().out
    other = json.loads((tmp_path / "scores-report/comparison.json").read_text())
    assert other["arms"] == [{**arm, "cost": None} for arm in found["arms"]]
    assert (tmp_path / "scores-report/report.html").is_file()


def test_calls_on_record_are_not_made_again_and_the_report_says_so(tmp_path):
    calls = []

    def interrupted(spec, seed):
        calls.append((spec, seed))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return torch.tensor([score(spec, seed), 0.5] * 10, requires_grad=True)

    with pytest.raises(KeyboardInterrupt):
        compare(interrupted, ["eld"], [7, 9], tmp_path)
    found = compare(interrupted, ["eld"], [7, 9], tmp_path)
    assert calls[4:] == [("default", 9), ("none", 9), ("eld", 9)]
    assert (found["rows"], found["allows_for"]) == (20, ["seeds", "rows"])
    assert "3 scores come from an earlier call" in found["notes"][0]


def test_what_is_on_record_cannot_be_dropped_or_renamed(tmp_path, monkeypatch):
    monkeypatch.setattr("torchdrop.study.comparison.outputs.write_report", lambda *_: None)
    first = compare(score, ["rdrop:p=0.1/0.3"], 3, tmp_path)
    assert compare(lambda *_: 1 / 0, ["rdrop:p=0.30"], 2, tmp_path)["arms"] == first["arms"]
    assert "Seeds were added" in str(compare(score, [], 4, tmp_path)["notes"])
    with pytest.raises(td.TorchdropError, match="scores of 'score', not of 'loss'"):
        compare(score, [], 3, tmp_path, metric="loss")


def test_three_rows_prove_nothing():
    assert compare(lambda spec, seed: [spec == "eld"] * 3, ["eld"])["recommended"] == "default"


@pytest.mark.parametrize("last", ["", "rdrop,3,\n", "rdrop,3,1e200\n"])
def test_a_method_that_lacks_a_score_cannot_win(tmp_path, last):
    rows = [f"none,{s},0.5{s}\nrdrop,{s},0.9{s}1\n" for s in range(3)]
    (tmp_path / "s.csv").write_text("".join(["method,seed,acc\n", *rows, "none,3,0.5\n", last]))
    found = judge_table(tmp_path / "s.csv", None, None, None)
    assert (found["recommended"], found["apply"], len(found["failures"])) == ("none", None, 1)


def test_a_failed_call_is_reported_but_a_first_one_is_raised():
    def fragile(spec, seed):
        return {"eld": lambda: 1 / seed, "none": lambda: float("nan")}.get(spec, lambda: seed)()

    with pytest.warns(td.TorchdropWarning, match="failed"):
        found = compare(fragile, ["eld"], 3)
    assert [f["method"] for f in found["failures"]] == ["none"] * 3 + ["eld"]
    with pytest.raises(ZeroDivisionError):
        compare(lambda spec, seed: 1 / 0, ["eld"])


def test_a_users_own_method_is_an_arm():
    @dataclass(frozen=True)
    class Twice(td.Objective):
        def plan(self):
            return [td.Pass(noisy=True)]

        def loss(self, one):
            return 2 * one.loss

    found = compare(
        lambda spec, seed: score(spec, seed) - (spec == "twice"), ["twice"], metric="loss"
    )
    assert found["apply"] == 'td.apply(model, "twice")'


@pytest.mark.parametrize(
    ("fn", "methods", "seeds", "message"),
    [
        (score, ["unidorp"], 5, "Did you mean 'unidrop'"),
        (score, [td.UniDrop()], 5, "takes specs"),
        (score, [], 0, "seeds must be"),
        (score, [], [1, 1], "seeds must be"),
        (score, [], 2.5, "seeds must be"),
        (lambda spec, seed: None, [], 5, "returned None"),
        (lambda spec, seed: {"accuracy": 1}, [], 5, "one number"),
        (lambda spec, seed: (0.9, 0.8, 0.3), [], 5, "one number"),
        (lambda spec, seed: [1] * (20 + seed), [], 5, "same rows"),
    ],
)
def test_bad_input_names_its_cause(fn, methods, seeds, message):
    with pytest.raises(td.TorchdropError, match=message):
        compare(fn, methods, seeds)


def test_another_tools_report_is_not_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(td.TorchdropError, match="will not be replaced"):
        compare(score, [], out=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("seed,plain,ours\n0,1,2\n1,2,3", "--baseline with one of: plain, ours"),
        ("method,seed,epoch,acc\ndefault,0,1,9 ± 1\nours,0,2,8 ± 1", "no column of scores"),
        ("seed,default_val,default_test\n0,1,2", "an eval and a test column"),
        ("method,seed,score\ndefault,0,1\ndefault,1,2", "one method"),
        ("method,seed,score\ndefault,0,1\nours,1,2", "the same seeds"),
    ],
)
def test_a_table_that_cannot_be_compared_is_refused(tmp_path, capsys, table, message):
    (tmp_path / "scores.csv").write_text(table)
    assert main(["report", str(tmp_path / "scores.csv")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "scores-report").exists()
