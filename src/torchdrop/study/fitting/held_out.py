"""How one recipe did on held-out rows of the training data."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchdrop.scoring.answers import Answers, pool
from torchdrop.storage import write_atomically

_ANSWERS = "answers."


@dataclass(frozen=True)
class FoldResult:
    """The result of one training run on one fold.

    Attributes:
        loss: What recipes are chosen by: the log loss at the best temperature, the squared error,
            or else the metric, negated if higher is better.
        seconds: The whole run's time, of which ``update_seconds`` is that of one update.
        answers: With each row's number under ``row``.
        logits: With ``labels``, one line for each label. Both are empty without classes.
        updates: How many the run did. It is not read back from a file.
    """

    loss: float
    seconds: float
    update_seconds: float
    answers: Answers
    logits: Any
    labels: Any
    updates: int = 0

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if name != "answers"}
        arrays |= {_ANSWERS + name: value for name, value in self.answers.items()}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> FoldResult:
        with np.load(path) as file:
            arrays = dict(file)
        answers = {k.removeprefix(_ANSWERS): v for k, v in arrays.items() if k.startswith(_ANSWERS)}
        loss, seconds, each = (float(arrays[n]) for n in ("loss", "seconds", "update_seconds"))
        return cls(loss, seconds, each, answers, arrays["logits"], arrays["labels"])


def mean_loss(folds: Sequence[FoldResult]) -> float:
    """Return the folds' loss, with each weighted by its rows."""
    rows = [len(fold.answers["row"]) for fold in folds]
    return float(np.average([fold.loss for fold in folds], weights=rows))


def pooled(folds: Sequence[FoldResult]) -> FoldResult:
    """Join the results on several folds into one."""
    return FoldResult(
        loss=mean_loss(folds),
        seconds=sum(fold.seconds for fold in folds),
        update_seconds=float(np.mean([fold.update_seconds for fold in folds])),
        answers=pool([fold.answers for fold in folds]),
        logits=np.concatenate([fold.logits for fold in folds]),
        labels=np.concatenate([fold.labels for fold in folds]),
    )
