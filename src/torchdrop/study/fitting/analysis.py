"""Analyses a model's answers: how sure its score is, where it errs, and when to trust it."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.stats import binomtest

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.scoring.answers import Answers
from torchdrop.tasks.metrics import find_metric
from torchdrop.tasks.outcomes import Outcome
from torchdrop.tasks.registry import task_of

# Fixed thresholds, because one that is chosen to reach an accuracy would overstate it.
_THRESHOLDS = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_CONFIDENT = 0.5
_MOST_CLASSES = 1000
_MOST_LISTED = 20
_LONGEST_TEXT = 300
_RESAMPLES = 200


def analyse(corpus: Corpus, examples: Examples, answers: Answers) -> dict[str, Any]:
    """Return the analysis of a model's ``answers`` to ``examples``, ready for JSON.

    Its size does not grow with the number of rows. ``report.fit.reading.Analysis`` has its fields.
    """
    task = task_of(corpus)
    outcomes = task.outcomes(corpus, examples, answers)
    graded = [outcome for outcome in outcomes if outcome.error]
    labelled = [outcome for outcome in outcomes if outcome.error is None]
    wrong = [outcome for outcome in labelled if outcome.truth != outcome.predicted]
    confident = [outcome for outcome in wrong if (outcome.confidence or 0) >= _CONFIDENT]
    confusions = Counter((outcome.truth, outcome.predicted) for outcome in wrong)
    return {
        "path": str(examples.path),
        "classes": _class_scores(labelled)[:_MOST_CLASSES],
        "counted": task.counted,
        "confusions": [
            {"truth": truth, "predicted": predicted, "count": count}
            for (truth, predicted), count in confusions.most_common(_MOST_LISTED)
        ],
        "mistakes": _largest(confident, "confidence"),
        "worst": _largest(graded, "error"),
        "coverage": _coverage(task.decisions(corpus, examples, answers)),
    }


def score_interval(metric: str, answers: Answers, seed: int) -> tuple[float, float] | None:
    """Return the 95% interval of the named metric, which allows for the choice of rows.

    Accuracy gets Wilson's interval, and other metrics a bootstrap. The result is None where the
    score is undefined, or where no resample changes it.
    """
    found = find_metric(metric, answers)
    arrays = [np.asarray(answers[name]) for name in found.arrays]
    rows = len(arrays[0])
    if rows < 2 or (score := found.compute(*arrays)) is None:
        return None
    if metric == "accuracy":
        return _wilson(round(score * rows), rows)
    generator = np.random.default_rng(seed)
    samples = (generator.integers(rows, size=rows) for _ in range(_RESAMPLES))
    scores = (found.compute(*(array[sample] for array in arrays)) for sample in samples)
    defined = [value for value in scores if value is not None]
    if len(set(defined)) < 2:
        return None
    # A resample loses rare classes, which lowers macro F1. So its spread is centred on the score.
    low, high = score + np.quantile(defined, [0.025, 0.975]) - np.median(defined)
    if min(defined) >= 0:
        low = max(low, 0)
    if max(defined) <= 1 and not found.lower_is_better:
        high = min(high, 1)
    return float(low), float(high)


def _wilson(right: int, rows: int) -> tuple[float, float]:
    low, high = binomtest(right, rows).proportion_ci(method="wilson")
    return float(low), float(high)


def _class_scores(outcomes: list[Outcome]) -> list[dict[str, Any]]:
    """Score each class that is true or predicted. The lowest F1 comes first."""
    true = Counter(outcome.truth for outcome in outcomes)
    predicted = Counter(outcome.predicted for outcome in outcomes)
    right = Counter(outcome.truth for outcome in outcomes if outcome.truth == outcome.predicted)
    scores: list[dict[str, Any]] = [
        {
            "label": label,
            "precision": right[label] / predicted[label] if predicted[label] else None,
            "recall": right[label] / true[label] if true[label] else None,
            "f1": 2 * right[label] / (true[label] + predicted[label]),
            "rows": true[label],
        }
        for label in true | predicted
        if label is not None
    ]
    return sorted(scores, key=lambda row: (row["f1"], -row["rows"], row["label"]))


def _largest(outcomes: list[Outcome], field: str) -> list[dict[str, Any]]:
    """Return the outcomes with the largest values of a field, with long texts cut short."""
    ranked = sorted(outcomes, key=lambda outcome: -getattr(outcome, field))[:_MOST_LISTED]
    return [{name: _shorten(value) for name, value in asdict(o).items()} for o in ranked]


def _shorten(value: Any) -> Any:
    too_long = isinstance(value, str) and len(value) > _LONGEST_TEXT
    return value[:_LONGEST_TEXT] + "…" if too_long else value


def _coverage(decisions: list[tuple[float, bool]]) -> list[dict[str, Any]]:
    """Count the answers that each threshold keeps, unless a lower threshold keeps the same."""
    levels: list[dict[str, Any]] = []
    for threshold in _THRESHOLDS:
        kept = [right for confidence, right in decisions if confidence >= threshold]
        if kept and (not levels or len(kept) < levels[-1]["answered"]):
            levels.append(
                {
                    "threshold": threshold,
                    "answered": len(kept),
                    "share": len(kept) / len(decisions),
                    "accuracy": int(sum(kept)) / len(kept),
                    "interval": list(_wilson(int(sum(kept)), len(kept))),
                }
            )
    return levels
