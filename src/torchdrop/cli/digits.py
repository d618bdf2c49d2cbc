"""scikit-learn's handwritten digits as a Parquet file of images, for the demo."""

from __future__ import annotations

import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_digits


def write_digits(path: Path, rows: slice = slice(None)) -> None:
    digits = load_digits()
    images = []
    for pixels in (digits.images[rows] * 255 / 16).round().astype("uint8"):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        images.append(buffer.getvalue())
    pq.write_table(pa.table({"image": images, "label": digits.target[rows]}), path)
