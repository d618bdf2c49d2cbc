import json
import multiprocessing
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.tasks import tiny
from torchdrop.errors import TorchdropError
from torchdrop.training.folder import RunFolder
from torchdrop.training.loop import TrainingLoop
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run


class Steps(Reporter):
    """Records the steps, and presses Ctrl-C at one of them."""

    def __init__(self, stop_at=None):
        self.stop_at, self.seen = stop_at, []

    def progress(self, step, steps):
        self.seen.append(step)
        if step == self.stop_at:
            raise KeyboardInterrupt


def interrupt(settings, out, step):
    with pytest.raises(KeyboardInterrupt):
        run(settings, out, reporter=Steps(step))


def history(out):
    lines = map(json.loads, (out / "history.jsonl").read_text().splitlines())
    return [
        {name: value for name, value in line.items() if "seconds" not in name} for line in lines
    ]


def assert_same_run(one, other):
    weights = [load_file(out / "model" / "model.safetensors") for out in (one, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert history(one) == history(other)


@pytest.mark.parametrize("family", ["bert", "vit"])
@pytest.mark.parametrize(("save_every", "resumes_at"), [(500, 3), (4, 4)])
def test_an_interrupted_run_resumes_to_the_weights_of_an_unbroken_one(
    setups, tmp_path, monkeypatch, family, save_every, resumes_at
):
    monkeypatch.setattr("torchdrop.training.timetable._SAVE_EVERY", save_every)
    settings, steps = replace(setups[family], method="unidrop+moredrop"), Steps()
    run(settings, tmp_path / "unbroken")
    interrupt(settings, tmp_path / "broken", 5)
    assert not (tmp_path / "broken" / "result.json").exists()
    run(settings, tmp_path / "broken", reporter=steps)
    assert steps.seen[0] == resumes_at
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def _cut(file):
    file.write_bytes(file.read_bytes()[:100])


def _flip(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


def test_a_damaged_checkpoint_never_gives_other_weights(setups, tmp_path):
    settings, out = replace(setups["bert"], method="moredrop", eval_every=2), tmp_path / "broken"
    run(settings, tmp_path / "unbroken")
    interrupt(settings, out, 5)
    (checkpoint,) = RunFolder(out, False).checkpoints.glob("checkpoint-*")
    names = ["model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json"]
    for name, damage in zip(names, [_flip, Path.unlink, Path.unlink, _cut], strict=True):
        whole = (checkpoint / name).read_bytes()
        damage(checkpoint / name)
        with pytest.raises(TorchdropError, match=f"{name} is missing or damaged.*--overwrite"):
            run(settings, out)
        (checkpoint / name).write_bytes(whole)
    (checkpoint / "checksums.json").unlink()  # as in format 1
    _cut(checkpoint / "optimizer.pt")
    with pytest.raises(TorchdropError, match=r"optimizer\.pt is missing or damaged"):
        run(settings, out)
    run(settings, out, overwrite=True)
    assert_same_run(out, tmp_path / "unbroken")


class Killer(Reporter):
    def progress(self, step, steps):
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.skipif(torch.accelerator.is_available(), reason="a device does not survive a fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("family", ["bert", "t5", "resnet"])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(
    setups, tmp_path, monkeypatch, family
):
    monkeypatch.setattr("torchdrop.training.timetable._SAVE_EVERY", 4)
    monkeypatch.setattr("torchdrop.training.session.checkpoint_pause", lambda setup: 0)
    method = "dropblock+moredrop" if family == "resnet" else "unidrop+moredrop"
    settings, steps = replace(setups[family], method=method, max_steps=8), Steps()
    run(settings, tmp_path / "unbroken")
    child = multiprocessing.get_context("fork").Process(
        target=run, args=(settings, tmp_path / "killed"), kwargs={"reporter": Killer()}, daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL
    run(settings, tmp_path / "killed", reporter=steps)
    assert steps.seen[0] == 4
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_loading_in_a_worker_changes_nothing(setups, tmp_path):
    settings = replace(setups["vit"], method="default", augment=("crop", "flip"), max_steps=4)
    run(settings, tmp_path / "alone")
    run(replace(settings, workers=1), tmp_path / "helped")
    assert_same_run(tmp_path / "alone", tmp_path / "helped")


def test_a_half_written_checkpoint_is_never_used(setups, tmp_path, monkeypatch):
    settings, steps = replace(setups["bert"], method="dropout:p=[0:0.3,1:0]"), Steps()
    run(settings, tmp_path / "unbroken")
    out, save = tmp_path / "broken", torch.save

    def fill_the_disk(value, file):
        if RunFolder(out, False).can_resume():
            raise OSError(28, "No space left on device")
        save(value, file)

    with monkeypatch.context() as patch, pytest.raises(TorchdropError, match=r"room.*No space"):
        patch.setattr(torch, "save", fill_the_disk)
        run(settings, out)
    assert [path.name for path in RunFolder(out, False).checkpoints.iterdir()] == ["checkpoint-3"]
    run(settings, tmp_path / "broken", reporter=steps)
    assert steps.seen[0] == 3
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_stop_while_an_old_checkpoint_is_deleted_keeps_the_new_one(setups, tmp_path, monkeypatch):
    settings, steps, remove = setups["bert"], Steps(), shutil.rmtree

    def stop_half_way(folder, **options):
        if (folder / "optimizer.pt").exists():
            (folder / "optimizer.pt").unlink()
            raise KeyboardInterrupt
        remove(folder, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", stop_half_way)
        run(settings, tmp_path)
    run(settings, tmp_path, reporter=steps)
    assert steps.seen[0] == 6


def test_a_run_stopped_after_its_last_step_trains_no_further(setups, tmp_path, monkeypatch):
    settings = replace(setups["bert"], max_steps=4, test=setups["bert"].train)
    unbroken = run(settings, tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("torchdrop.tasks.model.TaskModel.save", lambda *_: 1 / 0)
        run(settings, tmp_path / "broken")
    assert run(settings, tmp_path / "broken")["test_metrics"] == unbroken["test_metrics"]
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_changed_settings_or_data_are_not_resumed_into(setups, tmp_path):
    settings, steps = replace(setups["bert"], train=tmp_path / "data.csv"), Steps()
    tiny.write_reviews(settings.train)
    interrupt(settings, tmp_path / "run", 5)
    with pytest.raises(TorchdropError, match=r"differs in --lr\."):
        run(replace(settings, lr=0.5), tmp_path / "run")
    tiny.write_reviews(settings.train, seed=1)
    with pytest.raises(TorchdropError, match=r"differs in its data\."):
        run(settings, tmp_path / "run")
    run(settings, tmp_path / "run", overwrite=True, reporter=steps)
    assert steps.seen[0] == 0


def test_keep_best_saves_the_weights_of_the_best_epoch(setups, tmp_path):
    # With the labels rotated, the eval score falls as the model learns.
    tiny.write_reviews(tmp_path / "eval.csv", labels={"bad": "fair", "fair": "good", "good": "bad"})
    both = {"eval": tmp_path / "eval.csv", "test": tmp_path / "eval.csv"}
    result = run(replace(setups["bert"], keep="best", epochs=10, lr=1e-2, **both), tmp_path / "run")
    scores = [line["eval_accuracy"] for line in history(tmp_path / "run") if "eval_loss" in line]
    assert result["metrics"]["accuracy"] == max(scores) > scores[-1]
    assert result["test_metrics"] == result["metrics"]


def test_a_loss_that_turns_nan_names_its_step_and_leaves_nothing(setups, tmp_path, monkeypatch):
    step = TrainingLoop.train_step

    def overflow(loop, *args):
        if loop.step == 4:
            loop.model.classifier.bias.data.fill_(torch.inf)
        step(loop, *args)

    monkeypatch.setattr(TrainingLoop, "train_step", overflow)
    with pytest.raises(TorchdropError, match=r"loss turned NaN or infinite at step 5,"):
        run(setups["bert"], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_evaluations_come_when_asked_for_and_at_the_end(setups, tmp_path):
    result = run(replace(setups["bert"], max_steps=5, eval_every=2), tmp_path)
    lines = [line for line in history(tmp_path) if "eval_loss" in line]
    assert [line["step"] for line in lines] == [2, 4, 5]
    assert lines[-1]["eval_accuracy"] == result["metrics"]["accuracy"]
