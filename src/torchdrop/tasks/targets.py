"""What the model's head predicts: one of some classes, any of them, or a number."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchdrop.errors import TorchdropError
from torchdrop.tasks.metrics import class_metrics, class_table, number_metrics, tag_metrics


class Targets(ABC):
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The entries of the model's config that describe its head."""

    @abstractmethod
    def encode(self, targets: Sequence[Any]) -> list[Any]: ...

    @abstractmethod
    def score(self, logits: Any, labels: Any) -> dict[str, float | None]: ...

    @abstractmethod
    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        """What was predicted and what is true, as the metrics take them."""

    def per_class(self, logits: Any, labels: Any) -> list[dict[str, Any]] | None:
        return None

    def loss_fn(
        self, train: Sequence[Any], balanced: bool, smoothing: float
    ) -> Callable[..., Tensor] | None:
        """The loss, or None where the model's own will do."""
        return None

    def prepare(self, model: nn.Module) -> None:
        """Fit a newly loaded model's head to these targets."""
        return None

    def finish(self, model: nn.Module) -> None:
        """Make the trained model answer in the user's units."""
        return None


class Classes(Targets):
    def __init__(self, names: Sequence[str]) -> None:
        self.ids = {name: i for i, name in enumerate(names)}

    def config(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.ids)),
            "label2id": dict(self.ids),
            "problem_type": "single_label_classification",
        }

    def encode(self, targets: Sequence[Any]) -> list[Any]:
        return [self.ids[name] for name in targets]

    def score(self, logits: Any, labels: Any) -> dict[str, float | None]:
        return class_metrics(*self.answers(logits, labels), binary=len(self.ids) == 2)

    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        return logits.argmax(-1), labels

    def per_class(self, logits: Any, labels: Any) -> list[dict[str, Any]] | None:
        return class_table(*self.answers(logits, labels), list(self.ids))

    def loss_fn(
        self, train: Sequence[Any], balanced: bool, smoothing: float
    ) -> Callable[..., Tensor] | None:
        """Balanced, every class weighs the same over the training set."""
        if not balanced and not smoothing:
            return None
        counts = Counter(train if balanced else ())
        weights = [len(train) / len(counts) / counts[c] if c in counts else 1.0 for c in self.ids]
        return partial(_cross_entropy, torch.tensor(weights), smoothing)


class Tags(Classes):
    """Any number of the classes at once, each with a yes or no of its own."""

    def config(self) -> dict[str, Any]:
        return {**super().config(), "problem_type": "multi_label_classification"}

    def encode(self, targets: Sequence[Any]) -> list[Any]:
        return [[float(name in tags) for name in self.ids] for tags in targets]

    def score(self, logits: Any, labels: Any) -> dict[str, float | None]:
        return tag_metrics(*self.answers(logits, labels))

    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        return logits > 0, labels > 0.5

    def loss_fn(
        self, train: Sequence[Any], balanced: bool, smoothing: float
    ) -> Callable[..., Tensor] | None:
        """Balanced, the rows that have a class weigh as much as those that lack it."""
        if not balanced:
            return None
        counts = Counter(name for tags in train for name in tags)
        weights = [
            max(1, len(train) - counts[c]) / counts[c] if counts[c] else 1.0 for c in self.ids
        ]
        return partial(_binary_cross_entropy, torch.tensor(weights))


class Numbers(Targets):
    """Trained in standard units, so that one learning rate suits both prices and shares."""

    def __init__(self, train: Sequence[float]) -> None:
        self.mean, self.scale = float(np.mean(train)), float(np.std(train)) or 1.0

    def config(self) -> dict[str, Any]:
        return {"id2label": {0: "value"}, "label2id": {"value": 0}, "problem_type": "regression"}

    def prepare(self, model: nn.Module) -> None:
        head = _head(model)
        # A head that was trained before answers in other units.
        nn.init.normal_(head.weight, std=0.02)
        if head.bias is None:  # nowhere to put the mean back
            self.mean, self.scale = 0.0, float(np.hypot(self.mean, self.scale))
        else:
            nn.init.zeros_(head.bias)

    def encode(self, targets: Sequence[Any]) -> list[Any]:
        return [(value - self.mean) / self.scale for value in targets]

    def score(self, logits: Any, labels: Any) -> dict[str, float | None]:
        return number_metrics(*self.answers(logits, labels))

    def answers(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        predicted, truth = (x.astype(float).ravel() * self.scale for x in (logits, labels))
        return predicted + self.mean, truth + self.mean

    @torch.no_grad()
    def finish(self, model: nn.Module) -> None:
        head = _head(model)
        head.weight.mul_(self.scale)
        if head.bias is not None:
            head.bias.mul_(self.scale).add_(self.mean)


def _cross_entropy(weights: Tensor, smoothing: float, logits: Tensor, labels: Tensor) -> Tensor:
    # torch's own mean divides by the batch's weights, which undoes them in a small batch.
    each = nn.functional.cross_entropy(
        logits.float(), labels, reduction="none", label_smoothing=smoothing
    )
    return (each * weights.to(labels.device)[labels]).mean()


def _binary_cross_entropy(weights: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(
        logits.float(), labels, pos_weight=weights.to(labels.device)
    )


def _head(model: nn.Module) -> nn.Linear:
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == 1]
    if len(heads) != 1:
        raise TorchdropError(
            f"Regression needs one linear output layer, and {type(model).__name__} has "
            f"{len(heads)}. Choose another --model."
        )
    return heads[0]
