"""Run folders, comparisons and journals of earlier releases open, predict and resume."""

import csv
import json
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.released.checks import FIRST, LATER, assert_predicts_as_it_did, command, only, read
from torchdrop.study import compare

pytestmark = pytest.mark.usefixtures("copy")
each_run = pytest.mark.parametrize(
    ("release", "run"),
    [(FIRST, run) for run in ("text", "image", "translation")]
    + [(LATER, run) for run in ("probe", "pairs", "entities")],
)


@pytest.fixture
def release():
    return FIRST


def arms(folder):
    return {arm["method"]: arm for arm in read(f"{folder}/comparison.json")["arms"]}


def results(folder):
    """Each finished run's result. It holds the run's seconds, so a repeated run would differ."""
    return {
        file.parent.relative_to(folder): file.read_bytes()
        for file in Path(folder).glob("runs/*/*/result.json")
    }


def history(run, field):
    lines = map(json.loads, Path(run, "history.jsonl").read_text().splitlines())
    return {line["step"]: line[field] for line in lines if field in line}


def assert_same_run(run, unbroken):
    weights = [load_file(Path(folder, "model", "model.safetensors")) for folder in (run, unbroken)]
    # A key's bias changes no output. Its gradient is rounding error, which Adam magnifies.
    weights = [{k: v for k, v in each.items() if "key.bias" not in k} for each in weights]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    for field in "loss", "eval_loss":
        assert history(run, field) == approx(history(unbroken, field), abs=1e-4)
    assert read(f"{run}/result.json")["metrics"] == approx(
        read(f"{unbroken}/result.json")["metrics"]
    )


@each_run
def test_a_finished_run_predicts_as_it_did(expected, run):
    assert_predicts_as_it_did(expected["runs"][run])


@each_run
def test_a_finished_run_has_a_report(run):
    assert command(f"report {run}") == 0
    assert read(f"{run}/result.json")["method"] in Path(run, "report.html").read_text("utf-8")


def test_a_finished_run_is_repeated_from_its_result():
    assert command("train --config text/result.json --out again") == 0
    assert_same_run("again", "text")


def test_a_finished_run_is_not_replaced_unasked(expected):
    before = Path("text/result.json").read_bytes()
    assert command(f"{expected['runs']['text']['train']} --out text") == 2
    assert Path("text/result.json").read_bytes() == before


def test_an_unfinished_run_resumes_to_the_unbroken_one(expected):
    updates = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        assert command(f"{expected['runs']['text']['train']} --out unfinished") == 0
    assert len(updates) == 6  # of 9, from the checkpoint at 3
    assert_same_run("unfinished", "text")


@only(LATER)
@pytest.mark.parametrize("run", ["probe", "pairs"])
def test_an_unfinished_probe_resumes_to_the_unbroken_one(expected, run):
    updates = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: updates.append(optimizer)):
        assert command(f"{expected['runs'][run]['train']} --out unfinished_{run}") == 0
    assert sum(isinstance(each, torch.optim.AdamW) for each in updates) == 6  # of 9
    assert_same_run(f"unfinished_{run}", run)


def test_an_unfinished_run_refuses_other_settings(expected, capsys):
    assert command(f"{expected['runs']['text']['train']} --accumulate 2 --out unfinished") == 2
    assert "--accumulate" in capsys.readouterr().err


def test_a_comparison_has_a_report():
    assert command("report comparison") == 0
    page = Path("comparison/report.html").read_text("utf-8")
    assert all(method in page for method in arms("comparison"))


def test_the_best_model_of_a_comparison_predicts(capsys):
    assert command("predict comparison/best reviews.csv") == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert len(rows) == 30
    assert {row["prediction"] for row in rows} <= {"bad", "fair", "good"}


def test_a_repeated_comparison_does_no_run_again(expected):
    runs, before = results("comparison"), arms("comparison")
    assert command(f"{expected['comparison']['command']} --out comparison") == 0
    assert results("comparison") == runs
    for method, arm in arms("comparison").items():
        assert arm["scores"] == approx(before[method]["scores"])
        assert arm["verdict"] == before[method]["verdict"]
        assert arm["interval"] == approx(before[method]["interval"])
    assert read("comparison/comparison.json")["rule"] == "own"


@pytest.mark.usefixtures("performed")
def test_a_comparison_takes_another_seed_and_method(expected):
    runs, before = results("comparison"), arms("comparison")
    line = f"{expected['comparison']['command']} --seeds 3 --method dropout:p=0.3 --out comparison"
    assert command(line) == 0
    assert runs.items() < results("comparison").items()
    after = arms("comparison")
    assert after.keys() == {*before, "dropout:p=0.3"}
    assert all(len(arm["scores"]) == 3 and None not in arm["scores"] for arm in after.values())
    for method, arm in before.items():
        assert after[method]["scores"][:2] == approx(arm["scores"])


@pytest.mark.usefixtures("performed")
def test_an_unfinished_comparison_resumes_to_the_unbroken_one(expected):
    out = "unfinished_comparison"
    finished = results(out)
    (checkpoint,) = Path(out).glob("runs/*/*/.*/checkpoints/checkpoint-*")
    logged = read(checkpoint / "trainer_state.json")["log_history"][0]
    assert command(f"{expected['comparison']['command']} --out {out}") == 0
    assert finished.items() < results(out).items()
    assert history(checkpoint.parents[2], "seconds")[logged["step"]] == logged["seconds"]
    for run in results("comparison"):
        assert_same_run(out / run, "comparison" / run)
    assert {method: arm["scores"] for method, arm in arms(out).items()} == {
        method: arm["scores"] for method, arm in arms("comparison").items()
    }


def test_a_journal_resumes_without_repeating_a_call():
    calls, before = [], arms("journal")

    def right_answers(spec, seed):
        calls.append((spec, seed))
        return [True] * 20

    same = compare(right_answers, [], seeds=2, out="journal", metric="accuracy")
    assert calls == []
    assert {arm["method"]: arm["scores"] for arm in same["arms"]} == {
        method: arm["scores"] for method, arm in before.items()
    }
    compare(right_answers, [], seeds=3, out="journal", metric="accuracy")
    assert sorted(calls) == sorted((method, 2) for method in before)


def forget(file, flag, *keys):
    """Make a stored file look as if its release had not had a flag yet."""
    stored = part = read(file)
    for key in keys:
        part = part[key]
    del part[flag]
    Path(file).write_text(json.dumps(stored))


def test_a_flag_added_later_does_not_lock_an_unfinished_run(expected):
    forget("unfinished/.torchdrop-unfinished/identity.json", "--accumulate")
    line = f"{expected['runs']['text']['train']} --out unfinished"
    assert command(f"{line} --accumulate 2") == 2
    assert command(line) == 0
    assert_same_run("unfinished", "text")


def test_a_flag_added_later_does_not_lock_a_comparison(expected):
    forget("comparison/plan.json", "--accumulate", "identity")
    forget("comparison/plan.json", "accumulate", "settings")
    runs, line = results("comparison"), f"{expected['comparison']['command']} --out comparison"
    assert command(f"{line} --accumulate 2") == 2
    assert command(line) == 0
    assert results("comparison") == runs
