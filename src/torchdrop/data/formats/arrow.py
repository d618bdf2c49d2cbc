"""Converts Arrow tables, with the images and class names that Hugging Face stores in them."""

from __future__ import annotations

import json
import math
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from torchdrop.data.cells import Records
from torchdrop.data.images import Stored, image_size
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError


def from_arrow(path: Path, table: Any) -> Table:
    """Return an Arrow table as a `Table`. Images are views of its memory, and are not copied.

    Raises:
        TorchdropError: If a label is beyond the classes that the metadata names.
    """
    import pyarrow as pa

    class_names = _class_names(table.schema.metadata or {})
    columns, written = [], []
    cells: list[Any]
    for name, values in zip(table.column_names, table.columns, strict=True):
        classes, own = class_names.get(name), values
        if is_image_type(values.type):
            chunks = (chunk for chunk in values.chunks if len(chunk))
            cells = [cell for chunk in chunks for cell in _images(chunk, path.parent)]
            classes = None
        elif classes and pa.types.is_integer(getattr(values.type, "value_type", values.type)):
            indices = enumerate(values.to_pylist(), 1)
            cells = [_class_name(path, row, index, classes) for row, index in indices]
            own = None
        else:
            cells, classes = [_cell(value) for value in values.to_pylist()], None
        columns.append(Column(name.strip(), cells, classes))
        written.append((columns[-1], own))
    as_written = partial(_as_written, written)
    return Table(path, columns, range(1, table.num_rows + 1), as_written=as_written)


def _as_written(columns: list[tuple[Column, Any]]) -> list[Column]:
    """Each column comes with its Arrow values, or with None if it holds class names."""
    return [
        column
        if own is None or _holds_images(own, column)
        else Column(column.name, list(map(_original, own.to_pylist())))
        for column, own in columns
    ]


def _holds_images(values: Any, column: Column) -> bool:
    """A column of plain bytes may hold hashes or ids instead, and then starts with no image."""
    if not is_image_type(values.type):
        return False
    if values.type.num_fields:
        return True
    for source in islice(filter(None, column.cells), 5):
        with suppress(TorchdropError):
            image_size(source, "An image")
            return True
    return False


def _original(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float) and math.isnan(value):  # pandas' mark of a missing number
        return None
    return Records(value) if isinstance(value, list) else value


def is_image_type(kind: Any) -> bool:
    """Return whether an Arrow type is bytes, or Hugging Face's struct for images."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _images(chunk: Any, folder: Path) -> list[Stored | Path | None]:
    import pyarrow as pa

    if pa.types.is_struct(chunk.type):
        fields = dict(zip((field.name for field in chunk.type), chunk.flatten(), strict=True))
        pairs = zip(_images(fields["bytes"], folder), fields["path"].to_pylist(), strict=True)
        return [stored or (folder / file if file else None) for stored, file in pairs]
    # Slice the buffer, because Arrow copies a value into memory when asked for it.
    _, offsets, data = chunk.buffers()
    kind = pa.int64() if pa.types.is_large_binary(chunk.type) else pa.int32()
    edges = pa.Array.from_buffers(kind, len(chunk) + 1, [None, offsets], offset=chunk.offset)
    spans = zip(pairwise(edges.to_pylist()), chunk.is_valid().to_pylist(), strict=True)
    return [
        Stored(data[start:end]) if valid and end > start else None for (start, end), valid in spans
    ]


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the class names of each column that has any in the Hugging Face metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    found = {}
    for column, feature in features.items():
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(feature, dict) and isinstance(feature.get("names"), list):
            found[column] = [str(name) for name in feature["names"]]
    return found


def _class_name(path: Path, row: int, index: Any, classes: list[str]) -> Any:
    if isinstance(index, list):
        return [_class_name(path, row, one, classes) for one in index]
    if index is None or index < 0:  # -1 marks an unlabelled row
        return None
    if index >= len(classes):
        raise TorchdropError(
            f"{path}, row {row}: the label is {index}, but the file names {len(classes)} classes."
        )
    return classes[index]


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return [_cell(item) for item in value]
    if isinstance(value, dict):
        return {name: _cell(item) for name, item in value.items()}
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return str(value).lower() if isinstance(value, bool) else clean(str(value))
