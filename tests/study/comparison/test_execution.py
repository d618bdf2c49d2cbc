import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score

from tests.tasks import tiny
from torchdrop.cli import main
from torchdrop.errors import DivergedError
from torchdrop.study.comparison.collecting import read_history
from torchdrop.study.comparison.plan import RunId
from torchdrop.training.folder import read_result
from torchdrop.training.session import Training


def result(tmp_path, *slot):
    return read_result(RunId(*slot).path(tmp_path / "out"))


def test_arms_of_a_seed_share_weights_and_batches_and_all_share_the_rows(compare, monkeypatch):
    seen, fit = {}, Training.fit

    def watched(self, *arguments):
        task_model, held = self.setup.task_model, self.setup.splits["eval"].rows[0]
        start, collate = (
            sum(p.sum().item() for p in task_model.model.parameters()),
            task_model.collate,
        )
        batches = seen[self] = [collate([held])["input_ids"].tolist(), start]

        def record(rows):
            batches.append(collate(rows)["input_ids"].tolist())
            return collate(rows)

        task_model.collate = record
        return fit(self, *arguments)

    monkeypatch.setattr(Training, "fit", watched)
    compare("--method", "unidrop+moredrop", "--seeds", 2, "--limit", 40)
    runs = list(seen.values())
    assert runs[0] == runs[1] == runs[2] and runs[3] == runs[4] == runs[5]
    assert [a == b for a, b in zip(runs[0][:3], runs[3][:3], strict=True)] == [True, False, False]


def test_it_takes_more_seeds_methods_and_another_metric_without_repeating_work(
    compare, performed, tmp_path, capsys
):
    first = compare("--method", "rdrop", "--seeds", 1)
    assert "Estimate  about" in capsys.readouterr().out
    later = compare("--method", "moredrop:p=0.1/0.3", "--method", "RDrop:weight=1", "--seeds", 2)
    assert len(performed) == len(set(performed)) == 10
    assert [a["scores"][:1] for a in later["arms"][:3]] == [a["scores"] for a in first["arms"]]
    assert any("Seeds were added" in note for note in later["notes"])

    last = compare("--metric", "matthews", "--baseline", "none", "--seeds", 1)
    assert (len(performed), last["seeds"], last["arms"][0]["method"]) == (10, [0, 1], "none")
    for arm in last["arms"]:
        runs = [result(tmp_path, arm["method"], seed) for seed in (0, 1)]
        assert arm["scores"] == pytest.approx([run["metrics"]["matthews"] for run in runs])
        assert arm["cost"] > 0 and arm["log_loss"] > 0
        assert all(arm["curves"]["gap"])
    assert last["arms"][-1]["shift"] > 0


def test_runs_that_stop_early_are_averaged_at_the_same_steps(compare, tmp_path):
    flags = ["--keep", "best", "--patience", 2, "--eval-every", 1, "--max-steps", 40, "--lr", 1e-2]
    arm = compare("--method", "none", "--seeds", 3, *flags)["arms"][0]
    runs = [read_history(RunId(arm["method"], seed).path(tmp_path / "out")) for seed in range(3)]
    losses = [[line["eval_loss"] for line in run if "eval_loss" in line] for run in runs]
    shortest = min(map(len, losses))
    assert shortest < max(map(len, losses))
    assert arm["curves"]["step"] == list(range(1, shortest + 1))
    expected = np.mean([run[:shortest] for run in losses], axis=0)
    assert arm["curves"]["eval_loss"] == pytest.approx(expected)


def test_runs_that_patience_cut_short_are_told_to_raise_it(compare):
    flags = ["--keep", "best", "--patience", 1, "--eval-every", 1, "--max-steps", 40, "--lr", 1e-7]
    found = compare("--method", "none", "--seeds", 1, *flags)
    assert found["arms"][0]["curves"]["step"][-1] < 40
    assert any("Raise --patience" in note for note in found["notes"])


@pytest.mark.parametrize(("steps", "warns"), [(2, True), (60, False)])
def test_runs_that_end_before_the_model_overfits_get_a_warning(compare, steps, warns):
    flags = ["--method", "none", "--seeds", 1, "--limit", 8, "--lr", 1e-2, "--max-steps", steps]
    assert any("too short" in note for note in compare(*flags)["notes"]) == warns


