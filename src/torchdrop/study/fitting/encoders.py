"""Chooses the encoder, and how the columns are read, by cross-validation on frozen features."""

from __future__ import annotations

import math
from collections.abc import Callable

import torchdrop as td
from torchdrop.errors import TorchdropError
from torchdrop.settings import ReadAs
from torchdrop.study.fitting.candidate import Candidate, download
from torchdrop.study.fitting.problem import MOST_SCORED_ROWS, Problem
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.trials import Trial, is_clearly_better
from torchdrop.tasks.common.encoders import Encoder
from torchdrop.tasks.common.hub import is_downloaded

_FIRST_ROWS, _FIRST_SECONDS = 16, 2.0
_SMALLEST_SAMPLE, _ROWS_A_CLASS = 200, 5
_PLANNED_SHARE = 0.3
"""The share of the time that the comparison is planned to take."""
_RUNS_OF_A_LARGE_ENCODER = 8
"""A large encoder is tried only if there is time to fine-tune it so many times."""


class EncoderChoice:
    """The frozen step. Making one loads the first model, and ``compare`` scores the others.

    Args:
        stored: The choice that an earlier command has made, and has trained on. It stands.

    Attributes:
        best: The leading candidate, or the first if none has a probe.
        trials: Each candidate's cross-validation. All are on the same rows.
        named: The models that the user named, each with its best way to read the columns.

    Raises:
        TorchdropError: If a model that the user named cannot be used, or no other can be loaded.
    """

    def __init__(self, problem: Problem, stored: Recipe | None = None) -> None:
        self._problem, self._stored, self._is_online = problem, stored, True
        self._folds, self.trials = problem.folds(), list[Trial]()
        self._waiting = sorted(problem.encoders, key=lambda e: not stored or e.name != stored.model)
        if stored and not problem.models:  # even if it is no longer among the suggested ones
            known = {encoder.name: encoder for encoder in problem.encoders}
            self._waiting = [known.get(stored.model, Encoder(stored.model))]
        for name in problem.models:  # a mistake in the last name should not wait for a first model
            download(problem, name)
        self.named: dict[str, Candidate] = {}
        first = None
        while first is None:
            encoder = self._waiting.pop(0)
            first = self._load(
                encoder, is_needed=not any(is_downloaded(e.name) for e in self._waiting)
            )
        self.best, self._first_cost = first, encoder.cost
        if first.no_probe and not problem.fine_tune:
            raise TorchdropError(f"--no-fine-tune cannot be used. {first.no_probe} Leave it out.")

    @property
    def trial(self) -> Trial | None:
        """The cross-validation of ``best``."""
        return next((trial for trial in self.trials if trial.recipe == self.best.frozen), None)

    def compare(self, save: Callable[[Candidate, Trial], None]) -> None:
        """Score each encoder that the budget allows, cheapest first.

        Args:
            save: Is given a first model as soon as there is one, and then the best.
        """
        problem, first = self._problem, self.best
        if not first.no_probe:
            first.embed(problem.order[:_FIRST_ROWS], math.inf)
            first.embed(problem.order[:MOST_SCORED_ROWS], _FIRST_SECONDS)
            save(first, first.fit_probe(self._folds, _FIRST_SECONDS))
            saved_rows = len(first.embedded)
            first.embed(problem.order[: self._rows_to_compare()])
            self._enter(first, first.embedded)
        rows, seconds = first.embedded, first.seconds
        for encoder in self._waiting:
            if not (problem.models or self._is_affordable(encoder, first, seconds)):
                if not encoder.is_large:
                    problem.note(f"There was no time to try {encoder.name}.")
            elif self.best.time_left <= 0:
                continue  # the result has a note for each named model that was not tried
            elif (candidate := self._load(encoder)) and rows and not candidate.no_probe:
                self._enter(candidate, rows)
        is_new = rows and (self.best is not first or len(rows) > saved_rows)
        if is_new and self.trial and problem.fine_tune:
            save(self.best, self.trial)

    def _enter(self, loaded: Candidate, rows: list[int]) -> None:
        """Score a model under each way to read the columns, unless time runs out."""
        readings = [r for r in loaded.bench.task_model.readings if not self._has_lost(r)]
        each = (loaded if r == loaded.frozen.read_as else loaded.read_as(r) for r in readings)
        for candidate in each if readings else [loaded]:
            if not candidate.embed(rows):
                self._problem.note(f"There was no time to try {candidate.frozen.name}.")
                return
            self.trials.append(own := candidate.fit_probe(self._folds))
            if own.recipe == (self._stored or self._leader().recipe):
                self.best = candidate
            name = own.recipe.model
            if name in self.named and own.loss <= min(
                t.loss for t in self.trials if t.recipe.model == name
            ):
                self.named[name] = candidate

    def _leader(self) -> Trial:
        """Return the favoured encoder's best trial, unless another is clearly better."""
        names = [encoder.name for encoder in self._problem.encoders if encoder.is_favoured]
        favoured = [trial for trial in self.trials if trial.recipe.model in names]
        first = min(favoured or self.trials, key=lambda trial: trial.loss)
        better = [t for t in self.trials if is_clearly_better(t, first, self._problem.groups)]
        return min([first, *better], key=lambda trial: trial.loss)

    def _has_lost(self, reading: ReadAs) -> bool:
        """Whether a way to read the columns was clearly worse than another, under some encoder."""
        return any(
            is_clearly_better(other, trial, self._problem.groups)
            for trial in self.trials
            for other in self.trials
            if (trial.recipe.read_as, trial.recipe.model) == (reading, other.recipe.model)
        )

    def _load(self, encoder: Encoder, is_needed: bool = False) -> Candidate | None:
        """Load an encoder. One that we suggested may be left out, as when the Hub is down."""
        problem = self._problem
        if not (self._is_online or is_downloaded(encoder.name)):
            return None
        try:
            candidate = Candidate.load(problem, encoder)
        except TorchdropError as error:
            if problem.models or is_needed:
                raise
            self._is_online = False
            problem.note(f"{encoder.name} is left out. {error}")
            return None
        if problem.method:  # to refuse it before any work
            td.apply(candidate.bench.task_model.model, problem.method).remove()
        if problem.models:
            self.named[encoder.name] = candidate
        return candidate

    def _rows_to_compare(self) -> int:
        """Return on how many rows the encoders are compared: all, unless that takes too long."""
        problem, first = self._problem, self.best
        cost = 1 + sum(e.cost for e in self._waiting if not e.is_large) / self._first_cost
        row_seconds = cost * max(1, len(first.bench.task_model.readings)) * first.row_seconds
        affordable = int(_PLANNED_SHARE * problem.clock.left / max(row_seconds, 1e-9))
        fewest = max(_SMALLEST_SAMPLE, _ROWS_A_CLASS * len(problem.corpus.classes or ()))
        return max(fewest, min(affordable, MOST_SCORED_ROWS))

    def _is_affordable(self, encoder: Encoder, first: Candidate, seconds: float) -> bool:
        """Whether there is time to score an encoder as ``first`` was in ``seconds``, and use it."""
        problem = self._problem
        cost, tested = encoder.cost / self._first_cost, first.test_seconds
        if encoder.is_large:
            seconds += (len(problem.train) - len(first.embedded)) * first.row_seconds
        if encoder.is_large and problem.fine_tune:
            recipe = first.frozen.under("default")
            run = first.updates(recipe) * first.update_seconds(recipe)
            seconds += _RUNS_OF_A_LARGE_ENCODER * run
        more_testing = min(cost * tested, problem.most_test_seconds) - tested
        return cost * seconds + more_testing < first.longest_step
