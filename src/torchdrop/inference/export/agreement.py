"""Checks an export against the model that it was made from."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from scipy.special import softmax

from torchdrop.data.images import Stored
from torchdrop.inference.export.runtime import Model
from torchdrop.tasks.predictor import Inputs, RowPrediction

_SAME_NUMBER = 0.05
"""In standard deviations of the model's answers."""


class Agreement(TypedDict):
    rows: int
    agreement: float
    """The share of rows that get the same answer."""
    largest_difference: float
    """In any probability. For numbers, in standard deviations of the model's answers."""


def compare(exported: Model, inputs: Inputs, found: Sequence[RowPrediction]) -> Agreement:
    """Run the export on the rows, and set its answers beside the model's, which are ``found``."""
    rows, task = list(map(_as_a_user_gives, inputs)), exported.settings["task"]
    outputs = exported.outputs(rows)
    if task == "regression":
        own = np.array([row.prediction for row in found])
        differences = np.abs(np.ravel(outputs) - own) / (own.std() or abs(own[0]) or 1)
        same = list(differences <= _SAME_NUMBER)
    else:
        chances = (softmax(r.logits, -1) if task == "tokens" else r.probabilities for r in found)
        differences = [np.abs(a - b).max(initial=0) for a, b in zip(outputs, chances, strict=True)]
        answers = zip(map(exported.answer, rows, outputs), found, strict=True)
        same = [_plain(answer) == _plain(row.prediction) for answer, row in answers]
    largest = float(np.nan_to_num(differences, nan=1).max())
    return {"rows": len(rows), "agreement": float(np.mean(same)), "largest_difference": largest}


def _as_a_user_gives(row: tuple[Any, ...]) -> Any:
    if len(row) > 1:
        return row
    return (
        io.BytesIO(row[0].data) if isinstance(row[0], Stored) else getattr(row[0], "words", row[0])
    )


def _plain(answer: Any) -> Any:
    if not isinstance(answer, list):
        return answer
    return [
        one if isinstance(one, str) else (one["label"], one["start"], one["end"]) for one in answer
    ]
