"""Parquet files, with the images and class names that Hugging Face data sets put in them."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError


def read_parquet(path: Path, expected: Collection[str]) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(path).read()
    except pa.ArrowException as error:
        raise TorchdropError(f"{path} is not a readable Parquet file: {error}") from None
    class_names = _class_names(table.schema.metadata or {})
    columns = []
    for name, values in zip(table.column_names, table.columns, strict=True):
        cells, classes = values.to_pylist(), class_names.get(name)
        if classes and pa.types.is_integer(values.type):
            cells = [_class_name(path, row, cell, classes) for row, cell in enumerate(cells, 1)]
        else:
            cells, classes = [_cell(cell, path.parent) for cell in cells], None
        columns.append(Column(name.strip(), cells, classes))
    return Table(path, columns, range(1, table.num_rows + 1))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return {
        column: [str(name) for name in feature["names"]]
        for column, feature in features.items()
        if isinstance(feature, dict) and isinstance(feature.get("names"), list)
    }


def _class_name(path: Path, row: int, index: int | None, classes: list[str]) -> str | None:
    if index is None or index < 0:  # -1 marks an unlabelled row
        return None
    if index >= len(classes):
        raise TorchdropError(
            f"{path}, row {row}: the label is {index}, but the file names {len(classes)} classes."
        )
    return classes[index]


def _cell(value: Any, folder: Path) -> Any:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return value["bytes"] or (folder / value["path"] if value["path"] else None)
    if value is None or isinstance(value, bytes | list | dict):
        return value
    if isinstance(value, float) and math.isnan(value):
        return None
    return str(value).lower() if isinstance(value, bool) else clean(str(value))
