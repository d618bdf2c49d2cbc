"""The ``search/`` folder of a fit: what must be unchanged to resume, and the time spent."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.storage import lock_folder, read_versioned, write_versioned
from torchdrop.study.comparison.outputs import check_page
from torchdrop.study.fitting.request import FitRequest
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.identity import differences, identity

SEARCH = "search"
STATE_FILE = f"{SEARCH}/state.json"
_FORMAT = 1
_UNLABELLED_KEY = "its unlabelled rows"


@dataclass
class FitState:
    """What ``state.json`` holds.

    Attributes:
        spent: The seconds that all commands on this folder have used.
        finished_for: The budget and the data, test rows included, of the last finished fit.
    """

    identity: dict[str, Any]
    spent: float = 0.0
    profiles: dict[str, dict[str, Any]] = field(default_factory=dict)
    plan: dict[str, Any] | None = None
    reference: dict[str, Any] | None = None
    finished_for: dict[str, Any] | None = None


class FitFolder:
    """A fit's folder while it is locked, with the clock of its budget."""

    def __init__(self, out: Path, state: FitState, started: float) -> None:
        self.out, self.search, self.state = out, out / SEARCH, state
        self._origin = started - state.spent

    @property
    def spent(self) -> float:
        return time.monotonic() - self._origin

    def give_back(self, seconds: float) -> None:
        """Leave some time out of the budget, such as that of a download."""
        self._origin += seconds

    def forget_trials(self) -> None:
        """Delete the results on folds, before the rows are dealt into other folds."""
        shutil.rmtree(self.search / "folds", ignore_errors=True)
        self.state.reference = None

    def new_members_folder(self) -> Path:
        """Return an empty folder for the weights that the final model is averaged from."""
        self.remove_members()
        (self.search / "members").mkdir()
        return self.search / "members"

    def remove_members(self) -> None:
        shutil.rmtree(self.search / "members", ignore_errors=True)

    def save(self) -> None:
        self.state.spent = round(self.spent, 1)
        write_versioned(self.out / STATE_FILE, asdict(self.state), _FORMAT)


def _identity(request: FitRequest, models: list[str], whole: Corpus) -> dict[str, Any]:
    """The test rows are no part of it, since the search never sees them."""
    labelled = replace(whole, splits={"train": whole.splits["train"]}, unlabelled=None)
    found: dict[str, Any] = {}
    for index, model in enumerate(models):
        own = identity(request.settings(model), labelled)
        about_model = {key: own.pop(key) for key in list(own) if "model" in key}
        found |= own | {f"its model {index + 1}": about_model}
    unlabelled = replace(whole, splits={}).digest() if whole.unlabelled else None
    return found | {"its number of models": len(models), _UNLABELLED_KEY: unlabelled}


@contextmanager
def open_folder(
    request: FitRequest, models: list[str], whole: Corpus, started: float
) -> Iterator[FitFolder]:
    """Lock ``request.out``, and go on from the fit that it holds, if that is the same one.

    Raises:
        TorchdropError: If it is in use, or holds other work and ``overwrite`` is not set.
    """
    out, now = request.out, _identity(request, models, whole)
    check_page(out)
    with lock_folder(out, ".torchdrop-lock", "fit"):
        state, is_ours = FitState(now), (out / STATE_FILE).exists()
        if not is_ours and any((out / SEARCH).glob("*")):
            raise TorchdropError(f"{out / SEARCH} is not part of a fit. Choose another --out.")
        run = RunFolder(out, overwrite=is_ours or request.overwrite)
        with run.claim():  # refuses a finished run, and files that are not ours
            if run.can_resume() and not request.overwrite:
                raise TorchdropError(
                    f"{out} holds an unfinished run. Choose another --out, or pass --overwrite."
                )
        if is_ours and request.overwrite:
            shutil.rmtree(out / SEARCH)
        elif is_ours:
            stored = read_versioned(out / STATE_FILE, _FORMAT)
            state = FitState(**{key: value for key, value in stored.items() if key != "format"})
            if state.profiles:
                _check_unchanged(state.identity, now, out)
            else:  # nothing was learnt, as when the model could not be loaded
                state = FitState(now)
            state.identity = now
        (out / SEARCH).mkdir(exist_ok=True)
        folder = FitFolder(out, state, started)
        folder.save()
        try:
            yield folder
        finally:
            folder.remove_members()
            if state.profiles or read_result(out):
                folder.save()
            else:
                shutil.rmtree(out / SEARCH)


def _check_unchanged(before: dict[str, Any], now: dict[str, Any], out: Path) -> None:
    changed = differences(before, now)
    if before.get(_UNLABELLED_KEY) is None and _UNLABELLED_KEY in changed:
        changed.remove(_UNLABELLED_KEY)  # they only add a step
    if changed:
        raise TorchdropError(
            f"{out} holds a fit that differs in {', '.join(changed)}. Repeat its command to go on "
            "with it, choose another --out, or pass --overwrite to start again."
        )
