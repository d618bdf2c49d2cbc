import errno
import io
import itertools
import os
import shutil
from contextlib import suppress

import pytest

from torchdrop.errors import TorchdropError
from torchdrop.training.folder import RunFolder, read_result


def publish(path, method, files=("weights",), overwrite=True):
    def save(model):
        model.mkdir()
        for name in files:
            (model / name).write_text(method)

    folder = RunFolder(path, overwrite)
    with folder.claim():
        folder.publish({"method": method}, [{"step": 1}], save)


def contents(path):
    return {f.relative_to(path).as_posix(): f.read_text() for f in path.rglob("*") if f.is_file()}


def test_a_finished_run_is_kept_without_overwrite(tmp_path):
    publish(tmp_path, "old")
    before = contents(tmp_path)
    with pytest.raises(TorchdropError, match="--overwrite"):
        publish(tmp_path, "new", overwrite=False)
    assert contents(tmp_path) == before


def test_overwrite_removes_the_old_runs_files_and_no_others(tmp_path):
    publish(tmp_path, "old", files=("weights", "stale"))
    for name in ("notes.txt", "model/card.md", "model/vocab"):
        (tmp_path / name).write_text("mine")
    publish(tmp_path, "new", files=("weights", "vocab"))
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert contents(tmp_path / "model") == {
        "weights": "new",
        "vocab": "new",
        "vocab.kept": "mine",
        "card.md": "mine",
    }


@pytest.mark.parametrize("name", ["result.json", "history.jsonl", "model/weights"])
def test_another_tools_files_are_refused_even_with_overwrite(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(TorchdropError, match="not part of a torchdrop run"):
        publish(tmp_path, "new")
    assert contents(tmp_path) == {name: "{}"}


def test_the_old_run_survives_a_new_one_that_fails_while_saving(tmp_path):
    publish(tmp_path, "old")
    before = contents(tmp_path)
    with pytest.raises(FileNotFoundError):
        publish(tmp_path, "new", files=("weights", "no/such/folder"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_run_killed_while_moving_in_is_completed_by_the_next(tmp_path, monkeypatch, moves):
    publish(tmp_path, "old")
    move, done = shutil.move, []

    def dying_move(*paths):
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(move(*paths))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", dying_move)
        publish(tmp_path, "new")
    assert read_result(tmp_path) is None
    with pytest.raises(TorchdropError, match="finished run"):
        publish(tmp_path, "third", overwrite=False)
    assert read_result(tmp_path)["method"] == "new"
    assert sorted(contents(tmp_path)) == ["history.jsonl", "model/weights", "result.json"]
    assert contents(tmp_path)["model/weights"] == "new"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path, False).claim(), pytest.raises(TorchdropError, match="Another run"):
        publish(tmp_path, "second")


def test_a_refused_run_leaves_the_first_its_lock_and_its_working_files(tmp_path):
    first = RunFolder(tmp_path, False)
    with first.claim():
        first.start({"--lr": 1})
        for _ in range(2):
            with pytest.raises(TorchdropError, match="Another run"):
                publish(tmp_path, "second")
        first.check_shared()
    assert not any(tmp_path.iterdir())


def before_each_write(patch, action):
    """Call ``action`` before everything that changes the disk, though not from within itself."""
    busy = []

    def watched(function):
        def call(*arguments, **options):
            if not busy:
                busy.append(True)
                try:
                    action(function.__name__)
                finally:
                    busy.clear()
            return function(*arguments, **options)

        return call

    for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync"):
        patch.setattr(os, name, watched(getattr(os, name)))
    patch.setattr(io, "open", watched(io.open))


def whole_run(path):
    """Return the method of the run that the next command finds, whose files must all be its own."""
    with RunFolder(path, overwrite=True).claim():
        method = read_result(path)["method"]
    models = {name: text for name, text in contents(path).items() if name.startswith("model")}
    assert models == {"model/weights": method, f"model/{method}": method}
    assert contents(path).keys() == {*models, "result.json", "history.jsonl"}
    return method


def test_a_kill_at_any_point_of_publishing_leaves_the_old_run_or_the_new(tmp_path, monkeypatch):
    publish(tmp_path / "run", "old", ["weights", "old"])
    states = []
    with monkeypatch.context() as patch:
        before_each_write(
            patch,
            lambda _: states.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(states)))),
        )
        publish(tmp_path / "run", "new", ["weights", "new"])
    assert [method for method, _ in itertools.groupby(map(whole_run, states))] == ["old", "new"]


def test_a_disk_that_fills_at_any_point_leaves_the_old_run_or_the_new(tmp_path, monkeypatch):
    found = []
    for writes in itertools.count():
        path, done = tmp_path / str(writes), itertools.count()
        publish(path, "old", ["weights", "old"])

        def fill(name, done=done, writes=writes):
            if name in ("mkdir", "rename", "replace", "fsync") and next(done) >= writes:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch, suppress(OSError, TorchdropError):
            before_each_write(patch, fill)
            publish(path, "new", ["weights", "new"])
            break
        assert not list(path.glob("*/staged"))
        found.append(whole_run(path))
    assert [method for method, _ in itertools.groupby(found)] == ["old", "new"]
