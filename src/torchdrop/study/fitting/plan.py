"""Decides, from a model's speed and the time that is left, how fine-tuning is scored."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from torchdrop.study.fitting.candidate import FEWEST_UPDATES, MARGIN, Candidate
from torchdrop.study.fitting.problem import FOLDS, MOST_SCORED_ROWS
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.workers import Workers

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 50, 1000
_SCORING_SHARE = 0.06
"""The share of the time in which a trial should answer its held-out rows."""
_SHORTEST_TRIAL = 0.4
"""The least share of its updates that a recipe is scored with, where it starts from a probe."""
_HELD_OUT_OF_ONE_RUN = 300


@dataclass(frozen=True)
class FitPlan:
    """How the trials are run. It is stored with the first, so that all can be compared.

    Attributes:
        start: The frozen recipe of the model that is fine-tuned.
        kind: ``trials`` cross-validates recipes, and then trains the winner on all rows. Where
            there is no time for that, ``one fold`` trains once, and keeps the model that it has
            scored; ``unscored`` trains once on all rows; and ``frozen`` does not train.
        folds: The parts that the training rows are dealt into.
        scored: How many of those are held out in turn.
        share: The share of a recipe's updates that a trial gets.
    """

    start: Recipe
    kind: Literal["trials", "one fold", "unscored", "frozen"]
    folds: int
    scored: int
    share: float = 0.0


def make_plan(candidate: Candidate, recipe: Recipe, workers: Workers) -> FitPlan:
    """Plan for the first recipe, giving up the length of trials before their rows."""
    problem, start = candidate.problem, candidate.frozen
    rows, groups = len(problem.train), len(set(problem.groups))
    frozen = FitPlan(
        start, "frozen", min(groups, max(FOLDS, len(candidate.embedded) // _MOST_HELD_OUT)), FOLDS
    )
    fewest = min(candidate.updates(recipe), FEWEST_UPDATES) if problem.fine_tune else 0
    # Where fine-tuning is hopeless, timing an update would only cost time and memory.
    is_hopeless = (
        candidate.embedded and candidate.time_left < fewest * candidate.least_update_seconds
    )
    if is_hopeless or not problem.fine_tune:
        return frozen
    updates, each = candidate.updates(recipe), MARGIN * candidate.update_seconds(recipe)
    row_seconds, left = candidate.row_seconds, candidate.time_left

    is_small = len(candidate.embedded) == rows <= MOST_SCORED_ROWS
    held_out = _SCORING_SHARE * left / max(row_seconds, 1e-9)
    held_out = rows if is_small else min(_MOST_HELD_OUT, max(_FEWEST_HELD_OUT, held_out))
    folds = min(groups, max(FOLDS, math.ceil(rows / held_out)))
    scored = min(folds, math.ceil(held_out * folds / rows))
    turns = workers.turns(scored)
    for_a_fold = (left - updates * each) / turns - rows / folds * row_seconds
    full = 1.0 if problem.settings.max_steps else (folds - 1) / folds
    share = min(full, for_a_fold / (updates * each))
    may_shorten = not (candidate.no_probe or problem.has_fixed_length)
    if share >= (_SHORTEST_TRIAL if may_shorten else full):
        return FitPlan(start, "trials", folds, scored, share)

    if not candidate.no_probe and left < fewest * each:
        return frozen
    if is_small and problem.is_like_the_benchmark:
        return FitPlan(start, "unscored", FOLDS, FOLDS)
    folds = max(folds, min(groups, math.ceil(rows / max(_HELD_OUT_OF_ONE_RUN, rows / 10))))
    return FitPlan(start, "one fold", folds, 1, 1.0)
