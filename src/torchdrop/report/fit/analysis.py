"""Analyses a model's answers: how sure its score is, where it errs, and when to trust it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.report.fit.reading import Analysis, Level
from torchdrop.scoring.answers import Answers
from torchdrop.scoring.intervals import wilson
from torchdrop.tasks.outcomes import RowOutcome
from torchdrop.tasks.registry import task_of

# Fixed thresholds, because one that is chosen to reach an accuracy would overstate it.
_THRESHOLDS = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_CONFIDENT = 0.5
_MOST_CLASSES = 1000
_MOST_IN_A_MATRIX = 12
_MOST_LISTED = 20
_LONGEST_TEXT = 300


def analyse(corpus: Corpus, examples: Examples, answers: Answers) -> Analysis:
    """Return the analysis of a model's ``answers`` to ``examples``, ready for JSON.

    Its size does not grow with the number of rows.
    """
    task = task_of(corpus)
    outcomes = task.outcomes(corpus, examples, answers)
    graded = [outcome for outcome in outcomes if outcome.error]
    labelled = [outcome for outcome in outcomes if outcome.error is None]
    wrong = [outcome for outcome in labelled if outcome.truth != outcome.predicted]
    confident = [outcome for outcome in wrong if (outcome.confidence or 0) >= _CONFIDENT]
    confusions = Counter((outcome.truth, outcome.predicted) for outcome in wrong)
    analysis: Analysis = {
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
    labels = corpus.classes or []
    if corpus.task == "classification" and len(labels) <= _MOST_IN_A_MATRIX:
        pairs = Counter((outcome.truth, outcome.predicted) for outcome in labelled)
        counts = [[pairs[truth, predicted] for predicted in labels] for truth in labels]
        analysis["matrix"] = {"labels": labels, "counts": counts}
    return analysis


def _class_scores(outcomes: list[RowOutcome]) -> list[Any]:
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


def _largest(outcomes: list[RowOutcome], field: str) -> list[Any]:
    """Return the outcomes with the largest values of a field, with long texts cut short."""
    ranked = sorted(outcomes, key=lambda outcome: -getattr(outcome, field))[:_MOST_LISTED]
    return [{name: _shorten(value) for name, value in asdict(o).items()} for o in ranked]


def _shorten(value: Any) -> Any:
    too_long = isinstance(value, str) and len(value) > _LONGEST_TEXT
    return value[:_LONGEST_TEXT] + "…" if too_long else value


def _coverage(decisions: list[tuple[float, bool]]) -> list[Level]:
    """Count the answers that each threshold keeps, unless a lower threshold keeps the same."""
    levels: list[Level] = []
    for threshold in _THRESHOLDS:
        kept = [right for confidence, right in decisions if confidence >= threshold]
        if kept and (not levels or len(kept) < levels[-1]["answered"]):
            levels.append(level(threshold, kept, len(decisions)))
    return levels


def level(threshold: float, kept: Sequence[bool | None], rows: int) -> Level:
    """Describe the answers that a threshold keeps of ``rows``, given whether each is right."""
    right, is_judged = sum(map(bool, kept)), bool(kept) and None not in kept
    return {
        "threshold": threshold,
        "answered": len(kept),
        "share": len(kept) / max(1, rows),
        "accuracy": right / len(kept) if is_judged else None,
        "interval": list(wilson(right, len(kept))) if is_judged else None,
    }
