"""The ladder of a fit: the best recipe of each step, and whether it was kept."""

from __future__ import annotations

from typing import Any

from torchdrop.study.fitting.candidates import FINE_TUNED, FROZEN, REGULARISED, UNLABELLED
from torchdrop.study.fitting.held_out import pooled
from torchdrop.study.fitting.publishing import ladder_row
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.trials import Trials


def ladder_rows(
    search: Trials, recipes: Recipes, methods: dict[str, list[str]]
) -> list[dict[str, Any]]:
    """Return the ladder's rows before the final model. Their seconds are summed over workers."""
    rows, kept = [], search.kept()
    steps = [FROZEN, FINE_TUNED, REGULARISED]
    for step in steps + [UNLABELLED] * ("unlabelled" in recipes.request.given):
        trials = [trial for trial in search.all if trial.candidate.step == step and trial.folds]
        seconds = round(sum(fold.seconds for trial in trials for fold in trial.folds), 1)
        if (best := search.best(step)) is None:
            why = _why_left_out(step, recipes, methods)
            rows.append(ladder_row(step, recipes.metric, None, seconds=seconds, detail=why))
            continue
        detail = recipes.describe(best.candidate)
        rows.append(
            ladder_row(
                step,
                recipes.metric,
                pooled(best.folds).answers,
                seconds=seconds,
                loss=best.loss if len(best.folds[0].labels) or best.loss >= 0 else None,
                kept=best in kept,
                detail=detail + (f" (best of {len(trials)})" if len(trials) > 1 else ""),
            )
        )
    return rows


def _why_left_out(step: str, recipes: Recipes, methods: dict[str, list[str]]) -> str:
    problems = [profile.no_probe for profile in recipes.profiles.values()]
    if step == FROZEN and all(problems):
        return str(problems[0])
    if step != FROZEN and step not in methods:
        given = "method" in recipes.request.given
        return "--method was given." if given else "No such method fits this model."
    if not recipes.plan.share_of_updates:
        return "The budget has no time for trials."
    return "No trial finished within the budget."
