"""What every fitted or loaded model can do, whatever its task."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr

from torchdrop.data.memory import as_cell, holding
from torchdrop.data.table import Column, Table
from torchdrop.errors import TorchdropError, warn
from torchdrop.estimators.kept import KeptModel
from torchdrop.estimators.rows import check_lengths, input_table, labels_in, model_inputs
from torchdrop.inference.model import check_novelty
from torchdrop.study.fitting.api import FitResult

if TYPE_CHECKING:
    from torchdrop.tasks.predictor import RowPrediction


class UnfittedError(TorchdropError, NotFittedError):
    """An estimator was used before ``fit``."""


class Model(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A trained model. ``td.load`` returns one for entities and for translation.

    ``X`` is a list, an array, a Series, a DataFrame or a Hugging Face Dataset. Of a table, the
    columns that the model was trained on are read. Several threads may use one model.
    """

    _kept: KeptModel

    def __sklearn_is_fitted__(self) -> bool:
        return "_kept" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.non_deterministic = True  # what fits into the budget depends on the machine
        return tags

    def predict(self, X: Any) -> Any:
        """Return each row's list of entities, or its translation."""
        answers = (row.prediction for row in self._answers(X))
        return [answer if isinstance(answer, str) else list(answer) for answer in answers]

    def score(self, X: Any, y: Any) -> float | None:
        """Return the run's metric, given each row's tags, spans or reference translation."""
        run, table = self._fitted.model.run, self._table(X)
        check_lengths(len(table), len(y := labels_in(X, y)))
        label = Column(run.result["columns"]["label"], list(map(as_cell, y)))
        with holding(Table(table.path, [*table.columns, label], table.numbers)):
            names = {"text": [table.columns[0].name], "label": label.name}
            examples = run.read_labelled(run.source(table.path, names)).splits["train"]
        found = self._fitted.model.predict(examples.inputs)
        answers = self._fitted.model.predictor.answers(found, examples.targets)
        return next(m for m in run.task.metrics if m.name == run.result["metric"]).score(answers)

    def transform(self, X: Any) -> np.ndarray:
        """Return each row's embedding: what the model's last linear layer reads."""
        found, layer = self._answers(X), self._fitted.model.predictor.last_linear
        if layer is None or any(row.vector is None for row in found):
            raise TorchdropError(
                "This model has no embedding for a row. Use a text or image model."
            )
        return np.array([row.vector for row in found], np.float32).reshape(-1, layer.in_features)

    def novelty(self, X: Any) -> np.ndarray:
        """Return how unlike the training rows each row is, from 0 to 1.

        It is the share of held-out training rows that lie nearer to the training set than this row
        does. So about 5% of usual rows are above 0.95.
        """
        if self._fitted.model.novelty_file is None:
            check_novelty(self._fitted.model.run)
        return np.array([row.novelty for row in self._answers(X, novelty=True)], float)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a run folder, which ``td.load`` and the commands read. It holds no row's text.

        Raises:
            TorchdropError: If the folder holds a run, and ``overwrite`` is not set.
        """
        self._fitted.save(Path(folder), overwrite)

    @property
    def report_(self) -> FitResult:
        """The content of ``result.json``. It prints as the report; a notebook shows its page."""
        return self._fitted.report

    def _adopt(self, kept: KeptModel) -> None:
        self._kept, names = kept, kept.result["columns"]["inputs"]
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if kept.result.get("estimator", {}).get("has_names", not names[0].isdecimal()):
            self.feature_names_in_ = np.array(names, object)

    @property
    def _n_features_out(self) -> int:
        return getattr(self._fitted.model.predictor.last_linear, "in_features", 0)

    @property
    def _fitted(self) -> KeptModel:
        if not self.__sklearn_is_fitted__():
            raise UnfittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first, or open a saved "
                "model with td.load."
            )
        return self._kept

    def _table(self, X: Any) -> Table:
        run, are_named = self._fitted.model.run, hasattr(self, "feature_names_in_")
        return input_table("X", X, run.result["columns"]["inputs"], are_named, run.task)

    def _answers(self, X: Any, novelty: bool = False) -> list[RowPrediction]:
        model = self._fitted.model
        inputs, counts = model_inputs(self._table(X), model.run.task), model.predictor.counts
        cut = counts and counts.cut
        found = model.predict(inputs, novelty=novelty)
        if counts and counts.cut and not cut:
            warn("Some texts are longer than the model reads, and their ends were cut off.")
        return found

    def _repr_html_(self) -> str:
        """A notebook shows the report, or scikit-learn's diagram until there is one."""
        is_fitted = self.__sklearn_is_fitted__()
        return self.report_._repr_html_() if is_fitted else str(estimator_html_repr(self))

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def __getstate__(self) -> dict[str, Any]:
        """A fitted model is pickled as its run folder, which every later release can open."""
        state = {name: value for name, value in vars(self).items() if name != "_kept"}
        if self.__sklearn_is_fitted__():
            with tempfile.TemporaryDirectory() as folder:
                self.save(folder)
                files = (file for file in Path(folder).rglob("*") if file.is_file())
                state["files"] = {f.relative_to(folder).as_posix(): f.read_bytes() for f in files}
            state["trust"] = self._kept.trust
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if files := state.pop("files", None):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                for name, content in files.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(content)
                self._kept = KeptModel(Path(folder), state.pop("trust"), is_temporary=True)
        self.__dict__.update(state)
