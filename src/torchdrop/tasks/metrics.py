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


def choose_metric(corpus: Corpus, wanted: str | None) -> str:
    if corpus.task == "translation":
        known, default = ["bleu", "chrf"], "bleu"
    elif corpus.task == "multilabel":
        known, default = ["f1_macro", "f1_micro", "accuracy"], "f1_macro"
    elif corpus.classes is None:
        known, default = ["pearson", "spearman", "rmse", "mae"], "pearson"
    else:
        known = ["accuracy", "f1_macro", "matthews"] + ["f1"] * (len(corpus.classes) == 2)
        counts = Counter(corpus.splits["eval"].targets).values()
        default = "f1_macro" if max(counts) >= _IMBALANCE * min(counts) else "accuracy"
    if wanted is not None and wanted not in known:
        raise TorchdropError(
            f"--metric {wanted} does not apply to this data.{suggest(wanted, known)} "
            f"The choices are: {', '.join(known)}."
        )
    return wanted or default


def class_metrics(predicted: Any, truth: Any, binary: bool) -> dict[str, float | None]:
    from sklearn import metrics

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about splits with one class, or very many
        scores = {
            "accuracy": metrics.accuracy_score(truth, predicted),
            "f1_macro": metrics.f1_score(truth, predicted, average="macro", zero_division=0),
            "matthews": metrics.matthews_corrcoef(truth, predicted),
        }
        if binary:
            scores["f1"] = metrics.f1_score(truth, predicted, zero_division=0)
    return {name: float(value) for name, value in scores.items()}


def tag_metrics(predicted: Any, truth: Any) -> dict[str, float | None]:
    """Accuracy is the share of rows whose classes are all right."""
    from sklearn import metrics

    # As for single labels, a class that is neither there nor predicted does not count.
    present = (predicted | truth).any(0).nonzero()[0].tolist() or None
    f1 = partial(metrics.f1_score, truth, predicted, labels=present, zero_division=0)
    return {
        "f1_macro": float(f1(average="macro")),
        "f1_micro": float(f1(average="micro")),
        "accuracy": float(metrics.accuracy_score(truth, predicted)),
    }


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


def number_metrics(predicted: Any, truth: Any) -> dict[str, float | None]:
    """A correlation is None where either side is constant, since it is undefined there."""
    from scipy import stats
    from sklearn import metrics

    varies = predicted.min() < predicted.max() and truth.min() < truth.max()
    return {
        "pearson": float(stats.pearsonr(predicted, truth).statistic) if varies else None,
        "spearman": float(stats.spearmanr(predicted, truth).statistic) if varies else None,
        "rmse": float(metrics.root_mean_squared_error(truth, predicted)),
        "mae": float(metrics.mean_absolute_error(truth, predicted)),
    }
