"""The trials of a fit: what to run next, and what is best so far. Optuna holds them.

Each step of the ladder is one study. A trial goes on to its next fold only while it is ahead of
the step's best trial on the folds that they share.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from torchdrop.study.fitting import candidates
from torchdrop.study.fitting.candidates import (
    FINE_TUNED,
    FROZEN,
    REGULARISED,
    UNLABELLED,
    Candidate,
)
from torchdrop.study.fitting.held_out import FoldResult, mean_loss
from torchdrop.study.fitting.recipes import Recipes

MOST_TRIALS = 500
_TIME_SHARES = {FINE_TUNED: 1.0, REGULARISED: 2.0, UNLABELLED: 8.0}
_RANDOM_TRIALS = 4
_DOUBT = 0.4
_MOST_MISSES = 5
"""A step stops asking once so many of its proposals in a row would not finish in time."""


@dataclass(eq=False)
class Trial:
    """A candidate, and its results on the first folds."""

    candidate: Candidate
    number: int
    folds: list[FoldResult] = field(default_factory=list)
    halfway_loss: float | None = None

    @property
    def loss(self) -> float:
        return mean_loss(self.folds)

    @property
    def doubt(self) -> float:
        """About a standard error of a gap in loss, by which a step's first guess must be beaten.

        Of many recipes that are scored on a few rows, one comes out ahead by luck.
        """
        rows = sum(len(fold.answers["row"]) for fold in self.folds)
        return _DOUBT * abs(self.loss) / math.sqrt(rows)


class _FolderIsLocked:
    """Optuna's lock, which would outlast a killed process. ``fit`` holds the folder already."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class Trials:
    """The trials of one ``fit``. It goes on from those that are in ``folder``."""

    def __init__(self, folder: Path, recipes: Recipes, methods: dict[str, list[str]]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self._recipes, self._methods = folder, recipes, methods
        journal = JournalFileBackend(str(folder / "optuna.log"), _FolderIsLocked())  # type: ignore[arg-type]
        self._storage = JournalStorage(journal)
        self._studies: dict[str, optuna.Study] = {}
        self._misses = dict.fromkeys(methods, 0)
        self._asked_seconds = dict.fromkeys(methods, 0.0)
        self.all: list[Trial] = []
        self.waiting: list[Trial] = []
        """Trials that have another fold to run, and no worker."""
        self._complete: list[Trial] = []
        probed = [model for model, profile in recipes.profiles.items() if not profile.no_probe]
        for number, model in enumerate(probed):
            self._adopt(Trial(Candidate(FROZEN, model), number), is_open=True)
        for step in methods:
            self._open_study(step)

    def best(self, step: str) -> Trial | None:
        """The best trial of a step, of those that have run on all folds."""
        complete = [trial for trial in self._complete if trial.candidate.step == step]
        first = None if step == FROZEN else min(complete, key=lambda t: t.number, default=None)
        return min(complete, key=lambda t: t.loss - (t is first) * t.doubt, default=None)

    def kept(self) -> list[Trial]:
        """The best trial of each step that beats all the steps before it. The last one wins."""
        kept: list[Trial] = []
        for trial in map(self.best, candidates.STEPS):
            if trial is not None and (not kept or trial.loss < kept[-1].loss):
                kept.append(trial)
        return kept

    def next_trial(self, has_time: Callable[[Trial], bool]) -> Trial | None:
        """Return a trial whose next fold should run now, if one can finish in time."""
        for trial in self.waiting:
            if has_time(trial):
                self.waiting.remove(trial)
                return trial
        while steps := self._open_steps():
            if len(self.all) >= MOST_TRIALS:
                break
            step = min(steps, key=self._priority)
            trial = self._ask(step)
            seen = any(trial.candidate == other.candidate for other in self.all)
            if not seen and has_time(trial):
                self._misses[step] = 0
                self._count(trial)
                return trial
            self._misses[step] += 1
            self._studies[step].tell(trial.number, state=TrialState.FAIL)
        return None

    def add_result(self, trial: Trial, result: FoldResult) -> None:
        """Store a fold's result, and decide whether the trial goes on."""
        result.save(self._path(trial, len(trial.folds) + 1))
        self._add(trial, result)
        self._advance(trial)

    def stop(self, trial: Trial, *, failed: bool) -> None:
        """End a trial that has failed, or has fallen behind."""
        if trial.candidate.step != FROZEN:
            state = TrialState.FAIL if failed else TrialState.PRUNED
            self._studies[trial.candidate.step].tell(trial.number, state=state)

    def _advance(self, trial: Trial) -> None:
        step, count = trial.candidate.step, len(trial.folds)
        best = self.best(step)
        is_behind = count and best is not None and trial.loss >= mean_loss(best.folds[:count])
        if count < self._recipes.plan.depth and (step == FROZEN or not is_behind):
            self.waiting.append(trial)
            return
        if count == self._recipes.plan.depth:
            self._complete.append(trial)
        if step != FROZEN:
            # A trial that was stopped early keeps its distance to the best, for the sampler.
            lead = best.loss - mean_loss(best.folds[:count]) if best else 0.0
            self._studies[step].tell(trial.number, trial.loss + lead)

    def _open_steps(self) -> list[str]:
        """Once unlabelled rows have won, steps without them get no further trial."""
        has_won = any(trial.candidate.step == UNLABELLED for trial in self.kept())
        steps = [step for step, misses in self._misses.items() if misses < _MOST_MISSES]
        return [step for step in steps if step == UNLABELLED or not has_won]

    def _priority(self, step: str) -> tuple[bool, float]:
        """Each step gets one trial, and after that its share of the time."""
        return self._asked_seconds[step] > 0, self._asked_seconds[step] / _TIME_SHARES[step]

    def _count(self, trial: Trial) -> None:
        self.all.append(trial)
        if trial.candidate.step != FROZEN:
            self._asked_seconds[trial.candidate.step] += self._recipes.trial_seconds(
                trial.candidate
            )

    def _add(self, trial: Trial, result: FoldResult) -> None:
        trial.folds.append(result)
        self._recipes.record(trial.candidate, result)

    def _adopt(self, trial: Trial, *, is_open: bool) -> None:
        """Take in a trial from an earlier command, with the folds that it has finished."""
        while (path := self._path(trial, len(trial.folds) + 1)).exists():
            self._add(trial, FoldResult.load(path))
        if trial.folds or is_open:
            self._count(trial)
        if is_open:
            self._advance(trial)
        elif len(trial.folds) == self._recipes.plan.depth:
            self._complete.append(trial)

    def _open_study(self, step: str) -> None:
        seed = self._recipes.request.settings().seed
        study = optuna.create_study(study_name=step, storage=self._storage, load_if_exists=True)
        self._studies[step], stored = study, study.get_trials(deepcopy=False)
        # The seed moves on with the trials, or a resumed search would propose the same ones.
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=(seed + len(stored)) % 2**32
        )
        for old in sorted(stored, key=lambda old: old.state == TrialState.RUNNING):
            if old.state == TrialState.RUNNING and old.params.keys() != self._space(step).keys():
                study.tell(old.number, state=TrialState.FAIL)  # killed while it was being asked for
            elif old.state != TrialState.WAITING and old.params:
                trial = Trial(Candidate(step, **old.params), old.number)
                self._adopt(trial, is_open=old.state == TrialState.RUNNING)
        if not any(old.state == TrialState.WAITING for old in stored):
            tried = [trial.candidate for trial in self.all]
            for guess in candidates.guesses(
                step, list(self._recipes.profiles), self._methods[step]
            ):
                guess = {name: guess[name] for name in self._space(step)}
                if Candidate(step, **guess) not in tried:
                    study.enqueue_trial(guess)
                    tried.append(Candidate(step, **guess))

    def _space(self, step: str) -> dict[str, BaseDistribution]:
        space: dict[str, BaseDistribution] = {
            "model": CategoricalDistribution(list(self._recipes.profiles)),
            "method": CategoricalDistribution(self._methods[step]),
        }
        for name in self._recipes.searched:
            if name != "strength" or step != FINE_TUNED:
                space[name] = FloatDistribution(*candidates.range_of(step, name), log=True)
        return space

    def _ask(self, step: str) -> Trial:
        asked = self._studies[step].ask(self._space(step))
        return Trial(Candidate(step, **asked.params), asked.number)

    def _path(self, trial: Trial, fold: int) -> Path:
        return self._folder / "folds" / f"{trial.candidate.step.lower()}-{trial.number}-{fold}.npz"
