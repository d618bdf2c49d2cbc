"""``fit`` on tiny models. The budget is ample and the trials are few, so no test hangs on time."""

import csv
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import torchdrop as td
from tests.tasks import tiny
from tests.tasks.test_probe import declare_pooling
from torchdrop.cli import main
from torchdrop.settings import TrainingSettings
from torchdrop.study.budget import Clock
from torchdrop.study.fitting import search
from torchdrop.study.fitting.problem import Problem
from torchdrop.study.fitting.steps import fit_rows
from torchdrop.study.fitting.workers import Job, Workers
from torchdrop.study.runner import open_runner
from torchdrop.study.runner.local import LocalRunner
from torchdrop.tasks import registry
from torchdrop.tasks.common.encoders import Encoder
from torchdrop.training.reporter import Reporter


def steps(result):
    return {row["name"]: row for row in result["ladder"]}


def write(path, rows, header=("text", "label")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def predicted(run, path):
    assert main(["predict", str(run), str(path), "--out", str(run.parent / "answers.csv")]) == 0
    with (run.parent / "answers.csv").open() as file:
        return [row["prediction"] for row in csv.DictReader(file)]


def blind_model(folder):
    """An encoder that cannot tell the words that give a label away from each other."""
    weights = load_file(file := tiny.save_text_model(folder) / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][-3:] = 0
    save_file({name: value.clone() for name, value in weights.items()}, file, {"format": "pt"})
    return str(folder)


def test_every_row_is_held_out_once_and_the_final_model_is_the_mean_of_its_seeds(
    fit, jobs, tmp_path, monkeypatch
):
    loads, load_model, early = [], registry.load_model, []
    monkeypatch.setattr(registry, "load_model", lambda *a: loads.append(1) or load_model(*a))
    monkeypatch.setattr(LocalRunner, "_start_worker", lambda _: pytest.fail("a process started"))
    jobs.before = lambda _: early.append(json.loads((tmp_path / "out/result.json").read_text()))
    rows = tiny.write_reviews(tmp_path / "test.csv", 30, seed=1)
    result = fit(test=tmp_path / "test.csv", lr=1e-3)

    assert len(loads) == 1 and not any(each["fit"]["finished"] for each in early)
    assert list(steps(result)) == ["Frozen", "Fine-tuned", "Regularised", "Final"]
    for recipe in jobs.on_folds[:5], jobs.on_folds[5:]:
        assert sorted(row for job in recipe for row in job.held_out) == list(range(60))
    assert {job.settings.lr for job, _ in jobs} == {1e-3}
    assert result["rows"] == {"train": 60, "eval": 60, "test": 30}
    assert result["fit"]["reference"] == {"name": "TF-IDF", "score": 1.0}
    assert (result["fit"]["scored_on"], result["fit"]["optimistic"]) == ("test", False)
    assert result["fit"]["held_out_score"] == result["metrics"]["accuracy"]

    saved = load_file(tmp_path / "out/model/model.safetensors")
    first, second = (each.weights for each in jobs.final)
    name = next(name for name in saved if name.endswith("query.weight"))
    assert not torch.equal(first[name], second[name])
    torch.testing.assert_close(saved[name], (first[name] + second[name]) / 2)
    mean_head = (first["classifier.weight"] + second["classifier.weight"]) / 2
    torch.testing.assert_close(saved["classifier.weight"], mean_head / result["fit"]["temperature"])
    heads = [job.probe.head.weights[job.fold] for job, _ in jobs if not job.held_out]
    assert torch.equal(*heads)

    answers = predicted(tmp_path / "out", tmp_path / "test.csv")
    right = [answer == label for answer, (_, label) in zip(answers, rows, strict=True)]
    assert np.mean(right) == pytest.approx(result["fit"]["score"])
    assert (tmp_path / "out/report.html").exists() and "Regularised" in repr(result)


def test_a_fold_gives_the_same_outputs_whatever_was_trained_before_it(fit, jobs, monkeypatch):
    benches, run = [], Job.run
    monkeypatch.setattr(Job, "run", lambda job, b, d: benches.append(b) or run(job, b, d))
    fit(lr=0.05)
    job, first = jobs[1]
    again = job.run(benches[0], Clock(None).deadline(1e9))
    np.testing.assert_array_equal(again.outputs.predictions, first.outputs.predictions)


@pytest.mark.parametrize("copies", [None, "anywhere"])
def test_copies_of_rows_with_random_labels_score_no_better_than_chance(fit, tmp_path, copies):
    rng = random.Random(0)
    texts = {" ".join(rng.choices([*tiny.FILLER, *tiny.CUES.values()], k=12)) for _ in range(14)}
    rows = [(text, f"class {i % 2}") for i, text in enumerate(sorted(texts))]
    spellings = (str, str.upper, "{}!".format, "RE: {}".format, " {} ".format)
    path = write(tmp_path / "a.csv", [(s(text), label) for text, label in rows for s in spellings])
    found = fit(path, fine_tune=False, copies=copies)["fit"]
    assert (found["interval"][0] < 0.5) == (copies is None)
    assert (found["interval"][1] - found["interval"][0] > 0.35) == (copies is None)


def test_no_fold_starts_from_a_head_that_has_seen_its_rows(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    rng = random.Random(0)
    rows = [(" ".join(rng.choices(tiny.FILLER, k=12)), f"class {i % 8}") for i in range(16)]
    result = fit(write(tmp_path / "a.csv", rows), lr=1e-6)
    frozen, tuned = (steps(result)[name] for name in ("Frozen", "Fine-tuned"))
    assert tuned["loss"] == pytest.approx(frozen["loss"], rel=0.1) and tuned["score"] < 0.4


def test_the_encoder_with_the_least_frozen_loss_is_chosen_and_each_score_is_kept(
    fit, jobs, setups, suggest, tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    blind, seeing = blind_model(tmp_path / "blind"), setups["bert"].model
    suggest(
        Encoder(blind), Encoder(seeing, 2, prefix="the "), Encoder("acme/large", 1e9, None, True)
    )
    result = fit(model=None, fine_tune=False)
    worse, better = result["fit"]["encoders"]
    assert (worse["model"], better["model"]) == (blind, seeing)
    assert worse["rows"] == better["rows"] == 60 and worse["score"] < 0.6 < 0.85 < better["score"]
    assert (result["settings"]["model"], result["settings"]["prefix"]) == (seeing, "the ")
    assert better["score"] == steps(result)["Frozen"]["score"] == result["fit"]["score"]
    assert not jobs and result["steps"] == 0 and "Frozen encoders" in repr(result)
    card = (tmp_path / "out/model/README.md").read_text()
    assert f"| accuracy | {better['score']:.4f} |" in card

    assert fit(model=None, max_steps=None)["steps"] == 30  # fine-tuning only adds steps
    with pytest.raises(td.TorchdropError, match="differs in --no-fine-tune"):
        fit(model=None, fine_tune=False, max_steps=None)


@pytest.mark.parametrize("is_blind", [False, True])
def test_a_favoured_encoder_is_chosen_unless_another_is_clearly_better(
    setups, suggest, tmp_path, is_blind
):
    first = setups["bert"].model
    other = blind_model(tmp_path / "m") if is_blind else str(tiny.save_text_model(tmp_path / "m"))
    suggest(Encoder(first), Encoder(other, is_favoured=True))
    result = td.study.fit(setups["bert"].train, fine_tune=False, out=tmp_path / "out")
    assert result["settings"]["model"] == (first if is_blind else other)


def test_each_model_that_the_user_names_is_fine_tuned(fit, jobs, setups, tmp_path):
    models = [blind_model(tmp_path / "blind"), setups["bert"].model]
    assert fit(model=models)["settings"]["model"] == models[1]
    assert [job.settings.model for job in jobs.on_folds[::5]] == models[::-1]


def test_held_out_rows_decide_how_two_columns_are_read(fit, jobs, tmp_path):
    model = declare_pooling(tiny.save_text_model(tmp_path / "m"), {"pooling_mode": "mean"})
    reviews, rng = tiny.write_reviews(tmp_path / "a.csv"), random.Random(0)
    rows = [(rng.choice(tiny.FILLER), *review) for review in reviews]
    path = write(tmp_path / "a.csv", rows, ("subject", "body", "label"))
    result = fit(path, model, text=["subject", "body"])
    losses = {each["read_as"]: each["loss"] for each in result["fit"]["encoders"]}
    assert losses.keys() == {"pair", "document"}
    tried = [job.settings.read_as for job in jobs.on_folds[::5]]
    assert tried == [min(losses, key=losses.get), "cross-encoder"]
    assert len(predicted(tmp_path / "out", path)) == 60


def test_unlabelled_rows_add_a_step_and_no_trial_sees_the_test_rows(fit, jobs, tmp_path):
    tiny.write_reviews(tmp_path / "more.csv", 40, seed=1)
    tiny.write_reviews(tmp_path / "test.csv", 10, seed=1)
    result = fit(unlabelled=tmp_path / "more.csv", test=tmp_path / "test.csv")
    assert steps(result)["Unlabelled"]["score"] is not None
    assert any("test" in note and "unlabelled" in note for note in result["fit"]["notes"])
    assert ["consistency" in job.settings.method for job in jobs.on_folds[::5]] == [False, True]
    assert max(row for job in jobs.on_folds for row in job.held_out) == 59


def _numbers(path, setups):
    tiny.write_reviews(path / "a.csv", labels={"bad": -1.5, "fair": 0.25, "good": 2.5})
    return {"train": path / "a.csv", "task": "regression"}


def _several_labels(path, setups):
    tiny.write_reviews(path / "a.csv", labels={"bad": "a|b", "fair": "b", "good": "c|a"})
    return {"train": path / "a.csv", "task": "multilabel"}


def _random_head(path, setups):
    return {"head": "random"}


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
    return {"train": path / "a.conll", "task": "tokens", "max_length": 8}


@pytest.mark.parametrize(
    "case", [_numbers, _several_labels, _random_head, _images, _translation, _entities]
)
def test_every_task_ends_in_a_model_and_a_report(case, fit, setups, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    result = fit(**case(tmp_path, setups), max_steps=2)
    ladder = steps(result)
    assert (ladder["Frozen"]["score"] is None) == (case in (_translation, _random_head))
    assert ladder["Fine-tuned"]["score"] is not None
    assert result["rows"]["eval"] == result["rows"]["train"]
    assert result["fit"]["score"] == result["metrics"][result["metric"]]
    assert (tmp_path / "out/model/README.md").exists() and "Final" in repr(result)


def test_a_regression_that_was_saved_early_still_answers_in_the_labels_units(fit, tmp_path):
    rows = tiny.write_reviews(
        tmp_path / "a.csv", labels={"bad": 100.5, "fair": 200.5, "good": 300.5}
    )
    fit(tmp_path / "a.csv")
    answers = np.array(predicted(tmp_path / "out", tmp_path / "a.csv"), float)
    assert np.abs(answers - [label for _, label in rows]).mean() < 40


def test_optuna_searches_once_the_portfolio_is_scored(fit, jobs, monkeypatch):
    monkeypatch.setattr(
        "torchdrop.study.fitting.portfolio.PORTFOLIO", ("default", "dropblock", "none")
    )
    monkeypatch.setattr(search, "MOST_TRIALS", 3)
    fit(max_steps=1)
    tried = [job.settings for job in jobs.on_folds[::5]]
    assert [(each.method, each.lr) for each in tried[:2]] == [("default", 1e-4), ("none", 1e-4)]
    assert tried[2].lr != 1e-4 and tried[2].max_steps == 1


def test_a_limit_is_applied_before_the_folds_are_drawn(fit, jobs):
    result = fit(limit=20)
    assert result["rows"] == {"train": 20, "eval": 20, "test": 0}
    assert sum(len(job.held_out) for job in jobs.on_folds[:5]) == 20


def test_epochs_are_those_of_train_also_under_token_batches(fit, jobs, setups, tmp_path):
    bert, flags = setups["bert"], "--epochs 2 --batch-tokens 4096 --head probe --holdout 0"
    line = f"train --model {bert.model} --train {bert.train} --method default {flags}"
    assert main([*line.split(), "--out", str(tmp_path / "train")]) == 0
    expected = json.loads((tmp_path / "train/result.json").read_text())["steps"]
    fit(max_steps=None, epochs=2, batch_tokens=4096)
    assert [each.updates for each in jobs.final] == [expected] * 2 == [2, 2]


def test_the_tokenizers_notes_and_a_failed_recipe_reach_the_result(fit, jobs):
    def fail(job):
        if job.settings.method != "default":
            raise td.TorchdropError("It broke.")

    jobs.before = fail
    notes = " ".join(fit(max_length=6)["fit"]["notes"])
    assert "to 6 tokens" in notes and "is left out" in notes and "It broke." in notes


def test_a_frozen_model_that_is_clearly_better_is_kept(setups, jobs, tmp_path):
    bert = setups["bert"]
    result = td.study.fit(bert.train, model=bert.model, lr=1.0, max_steps=3, out=tmp_path / "out")
    assert [step["kept"] for step in result["ladder"]] == [True, False, False, True]
    assert result["steps"] == 0 and not jobs.final and result["fit"]["score"] > 0.85


def test_a_final_training_that_fails_leaves_the_frozen_model_with_its_own_score(fit, jobs):
    def fail(job):
        if not job.held_out:
            raise td.TorchdropError("It broke.")

    jobs.before = fail
    result = fit()
    assert result["steps"] == 0 and result["fit"]["score"] == steps(result)["Frozen"]["score"]
    assert "It broke." in result["fit"]["notes"][-1] and not steps(result)["Fine-tuned"]["kept"]


def test_a_second_seed_that_fails_leaves_the_first(fit, jobs):
    def fail(job):
        if jobs.final:
            raise td.TorchdropError("It broke.")

    jobs.before = fail
    result = fit()
    assert result["steps"] == 3 and "further seed" in result["fit"]["notes"][-1]


def test_texts_of_single_letters_get_a_reference(fit, tmp_path):
    rng = random.Random(0)
    rows = [
        (" ".join(rng.choices("bcdefg", k=9) + ["xy"[i % 2]] * 3), "pq"[i % 2]) for i in range(30)
    ]
    assert fit(write(tmp_path / "a.csv", rows), fine_tune=False)["fit"]["reference"]["score"] > 0.8


def test_it_fits_rows_in_memory_and_writes_no_file(setups, jobs, tmp_path, monkeypatch):
    corpus = registry.load_corpus(setups["bert"].train)
    monkeypatch.chdir(tmp_path)
    settings = TrainingSettings(model="", method="default", max_steps=2)
    problem = Problem(corpus, settings, Clock(3600), Reporter(), (setups["bert"].model,))
    with open_runner(tmp_path) as runner:
        fitted = fit_rows(problem, Workers(problem, runner, 1))
    assert fitted.fit["finished"] and fitted.fit["held_out_rows"] == 60
    assert not any(tmp_path.iterdir())


def test_worker_processes_give_what_one_process_gives(
    first_recipe_wins, setups, tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    bert, flags = setups["bert"], {"max_steps": 3, "lr": 0.01, "precision": "fp32", "budget": "1h"}
    alone, shared = (
        td.study.fit(bert.train, model=bert.model, jobs=n, out=tmp_path / str(n), **flags)
        for n in (1, 2)
    )
    assert steps(shared)["Fine-tuned"]["loss"] == pytest.approx(steps(alone)["Fine-tuned"]["loss"])
    weights = [load_file(tmp_path / n / "model/model.safetensors") for n in "12"]
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"budget": "soon"}, "such as 90s"),
        ({"budget": 5}, "too little"),
        ({"limit": 4}, "at least 10"),
        ({"leaning_rate": 1}, "no setting 'leaning_rate'"),
        ({"method": "consistency"}, "--unlabelled"),
        ({"method": "moredorp"}, "Did you mean 'moredrop'"),
        ({"method": "dropblock"}, "found no"),
        ({"model": "scratch/vit"}, "reads images"),
        ({"fine_tune": False, "lr": 0.1}, "--lr would do nothing"),
        ({"head": "random", "probe_temperature": 2}, "needs --head probe"),
    ],
)
def test_bad_input_is_refused_before_any_job_and_leaves_no_folder(
    fit, jobs, tmp_path, flags, message
):
    with pytest.raises(td.TorchdropError, match=message):
        fit(**flags)
    assert not jobs and not (tmp_path / "out").exists()


def test_the_command_needs_only_a_file_and_holds_a_given_method_fixed(
    setups, jobs, suggest, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    suggest(Encoder(setups["bert"].model))
    assert main(["fit", str(setups["bert"].train), "--no-fine-tune"]) == 0
    printed = capsys.readouterr().out
    assert (
        "looks English" in printed
        and "--no-fine-tune" not in printed.split("Fine-tune it")[1].split("\n")[1]
    )
    assert (tmp_path / "runs/reviews/model/config.json").exists() and not jobs
    flags = ["--method", "rdrop", "--max-steps", "1", "--overwrite"]
    assert main(["fit", str(setups["bert"].train), *flags]) == 0
    assert {job.settings.method for job, _ in jobs} == {"rdrop"}
    assert "--method rdrop" in capsys.readouterr().out.split("Search on")[1]


def test_models_with_and_without_a_frozen_step_can_be_named_together(fit, jobs, setups, tmp_path):
    models = [str(tiny.save_t5(tmp_path / "t5")), setups["bert"].model]
    fit(model=models, max_steps=1)
    assert [job.settings.head for job in jobs.on_folds[::5]] == ["random", "probe"]
