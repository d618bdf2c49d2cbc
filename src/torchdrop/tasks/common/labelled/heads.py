"""How a model's last layer represents each kind of label, in training and in prediction."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.scoring.metrics import class_table
from torchdrop.tasks.model import LossFn
from torchdrop.tasks.predictor import RowPrediction


class Head(ABC):
    """Converts labels to what the model trains on, and its logits back to labels."""

    kind: str
    """How ``td.mc_predict`` is to read the logits."""
    answer_code: str
    """The line of a model card's code that turns ``logits`` into a list of answers."""
    threshold = 0.5
    """With several labels a row, the probability above which a label is given."""

    @classmethod
    @abstractmethod
    def for_corpus(cls, corpus: Corpus) -> Head:
        """Return the head for the labels of a corpus."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Return the entries of the model's config that describe its head."""

    @abstractmethod
    def encode(self, targets: Sequence[Any]) -> list[Any]:
        """Return the model's ``labels`` for these rows."""

    @abstractmethod
    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        """Return what was predicted and what is true, as the metrics take them."""

    @classmethod
    @abstractmethod
    def for_saved(cls, config: Any) -> Head:
        """Return the head of a saved model."""

    @abstractmethod
    def predict(self, logits: Tensor) -> RowPrediction:
        """Read one row's logits."""

    @staticmethod
    def uncertainty(sampled: Any) -> Tensor:
        """Return each row's uncertainty, from the result of ``td.mc_predict``."""
        return sampled.entropy

    def scored(self, logits: Any, labels: Any) -> dict[str, Any]:
        """Return the arrays that the metrics and the report read."""
        predicted, truth = self.answers(logits, labels)
        answers = {"predicted": predicted, "truth": truth, "confidence": self.confidence(logits)}
        return {name: values for name, values in answers.items() if values is not None}

    def confidence(self, logits: Any) -> Any:
        """Return the probability of each row's answer, or None where answers have none."""
        return None

    def per_class(self, predicted: Any, truth: Any) -> list[dict[str, Any]] | None:
        """Return each class's scores, or None where there are no classes."""
        return None

    def loss_fn(self, train: Sequence[Any], balanced: bool, smoothing: float) -> LossFn | None:
        """Return the loss, or None where the model's own will do."""
        return None

    def balancing_weights(self, train: Sequence[Any]) -> Tensor | None:
        """Return how much each label counts in the balanced loss, or None without classes."""
        return None

    @staticmethod
    def probabilities(logits: Tensor) -> Tensor | None:
        """Return the probability of each class, or None where there are no classes."""
        return None

    def initialise(self, model: nn.Module) -> None:
        """Prepare the last layer of a newly loaded model for these labels."""
        return None

    def finish(self, model: nn.Module) -> None:
        """Make the trained model answer in the user's units."""
        return None


class ClassificationHead(Head):
    """One logit for each class, of which a row has exactly one."""

    kind = "classification"
    answer_code = "return [model.config.id2label[i] for i in logits.argmax(-1).tolist()]"

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.ids = list(names), {name: i for i, name in enumerate(names)}

    @classmethod
    def for_corpus(cls, corpus: Corpus) -> Head:
        return cls(corpus.classes or ())

    @classmethod
    def for_saved(cls, config: Any) -> Head:
        head = cls([name for _, name in sorted(config.id2label.items())])
        head.threshold = getattr(config, "label_threshold", head.threshold)
        return head

    def config(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.ids)),
            "label2id": dict(self.ids),
            "problem_type": "single_label_classification",
        }

    def encode(self, targets: Sequence[Any]) -> list[Any]:
        return [-100 if name is None else self.ids[name] for name in targets]

    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        return logits.argmax(-1), labels

    def confidence(self, logits: Any) -> Any:
        return torch.as_tensor(logits).float().softmax(-1).amax(-1).numpy()

    def predict(self, logits: Tensor) -> RowPrediction:
        return RowPrediction(self.names[int(logits.argmax())], float(logits.softmax(-1).max()))

    def per_class(self, predicted: Any, truth: Any) -> list[dict[str, Any]] | None:
        return class_table(predicted, truth, list(self.ids))

    def loss_fn(self, train: Sequence[Any], balanced: bool, smoothing: float) -> LossFn | None:
        """With ``balanced``, every class weighs the same over the training set."""
        if not balanced and not smoothing:
            return None
        return partial(_cross_entropy, self._class_weights(train if balanced else ()), smoothing)

    def balancing_weights(self, train: Sequence[Any]) -> Tensor | None:
        return self._class_weights(train)[self.encode(train)]

    @staticmethod
    def probabilities(logits: Tensor) -> Tensor | None:
        return logits.softmax(-1)

    def _class_weights(self, train: Sequence[Any]) -> Tensor:
        counts = Counter(train)
        weights = [len(train) / len(counts) / counts[c] if c in counts else 1.0 for c in self.ids]
        return torch.tensor(weights)