def test_best_is_the_median_seed_and_its_settings_train_it_again(compare, tmp_path, setups):
    test = tmp_path / "test.csv"
    shutil.copy(setups["bert"].train, test)
    found = compare("--method", "none", "--seeds", 3, "--test", test, "--max-steps", 8)
    arm = next(arm for arm in found["arms"] if arm["method"] == found["recommended"])
    best = read_result(tmp_path / "out/best")
    assert (found["split"], best["method"]) == ("test", found["recommended"])
    assert best["test_metrics"]["accuracy"] == np.median(arm["scores"])
    assert (found["best"]["seed"], found["best"]["score"]) == (
        best["seed"],
        np.median(arm["scores"]),
    )
    assert main(["predict", str(tmp_path / "out/best"), str(test)]) == 0
    config = str(tmp_path / "out/best/result.json")
    assert main(["train", "--config", config, "--out", str(tmp_path / "again")]) == 0
    weights = (tmp_path / name / "model/model.safetensors" for name in ("again", "out/best"))
    assert next(weights).read_bytes() == next(weights).read_bytes()


def test_folds_score_every_row_once_in_each_seed(compare, tmp_path):
    found = compare("--method", "none", "--seeds", 2, "--folds", 2, "--no-models")
    dealt = []
    for seed in 0, 1:
        folds = [
            np.load(RunId("default", seed, k).path(tmp_path / "out") / "answers.npz")
            for k in (1, 2)
        ]
        rows, predicted, truth = (
            np.concatenate([fold[f"eval.{name}"] for fold in folds])
            for name in ("row", "predicted", "truth")
        )
        everything = sum(result(tmp_path, "default", seed, 1)["rows"].values())
        assert len(set(rows)) == len(rows) == found["rows"] == everything
        assert found["arms"][0]["scores"][seed] == accuracy_score(truth, predicted)
        dealt.append(rows.tolist())
    assert dealt[0] != dealt[1]
    assert not list((tmp_path / "out").rglob("*.safetensors"))


def test_failed_runs_are_reported_and_only_a_divergence_is_not_tried_again(
    compare, performed, monkeypatch
):
    def fragile(self, *arguments):
        if performed[-1] == RunId("eld", 0):
            raise DivergedError("The loss turned", 1)
        if performed[-1] == RunId("eld", 1) and performed.count(performed[-1]) == 1:
            raise torch.OutOfMemoryError("out of memory")
        return fit(self, *arguments)

    fit = Training.fit
    monkeypatch.setattr(Training, "fit", fragile)
    found = compare("--method", "eld", "--seeds", 2)
    assert found["arms"][2]["scores"] == [None, None]
    assert "NaN" in found["failures"][0]["error"] and "memory" in found["failures"][1]["error"]
    found = compare()
    assert performed[6:] == [RunId("eld", 1)]
    assert [failure["seed"] for failure in found["failures"]] == [0]


def test_without_methods_it_picks_those_that_fit_and_trains_a_noiseless_model_once(
    compare, performed
):
    found = compare("--seeds", 1, "--max-steps", 1, "--limit", 8, "--no-models", family="resnet")
    names = [arm["method"] for arm in found["arms"]]
    assert {"dropblock", "dropblock+moredrop", "moredropl"} < set(names)
    assert [slot.method for slot in performed] == [name for name in names if name != "none"]
    assert (found["arms"][1]["interval"], found["comparisons"]) == ([0, 0], len(names) - 2)


def test_translations_are_compared_by_the_bleu_of_their_runs(compare, tmp_path):
    flags = ["--source", "de", "--target", "en", "--beams", 1, "--metric", "chrf"]
    found = compare(*flags, "--method", "none", "--seeds", 2, family="t5")
    runs = [result(tmp_path, "none", seed)["metrics"]["chrf"] for seed in (0, 1)]
    assert found["arms"][1]["scores"] == pytest.approx(runs) and any(runs)
    assert found["allows_for"] == ["seeds", "rows"] and found["arms"][1]["log_loss"] > 0


def test_a_preset_gives_way_to_a_config_file_and_to_flags(compare, tmp_path):
    (tmp_path / "mine.toml").write_text("warmup = 0.5\nlr = 1\nbatch-tokens = 64")
    flags = ["--config", tmp_path / "mine.toml", "--preset", "moredrop-bert-cola", "--seeds", 1]
    found = compare(*flags, "--max-length", 32, "--no-models")
    settings = [found["settings"][name] for name in ("optimizer", "warmup", "lr", "batch_size")]
    assert settings == ["adam", 0.5, 3e-3, None]
    assert "moredrop:p=0.2,alpha=1,stop_gradient=true" in [arm["method"] for arm in found["arms"]]
    assert found["metric"] == "matthews"
    assert not any(arm["published"] for arm in found["arms"])  # they are another model's


