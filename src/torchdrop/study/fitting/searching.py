"""Keeps the workers busy with trials, until the final model needs the time that is left."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torchdrop.study.fitting.candidates import FROZEN, Candidate
from torchdrop.study.fitting.dispatch import Dispatcher
from torchdrop.study.fitting.held_out import pooled
from torchdrop.study.fitting.jobs import Data, FoldJob
from torchdrop.study.fitting.plan import MARGIN
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.trials import Trial, Trials
from torchdrop.study.runner.events import Ended, Evaluated
from torchdrop.tasks.metrics import score_answers
from torchdrop.training.reporter import Reporter

_FAR_BEHIND = 1.2
"""At its half-way point, a run with this many times the best run's loss there is stopped."""
_MOST_FAILURES = 5


class Search:
    """One command's part of the search.

    Args:
        final_seconds: Gives the time to set aside for the final model, if a candidate should win.
    """

    def __init__(
        self,
        data: Data,
        trials: Trials,
        recipes: Recipes,
        dispatcher: Dispatcher,
        reporter: Reporter,
        final_seconds: Callable[[Candidate], float],
    ) -> None:
        self._data, self._trials, self._recipes = data, trials, recipes
        self._dispatcher, self._reporter, self._final_seconds = dispatcher, reporter, final_seconds
        self._running: dict[int, Trial] = {}
        self._beaten: set[Trial] = set()
        self._failures = 0
        self._leader: Trial | None = None

    def run(self) -> None:
        dispatcher = self._dispatcher
        while True:
            while dispatcher.has_free_worker and self._failures < _MOST_FAILURES:
                if (trial := self._trials.next_trial(self._has_time)) is None:
                    break
                self._start(trial)
            if dispatcher.is_idle:
                return
            dispatcher.wait()
            if dispatcher.left < self._set_aside():
                for job_id in self._running:
                    dispatcher.runner.cancel(job_id, grace=3)

    def _set_aside(self) -> float:
        kept = self._trials.kept()
        return self._final_seconds(kept[-1].candidate) if kept else 0.0

    def _has_time(self, trial: Trial) -> bool:
        """Whether a trial's other folds, and then the final model of any winner, fit the budget."""
        folds = self._recipes.plan.depth - len(trial.folds)
        final = max(self._set_aside(), self._final_seconds(trial.candidate))
        # A trial that has begun gets the benefit of the doubt.
        margin = 1.0 if trial.folds else math.sqrt(MARGIN)
        seconds = margin * folds * self._recipes.trial_seconds(trial.candidate)
        return seconds + final < self._dispatcher.left

    def _start(self, trial: Trial) -> None:
        updates = self._recipes.updates(trial.candidate, final=False)
        settings = self._recipes.settings(trial.candidate, updates, len(trial.folds) + 1)
        if self._recipes.plan.depth == 1 and updates > 1:  # no later fold could stop it early
            settings = replace(settings, eval_every=updates // 2 + 1)
        job = FoldJob(self._data, settings, frozen=trial.candidate.step == FROZEN)
        job_id = self._dispatcher.submit(job, self._ended, partial(self._scored, trial))
        self._running[job_id] = trial

    def _scored(self, trial: Trial, event: Evaluated) -> None:
        if event.step == event.steps or (loss := event.scores.get("log_loss")) is None:
            return
        trial.halfway_loss, best = loss, self._trials.best(trial.candidate.step)
        if best is not None and best.halfway_loss and loss > _FAR_BEHIND * best.halfway_loss:
            self._beaten.add(trial)
            self._dispatcher.runner.cancel(event.job_id)

    def _ended(self, ended: Ended) -> None:
        trial = self._running.pop(ended.job_id)
        if ended.result is not None:
            self._trials.add_result(trial, ended.result)
            self._show_leader()
        elif ended.error is not None:
            self._failures += 1
            self._trials.stop(trial, failed=True)
            what = self._recipes.describe(trial.candidate)
            self._dispatcher.note(f"A trial failed, and the others go on ({what}). {ended.error}")
        elif trial in self._beaten:
            self._trials.stop(trial, failed=False)

    def _show_leader(self) -> None:
        kept = self._trials.kept()
        if not kept or kept[-1] is self._leader:
            return
        self._leader, metric = kept[-1], self._recipes.metric
        score = score_answers(metric, pooled(self._leader.folds).answers)
        shown = "undefined" if score is None else f"{score:.4g}"
        candidate = self._leader.candidate
        what = f"{candidate.step.lower()}: {self._recipes.describe(candidate)}"
        self._reporter.fact("Best", f"held-out {metric} {shown} ({what})")
