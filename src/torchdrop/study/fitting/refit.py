"""Makes the model that is kept: the winning recipe, trained on all rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch import Tensor

from torchdrop.errors import TorchdropError
from torchdrop.study.fitting.candidate import FEWEST_UPDATES, MARGIN, Candidate
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.search import Search
from torchdrop.study.fitting.trials import Trial
from torchdrop.study.fitting.workers import Job, JobResult, Workers
from torchdrop.training.setup import Setup

MOST_SEEDS = 4
_CLASSES_AT_TEMPERATURE_1, _TEMPERATURE_EXPONENT = 5.5, 0.38


@dataclass(frozen=True)
class FinalModel:
    """A trained and calibrated model, which ``setup`` holds.

    Attributes:
        trial: The held-out answers that its score is stated from. They are its own recipe's, unless
            there was no time to score that.
        is_fallback: Whether it stands in for a model that there was no time to train.
    """

    setup: Setup
    recipe: Recipe
    trial: Trial
    detail: str
    updates: int = 0
    seconds: float = 0.0
    temperature: float | None = None
    is_fallback: bool = False


def frozen_model(candidate: Candidate, trial: Trial) -> FinalModel:
    """Return a candidate under its probe's head."""
    setup, rows = candidate.set_up(trial.recipe), candidate.embedded
    is_whole = len(rows) == len(candidate.problem.train)
    detail = candidate.describe(trial.recipe) + ("" if is_whole else f", of {len(rows):,} rows")
    final = FinalModel(_trained_on(setup, rows), trial.recipe, trial, detail)
    return _calibrated(final, trial.temperature)


def refit(search: Search, workers: Workers) -> FinalModel:
    """Train the winner on all rows. If that fails, or time runs out, keep an earlier model.

    Raises:
        TorchdropError: If there is no earlier model.
    """
    winner, kind, problem = search.winner, search.plan.kind, search.best.problem
    if winner is None:
        raise TorchdropError("No model was finished within the budget. Pass a larger --budget.")
    frozen = [trial for trial in search.trials if trial.recipe.method is None]
    recipe, is_fallback = search.unscored or winner.recipe, problem.fine_tune and kind == "frozen"
    if search.unscored and not recipe.unlabelled:
        winner = frozen[0]  # the score that is stated is that of the head which it starts from
    if recipe.method and kind != "one fold":
        try:
            has_fallback = bool(frozen or search.fold_model)
            return _train_on_all_rows(
                search.candidate(recipe), recipe, winner, workers, has_fallback
            )
        except TorchdropError as error:
            if not has_fallback:
                raise
            problem.note(f"The final training failed, so an earlier model is kept. {error}")
            is_fallback = True
    if search.fold_model and search.fold_model[0] == recipe:
        final = _fold_model(search, winner, *search.fold_model[1:])
    else:
        final = frozen_model(search.best, min(frozen, key=lambda trial: trial.loss))
    return replace(final, is_fallback=is_fallback)


def _fold_model(search: Search, trial: Trial, fold: int, result: JobResult) -> FinalModel:
    """Return the model that a trial has trained without one fold."""
    candidate, recipe, updates = search.candidate(trial.recipe), trial.recipe, result.updates
    setup = candidate.set_up(recipe, updates)
    setup.task_model.model.load_state_dict(result.weights, strict=False)
    rows = [row for row, own in enumerate(search.folds) if own != fold]
    detail = f"{candidate.describe(recipe, updates)}, less the held-out rows"
    final = FinalModel(_trained_on(setup, rows), recipe, trial, detail, updates)
    return _calibrated(final, trial.temperature)


def _train_on_all_rows(
    candidate: Candidate, recipe: Recipe, trial: Trial, workers: Workers, has_fallback: bool
) -> FinalModel:
    """Train as many seeds as time allows, and average their weights.

    Weights can be averaged only where all runs start from one fitted head.
    """
    problem, most = candidate.problem, 1 if candidate.no_probe else MOST_SEEDS
    wanted, started = candidate.updates(recipe), problem.clock.spent
    total: dict[str, Tensor] = {}
    done: list[int] = []

    def fits(jobs: int) -> bool:
        seconds = wanted * candidate.update_seconds(recipe) * workers.slowdown(jobs)
        return MARGIN * seconds < candidate.time_left

    settings, probe, seeds = candidate.settings(recipe, wanted), candidate.probe_for(recipe), 0
    while seeds < most and (not seeds or fits(1)):
        count = min(workers.count, most - seeds)
        count = count if fits(count) else 1
        grace = problem.grace if has_fallback or done else math.inf
        jobs = [
            Job(replace(settings, seed=seed % 2**32), probe, keeps_weights=True, grace=grace)
            for seed in range(settings.seed + seeds, settings.seed + seeds + count)
        ]
        try:
            for _, result in workers.run(candidate.bench, jobs, candidate.time_left):
                candidate.record(recipe, result.update_seconds / workers.slowdown(count))
                if not done or MARGIN * result.updates >= done[0]:
                    done.append(result.updates)
                    total = {name: total.get(name, 0) + own for name, own in result.weights.items()}
        except TorchdropError as error:
            if not done:
                raise
            problem.note(f"A further seed of the final model failed, and is left out. {error}")
            break
        seeds += count
    # Far fewer updates than a trial had would make a model that its score says nothing about.
    if not done or done[0] < max(trial.updates, min(wanted, FEWEST_UPDATES)) / 2:
        raise TorchdropError("Time ran out. Repeat the command with a larger --budget.")

    setup, detail = candidate.set_up(recipe, done[0]), candidate.describe(recipe, done[0])
    setup.task_model.model.load_state_dict(
        {k: v / len(done) for k, v in total.items()}, strict=False
    )
    detail += ", on all rows" + (f"; the mean weights of {len(done)} seeds" if done[1:] else "")
    final = FinalModel(setup, recipe, trial, detail, done[0], problem.clock.spent - started)
    return _calibrated(
        final, trial.temperature if trial.recipe == recipe else _usual_temperature(setup)
    )


def _usual_temperature(setup: Setup) -> float:
    """Return the temperature of a model that has no held-out answers, from the portfolio's study.

    With many classes, training undoes less of the probe's softening.
    """
    classes = max(2, len(setup.corpus.classes or ()))
    by_classes = (_CLASSES_AT_TEMPERATURE_1 / classes) ** _TEMPERATURE_EXPONENT
    return max(by_classes, 1 / (setup.settings.probe_temperature or 1))


def _calibrated(final: FinalModel, temperature: float | None) -> FinalModel:
    if temperature is not None:
        final.setup.task_model.apply_temperature(temperature)
    if final.trial.threshold is not None:
        final.setup.task_model.set_threshold(final.trial.threshold)
    return replace(final, temperature=temperature)


def _trained_on(setup: Setup, rows: list[int]) -> Setup:
    splits = setup.corpus.splits | {"train": setup.corpus.splits["train"].select(rows)}
    return replace(setup, corpus=replace(setup.corpus, splits=splits))
