import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

import torchdrop as td
from tests.inference.conftest import read, reviews, stored, write, write_data
from tests.report.test_escaping import Parsed
from torchdrop.scoring.intervals import wilson


@pytest.fixture
def evaluate(command, tmp_path):
    def evaluate(run, data, *flags):
        command("evaluate", run, data, "--out", tmp_path / "scores", *flags)
        return json.loads((tmp_path / "scores" / "evaluation.json").read_bytes())

    return evaluate


def test_the_score_is_that_of_predicts_answers_with_wilsons_interval(
    run_of, evaluate, command, tmp_path
):
    rows = [(text, "bad" if i < 6 else label) for i, (text, label) in enumerate(reviews(30, 1))]
    data = write(tmp_path / "new.csv", rows)
    command("predict", run_of("tuned"), data, "--out", tmp_path / "answers.csv")
    right = sum(row["prediction"] == row["label"] for row in read(tmp_path / "answers.csv"))
    found = evaluate(run_of("tuned"), data)
    assert 0 < right < 30
    assert (found["metric"], found["rows"], found["score"]) == ("accuracy", 30, approx(right / 30))
    assert found["interval"] == approx(wilson(right, 30))
    counts = found["analysis"]["matrix"]["counts"]
    assert (sum(counts[i][i] for i in range(3)), sum(counts[0])) == (right, 14)
    page = Parsed((tmp_path / "scores" / "report.html").read_text("utf-8")).text
    assert f"Accuracy: {right / 30:.1%}" in page and "Confusion matrix" in page


@pytest.mark.parametrize("kind", ["regression", "multilabel", "tokens", "pair", "translation"])
def test_every_task_scores_as_its_own_test_rows_did(kind, run_of, evaluate, command, tmp_path):
    test, settings = write_data(kind, tmp_path, seed=1), stored(run_of(kind))["settings"]
    if kind == "translation":
        flags = ["--config", run_of(kind) / "result.json", "--limit", "1"]
        command("train", *flags, "--test", test, "--out", tmp_path / "run")
    else:
        flags = {"model": settings["model"], "read_as": settings["read_as"], "fine_tune": False}
        td.study.fit(settings["train"], test=test, out=tmp_path / "run", **flags)
    found, result = evaluate(tmp_path / "run", test), stored(tmp_path / "run")
    assert (found["rows"], found["trained_on"]["rows"]) == (result["rows"]["test"], 0)
    assert found["metrics"] == approx(result["test_metrics"], abs=1e-4)
    assert found["analysis"]["classes"] or found["analysis"]["worst"]


def test_trained_rows_are_counted_apart_with_and_without_the_training_file(
    setups, evaluate, tmp_path
):
    rows = [tuple(row.values()) for row in read(Path(__file__).parents[2] / "examples/tickets.csv")]
    old, new, run = rows[:30], rows[30:39], tmp_path / "run"
    td.study.fit(
        write(tmp_path / "old.csv", old), model=setups["bert"].model, fine_tune=False, out=run
    )
    respelt = [(text.upper() + "!", label) for text, label in old[:6]]
    near = [(text + " thanks", label) for text, label in old[6:9]]
    data = write(tmp_path / "mixed.csv", [*respelt, *near, *old[9:12], *new])
    found = evaluate(run, data)
    assert (found["rows"], found["trained_on"]["rows"]) == (9, 12)

    (tmp_path / "old.csv").unlink()
    assert evaluate(run, data)["trained_on"]["rows"] == 9
    (run / "trained_rows.npz").unlink()
    found = evaluate(run, data)
    assert (found["rows"], found["trained_on"]) == (21, None)
    assert "flatters the score" in found["notes"][0]


def test_rows_that_train_held_out_are_new_and_a_trained_file_has_no_score(run_of, evaluate):
    result = stored(run_of("train"))
    found = evaluate(run_of("train"), result["settings"]["train"])
    assert (found["rows"], found["score"]) == (
        result["rows"]["eval"],
        result["metrics"]["accuracy"],
    )
    found = evaluate(run_of("vit"), stored(run_of("vit"))["settings"]["train"])
    assert (found["rows"], found["score"], found["trained_on"]["rows"]) == (0, None, 30)


def test_one_class_other_spellings_and_other_columns_are_read(run_of, evaluate, tmp_path):
    rows = [(i, text, " GOOD") for i, (text, label) in enumerate(reviews(30, 1)) if label == "good"]
    data = write(tmp_path / "a.csv", rows, ("id", "message", "truth"))
    found = evaluate(run_of("text"), data, "--text", "message", "--label", "truth")
    assert found["rows"] == found["analysis"]["classes"][-1]["rows"] == 10


@pytest.mark.parametrize(
    ("header", "label", "message"),
    [
        (
            ("text", "label"),
            "goood",
            "row 3: the model never saw the label 'goood'. Did you mean 'good'?",
        ),
        (("text", "team"), "good", "has no column 'label'"),
        (("message", "label"), "good", "has no column 'text'"),
    ],
)
def test_bad_rows_are_refused_before_the_model_loads(
    header, label, message, run_of, command, tmp_path
):
    shutil.copy(run_of("text") / "result.json", tmp_path)
    data = write(tmp_path / "a.csv", [("it was awful", "bad"), ("it was great", label)], header)
    assert message in command("evaluate", tmp_path, data, status=2)


def test_it_replaces_only_an_evaluation(run_of, command, tmp_path):
    data = write(tmp_path / "a.csv", reviews(6, 1))
    (tmp_path / "report.html").write_text("mine")
    for out in tmp_path, run_of("text"), data:
        assert "--out" in command("evaluate", run_of("text"), data, "--out", out, status=2)
    assert (tmp_path / "report.html").read_text() == "mine"
