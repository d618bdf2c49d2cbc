"""What a metric is, and the metrics of classes and of numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Metric:
    """A score that is computed from a model's answers, on all rows or on any subset."""

    name: str
    compute: Callable[..., float | None]
    """Takes the ``arrays``, in order. It returns None where the score is undefined."""
    arrays: tuple[str, ...] = ("predicted", "truth")
    """The names of the arrays that it reads, of those that ``TaskModel.answers`` returns."""
    lower_is_better: bool = False
    decimals: int = 4
    best: float = 1
    """The score of a perfect model, unless lower is better."""

    def score(self, answers: Mapping[str, Any]) -> float | None:
        return self.compute(*(answers[name] for name in self.arrays))


def score(metric: str, predicted: Any, truth: Any) -> float | None:
    """Compute a metric. A correlation is undefined, and None, where either side is constant.

    With several labels a row, accuracy is the share of rows whose classes are all right.
    """
    import numpy as np

    if metric in ("pearson", "spearman"):
        if predicted.min() == predicted.max() or truth.min() == truth.max():
            return None
        sides = [_ranks(side) if metric == "spearman" else side for side in (predicted, truth)]
        return float(np.corrcoef(sides)[0, 1])
    if metric in ("rmse", "mae"):
        errors = np.abs(np.subtract(predicted, truth, dtype=float))
        return float(errors.mean() if metric == "mae" else np.sqrt(np.square(errors).mean()))
    if metric == "accuracy":
        return float(np.equal(predicted, truth).reshape(len(truth), -1).all(1).mean())
    counts = class_counts(predicted, truth, 2)
    if metric == "matthews":
        return float(matthews_of(*counts))
    if metric == "f1_macro":  # a class that is neither there nor predicted does not count
        return float(f1_of(*counts).sum() / max(1, counts.any(0).sum()))
    return float(f1_of(*{"f1": counts[:, 1], "f1_micro": counts.sum(1)}[metric]))


def class_counts(predicted: Any, truth: Any, classes: int, weights: Any = None) -> Any:
    """Return how often each class is rightly predicted, predicted, and true, as three rows.

    The answers are class numbers, of ``classes`` or more, or else rows of flags for the classes.
    """
    import numpy as np

    predicted, truth = np.asarray(predicted), np.asarray(truth)
    weights = np.ones(len(truth)) if weights is None else weights
    if truth.ndim > 1:
        classes = truth.shape[1]
        sides = [flags.nonzero() for flags in (predicted & truth, predicted, truth)]
    else:
        classes, rows = max(classes, predicted.max() + 1, truth.max() + 1), np.arange(len(truth))
        right = rows[predicted == truth]
        sides = [(right, truth[right]), (rows, predicted), (rows, truth)]
    return np.array([np.bincount(labels, weights[rows], classes) for rows, labels in sides])


def f1_of(right: Any, predicted: Any, true: Any) -> Any:
    """Return F1 from counts, or from arrays of them. It is 0 where there is nothing to count."""
    return 2 * right / (predicted + true + (predicted + true == 0))


def matthews_of(right: Any, predicted: Any, true: Any) -> Any:
    """Return Matthews' correlation from counts whose last axis is the classes."""
    square = true.sum(-1) ** 2
    spread = ((square - (predicted**2).sum(-1)) * (square - (true**2).sum(-1))) ** 0.5
    return (right.sum(-1) * true.sum(-1) - (predicted * true).sum(-1)) / (spread + (spread == 0))


def _ranks(values: Any) -> Any:
    """Return each value's rank. Equal values share the mean of theirs."""
    import numpy as np

    _, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[positions]


def _metrics(*names: str, lower_is_better: bool = False) -> tuple[Metric, ...]:
    return tuple(Metric(n, partial(score, n), lower_is_better=lower_is_better) for n in names)


CLASS_METRICS = _metrics("accuracy", "f1_macro", "matthews")
BINARY_METRICS = CLASS_METRICS + _metrics("f1")
MULTILABEL_METRICS = _metrics("f1_macro", "f1_micro", "accuracy")
NUMBER_METRICS = _metrics("pearson", "spearman") + _metrics("rmse", "mae", lower_is_better=True)


def class_table(predicted: Any, truth: Any, classes: list[str]) -> list[dict[str, Any]]:
    """Return each class's precision, recall, F1 and number of rows."""
    counts = class_counts(predicted, truth, len(classes)).T.tolist()
    return [
        {
            "label": name,
            "precision": right / max(1, called),
            "recall": right / max(1, true),
            "f1": f1_of(right, called, true),
            "rows": int(true),
        }
        for name, (right, called, true) in zip(classes, counts, strict=True)
    ]
