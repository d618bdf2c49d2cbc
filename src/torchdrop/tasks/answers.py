"""A model's answer to each row, from which a metric can be computed again on any set of rows."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchdrop.tasks.bleu import score_counts
from torchdrop.tasks.metrics import score

Answers = dict[str, Any]
"""Arrays with a line for each row: ``predicted`` and ``truth``, or ``bleu`` and ``chrf`` counts."""


def score_answers(metric: str, answers: Answers) -> float | None:
    if metric in answers:
        return score_counts(metric, answers[metric])
    return score(metric, answers["predicted"], answers["truth"])


def select(answers: Answers, rows: Any) -> Answers:
    return {name: values[rows] for name, values in answers.items()}


def pool(folds: Sequence[Answers]) -> Answers:
    """Join the answers to held-out folds, in the order of the file that they were taken from."""
    joined = {name: np.concatenate([fold[name] for fold in folds]) for name in folds[0]}
    return select(joined, np.argsort(joined["row"], kind="stable"))


def pack(splits: Mapping[str, Answers]) -> bytes:
    buffer = io.BytesIO()
    arrays = {f"{s}.{name}": v for s, answers in splits.items() for name, v in answers.items()}
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def unpack(path: Path) -> dict[str, Answers]:
    splits: dict[str, Answers] = {}
    with np.load(path) as arrays:
        for key, values in arrays.items():
            split, _, name = key.partition(".")
            splits.setdefault(split, {})[name] = values
    return splits
