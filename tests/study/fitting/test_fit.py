"""``fit`` on tiny models. The budget is ample and the trials are few, so no test hangs on time."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchdrop.study.fitting.jobs import Data, FoldJob, MemberJob, ProfileJob

import torchdrop as td
from tests.tasks import tiny
from tests.tasks.test_probe import write_pairs
from torchdrop.cli import demo, main
from torchdrop.settings import Settings
from torchdrop.study.fitting import plan, store, trials
from torchdrop.training.inputs import read
from torchdrop.training.reporter import Reporter


@pytest.fixture
def fit(setups, tmp_path, jobs):
    def fit(train=setups["bert"].train, model=setups["bert"].model, budget="1h", **flags):
        flags = {"max_steps": 3, "precision": "fp32", "out": tmp_path / "out"} | flags
        return td.study.fit(train, model=model, budget=budget, jobs=1, **flags)

    return fit


def steps(result):
    return {row["name"]: row for row in result["ladder"]}


def test_it_climbs_keeps_what_helps_and_saves_the_mean_of_the_final_runs(
    fit, jobs, tmp_path, monkeypatch
):
    score = FoldJob.__call__

    def handicapped(job, reporter):  # a few updates could not otherwise be sure to win
        result = score(job, reporter)
        return replace(result, loss=result.loss + job.frozen)

    monkeypatch.setattr(FoldJob, "__call__", handicapped)
    rows, members, early = tiny.write_reviews(tmp_path / "test.csv", 30, seed=1), [], []

    def look(job):
        if isinstance(job, MemberJob):
            members.append(load_file(job.path))
        elif isinstance(job, FoldJob):
            early.append(json.loads((tmp_path / "out/result.json").read_text())["fit"]["finished"])

    jobs.after = look
    result = fit(test=tmp_path / "test.csv", lr=1e-3)
    ladder = steps(result)
    assert list(ladder) == ["Frozen", "Fine-tuned", "Regularised", "Final"]
    assert set(early) == {False}
    least = np.inf
    for row in result["ladder"][:-1]:
        assert row["interval"][0] <= row["score"] <= row["interval"][1]
        assert row["kept"] == (row["loss"] < least)
        least = min(least, row["loss"])
    assert least < ladder["Frozen"]["loss"]
    assert {job.settings.lr for job in jobs.of(FoldJob)} == {1e-3}
    assert result["rows"] == {"train": 60, "eval": 24, "test": 30}
    assert result["fit"]["reference"] == {"name": "TF-IDF", "score": 1.0}
    assert (result["fit"]["scored_on"], result["fit"]["optimistic"]) == ("test", False)

    saved = load_file(tmp_path / "out/model/model.safetensors")
    name = next(name for name in saved if name.endswith("query.weight"))
    assert not torch.equal(members[0][name], members[1][name])
    torch.testing.assert_close(saved[name], (members[0][name] + members[1][name]) / 2)
    mean_head = (members[0]["classifier.weight"] + members[1]["classifier.weight"]) / 2
    torch.testing.assert_close(saved["classifier.weight"], mean_head / result["fit"]["temperature"])

    arguments = [tmp_path / "out", tmp_path / "test.csv", "--out", tmp_path / "predicted.csv"]
    assert main(["predict", *map(str, arguments)]) == 0
    with (tmp_path / "predicted.csv").open() as file:
        right = [row["prediction"] == label for row, (_, label) in zip(csv.DictReader(file), rows)]  # noqa: B905
    assert np.mean(right) == pytest.approx(result["fit"]["score"])
    assert (tmp_path / "out/report.html").exists() and "Regularised" in repr(result)


def test_an_interrupted_fit_resumes_and_a_larger_budget_searches_on(fit, jobs, monkeypatch):
    def interrupt(job):
        if len(jobs.of(FoldJob)) == 3:
            raise KeyboardInterrupt

    jobs.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        fit()
    jobs.before = type(jobs).before
    result = fit()
    assert (result["fit"]["trials"], result["fit"]["optimistic"]) == (3, True)
    count = len(jobs)
    assert fit() == result and len(jobs) == count
    monkeypatch.setattr(trials, "MOST_TRIALS", 5)
    assert fit(budget="2h")["fit"]["trials"] == 4
    runs = [(job.frozen, job.settings) for job in jobs.of(FoldJob)]
    assert len(set(runs)) == len(runs) and len(jobs.of(ProfileJob)) == 1
    with pytest.raises(td.TorchdropError, match=r"differs in --seed.*--overwrite"):
        fit(seed=1)


def test_unlabelled_rows_that_no_trial_had_time_for_get_a_note(fit, tmp_path, monkeypatch):
    tiny.write_reviews(tmp_path / "more.csv", 40, seed=1)
    monkeypatch.setattr(trials, "MOST_TRIALS", 1)
    notes = fit(unlabelled=tmp_path / "more.csv")["fit"]["notes"]
    assert "The unlabelled rows were not used. Pass a larger --budget." in notes


def test_unlabelled_rows_add_a_step_and_no_trial_sees_the_test_rows(fit, jobs, tmp_path):
    tiny.write_reviews(tmp_path / "more.csv", 40, seed=1)
    tiny.write_reviews(tmp_path / "test.csv", 10, seed=1)
    result = fit(unlabelled=tmp_path / "more.csv", test=tmp_path / "test.csv")
    assert "consistency" in steps(result)["Unlabelled"]["detail"]
    assert any("test" in note and "unlabelled" in note for note in result["fit"]["notes"])
    for job in jobs.of(FoldJob):
        assert set(job.data.without_test(job.settings).splits) == {"train", "eval"}
        assert bool(job.settings.unlabelled) == ("consistency" in job.settings.method)


def _numbers(path, setups):
    tiny.write_reviews(path / "a.csv", labels={"bad": -1.5, "fair": 0.25, "good": 2.5})
    return {"train": path / "a.csv", "task": "regression"}


def _several_labels(path, setups):
    tiny.write_reviews(path / "a.csv", labels={"bad": "a|b", "fair": "b", "good": "c|a"})
    return {"train": path / "a.csv", "task": "multilabel"}


def _pairs(path, setups):
    rows = [(text, text[::-1], label) for text, label in tiny.write_reviews(path / "a.csv")]
    with (path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("sentence1", "sentence2", "label"), *rows])
    return {"train": path / "a.csv"}


def _images(path, setups):
    return {"train": setups["vit"].train, "model": setups["vit"].model}


def _translation(path, setups):
    t5 = setups["t5"]
    return {"train": t5.train, "model": t5.model, "source": "de", "target": "en", "beams": 1}


def _entities(path, setups):
    reviews = tiny.write_reviews(path / "a.csv")
    tagged = [[(w, "O" if w in tiny.FILLER else "B-cue") for w in t.split()] for t, _ in reviews]
    lines = ("".join(f"{word}\t{tag}\n" for word, tag in sentence) for sentence in tagged)
    (path / "a.conll").write_text("\n".join(lines))
    return {"train": path / "a.conll", "task": "tokens"}


@pytest.mark.parametrize(
    "case", [_numbers, _several_labels, _pairs, _images, _translation, _entities]
)
def test_every_task_ends_in_a_model_and_a_report(case, fit, setups, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MOST_TRIALS", 2)
    monkeypatch.setattr(plan, "_MOST_HELD_OUT_ROWS", 1)
    result = fit(**case(tmp_path, setups), max_steps=2)
    ladder = steps(result)
    assert (ladder["Frozen"]["score"] is None) == (case is _translation)
    assert ladder["Fine-tuned"]["score"] is not None
    assert result["fit"]["score"] == result["metrics"][result["metric"]]
    assert (tmp_path / "out/model/README.md").exists() and "Final" in repr(result)


@pytest.mark.parametrize(
    ("flags", "updates"), [({}, 500), ({"epochs": 2}, 2), ({"max_steps": 7}, 7)]
)
def test_a_translator_from_scratch_trains_longer_on_few_pairs(setups, flags, updates):
    flags = flags | {"source": "de", "target": "en", "beams": 1, "batch_tokens": 10**5}
    settings = Settings(
        model="scratch/transformer", train=setups["t5"].train, method="default", limit=8, **flags
    )
    data = Data(settings, read(settings).digest())
    assert ProfileJob(data, settings, ())(Reporter()).updates == updates


def test_without_time_for_trials_one_run_is_trained_and_scored(tmp_path, jobs, monkeypatch):
    monkeypatch.setattr(plan, "_SEARCH_WITHOUT_PROBE", 0)
    monkeypatch.setattr(demo, "BUDGET", 3600)
    monkeypatch.setattr("torchdrop.training.setup._MOST_EPOCHS", 1)
    monkeypatch.setattr("torchdrop.study.fitting.recipes.Recipes.updates", lambda *_, **__: 2)
    assert main(["demo", "--fit", "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert not jobs.of(FoldJob)
    assert result["rows"] == {"train": 250, "eval": 50, "test": 1497}
    assert "no time for trials" in steps(result)["Fine-tuned"]["detail"]


@pytest.mark.parametrize("wins", [True, False])
@pytest.mark.parametrize("share", [0.0, 0.2])
def test_where_trials_are_cut_short_one_long_trial_may_still_beat_the_frozen_head(
    fit, jobs, tmp_path, monkeypatch, share, wins
):
    score, weights = FoldJob.__call__, []

    def handicapped(job, reporter):
        result = score(job, reporter)
        if job.path:
            weights.append(load_file(job.path))
        lead = 0 if job.frozen else -5 if job.path and wins else 5
        return replace(result, loss=result.loss + lead)

    monkeypatch.setattr(FoldJob, "__call__", handicapped)
    monkeypatch.setattr(trials, "MOST_TRIALS", 2)
    monkeypatch.setattr("torchdrop.study.fitting.jobs._FEWEST_UPDATES_WITH_PROBE", 5)
    monkeypatch.setattr("torchdrop.study.fitting.jobs._EPOCHS_WITH_PROBE", 1)
    monkeypatch.setattr(
        "torchdrop.study.fitting.execution.make_plan", lambda *_: plan.Plan(5, 1, share)
    )
    result = fit(max_steps=None)
    ladder = steps(result)
    assert [job.settings.max_steps for job in jobs.of(FoldJob) if job.path] == [5]
    assert "one long trial" in ladder["Fine-tuned"]["detail"]
    assert ladder["Fine-tuned"]["kept"] == wins and result["fit"]["optimistic"]
    assert result["rows"]["train"] == (48 if wins else 60)
    assert result["fit"]["scored_rows"] == (12 if wins or share else 60)
    assert result["fit"]["held_out_rows"] == 12
    saved = load_file(tmp_path / "out/model/model.safetensors")
    name = next(name for name in saved if name.endswith("query.weight"))
    assert torch.equal(saved[name], weights[0][name]) == wins


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"budget": "soon"}, "such as 90s"),
        ({"budget": 5}, "too little"),
        ({"limit": 4}, "at least 10"),
        ({"leaning_rate": 1}, "no setting 'leaning_rate'"),
        ({"method": "consistency"}, "--unlabelled"),
        ({"method": "moredorp"}, "Did you mean 'moredrop'"),
        ({"model": "scratch/vit"}, "reads images"),
    ],
)
def test_bad_input_is_refused_before_any_job_and_leaves_no_folder(
    fit, jobs, tmp_path, flags, message
):
    with pytest.raises(td.TorchdropError, match=message):
        fit(**flags)
    assert not jobs and not (tmp_path / "out").exists()


def test_a_budget_that_the_first_step_would_overrun_is_refused(fit, jobs, tmp_path, monkeypatch):
    jobs.after = lambda job: monkeypatch.setattr(store.FitFolder, "spent", 60.0)
    with pytest.raises(td.TorchdropError, match=r"too small for the first step.*--budget"):
        fit(budget="1m")
    assert len(jobs) == 1 and not (tmp_path / "out").exists()


def test_a_finished_run_of_train_is_not_replaced(fit, setups, tmp_path):
    bert = setups["bert"]
    flags = ["--model", bert.model, "--train", bert.train, "--method", "none", "--max-steps", 1]
    assert main(["train", *map(str, flags), "--out", str(tmp_path / "out")]) == 0
    with pytest.raises(td.TorchdropError, match="--overwrite"):
        fit()
    assert "ladder" not in json.loads((tmp_path / "out/result.json").read_text())


def test_the_command_needs_only_a_file_and_holds_a_given_method_fixed(
    setups, jobs, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchdrop.tasks.base._ENGLISH_MODEL", setups["bert"].model)
    monkeypatch.setattr("torchdrop.study.fitting.jobs._FEWEST_UPDATES_WITH_PROBE", 2)
    monkeypatch.setattr("torchdrop.study.fitting.jobs._EPOCHS_WITH_PROBE", 1)
    monkeypatch.setattr(trials, "MOST_TRIALS", 2)
    assert main(["fit", str(setups["bert"].train)]) == 0
    assert "looks English" in capsys.readouterr().out
    assert (tmp_path / "runs/reviews/model/config.json").exists()
    jobs.clear()
    assert main(["fit", str(setups["bert"].train), "--method", "rdrop", "--overwrite"]) == 0
    assert {job.settings.method for job in jobs.of(FoldJob) if not job.frozen} == {"rdrop"}
    assert "--method rdrop" in capsys.readouterr().out.split("Search on")[1]


def test_pairs_with_classes_are_also_tried_as_one_text(fit, jobs, tmp_path):
    write_pairs(tmp_path / "pairs.csv", tiny.write_reviews(tmp_path / "reviews.csv"))
    fit(tmp_path / "pairs.csv", method="default")
    trained = [job.settings for job in jobs.of(FoldJob) if not job.frozen]
    assert {(s.head, s.probe_temperature) for s in trained} == {("probe", 3.5), ("random", None)}
    assert len({settings.model for settings in trained}) == 1


def test_the_first_model_of_a_large_file_is_fitted_on_a_sample(fit, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr("torchdrop.study.fitting.publishing._FIRST_TEXTS", 30)
    monkeypatch.setattr(trials, "MOST_TRIALS", 1)
    path, rows = tmp_path / "out/result.json", []
    jobs.after = lambda _: path.exists() and rows.append(json.loads(path.read_text())["rows"])
    fit()
    assert (rows[0]["train"], rows[-1]["train"]) == (30, 60)
