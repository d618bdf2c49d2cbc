"""The interface through which ``torchdrop predict`` runs a saved model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torchdrop.tasks.common.loading import load_config, load_weights

Inputs = Sequence[tuple[Any, ...]]
"""The input cells of each row in a batch."""


class RowPrediction(NamedTuple):
    """A model's answer to one row, from which ``predict`` makes the cells that it adds."""

    prediction: Any = None
    confidence: float | None = None
    uncertainty: float | None = None
    probabilities: Mapping[str, float] | None = None
    """The probability of each class, where the classes are those of the whole row."""


class Predictor(ABC):
    """A saved model, loaded in eval mode."""

    def __init__(self, folder: str, auto_class: Any, trust: bool) -> None:
        self.model = load_weights(folder, auto_class, load_config(folder, trust), trust).eval()

    @abstractmethod
    def predict(self, inputs: Inputs, samples: int | None) -> list[RowPrediction]:
        """Return the dense model's predictions, with an uncertainty from ``samples`` sub-models."""

    def notes(self) -> list[str]:
        """Return what a user should know of the rows so far, such as that texts were cut."""
        return []
