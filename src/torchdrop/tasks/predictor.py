"""The interface through which ``torchdrop predict`` runs a saved model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from torchdrop.tasks.common.loading import find_last_linear, load_config, load_weights
from torchdrop.tasks.common.tokenization import TokenCounts

Inputs = Sequence[tuple[Any, ...]]
"""The input cells of each row in a batch."""


class RowPrediction(NamedTuple):
    """A model's answer to one row, from which ``predict`` makes the cells that it adds."""

    prediction: Any = None
    confidence: float | None = None
    uncertainty: float | None = None
    probabilities: Any = None
    """An array of each class's probability, where the classes are those of the whole row."""
    logits: Any = None
    """An array for the row, or with a line for each of its words."""
    vector: Any = None
    """The row's embedding: the input of the last linear layer, or its mean over the words."""
    novelty: float | None = None


class Predictor(ABC):
    """A saved model, loaded in eval mode."""

    counts: TokenCounts | None = None

    def __init__(self, folder: str, auto_class: Any, trust: bool) -> None:
        self.model = load_weights(folder, auto_class, load_config(folder, trust), trust).eval()
        self.last_linear = find_last_linear(self.model)

    def run(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and the input of the linear layer that writes them, on the CPU."""
        seen: list[Tensor] = []
        layer = self.last_linear
        hook = layer and layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        with hook or nullcontext():
            logits = self.model(**batch).logits
        return logits.float().cpu(), seen[-1].float().cpu() if seen else None

    @abstractmethod
    def predict(self, inputs: Inputs, samples: int | None) -> list[RowPrediction]:
        """Return the dense model's predictions, with an uncertainty from ``samples`` sub-models."""

    def answers(self, found: Sequence[RowPrediction], targets: Sequence[Any]) -> dict[str, Any]:
        """Return the arrays that the task's metrics read, as ``TaskModel.answers`` does."""
        raise NotImplementedError(f"{type(self).__name__} cannot score its predictions.")

    def outputs(self, found: Sequence[RowPrediction], targets: Sequence[Any]) -> tuple[Any, Any]:
        """Return the logits and the labels as two arrays, as the model was trained on them."""
        raise NotImplementedError(f"{type(self).__name__} gives no logits.")

    def notes(self) -> list[str]:
        """Return what a user should know of the rows so far, such as that texts were cut."""
        return self.counts.notes() if self.counts else []
