"""Keeps a search's plan, its recipes and each fold's outputs, so that it can go on later."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchdrop.report.fit.reading import EncoderScore
from torchdrop.storage import write_atomically
from torchdrop.study.fitting.plan import FitPlan
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.workers import JobResult
from torchdrop.tasks.model import Outputs

if TYPE_CHECKING:
    import optuna

_STUDY = "Recipes"


class _FolderIsLocked:
    """Optuna's lock, which would outlast a killed process. ``fit`` holds the folder already."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class TrialJournal:
    """The record of a search, in ``folder``. Without a folder it is kept in memory.

    Each recipe is stored whole, and not as a point in a search space, so it outlasts any change
    of the methods that are tried.

    Args:
        models: The models that the user named.
    """

    def __init__(self, folder: Path | None = None, models: Sequence[str] = ()) -> None:
        self._folder, self._models = folder, list(dict.fromkeys(models))
        self.plan: FitPlan | None = None
        self.encoders: list[EncoderScore] = []
        if folder and (folder / "plan.json").exists():
            stored = json.loads((folder / "plan.json").read_bytes())
            self.encoders = stored.pop("encoders")
            self.plan = FitPlan(**stored | {"start": self._read(stored["start"])})

    def keep_plan(self, plan: FitPlan) -> None:
        """Store the plan, and with it the ``encoders`` that its model was chosen among."""
        self.plan = plan
        if self._folder:
            stored = asdict(plan) | {"start": self._written(plan.start), "encoders": self.encoders}
            write_atomically(self._folder / "plan.json", json.dumps(stored).encode())

    def recipes(self) -> dict[Recipe, int]:
        """Return the recipes that have been started, with the updates of each of their folds."""
        stored = (trial.user_attrs for trial in self._study.get_trials(deepcopy=False))
        return {self._read(each["recipe"]): each["updates"] for each in stored}

    def _written(self, recipe: Recipe) -> dict[str, Any]:
        """A model that the user named goes by its place, since a folder's path may change."""
        place = self._models.index(recipe.model) if self._models else recipe.model
        return asdict(recipe) | {"model": place}

    def _read(self, stored: dict[str, Any]) -> Recipe:
        name = self._models[stored["model"]] if self._models else stored["model"]
        return Recipe(**stored | {"model": name})

    def earlier_winners(self, start: Recipe) -> list[Recipe]:
        """Return the best recipe of each step of a search in format 1.

        That format held other rows out, so its losses cannot be set beside ours.
        """
        import optuna

        winners = []
        for name in optuna.get_all_study_names(self._storage):
            trials = optuna.load_study(study_name=name, storage=self._storage).trials
            if name != _STUDY and (done := [t for t in trials if t.value is not None]):
                best = min(done, key=lambda trial: trial.value or 0).params
                factors = {k: best[k] for k in ("lr", "length", "strength") if k in best}
                winners.append(replace(start.under(best["method"]), **factors))
        return winners

    def start(self, recipe: Recipe, updates: int) -> None:
        import optuna

        if recipe not in self.recipes():
            state, about = optuna.trial.TrialState.RUNNING, {"recipe": self._written(recipe)}
            trial = optuna.create_trial(state=state, user_attrs=about | {"updates": updates})
            self._study.add_trial(trial)

    def finish(self, recipe: Recipe, loss: float) -> None:
        self._study.tell(list(self.recipes()).index(recipe), loss, skip_if_finished=True)

    def save(self, recipe: Recipe, updates: int, fold: int, result: JobResult) -> None:
        if (path := self._path(recipe, updates, fold)) and result.outputs:
            buffer = io.BytesIO()
            times = result.updates, result.update_seconds, result.seconds
            np.savez(buffer, times=times, **result.outputs._asdict())
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, buffer.getvalue())

    def load(self, recipe: Recipe, updates: int, fold: int) -> JobResult | None:
        if not ((path := self._path(recipe, updates, fold)) and path.exists()):
            return None
        with np.load(path) as file:
            done, *seconds = file["times"].tolist()
            return JobResult(Outputs(*map(file.get, Outputs._fields)), {}, int(done), *seconds)

    def _path(self, recipe: Recipe, updates: int, fold: int) -> Path | None:
        """A file is named by what it holds, so a damaged journal cannot mix two recipes up."""
        if self._folder is None or self.plan is None:
            return None
        key = json.dumps([self._written(recipe), updates]).encode()
        return self._folder / "folds" / f"{hashlib.sha256(key).hexdigest()[:16]}-{fold + 1}.npz"

    @cached_property
    def _study(self) -> optuna.Study:
        import optuna

        return optuna.create_study(study_name=_STUDY, storage=self._storage, load_if_exists=True)

    @cached_property
    def _storage(self) -> Any:
        import optuna
        from optuna.storages.journal import JournalFileBackend, JournalStorage

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        if self._folder is None:
            return optuna.storages.InMemoryStorage()
        with (path := self._folder / "optuna.log").open("ab+") as file:
            file.seek(0)  # a full disk or a kill may have cut the last line short
            file.truncate(file.read().rfind(b"\n") + 1)
        return JournalStorage(JournalFileBackend(str(path), _FolderIsLocked()))  # type: ignore[arg-type]
