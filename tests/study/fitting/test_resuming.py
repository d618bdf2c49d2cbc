"""A fit that is interrupted, killed or out of disk space loses nothing."""

import errno
import json
import shutil

import pytest

import torchdrop as td
from torchdrop.cli import main
from torchdrop.study.fitting import portfolio, search
from torchdrop.study.fitting.journal import TrialJournal


def interrupt(fit, jobs, after, **flags):
    count = len(jobs) + after

    def stop(job):
        if len(jobs) == count:
            raise KeyboardInterrupt

    jobs.before = stop
    with pytest.raises(KeyboardInterrupt):
        fit(**flags)
    del jobs.before


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def trainings(jobs):
    return [(job.settings, job.fold) for job in jobs.on_folds]


def test_no_fold_is_trained_twice_and_a_larger_budget_searches_on(fit, jobs, monkeypatch):
    interrupt(fit, jobs, after=7)
    result = fit()
    assert (result["fit"]["trials"], len(jobs.on_folds)) == (2, 10)
    count = len(jobs)
    assert fit() == result and len(jobs) == count
    monkeypatch.setattr(search, "MOST_TRIALS", 3)
    assert fit(budget="2h")["fit"]["trials"] == 3
    assert len(set(trainings(jobs))) == len(trainings(jobs)) == 15
    with pytest.raises(td.TorchdropError, match=r"differs in --seed.*--overwrite"):
        fit(seed=1)


def test_a_search_resumes_after_the_candidates_have_changed(fit, jobs, monkeypatch):
    monkeypatch.setattr(portfolio, "PORTFOLIO", ("default", "none"))
    fit()
    monkeypatch.setattr(portfolio, "PORTFOLIO", ("default", "dropconnect"))
    monkeypatch.setattr(portfolio, "SEARCHED_METHODS", ("drophead",))
    monkeypatch.setattr(search, "MOST_TRIALS", 4)
    assert fit(budget="2h")["fit"]["trials"] == 4
    methods = [job.settings.method for job in jobs.on_folds[::5]]
    assert methods == ["default", "none", "dropconnect", "drophead"]


def test_a_models_folder_may_move_between_commands(fit, jobs, setups, tmp_path):
    interrupt(fit, jobs, after=7)
    moved = shutil.copytree(setups["bert"].model, tmp_path / "moved")
    assert fit(model=moved)["fit"]["trials"] == 2 and len(jobs.on_folds) == 10


@pytest.mark.parametrize("cut", [1, 20, 400])
def test_a_journal_whose_last_line_was_cut_resumes(fit, jobs, tmp_path, cut):
    interrupt(fit, jobs, after=7)
    journal = tmp_path / "out/search/optuna.log"
    journal.write_bytes(journal.read_bytes()[:-cut])
    assert fit()["fit"]["trials"] == 2
    assert len(jobs.on_folds) == 10


def test_a_full_disk_keeps_the_first_model_and_the_finished_folds(fit, jobs, tmp_path, monkeypatch):
    def full(journal, recipe, updates, fold, result, save=TrialJournal.save):
        if fold == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(journal, recipe, updates, fold, result)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(TrialJournal, "save", full)
        fit()
    assert (tmp_path / "out/model/model.safetensors").exists()
    assert fit()["fit"]["finished"] and len(jobs.on_folds) == 11


def test_overwriting_keeps_the_old_model_until_the_new_one_is_whole_and_resumes(
    fit, jobs, tmp_path
):
    fit()
    before = files(tmp_path / "out/model"), (tmp_path / "out/result.json").read_bytes()
    jobs.clear()
    interrupt(fit, jobs, after=3, seed=1, overwrite=True)
    assert (files(tmp_path / "out/model"), (tmp_path / "out/result.json").read_bytes()) == before
    assert fit(seed=1, overwrite=True)["seed"] == 1 and len(jobs.on_folds) == 10
    fit(seed=1, overwrite=True)  # a finished fit starts again
    assert len(jobs.on_folds) == 20


@pytest.mark.parametrize("flags", [{"model": "./missing"}, {"method": "dropblock"}])
def test_overwriting_with_bad_input_changes_nothing(fit, tmp_path, flags):
    fit(fine_tune=False)
    before = files(tmp_path / "out")
    with pytest.raises(td.TorchdropError):
        fit(overwrite=True, **flags)
    assert files(tmp_path / "out") == before


def test_a_finished_run_of_train_is_not_replaced(fit, setups, tmp_path):
    bert = setups["bert"]
    flags = ["--model", bert.model, "--train", bert.train, "--method", "none", "--max-steps", 1]
    assert main(["train", *map(str, flags), "--out", str(tmp_path / "out")]) == 0
    with pytest.raises(td.TorchdropError, match="--overwrite"):
        fit()
    assert "ladder" not in json.loads((tmp_path / "out/result.json").read_text())