class MultilabelHead(ClassificationHead):
    """One logit for each class, of which a row has any number."""

    kind = "multilabel"
    answer_code = (
        "given = logits.sigmoid() > model.config.label_threshold\n    "
        "return [[model.config.id2label[i] for i, x in enumerate(row) if x] for row in given]"
    )

    def config(self) -> dict[str, Any]:
        own = {"problem_type": "multi_label_classification", "label_threshold": self.threshold}
        return super().config() | own

    def finish(self, model: nn.Module) -> None:
        model.config.label_threshold = self.threshold  # type: ignore[union-attr]

    def encode(self, targets: Sequence[Any]) -> list[Any]:
        return [[float(name in tags) for name in self.ids] for tags in targets]

    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        return self.confidence(logits) > self.threshold, labels > 0.5

    def confidence(self, logits: Any) -> Any:
        """Return the probability of each class in each row."""
        return torch.as_tensor(logits).float().sigmoid().numpy()

    def predict(self, logits: Tensor) -> RowPrediction:
        given = logits.sigmoid() > self.threshold
        chosen = list(compress(self.names, given.tolist()))
        return RowPrediction(chosen, float(logits.where(given, -logits).sigmoid().prod()))

    def loss_fn(self, train: Sequence[Any], balanced: bool, smoothing: float) -> LossFn | None:
        """With ``balanced``, the rows that have a class weigh as much as those that lack it."""
        return partial(_binary_cross_entropy, self._class_weights(train)) if balanced else None

    def balancing_weights(self, train: Sequence[Any]) -> Tensor | None:
        return self._class_weights(train).where(torch.tensor(self.encode(train)) > 0, 1.0)

    @staticmethod
    def probabilities(logits: Tensor) -> Tensor | None:
        return logits.sigmoid()

    def _class_weights(self, train: Sequence[Any]) -> Tensor:
        counts = Counter(name for tags in train for name in tags)
        weights = [
            max(1, len(train) - counts[c]) / counts[c] if counts[c] else 1.0 for c in self.ids
        ]
        return torch.tensor(weights)


class RegressionHead(Head):
    """One output, trained on standardised labels so that one learning rate suits any scale."""

    kind = "regression"
    answer_code = "return logits[:, 0].tolist()"

    def __init__(self, train: Sequence[float]) -> None:
        self.mean, self.scale = float(np.mean(train)), float(np.std(train)) or 1.0

    @classmethod
    def for_corpus(cls, corpus: Corpus) -> Head:
        return cls(corpus.splits["train"].targets)

    @classmethod
    def for_saved(cls, config: Any) -> Head:
        return cls([-1, 1])  # it answers in the user's units

    def config(self) -> dict[str, Any]:
        return {"id2label": {0: "value"}, "label2id": {"value": 0}, "problem_type": "regression"}

    def initialise(self, model: nn.Module) -> None:
        head = _output_layer(model)
        # A head that was trained before answers in other units.
        nn.init.normal_(head.weight, std=0.02)
        if head.bias is None:  # nowhere to put the mean back
            self.mean, self.scale = 0.0, float(np.hypot(self.mean, self.scale))
        else:
            nn.init.zeros_(head.bias)

    def encode(self, targets: Sequence[Any]) -> list[Any]:
        return [(value - self.mean) / self.scale for value in targets]

    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        predicted, truth = (x.astype(float).ravel() * self.scale for x in (logits, labels))
        return predicted + self.mean, truth + self.mean

    def predict(self, logits: Tensor) -> RowPrediction:
        return RowPrediction(float(logits))

    @staticmethod
    def uncertainty(sampled: Any) -> Tensor:
        return sampled.std.flatten()

    @torch.no_grad()
    def finish(self, model: nn.Module) -> None:
        head = _output_layer(model)
        head.weight.mul_(self.scale)
        if head.bias is not None:
            head.bias.mul_(self.scale).add_(self.mean)


TWO_CLASSES = ClassificationHead(["0", "1"])
"""The head of a model that is loaded without data."""


def _cross_entropy(weights: Tensor, smoothing: float, logits: Tensor, labels: Tensor) -> Tensor:
    # torch's own mean divides by the batch's weights, which undoes them in a small batch.
    each = nn.functional.cross_entropy(
        logits.float(), labels, reduction="none", label_smoothing=smoothing
    )
    weighted = each * weights.to(labels.device)[labels.clamp(min=0)]
    return weighted.sum() / (labels != -100).sum().clamp(min=1)


def _binary_cross_entropy(weights: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(
        logits.float(), labels, pos_weight=weights.to(labels.device)
    )


def _output_layer(model: nn.Module) -> nn.Linear:
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == 1]
    if len(heads) != 1:
        raise TorchdropError(
            f"Regression needs one linear output layer, and {type(model).__name__} has "
            f"{len(heads)}. Choose another --model."
        )
    return heads[0]
