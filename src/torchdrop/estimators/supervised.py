"""``td.Classifier``, ``td.Regressor`` and ``td.load``."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from torchdrop.data.table import Column, Table
from torchdrop.errors import InputError, TorchdropError, warn
from torchdrop.estimators.base import Model
from torchdrop.estimators.kept import KeptModel
from torchdrop.estimators.labels import Labels, as_rows
from torchdrop.estimators.progress import InNotebook, reporter_for
from torchdrop.estimators.rows import (
    check_labels,
    check_lengths,
    input_table,
    labels_in,
    training_table,
)
from torchdrop.inference.model import LOADING
from torchdrop.report.fit.summary import headline
from torchdrop.study.fitting.api import PathLike, fit_and_report
from torchdrop.study.fitting.request import DEFAULT_BUDGET


class _Trainable(Model):
    def __init__(
        self,
        budget: str | float = DEFAULT_BUDGET,
        *,
        model: PathLike | Sequence[PathLike] | None = None,
        method: str | None = None,
        fine_tune: bool = True,
        metric: str | None = None,
        seed: int = 0,
        jobs: int | None = 1,
        verbose: bool | None = None,
    ) -> None:
        self.budget, self.model, self.method, self.fine_tune = budget, model, method, fine_tune
        self.metric, self.seed, self.jobs, self.verbose = metric, seed, jobs, verbose

    def _fit(
        self, table: Table, labels: Column, task: str, unlabelled: Any, stored: dict[str, Any]
    ) -> None:
        """Run ``fit`` in a folder of its own, and keep what it has made in memory."""
        names = [column.name for column in table.columns]
        flags = self.get_params() | {"text": names, "label": labels.name, "task": task}
        if unlabelled is not None:
            flags["unlabelled"] = input_table("unlabelled", unlabelled, names, table.has_header)
        labelled = replace(table, columns=[*table.columns, labels], has_header=True)
        with (
            tempfile.TemporaryDirectory(prefix="torchdrop-", ignore_cleanup_errors=True) as folder,
            reporter_for(flags.pop("verbose")) as reporter,
        ):
            try:
                fit_and_report(labelled, reporter, out=folder, as_written=True, **flags)
            except TorchdropError as error:
                raise InputError(str(error)) from None
            kept = KeptModel(Path(folder), trust=False, is_temporary=True)
        kept.result["estimator"] = stored | {"has_names": table.has_header}
        self._adopt(kept)
        if isinstance(reporter, InNotebook):
            reporter.output.show_report(headline(kept.result), self.report_.page)
        elif self.verbose:
            print(f"\n{self.report_}")


class Classifier(ClassifierMixin, _Trainable):
    """Learn to label texts or images from a few rows, as ``torchdrop fit`` does.

    >>> model = td.Classifier(budget="2m").fit(df[["subject", "body"]], df["team"])
    >>> model.predict(new), model.predict_proba(new), model.novelty(new)

    Args:
        budget: Wall time for ``fit``, as seconds or as text such as ``"2m"``.
        model: One or more Hub names or folders. By default, it chooses among a few.
        method: A regulariser's spec, such as ``"moredrop:p=0.1"``. By default, it chooses.
        fine_tune: False stops at a linear head on the best frozen encoder, within seconds.
        metric: The score that ``report_`` states, such as ``"f1_macro"``.
        seed: For the folds, the order of the rows and the noise.
        jobs: How many folds are trained at a time. None is one for each GPU.
        verbose: Whether to show progress and the report. By default only a notebook does, and
            elsewhere notes on the rows are logged as warnings.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``'s columns.
    """

    def fit(self, X: Any, y: Any, unlabelled: Any = None) -> Self:
        """Choose an encoder and fine-tune it, within the budget.

        Args:
            X: Texts, rows of several texts, images or paths to images. Every column is read.
            y: A label for each row, a list of labels for each, a matrix of 0 and 1, or the name of
                a column of ``X``.
            unlabelled: More rows like those of ``X``, to learn from as well.

        Raises:
            TorchdropError: If the rows or an argument cannot be used. It is a ``ValueError`` too.
        """
        table, y, name = training_table(X, y)
        labels = Labels.of(y)
        check_labels(table, column := labels.column(name, y), y)
        task = "classification" if labels.form == "one" else "multilabel"
        self._fit(table, column, task, unlabelled, labels.to_json())
        self.classes_ = labels.values
        if labels.form == "flags" and hasattr(y, "columns"):  # so a file of them can be scored
            self._kept.result["settings"]["label"] = labels.names
        return self

    def predict(self, X: Any) -> Any:
        """Return each row's label or labels, in the type and form that ``y`` had."""
        found = [row.prediction for row in self._answers(X)]
        return self._labels.decode(found, self._fitted.result["labels"])

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the calibrated probability of each of ``classes_``, for each row."""
        found = [row.probabilities for row in self._answers(X)]
        chances = np.array(found, float).reshape(-1, len(self.classes_))
        return chances / chances.sum(1, keepdims=True) if self._labels.form == "one" else chances

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose labels are all right.

        A label that the model never saw counts as a mistake, with a warning, as a rare class may
        in cross-validation. If it saw none of them, that is an error.
        """
        y = labels_in(X, y)
        truth = self._labels.encode(y, self._fitted.result["labels"])
        check_lengths(len(self._table(X)), len(truth))
        if unknown := [row for row, names in enumerate(truth) if None in names]:
            message = (
                f"The model never saw the label {as_rows(y)[unknown[0]]!r}. {len(unknown):,} of "
                f"the {len(truth):,} rows have such a label. Its own are in classes_."
            )
            if len(unknown) == len(truth):
                raise InputError(message)
            warn(message)
        found = (row.prediction for row in self._answers(X))
        right = [
            {*([p] if isinstance(p, str) else p)} == t for p, t in zip(found, truth, strict=True)
        ]
        return float(np.average(right, weights=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _adopt(self, kept: KeptModel) -> None:
        super()._adopt(kept)
        own = kept.result.get("estimator", {})  # a command's labels are texts
        self.classes_ = np.array(own.get("labels") or kept.result["labels"], own.get("dtype"))

    @property
    def _labels(self) -> Labels:
        result = self._fitted.result
        usual = "one" if result["task"] == "classification" else "lists"
        return Labels(self.classes_, result.get("estimator", {}).get("form", usual))


class Regressor(RegressorMixin, _Trainable):
    """Learn to estimate a number from texts or images. It takes the arguments of ``Classifier``.

    >>> model = td.Regressor(budget="2m").fit(df["review"], df["stars"])
    """

    def fit(self, X: Any, y: Any, unlabelled: Any = None) -> Self:
        """Fit as ``Classifier.fit`` does, with a number for each row."""
        table, y, name = training_table(X, y)
        rows = as_rows(y)
        try:
            numbers = np.array(rows, float)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"y should hold numbers ({error}). For classes, use td.Classifier."
            ) from None
        if numbers.ndim > 1 or not np.isfinite(numbers).all():
            raise InputError(
                "y should hold one finite number for each row. Fit one model a target."
            )
        check_labels(table, column := Column(name, list(map(repr, numbers.tolist()))), y)
        self._fit(table, column, "regression", unlabelled, {})
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's number, in the units of ``y``."""
        return np.array([row.prediction for row in self._answers(X)], float)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², as scikit-learn's regressors do."""
        truth = as_rows(labels_in(X, y))
        check_lengths(len(self._table(X)), len(truth))
        return float(RegressorMixin.score(self, X, truth, sample_weight))


def load(folder: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Model:
    """Open the model of a run folder, from ``fit``, ``train`` or an estimator's ``save``.

    >>> td.load("runs/tickets").predict(["Where is my parcel?"])

    It needs no network, and runs no code from the folder unless ``trust_remote_code`` is set.

    Returns:
        A fitted ``Classifier`` or ``Regressor``. For entities and translation, a model that has
        their methods but ``fit`` and ``predict_proba``.

    Raises:
        TorchdropError: If the folder holds no finished run.
    """
    with LOADING:
        kept = KeptModel(Path(folder), trust_remote_code)
    kinds = {"classification": Classifier, "multilabel": Classifier, "regression": Regressor}
    model, settings = Model(), kept.result["settings"]
    if kind := kinds.get(kept.result["task"]):
        model = kind(
            kept.result.get("fit", {}).get("budget", DEFAULT_BUDGET),
            fine_tune=bool(kept.result["steps"]),
            **{name: settings[name] for name in ("model", "metric", "seed")},
        )
    model._adopt(kept)
    return model
