"""Scores recipes on held-out rows, one after another, while the budget lasts."""

from __future__ import annotations

import math
from statistics import fmean

from torchdrop.errors import TorchdropError
from torchdrop.linear_probe.solver import NO_FOLD
from torchdrop.study.fitting import portfolio
from torchdrop.study.fitting.candidate import FEWEST_UPDATES, MARGIN, Candidate
from torchdrop.study.fitting.encoders import EncoderChoice
from torchdrop.study.fitting.journal import TrialJournal
from torchdrop.study.fitting.plan import make_plan
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.trials import Trial, score_trial, winner_of
from torchdrop.study.fitting.workers import Job, JobResult, Workers
from torchdrop.tasks.metrics import score_answers

MOST_TRIALS = 60
_MOST_MISSES = 5
"""The search ends once so many proposals in a row are repeats, fail, or would take too long."""
_FINAL_SHARE = 0.35
"""The most of the time that a recipe with unlabelled rows sets aside for its final model."""


class Search:
    """The steps from the chosen encoder to the winning recipe. Making one plans them.

    Attributes:
        first: The recipe that wins unless another is clearly better.
        folds: The fold of each training row, or ``NO_FOLD`` if it is never held out.
        trials: The finished trials. The frozen model's comes first, where there is one.
        fold_model: The leading recipe, with the last fold that it was trained without and the
            weights that came of that. It is kept only where there may be no other model.
    """

    def __init__(self, choice: EncoderChoice, workers: Workers, journal: TrialJournal) -> None:
        self._workers, self._journal = workers, journal
        self.best = best = choice.best
        self._problem = problem = best.problem
        self._candidates = {each.frozen: each for each in (*choice.named.values(), best)}
        self.trials: list[Trial] = []
        self.fold_model: tuple[Recipe, int, JobResult] | None = None
        self._failed: set[Recipe] = set()
        if not best.no_probe:
            best.embed_more()
        self.first = portfolio.first_recipe(best)
        self.plan = journal.plan or make_plan(best, self.first, workers)
        if self.plan.kind in ("one fold", "unscored"):
            self.first = portfolio.only_recipe(best)
        dealt = problem.folds(self.plan.folds)
        self.folds = [fold if fold < self.plan.scored else NO_FOLD for fold in dealt]
        if not best.no_probe:
            if self.plan.kind != "frozen":  # so that it is scored on the trials' rows
                best.embed([row for row, fold in enumerate(self.folds) if fold != NO_FOLD])
            self.trials.append(best.fit_probe(self.folds))
            if problem.corpus.unlabelled and (self_trained := best.self_train(self.folds)):
                self.trials.append(self_trained)

    @property
    def winner(self) -> Trial | None:
        presumes = self._problem.corpus.modality == "text"
        return winner_of(self.trials, self._problem.groups, presumes) if self.trials else None

    @property
    def unscored(self) -> Recipe | None:
        """The recipe to train on the portfolio's word, where there was no time to score it."""
        if self.first in self._failed or any(trial.recipe.method for trial in self.trials):
            return None
        is_planned = self.plan.kind in ("unscored", "trials")
        return self.first if is_planned and self._problem.is_like_the_benchmark else None

    def candidate(self, recipe: Recipe) -> Candidate:
        """Return the loaded model that a recipe trains."""
        frozen = Recipe(recipe.model, recipe.read_as)
        if frozen not in self._candidates and recipe.read_as:
            loaded = next(c for c in self._candidates.values() if c.frozen.model == recipe.model)
            self._candidates[frozen] = loaded.read_as(recipe.read_as)
        return self._candidates[frozen]

    def run(self) -> None:
        """Score the first recipe, those that were begun, the portfolio's, and then Optuna's."""
        if self.plan.kind == "one fold":
            self._cross_validate(self.first, self.best.updates(self.first))
        if self.plan.kind != "trials":
            return
        self._journal.keep_plan(self.plan)
        loaded = {recipe.model for recipe in self._candidates}
        begun = {r: updates for r, updates in self._journal.recipes().items() if r.model in loaded}
        earlier = self._journal.earlier_winners(self.best.frozen)
        listed = portfolio.further_recipes(self.best, list(self._candidates), earlier)
        tried = list(dict.fromkeys([self.first, *begun, *listed]))[:MOST_TRIALS]
        for recipe in tried:
            if not self._try(recipe, begun.get(recipe)) and self.unscored:
                return
        misses, seed = 0, self._problem.settings.seed + len(tried)
        while misses < _MOST_MISSES and len(tried) < MOST_TRIALS:
            recipe = portfolio.proposed_recipe(self.best, self.trials, seed := seed + 1)
            misses = 0 if recipe not in tried and self._try(recipe) else misses + 1
            tried.append(recipe)

    def _try(self, recipe: Recipe, updates: int | None = None) -> bool:
        """Score a recipe if there is time, and show it if it leads. Return whether it finished."""
        updates = updates or self._affordable_updates(recipe)
        if not updates:
            return False
        self._journal.start(recipe, updates)
        if (trial := self._cross_validate(recipe, updates)) is None:
            return False
        self._journal.finish(recipe, trial.loss)
        if trial is self.winner:
            metric, what = self._problem.metric, self.candidate(recipe).describe(recipe, updates)
            score = score_answers(metric, trial.answers)
            shown = "undefined" if score is None else f"{score:.4g}"
            self._problem.reporter.fact("Best", f"held-out {metric} {shown} ({what})")
        return True

    def _affordable_updates(self, recipe: Recipe) -> int | None:
        """Return the updates for each fold of a recipe, or None if there is no time for it."""
        plan, workers = self.plan, self._workers
        if recipe != self.first and self._time_for_trial(self.first) <= 0:
            return None  # before any work on another model
        candidate = self.candidate(recipe)
        wanted = max(1, round(plan.share * candidate.updates(recipe)))
        if recipe == self.first:
            return wanted
        turns = workers.turns(plan.scored)
        scoring = len(self.folds) / plan.folds * candidate.row_seconds
        training = self._time_for_trial(recipe) / turns - scoring
        possible = int(training / (MARGIN * candidate.update_seconds(recipe)))
        # Unlabelled rows make a trial slow, so the first that uses them is shortened until it fits.
        is_first = not any(t.recipe.method and t.recipe.unlabelled for t in self.trials)
        may_shorten = recipe.unlabelled and is_first and not self._problem.has_fixed_length
        fewest = min(wanted, FEWEST_UPDATES // 2) if may_shorten else wanted
        return min(wanted, possible) if possible >= fewest else None

    def _time_for_trial(self, recipe: Recipe) -> float:
        """Return the time that is left, less that of the final model, whichever recipe wins."""
        left, winner = self.best.time_left, self.winner
        if self.plan.kind == "one fold":
            return left

        def final_seconds(each: Recipe) -> float:
            candidate = self.candidate(each)
            seconds = MARGIN * candidate.updates(each) * candidate.update_seconds(each)
            if each.unlabelled:
                return min(seconds, _FINAL_SHARE * left)
            # Challengers seldom win, so they leave time for a second seed.
            return seconds * (1 if recipe == self.first or candidate.no_probe else 2)

        leading = [winner.recipe] if winner and winner.recipe.method else []
        return left - max(map(final_seconds, [recipe, *leading]))

    def _cross_validate(self, recipe: Recipe, updates: int) -> Trial | None:
        """Train on the folds that the journal lacks. Return None if that fails, or is too late."""
        candidate, workers, folds = self.candidate(recipe), self._workers, range(self.plan.scored)
        if not candidate.no_probe and candidate is not self.best:
            rows = self.best.embedded or self._problem.order
            if not candidate.embed(rows, self._time_for_trial(recipe)):
                return None
            candidate.fit_probe(self.folds)
        held_out = [[row for row, own in enumerate(self.folds) if own == fold] for fold in folds]
        results = {
            fold: found for fold in folds if (found := self._journal.load(recipe, updates, fold))
        }
        settings, probe = candidate.settings(recipe, updates), candidate.probe_for(recipe)
        scoring = MARGIN * len(held_out[0]) * candidate.row_seconds
        # With nothing to fall back on, a late trial must still be finished.
        grace = self._problem.grace if self.trials else math.inf
        keeps = self.plan.kind == "one fold" or bool(self.best.no_probe)
        jobs = [
            Job(settings, probe, fold, held_out[fold], scoring, keeps and fold == folds[-1], grace)
            for fold in folds
            if fold not in results
        ]
        try:
            for start in range(0, len(jobs), workers.count):
                turns = math.ceil((len(jobs) - start) / workers.count)
                seconds = self._time_for_trial(recipe) / turns
                fewest = min(updates, FEWEST_UPDATES) / 3
                if self.trials and seconds < scoring + fewest * candidate.update_seconds(recipe):
                    return None
                some = jobs[start : start + workers.count]
                for job, result in workers.run(candidate.bench, some, seconds):
                    candidate.record(recipe, result.update_seconds / workers.slowdown(len(some)))
                    results[job.fold] = result
                    self._journal.save(recipe, updates, job.fold, result)
        except TorchdropError as error:
            if not self.trials:
                raise
            self._failed.add(recipe)
            what = candidate.describe(recipe, updates)
            self._problem.note(f"A recipe failed, and is left out ({what}). {error}")
            return None
        parts = [(held_out[fold], own.outputs) for fold, own in results.items() if own.outputs]
        if len(parts) < len(folds):
            return None
        seconds = sum(own.seconds for own in results.values())
        done = round(fmean(own.updates for own in results.values()))
        self.trials.append(score_trial(candidate.bench, recipe, parts, seconds, done))
        if self.trials[-1] is self.winner:
            last = results[folds[-1]]
            self.fold_model = (recipe, folds[-1], last) if last.weights else None
        return self.trials[-1]
