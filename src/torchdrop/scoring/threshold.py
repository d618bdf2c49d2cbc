"""Chooses the probability above which a row gets a label, where it may have several."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchdrop.scoring.metrics import Metric

# Of equally good thresholds, the first is taken.
_CHOICES = sorted((step / 20 for step in range(1, 20)), key=lambda value: abs(value - 0.5))
_PARTS = 5


def choose_threshold(metric: Metric, chances: Any, truth: Any, groups: Any) -> tuple[float, Any]:
    """Return the threshold with the best score on held-out rows, and those rows' labels.

    Each row's labels come from the threshold that the other rows chose, so that their score is
    not flattered. Rows that share a number in ``groups`` count as one.
    """

    def best(rows: Any) -> float:
        known, right = chances[rows], truth[rows]
        return max(_CHOICES, key=lambda value: metric.compute(known > value, right) or 0)

    parts = np.unique(groups, return_inverse=True)[1] % _PARTS
    own = np.array([best(parts != part) if parts.any() else 0.5 for part in range(_PARTS)])
    return best(slice(None)), chances > own[parts, None]
