"""A model's answer to each row, from which a metric can be computed again on any set of rows."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Answers = dict[str, Any]
"""Named arrays with one entry for each row, such as ``predicted`` and ``truth``."""


def select(answers: Answers, rows: Any) -> Answers:
    """Return the answers to some of the rows, given by positions or by a mask."""
    return {name: values[rows] for name, values in answers.items()}


def pool(folds: Sequence[Answers]) -> Answers:
    """Join the answers to held-out folds, in the order of the file that they were taken from."""
    # Folds that an older release stored have fewer arrays.
    shared = [name for name in folds[0] if all(name in fold for fold in folds)]
    joined = {name: np.concatenate([fold[name] for fold in folds]) for name in shared}
    return select(joined, np.argsort(joined["row"], kind="stable"))


def pack(splits: Mapping[str, Answers]) -> bytes:
    """Return the content of ``answers.npz`` for the answers of each split."""
    buffer = io.BytesIO()
    arrays = {f"{s}.{name}": v for s, answers in splits.items() for name, v in answers.items()}
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def unpack(path: Path) -> dict[str, Answers]:
    """Read the answers of each split from a file that ``pack`` made."""
    splits: dict[str, Answers] = {}
    with np.load(path) as arrays:
        for key, values in arrays.items():
            split, _, name = key.partition(".")
            splits.setdefault(split, {})[name] = values
    return splits
