"""The folder of a fit: what must be unchanged to resume, and the time spent."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.storage import lock_folder, read_versioned, write_versioned
from torchdrop.study.budget import Clock
from torchdrop.study.comparison.outputs import check_page
from torchdrop.study.fitting.problem import Problem
from torchdrop.study.fitting.request import FitRequest
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.identity import differences, identity

SEARCH = "search"
STATE_FILE = f"{SEARCH}/state.json"
_FORMAT = 2
_FROZEN_KEY = "--no-fine-tune"
_UNLABELLED_KEY, _MODELS_KEY = "its unlabelled rows", "its number of models"


@dataclass
class FitState:
    """What ``state.json`` holds.

    Attributes:
        spent: The seconds that all commands on this folder have used.
        finished_for: The budget and the data, test rows included, of the last finished fit, and
            whether it could fine-tune.
    """

    identity: dict[str, Any]
    spent: float = 0.0
    finished_for: dict[str, Any] | None = None


class FitFolder:
    """A fit's folder while it is locked. Nothing in it changes before ``begin``.

    Attributes:
        is_new: Whether any search that it holds is to be replaced.
    """

    def __init__(
        self, out: Path, clock: Clock, goal: dict[str, Any], state: FitState, is_new: bool
    ):
        self.out, self.search, self.state, self.is_new = out, out / SEARCH, state, is_new
        self._clock, self._goal, self.has_begun = clock, goal, False
        clock.charge(state.spent)

    def finished_result(self) -> dict[str, Any] | None:
        """Return the stored result, if it is all that this command asks for."""
        done, goal = {"fine_tune": True, **(self.state.finished_for or {})}, self._goal
        is_enough = (
            done | {"budget": goal["budget"]} == goal and done.get("budget", 0) >= goal["budget"]
        )
        return read_result(self.out) if is_enough else None

    def begin(self) -> Path:
        """Start or resume the search, and return its folder."""
        if self.is_new:
            # In this order, a kill leaves a folder that the old state still describes.
            shutil.rmtree(self.search / "folds", ignore_errors=True)
            for name in ("optuna.log", "plan.json"):
                (self.search / name).unlink(missing_ok=True)
        self.search.mkdir(exist_ok=True)
        self._write()
        self.has_begun = True
        return self.search

    def finish(self) -> None:
        self.state.finished_for = self._goal

    def save(self) -> None:
        if self.has_begun:
            self._write()

    def _write(self) -> None:
        self.state.spent = round(self._clock.spent, 1)
        write_versioned(self.out / STATE_FILE, asdict(self.state), _FORMAT)


@contextmanager
def open_folder(request: FitRequest, problem: Problem, whole: Corpus) -> Iterator[FitFolder]:
    """Lock ``request.out``, and go on from the fit that it holds, if that is the same one.

    Raises:
        TorchdropError: If it is in use, or holds other work and ``overwrite`` is not set.
    """
    out = request.out
    check_page(out)
    with lock_folder(out, ".torchdrop-lock", "fit"):
        is_ours = (out / STATE_FILE).exists()
        if not is_ours and any((out / SEARCH).glob("*")):
            raise TorchdropError(f"{out / SEARCH} is not part of a fit. Choose another --out.")
        run = RunFolder(out, overwrite=is_ours or request.overwrite)
        with run.claim():  # refuses a finished run, and files that are not ours
            if run.can_resume() and not request.overwrite:
                raise TorchdropError(
                    f"{out} holds an unfinished run. Choose another --out, or pass --overwrite."
                )
        now = _identity(request, whole)
        state = _stored_state(request, problem, now) if is_ours else None
        goal = {"budget": request.budget, "data": whole.digest(), "fine_tune": request.fine_tune}
        folder = FitFolder(out, problem.clock, goal, state or FitState(now), is_new=state is None)
        try:
            yield folder
        finally:
            if _has_work(out):
                folder.save()
            elif folder.has_begun:
                shutil.rmtree(folder.search)


def _identity(request: FitRequest, whole: Corpus) -> dict[str, Any]:
    """The test rows are no part of it, since the search never sees them."""
    labelled = replace(whole, splits={"train": whole.splits["train"]}, unlabelled=None)
    models, found = list(dict.fromkeys(request.models)), dict[str, Any]()
    for number, model in enumerate(models or ["suggested"], 1):
        own = identity(request.settings(model), labelled)
        about_model = {key: own.pop(key) for key in list(own) if "model" in key}
        found |= own | ({f"its model {number}": about_model} if models else {})
    unlabelled = replace(whole, splits={}).digest() if whole.unlabelled else None
    found[_FROZEN_KEY] = None if request.fine_tune else True
    return found | {_MODELS_KEY: len(models), _UNLABELLED_KEY: unlabelled}


def _stored_state(request: FitRequest, problem: Problem, now: dict[str, Any]) -> FitState | None:
    """Return the state to go on from, or None to start again."""
    out = request.out
    try:
        stored = read_versioned(out / STATE_FILE, _FORMAT)
    except TorchdropError:
        if request.overwrite:
            return None
        raise
    before, is_finished = stored["identity"], stored["finished_for"] is not None
    if stored["format"] == 1:
        # It does not say whether the user named its model. Its folds are not used again.
        names = ["microsoft/resnet-50", *(encoder.name for encoder in problem.encoders)]
        suggested = [{"--model": name} for name in names]
        if not request.models and before.get("its model 1") in suggested:
            before[_MODELS_KEY] -= 1
        before = {"--copies": now["--copies"]} | before
    # Unlabelled rows and fine-tuning may be added, since they only add steps.
    added = {_UNLABELLED_KEY: not before.get(_UNLABELLED_KEY), _FROZEN_KEY: request.fine_tune}
    changed = [key for key in differences(before, now) if not added.get(key)]
    if not _has_work(out) or (request.overwrite and (changed or is_finished)):
        return None
    if changed:
        raise TorchdropError(
            f"{out} holds a fit that differs in {', '.join(changed)}. Repeat its command to go on "
            "with it, choose another --out, or pass --overwrite to start again."
        )
    return FitState(now, stored["spent"], stored["finished_for"])


def _has_work(out: Path) -> bool:
    """Whether there is a model or a trial, and not just a command that failed at its start."""
    return read_result(out) is not None or (out / SEARCH / "folds").exists()
