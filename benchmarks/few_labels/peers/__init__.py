"""What people use in place of ``fit``. No peer imports torchdrop, or sees a scored row's label.

Each module has ``solve(problem)``, which returns an ``Answer``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier


@dataclass(frozen=True)
class Problem:
    model: str
    texts: list[str]
    labels: Any
    """An array of class numbers, from 0, or of a 0 or 1 for each row and class."""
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
    def from_head(cls, head: Any, features: Any, chosen: str) -> Answer:
        return cls(head.predict(features), head.predict_proba(features).max(1), chosen)


def tuning(classifier: Any, labels: Any) -> tuple[Any, str, dict[str, Any]]:
    """Return the classifier for these labels, the name of its C, and how to cross-validate it."""
    if labels.ndim == 1:
        folds = StratifiedKFold(5, shuffle=True, random_state=0)
        return classifier, "head__C", {"cv": folds, "scoring": {"score": "accuracy"}}
    options = {"cv": KFold(5, shuffle=True, random_state=0), "scoring": {"score": "f1_micro"}}
    return OneVsRestClassifier(classifier), "head__estimator__C", options
