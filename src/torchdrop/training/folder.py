"""The run folder: claimed before training, and filled only once the run has finished."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.storage import commit, lock_folder, write_atomically, write_versioned
from torchdrop.training import distributed
from torchdrop.training.checkpoint import damaged_file, saved_in
from torchdrop.training.identity import differences

FORMAT = 1
ANSWERS = "answers.npz"
_WORK = ".torchdrop-unfinished"
_LOCK = "lock"
_NEEDED: dict[str, Any] = {
    **dict.fromkeys(("task", "modality", "method"), str),
    **dict.fromkeys(("columns", "settings"), dict),
    "labels": list | None,
}


def read_result(path: Path) -> dict[str, Any] | None:
    """Return the result of the finished run in ``path``, if torchdrop wrote one there."""
    try:
        result = json.loads((path / "result.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    ours = isinstance(result, dict) and {"format", "method", "files"} <= result.keys()
    return result if ours and isinstance(result["files"], list) else None


def check_result(path: Path, result: dict[str, Any]) -> None:
    """Refuse a result that lacks what is needed to use its model."""
    if result["format"] not in range(1, FORMAT + 1):
        raise TorchdropError(f"{path} is from a newer torchdrop. Upgrade to use it.")
    wrong = [key for key, kind in _NEEDED.items() if not isinstance(result.get(key, ...), kind)]
    inputs = None if wrong else result["columns"].get("inputs")
    if not (isinstance(inputs, list) and inputs and all(isinstance(name, str) for name in inputs)):
        raise TorchdropError(
            f"{path / 'result.json'} is damaged: {(wrong or ['columns'])[0]!r} is missing or is "
            "not as torchdrop wrote it. Restore the file, or train again."
        )


class RunFolder:
    """The ``--out`` of one run.

    ``result.json`` is written last and lists the run's files. No other file is ever deleted.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite
        self._work = path / _WORK
        self._finished = self._work / "finished"
        self.checkpoints = self._work / "checkpoints"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder for one run. If the run fails, only its checkpoints are kept.

        Raises:
            TorchdropError: If the folder is in use, or holds files that may not be replaced.
        """
        try:
            with lock_folder(self.path, f"{_WORK}/{_LOCK}", "run"):
                try:
                    if self._finished.exists():  # the last run was killed while moving its files in
                        self._move_in()
                    self._check_free()
                    yield
                finally:
                    self._clear_work()
        finally:
            with suppress(OSError):  # it is not empty while it is locked, or has checkpoints
                self._work.rmdir()

    def _clear_work(self) -> None:
        """Delete the working files except the lock, unless a later run can go on from them."""
        shutil.rmtree(self._work / "staged", ignore_errors=True)  # it may have filled the disk
        if self.can_resume() or self._finished.exists():
            return
        for entry in self._work.glob("*"):
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != _LOCK:
                entry.unlink()

    def can_resume(self) -> bool:
        """Whether the folder holds a checkpoint of an unfinished run."""
        return bool(saved_in(self.checkpoints))

    def unfinished(self) -> dict[str, Any]:
        """Return the identity of the run that can be resumed. It is empty if there is none."""
        with suppress(OSError, ValueError, TypeError):
            if self.can_resume():
                return dict(json.loads((self._work / "identity.json").read_bytes()))
        return {}

    def start(self, identity: dict[str, Any]) -> str | None:
        """Keep earlier checkpoints only if they are whole, and from the same settings and data.

        Returns:
            A note, if a damaged checkpoint was deleted.
        """
        if self.can_resume():
            changed = differences(self.unfinished(), identity)
            if not changed:
                return self._drop_damaged()
            if not self.overwrite:
                raise TorchdropError(
                    f"{self.path} holds an unfinished run that differs in {', '.join(changed)}. "
                    "Repeat its command to resume it, or pass --overwrite to start again."
                )
        self.discard_checkpoints()
        write_atomically(self._work / "identity.json", json.dumps(identity).encode())
        return None

    def _drop_damaged(self) -> str | None:
        """Delete the first damaged checkpoint, and the later ones, which may need its weights."""
        saved = saved_in(self.checkpoints)
        for i, checkpoint in enumerate(saved):
            if file := damaged_file(checkpoint, distributed.count()):
                problem = f"The checkpoint file {file} is missing or damaged"
                if not i and not self.overwrite:
                    raise TorchdropError(
                        f"{problem}. Restore it, or pass --overwrite to start again."
                    )
                for later in reversed(saved[i:]):
                    shutil.rmtree(later)
                outcome = "goes back to an earlier one" if i else "starts again"
                return f"{problem}, so the run {outcome}."
        return None

    def check_shared(self) -> None:
        """Refuse a folder that this process cannot see: each saves its random state there."""
        if not (self._work / "identity.json").exists():
            raise TorchdropError(f"--out {self.path} must be on a disk that all machines share.")

    def discard_checkpoints(self) -> None:
        """Delete the checkpoints. They are renamed first, so that a crash leaves all or none."""
        trash = self._work / "trash"
        shutil.rmtree(trash, ignore_errors=True)
        if self.checkpoints.exists():
            shutil.rmtree(self.checkpoints.rename(trash))

    def publish(
        self,
        result: dict[str, Any],
        history: list[dict[str, Any]],
        save_model: Callable[[Path], None] | None,
        answers: bytes | None = None,
        extras: Mapping[str, bytes] | None = None,
    ) -> dict[str, Any]:
        """Write the finished run, in place of any earlier one, and return its full result.

        ``extras`` has the content of further files, by their names.
        """
        staged = self._work / "staged"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        if save_model is not None:
            save_model(staged / "model")
        if answers is not None:
            (staged / ANSWERS).write_bytes(answers)
        for name, content in (extras or {}).items():
            (staged / name).write_bytes(content)
        lines = "".join(json.dumps(line, allow_nan=False) + "\n" for line in history)
        (staged / "history.jsonl").write_text(lines, "utf-8")
        for weights in staged.rglob("*.safetensors"):  # which its library lets no one else read
            shutil.copymode(staged / "history.jsonl", weights)
        files = sorted(f.relative_to(staged).as_posix() for f in staged.rglob("*") if f.is_file())
        result = {**result, "files": files}
        write_versioned(staged / "result.json", result, FORMAT)
        commit(staged, self._finished)
        self._move_in()
        return {"format": FORMAT, **result}

    def _check_free(self) -> None:
        if read_result(self.path) is None:
            for name in ("result.json", "history.jsonl", "model"):
                if (self.path / name).exists():
                    raise TorchdropError(
                        f"{self.path / name} is not part of a torchdrop run, so it will not be "
                        "replaced. Move it, or choose another --out."
                    )
        elif not self.overwrite:
            raise TorchdropError(
                f"{self.path} holds a finished run. Choose another --out, or pass --overwrite."
            )

    def _move_in(self) -> None:
        """Move the finished files into place. If this is cut short, calling it again is safe."""
        new = read_result(self._finished)
        if new is not None:
            for name in new["files"]:  # this needs space, so it comes while the old run is whole
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if read_result(self.path) is not None:
                (self.path / "result.json").replace(self._work / "result.json")
            if (old := read_result(self._work)) is not None:
                for name in old["files"]:
                    if (self.path / name).parent.resolve().is_relative_to(self.path.resolve()):
                        (self.path / name).unlink(missing_ok=True)
                (self._work / "result.json").unlink()
            for name in (*new["files"], "result.json"):
                if (self._finished / name).exists():
                    _set_aside(self.path / name)
                    shutil.move(self._finished / name, self.path / name)
        self.discard_checkpoints()
        shutil.rmtree(self._finished)


def _set_aside(path: Path) -> None:
    """Keep a file of the user's that has the name of one of ours."""
    if path.exists():
        kept = path.with_name(path.name + ".kept")
        _set_aside(kept)
        path.rename(kept)
