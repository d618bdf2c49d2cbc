"""The three kinds of label that a row can have: one class, any number of classes, or a number."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torchdrop.data import targets
from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.scoring.metrics import (
    BINARY_METRICS,
    CLASS_METRICS,
    MULTILABEL_METRICS,
    NUMBER_METRICS,
    Metric,
)
from torchdrop.tasks.base import DataSource
from torchdrop.tasks.outcomes import RowOutcome, input_text

if TYPE_CHECKING:
    from torchdrop.tasks.common.labelled.heads import Head

Splits = dict[str, Examples]
_IMBALANCE = 3


class LabelKind(ABC):
    """The part of a task that depends on its labels, and not on whether it reads text or images.

    The members that ``Task`` has too mean what they mean there.
    """

    name: str
    metrics: tuple[Metric, ...]
    flags: tuple[str, ...] = ()

    @abstractmethod
    def parse(
        self, splits: Splits, declared: Sequence[str] | None, source: DataSource, notes: list[str]
    ) -> tuple[Splits, list[str] | None]:
        """Return the splits with their labels parsed, and the classes if there are any.

        ``declared`` lists the classes where the file does so itself.
        """

    def strata(self, split: Examples) -> Sequence[Any]:
        """Return the value of each row that a held-out part should be stratified by."""
        return split.targets

    def metrics_for(self, corpus: Corpus) -> tuple[Metric, ...]:
        return self.metrics

    def default_metric(self, corpus: Corpus) -> str:
        return self.metrics[0].name

    @abstractmethod
    def outcomes(
        self, classes: list[str], examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        """Return the model's answers beside the true ones, with classes by name."""

    def decisions(self, answers: Mapping[str, Any]) -> list[tuple[float, bool]]:
        return []

    @abstractmethod
    def head_class(self) -> type[Head]:
        """Return the class that encodes these labels for a model. This imports torch."""


class Classification(LabelKind):
    name = "classification"
    metrics = BINARY_METRICS
    flags = ("class_weight", "label_smoothing")

    def parse(
        self, splits: Splits, declared: Sequence[str] | None, source: DataSource, notes: list[str]
    ) -> tuple[Splits, list[str] | None]:
        return targets.read_classes(splits, declared, notes)

    def metrics_for(self, corpus: Corpus) -> tuple[Metric, ...]:
        return self.metrics if len(corpus.classes or ()) == 2 else CLASS_METRICS

    def default_metric(self, corpus: Corpus) -> str:
        counts = Counter(corpus.splits["eval"].targets).values()
        return "f1_macro" if max(counts) >= _IMBALANCE * min(counts) else "accuracy"

    def outcomes(
        self, classes: list[str], examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        confidences = answers["confidence"].tolist() if "confidence" in answers else None
        return [
            RowOutcome(
                examples.numbers[i],
                input_text(examples, i),
                examples.targets[i],
                classes[predicted],
                confidences[i] if confidences else None,
            )
            for i, predicted in enumerate(answers["predicted"])
        ]

    def decisions(self, answers: Mapping[str, Any]) -> list[tuple[float, bool]]:
        right = answers["predicted"] == answers["truth"]
        return list(zip(answers["confidence"].tolist(), right.tolist(), strict=True))

    def head_class(self) -> type[Head]:
        from torchdrop.tasks.common.labelled.heads import ClassificationHead

        return ClassificationHead


class Multilabel(LabelKind):
    name = "multilabel"
    metrics = MULTILABEL_METRICS
    flags = ("class_weight", "label_separator")

    def parse(
        self, splits: Splits, declared: Sequence[str] | None, source: DataSource, notes: list[str]
    ) -> tuple[Splits, list[str] | None]:
        return splits, targets.list_tags(splits, declared, notes)

    def strata(self, split: Examples) -> Sequence[Any]:
        """Return each row's rarest class, which a random split would most easily lose."""
        counts = Counter(name for names in split.targets for name in names)
        return [min(names, key=counts.__getitem__, default="") for names in split.targets]

    def outcomes(
        self, classes: list[str], examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        predicted, truth = answers["predicted"], answers["truth"]
        confidences = self._confidences(answers) if "confidence" in answers else None
        return [
            RowOutcome(
                examples.numbers[i],
                input_text(examples, i),
                classes[label] if truth[i, label] else None,
                classes[label] if predicted[i, label] else None,
                None if confidences is None else float(confidences[i, label]),
            )
            for i, label in zip(*(predicted | truth).nonzero(), strict=True)
        ]

    def decisions(self, answers: Mapping[str, Any]) -> list[tuple[float, bool]]:
        """As in ``predict``, a row's confidence is the chance that all its labels are right."""
        right = (answers["predicted"] == answers["truth"]).all(1)
        return list(zip(self._confidences(answers).prod(1).tolist(), right.tolist(), strict=True))

    @staticmethod
    def _confidences(answers: Mapping[str, Any]) -> Any:
        """Return the probability of the model's own yes or no, for each row and label."""
        return abs(~answers["predicted"] - answers["confidence"])

    def head_class(self) -> type[Head]:
        from torchdrop.tasks.common.labelled.heads import MultilabelHead

        return MultilabelHead


class Regression(LabelKind):
    name = "regression"
    metrics = NUMBER_METRICS
    flags = ("decimal_mark",)

    def parse(
        self, splits: Splits, declared: Sequence[str] | None, source: DataSource, notes: list[str]
    ) -> tuple[Splits, list[str] | None]:
        return targets.read_numbers(splits, source.decimal_mark), None

    def outcomes(
        self, classes: list[str], examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        pairs = zip(examples.targets, answers["predicted"].tolist(), strict=True)
        return [
            RowOutcome(
                examples.numbers[i],
                input_text(examples, i),
                truth,
                predicted,
                error=abs(predicted - truth),
            )
            for i, (truth, predicted) in enumerate(pairs)
        ]

    def head_class(self) -> type[Head]:
        from torchdrop.tasks.common.labelled.heads import RegressionHead

        return RegressionHead


KINDS = CLASSIFICATION, MULTILABEL, REGRESSION = Classification(), Multilabel(), Regression()
