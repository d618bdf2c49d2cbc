"""A run that is kept in memory, so that its folder may change or go."""

from __future__ import annotations

import json
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.inference.model import LOADING, LoadedModel
from torchdrop.inference.run import FinishedRun
from torchdrop.report.fit.mistakes import MISTAKES, set_texts_apart, with_texts
from torchdrop.study.fitting.api import FitResult
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.row_files import NOVELTY

_HISTORY = "history.jsonl"


class _TrainResult(FitResult):
    """The result of ``train``, whose report is drawn from more files than ``result.json``."""

    text = page = ""


class KeptModel:
    """A loaded model, with the other files of its run.

    Args:
        is_temporary: Whether the folder will be gone, so that the report should not name it.
    """

    def __init__(self, folder: Path, trust: bool, is_temporary: bool = False) -> None:
        run = FinishedRun(folder)
        self.model, self.trust = LoadedModel(run, trust=trust), trust
        self.result = with_texts(run.result, folder)
        self._folder = None if is_temporary else folder
        # The weights are written from the model. A name may not lead out of the folder.
        names = [
            name
            for name in run.result["files"]
            if (folder / name).resolve().is_relative_to(folder.resolve())
            if ".safetensors" not in name and name not in (MISTAKES, NOVELTY)
        ]
        files = {name: run.read(name) for name in names} | {NOVELTY: self.model.novelty_file}
        self._files = {name: content for name, content in files.items() if content is not None}

    def save(self, folder: Path, overwrite: bool) -> None:
        from torchdrop.report import write_fit_page
        from torchdrop.study.comparison.outputs import check_page
        from torchdrop.study.fitting.store import STATE_FILE
        from torchdrop.tasks.common.loading import quietly

        def save_model(path: Path) -> None:
            with LOADING, self.model.lock, quietly():
                self.model.predictor.model.save_pretrained(path)

        if (folder / STATE_FILE).exists() or RunFolder(folder, False).can_resume():
            raise TorchdropError(f"{folder} is the work of fit or train. Choose another folder.")
        if read_result(folder) is not None and not overwrite:
            raise TorchdropError(
                f"{folder} holds a run. Choose another folder, or pass overwrite=True."
            )
        check_page(folder)
        result = set_texts_apart(self.result)[0] if "fit" in self.result else self.result
        with (run := RunFolder(folder, overwrite)).claim():
            extras = {name: content for name, content in self._files.items() if name != _HISTORY}
            history = list(map(json.loads, self._files.get(_HISTORY, b"").splitlines()))
            stored = run.publish(result, history, save_model, extras=extras)
        if "fit" in stored:
            write_fit_page(stored, folder)

    @cached_property
    def report(self) -> FitResult:
        if "fit" in self.result:
            return FitResult(self.result | ({"out": str(self._folder)} if self._folder else {}))
        from torchdrop.study.redraw import redraw_report

        with tempfile.TemporaryDirectory() as name:
            files: dict[str, Any] = {n: c for n, c in self._files.items() if "/" not in n}
            for file, content in (
                files | {"result.json": json.dumps(self.result).encode()}
            ).items():
                Path(name, file).write_bytes(content)
            report = _TrainResult(self.result)
            report.text, page = redraw_report(Path(name))
            report.page = page.read_text("utf-8")
        return report
