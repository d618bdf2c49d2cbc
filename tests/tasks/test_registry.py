import json
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest

from tests.tasks import tiny
from tests.tasks.toy import MarkingTask
from torchdrop.cli.summary import print_summary
from torchdrop.errors import TorchdropError
from torchdrop.inference.prediction import PredictionRequest, predict
from torchdrop.scoring.answers import unpack
from torchdrop.scoring.metrics import Metric
from torchdrop.settings import Settings
from torchdrop.tasks import registry
from torchdrop.tasks.metrics import score_answers
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run


@pytest.fixture
def marking(monkeypatch):
    task = MarkingTask()
    monkeypatch.setattr(registry, "TASKS", (*registry.TASKS, task))
    return task


def test_a_task_that_is_only_registered_trains_and_predicts(marking, tmp_path, capsys):
    text = "\n".join(review for review, _ in tiny.write_reviews(tmp_path / "reviews.csv"))
    for cue in tiny.CUES.values():
        text = text.replace(cue, cue.upper())
    (tmp_path / "reviews.marked").write_text(text)
    model, out = str(tiny.save_text_model(tmp_path / "bert")), tmp_path / "run"
    flags = {"max_steps": 12, "eval_every": 1, "keep": "best", "precision": "fp32"}
    result = run(
        Settings(model=model, train=tmp_path / "reviews.marked", method="moredrop", **flags), out
    )

    assert "marking" in registry.names()
    assert (result["task"], result["metric"]) == ("marking", "mistakes")
    history = map(json.loads, (out / "history.jsonl").read_text().splitlines())
    mistakes = [line["eval_mistakes"] for line in history]
    assert mistakes[0] > result["metrics"]["mistakes"] == 0
    assert result["kept_step"] == mistakes.index(0) + 1
    assert score_answers("mistakes", unpack(out / "answers.npz")["eval"]) == 0
    print_summary(result, out)
    assert "mistakes 0.0\n" in capsys.readouterr().out

    (tmp_path / "new.txt").write_text("the plot was very awful\na great film\n")
    columns = predict(PredictionRequest(out, tmp_path / "new.txt"), Reporter())
    assert columns[1].cells == [["awful"], ["great"]]


def test_two_tasks_can_give_one_name_to_different_metrics(marking):
    marking.metrics = (Metric("f1", lambda counts: float(counts.sum()), ("counts",)),)
    assert score_answers("f1", {"counts": np.array([2, 3])}) == 5
    assert score_answers("f1", {"predicted": [1, 1], "truth": [1, 0]}) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("name", "modality", "flag", "readers"),
    [
        ("regression", "text", "beams", "translation"),
        ("translation", "text", "image_size", "image"),
        ("classification", "image", "max_length", "text"),
        ("regression", "image", "class_weight", "classification or multilabel or tokens"),
        ("multilabel", "text", "label_smoothing", "classification or translation or tokens"),
    ],
)
def test_a_flag_of_other_tasks_is_refused_with_their_names(name, modality, flag, readers):
    task = registry.find(name, modality)
    registry.check_flags(task, {flag: None, "lr": 0.1})
    message = f"is for {readers} tasks, and this one is {modality} {name}"
    with pytest.raises(TorchdropError, match=message):
        registry.check_flags(task, {flag: 1})


def test_each_task_has_a_key_of_its_own_and_lists_only_real_flags():
    assert len({(task.name, task.modality) for task in registry.TASKS}) == len(registry.TASKS)
    listed = {name for task in registry.TASKS for name in task.flags}
    assert listed < {field.name for field in fields(Settings)}


def test_an_unknown_task_is_refused(tmp_path):
    with pytest.raises(TorchdropError, match="Did you mean 'regression'"):
        registry.load_corpus(tmp_path / "data.csv", task="regresion")
    with pytest.raises(TorchdropError, match=r"no audio classification task\. Upgrade"):
        registry.find("classification", "audio")


CHEAP_CHECKS = """
import sys
from torchdrop.cli import main
base = "train --train reviews.csv --method default --out run --model"
for mistake in ("scratch/vitt", "scratch/vit", "x --beams 2", "x --metric bleu"):
    assert main(f"{base} {mistake}".split()) == 2
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def test_a_mistake_in_a_command_does_not_wait_for_torch(tmp_path):
    tiny.write_reviews(tmp_path / "reviews.csv")
    command = [sys.executable, "-c", CHEAP_CHECKS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
    for message in ("no built-in model", "reads images", "--beams is for", "does not apply"):
        assert message in done.stderr
