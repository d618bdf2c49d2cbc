"""What people use in place of ``fit``. No peer imports torchdrop, or sees a scored row's label.

Each module has ``solve(problem)``, which returns an ``Answer``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Problem:
    model: str
    texts: list[str]
    labels: Any
    """An array of class numbers, from 0."""
    questions: list[str]
    """The texts to label."""
    deadline: float
    """The ``time.time()`` at which training must end. Labelling the questions is not charged."""


@dataclass(frozen=True)
class Answer:
    predicted: Any
    confidence: Any | None
    chosen: str
    """The settings that were chosen on the training rows."""

    @classmethod
    def from_probabilities(cls, probabilities: Any, chosen: str) -> Answer:
        return cls(probabilities.argmax(1), probabilities.max(1), chosen)