def test_a_preset_shows_its_figures_beside_its_own_model(compare, setups, tmp_path, monkeypatch):
    name = "google-bert/bert-base-uncased"
    shutil.copytree(setups["bert"].model, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    flags = ["--preset", "moredrop-bert-cola", "--model", name, "--max-length", 32, "--seeds", 1]
    found = compare(*flags, "--method", "moredrop:alpha=1,p=0.2")
    assert [arm["published"] for arm in found["arms"]] == [0.5649, None, 0.5899]


def test_a_folder_without_a_result_takes_other_settings(compare, capsys):
    compare("--method", "eld", "--seeds", 1, "--lr", 1e30, status=2)
    assert "Try a lower --lr" in capsys.readouterr().err
    found = compare("--method", "none", "--seeds", 1)
    assert (len(found["arms"]), found["failures"]) == (2, [])


def test_the_last_copy_of_a_model_is_not_replaced(compare, setups, tmp_path, capsys):
    compare("--method", "none", "--seeds", 1)
    compare("--baseline", "none", "--model", shutil.copytree(setups["bert"].model, tmp_path / "m"))
    assert read_result(tmp_path / "out/best")["method"] == "none"
    shutil.rmtree(RunId("none", 0).path(tmp_path / "out") / "model")
    compare("--baseline", "default")
    assert "NOT the recommended run" in capsys.readouterr().out
    assert (tmp_path / "out/best/model/model.safetensors").exists()


def test_a_second_eval_set_and_a_test_set_that_is_the_eval_set_are_noted(compare, setups):
    data = setups["bert"].train
    found = compare(
        "--method", "none", "--seeds", 1, "--eval", data, "--eval", data, "--test", data
    )
    notes = " ".join(found["notes"])
    assert f"{data}: default {found['arms'][0]['mean']:.4g}; none" in notes
    assert "60 of the 60 test rows are eval rows too" in notes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "dropblock"], "dropblock: DropBlock found no"),
        (["--method", "moredrop:p=0.1/1.5"], "p is 1.5"),
        (["--baseline", "rdrop:p=0.1/0.2"], "is one arm"),
        (["--seeds", 0], "--seeds must be 1 or more"),
        (["--folds", 1000], "too few for 1,000 folds"),
        (["--folds", 2, "--eval", "dev.csv"], "in place of --eval"),
    ],
)
def test_bad_input_is_refused_before_any_run(compare, performed, tmp_path, capsys, flags, message):
    compare(*flags, status=2)
    assert message in capsys.readouterr().err
    assert not performed and not (tmp_path / "out").exists()


def test_other_settings_or_data_are_not_mixed_in(compare, tmp_path, capsys):
    data = tmp_path / "reviews.csv"
    tiny.write_reviews(data)
    compare("--train", data, "--method", "none", "--seeds", 1)
    data.write_text(data.read_text().replace("great", "great film"))
    compare("--train", data, "--lr", 1e-3, status=2)
    assert "differs in --lr (was 0.003), its data." in capsys.readouterr().err


def test_a_users_files_and_a_full_disk_are_noticed_first(compare, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    compare(status=2)
    assert "--no-models" in capsys.readouterr().err
    (tmp_path / "out/best").mkdir(parents=True)
    compare(status=2)
    assert "will not be replaced" in capsys.readouterr().err


def test_report_shows_an_unfinished_comparison_and_a_saved_one(compare, tmp_path, capsys):
    out, whole = tmp_path / "out", compare("--method", "none", "--seeds", 2)
    shutil.copy(out / "comparison.json", tmp_path / "saved.json")
    shutil.rmtree(RunId("none", 1).path(out))
    assert main(["report", str(out)]) == 0
    assert json.loads((out / "comparison.json").read_text()) == whole
    (out / "comparison.json").unlink()
    assert main(["report", str(out)]) == 0
    assert "1 of 4 runs have not finished" in capsys.readouterr().out
    assert main(["report", str(tmp_path / "saved.json")]) == 0
    assert json.loads((tmp_path / "saved-report/comparison.json").read_text()) == whole


def test_report_draws_a_single_run_and_spares_a_page_of_the_users(compare, tmp_path, capsys):
    compare("--method", "none", "--seeds", 1)
    page = Path(tmp_path / "out/best/report.html")
    assert main(["report", str(page.parent)]) == 0
    assert "<svg" in page.read_text() or "image/svg" in page.read_text()
    page.write_text("mine")
    assert main(["report", str(page.parent)]) == 2
    assert page.read_text() == "mine"
