"""A trial is a recipe with its answers to held-out rows. This scores trials, and picks one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from torchdrop.scoring.answers import Answers
from torchdrop.scoring.calibration import fit_temperature, per_row_loss
from torchdrop.scoring.threshold import choose_threshold
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.tasks import registry
from torchdrop.tasks.metrics import find_metric
from torchdrop.tasks.model import Outputs
from torchdrop.training.evaluation import joined
from torchdrop.training.workbench import Workbench

_FALSE_WINS = 0.05
"""How often any of the challengers may win by luck."""
_ROUNDING = 1e-3
"""The share by which equal models' losses may differ, steadily enough to pass a t-test."""


@dataclass(frozen=True, eq=False)
class Trial:
    """A recipe, and how it did on rows that it was not trained on.

    Attributes:
        rows: The positions of those rows, in order.
        outputs: The model's outputs for them, divided by ``temperature`` where there are classes.
        losses: Each row's log loss or squared error, or what its translation's chrF lacks of 100.
        updates: How many a fold was trained for.
        threshold: With several labels a row, the probability above which one is best given.
    """

    recipe: Recipe
    rows: list[int]
    outputs: Outputs
    answers: Answers
    losses: Any
    temperature: float | None
    seconds: float
    updates: int
    threshold: float | None = None

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


def score_trial(
    bench: Workbench,
    recipe: Recipe,
    parts: Sequence[tuple[Sequence[int], Outputs]],
    seconds: float,
    updates: int = 0,
) -> Trial:
    """Score a recipe, given the rows of each fold and the outputs for them."""
    held_out, corpus, temperature = sorted(r for rows, _ in parts for r in rows), bench.corpus, None
    places = [np.searchsorted(held_out, rows).tolist() for rows, _ in parts]
    predictions, labels = (joined(places, [part[i] for _, part in parts]) for i in range(2))
    if corpus.classes is not None:
        temperature = fit_temperature(predictions, labels)
        predictions = predictions / temperature
    outputs, threshold = Outputs(predictions, labels), None
    answers = bench.task_model.answers(outputs, bench.splits["train"].select(held_out))
    if corpus.task == "multilabel":
        metric, groups = find_metric(str(bench.settings.metric), answers), corpus.train_groups
        threshold, answers["predicted"] = choose_threshold(
            metric, answers["confidence"], answers["truth"], [groups[row] for row in held_out]
        )
    if corpus.classes is not None:
        losses = per_row_loss(*outputs)
    else:
        examples = corpus.splits["train"].select(held_out)
        outcomes = registry.task_of(corpus).outcomes(corpus, examples, answers)
        losses = np.array([o.error for o in outcomes]) ** (1 if bench.task_model.generates else 2)
    return Trial(
        recipe, held_out, outputs, answers, losses, temperature, seconds, updates, threshold
    )


def is_clearly_better(one: Trial, other: Trial, groups: Sequence[int], tests: int = 1) -> bool:
    """Whether a one-sided paired t-test on the rows' losses favours ``one``.

    Args:
        groups: A number for each training row. Rows that share one count as one observation.
        tests: How many trials are tested against ``other``. They share the risk of a false win.
    """
    rows, ours, theirs = np.intersect1d(one.rows, other.rows, return_indices=True)
    _, group = np.unique(np.asarray(groups)[rows], return_inverse=True)
    gains = np.bincount(group, other.losses[theirs] - one.losses[ours])
    if len(gains) < 2:
        return False
    standard_error = gains.std(ddof=1) / math.sqrt(len(gains))
    luck = stdtrit(len(gains) - 1, 1 - _FALSE_WINS / tests) * standard_error
    return bool(gains.mean() > max(luck, _ROUNDING * other.loss))


def winner_of(trials: Sequence[Trial], groups: Sequence[int], presumes_fine_tuning: bool) -> Trial:
    """Return the first trial, or the first fine-tuned one, unless another is clearly better.

    On few rows, one of many recipes leads by chance, and the portfolio's order is better evidence.
    Unlabelled rows add information, so a trial that uses them only needs a lower loss.
    """
    first = next((t for t in trials if t.recipe.method and presumes_fine_tuning), trials[0])
    others = [trial for trial in trials if trial is not first]
    better = [
        trial
        for trial in others
        if (trial.recipe.unlabelled and not first.recipe.unlabelled)
        or is_clearly_better(trial, first, groups, len(others))
    ]
    return min([first, *better], key=lambda trial: trial.loss)
