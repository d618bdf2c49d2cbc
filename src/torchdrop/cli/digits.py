"""scikit-learn's handwritten digits as a Parquet file of images, for the demo."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV


def write_digits(path: Path, rows: list[int] | slice = slice(None)) -> None:
    digits = load_digits()
    images = []
    for pixels in (digits.images[rows] * 255 / 16).round().astype("uint8"):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        images.append(buffer.getvalue())
    pq.write_table(pa.table({"image": images, "label": digits.target[rows]}), path)


def drawn_rows(count: int) -> tuple[list[int], list[int]]:
    """Return a random draw of rows, and the others. The file's own order goes writer by writer."""
    order = np.random.default_rng(0).permutation(len(load_digits().target)).tolist()
    return order[:count], order[count:]


def logistic_regression_accuracy(train: list[int], test: list[int]) -> float:
    """Score the classical baseline, with a penalty that is cross-validated on ``train``."""
    pixels, labels = load_digits(return_X_y=True)
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.1, 1, 10, 100]})
    return search.fit(pixels[train] / 16, labels[train]).score(pixels[test] / 16, labels[test])
