"""The metrics of each task, and which of them leads."""

from __future__ import annotations

import warnings
from collections import Counter
from functools import partial
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError, suggest

LOWER_IS_BETTER = frozenset({"rmse", "mae"})
_IMBALANCE = 3
_CLASSES = ["accuracy", "f1_macro", "matthews"]
_TAGS = ["f1_macro", "f1_micro", "accuracy"]
_NUMBERS = ["pearson", "spearman", "rmse", "mae"]


def choose_metric(corpus: Corpus, wanted: str | None) -> str:
    if corpus.task == "translation":
        known, default = ["bleu", "chrf"], "bleu"
    elif corpus.task == "multilabel":
        known, default = _TAGS, "f1_macro"
    elif corpus.classes is None:
        known, default = _NUMBERS, "pearson"
    else:
        known = _CLASSES + ["f1"] * (len(corpus.classes) == 2)
        counts = Counter(corpus.splits["eval"].targets).values()
        default = "f1_macro" if max(counts) >= _IMBALANCE * min(counts) else "accuracy"
    if wanted is not None and wanted not in known:
        raise TorchdropError(
            f"--metric {wanted} does not apply to this data.{suggest(wanted, known)} "
            f"The choices are: {', '.join(known)}."
        )
    return wanted or default


def score(metric: str, predicted: Any, truth: Any) -> float | None:
    """A correlation is None where either side is constant, since it is undefined there.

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


def class_metrics(predicted: Any, truth: Any, binary: bool) -> dict[str, float | None]:
    return {name: score(name, predicted, truth) for name in _CLASSES + ["f1"] * binary}


def tag_metrics(predicted: Any, truth: Any) -> dict[str, float | None]:
    return {name: score(name, predicted, truth) for name in _TAGS}


def number_metrics(predicted: Any, truth: Any) -> dict[str, float | None]:
    return {name: score(name, predicted, truth) for name in _NUMBERS}


def class_table(predicted: Any, truth: Any, classes: list[str]) -> list[dict[str, Any]]:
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
