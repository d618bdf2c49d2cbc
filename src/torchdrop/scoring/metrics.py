"""What a metric is, and the metrics of classes and of numbers, by scikit-learn and SciPy."""

from __future__ import annotations

import warnings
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

    def score(self, answers: Mapping[str, Any]) -> float | None:
        return self.compute(*(answers[name] for name in self.arrays))


def score(metric: str, predicted: Any, truth: Any) -> float | None:
    """Compute a metric. A correlation is undefined, and None, where either side is constant.

    With several labels a row, accuracy is the share of rows whose classes are all right.
    """
    import numpy as np
    from scipy import stats
    from sklearn import metrics

    if metric in ("pearson", "spearman"):
        correlation = stats.pearsonr if metric == "pearson" else stats.spearmanr
        varies = predicted.min() < predicted.max() and truth.min() < truth.max()
        return float(correlation(predicted, truth).statistic) if varies else None
    # As for single labels, a class that is neither there nor predicted does not count.
    present = (predicted | truth).any(0).nonzero()[0].tolist() if np.ndim(truth) > 1 else None
    f1 = partial(metrics.f1_score, labels=present or None, zero_division=0)
    function = {
        "accuracy": metrics.accuracy_score,
        "f1": f1,
        "f1_macro": partial(f1, average="macro"),
        "f1_micro": partial(f1, average="micro"),
        "matthews": metrics.matthews_corrcoef,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }[metric]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about splits with one class, or very many
        return float(function(truth, predicted))


def _metrics(*names: str, lower_is_better: bool = False) -> tuple[Metric, ...]:
    return tuple(Metric(n, partial(score, n), lower_is_better=lower_is_better) for n in names)


CLASS_METRICS = _metrics("accuracy", "f1_macro", "matthews")
BINARY_METRICS = CLASS_METRICS + _metrics("f1")
MULTILABEL_METRICS = _metrics("f1_macro", "f1_micro", "accuracy")
NUMBER_METRICS = _metrics("pearson", "spearman") + _metrics("rmse", "mae", lower_is_better=True)


def class_table(predicted: Any, truth: Any, classes: list[str]) -> list[dict[str, Any]]:
    """Return each class's precision, recall, F1 and number of rows."""
    from sklearn.metrics import precision_recall_fscore_support

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        columns = precision_recall_fscore_support(
            truth, predicted, labels=range(len(classes)), zero_division=0
        )
    return [
        {"label": name, "precision": float(p), "recall": float(r), "f1": float(f), "rows": int(n)}
        for name, p, r, f, n in zip(classes, *columns, strict=True)
    ]
