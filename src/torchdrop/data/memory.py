"""Makes tables of Python's data, and lets the readers find them as they find files."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from torchdrop.data.formats.arrow import from_arrow
from torchdrop.data.images import Stored
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import InputError

_HELD: ContextVar[tuple[Table, ...]] = ContextVar("held", default=())
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@contextmanager
def holding(*tables: Table) -> Iterator[None]:
    """Within the block, and in this thread, each table is what its ``path`` reads as."""
    token = _HELD.set((*tables, *_HELD.get()))
    try:
        yield
    finally:
        _HELD.reset(token)


def is_held(path: Path) -> bool:
    return any(table.path == path for table in _HELD.get())


def read_held(path: Path, expected: object) -> Table:
    """Return the table as a file's reader would, with None for an empty text."""
    table = next(table for table in _HELD.get() if table.path == path)
    columns = [
        replace(column, cells=[None if cell == "" else cell for cell in column.cells])
        for column in table.columns
    ]
    return replace(table, columns=columns)


def was_held(path: str | Path) -> bool:
    """Return whether a stored path is the name of a table from Python, such as ``<X>``."""
    return re.fullmatch(r"<\w+>", str(path)) is not None


def as_table(name: str, data: Any, rows_are_lists: bool = False) -> Table:
    """Return a list, an array, a Series, a DataFrame, a dict of columns or a Dataset as a table.

    Its rows are numbered from 0, as Python numbers them. It has a header if its columns have names.

    Args:
        name: What messages call it.
        rows_are_lists: Whether a row that is a list is one cell, and not one for each column.

    Raises:
        InputError: If it is none of those, or its columns differ in length.
    """
    path = Path(f"<{name}>")
    if hasattr(data, "with_format") and hasattr(data, "features"):  # a Hugging Face Dataset
        rows = data.with_format("arrow")[:]
        rows = rows.replace_schema_metadata(data.features.arrow_schema.metadata)
        return Table(path, from_arrow(path, rows).columns, range(len(data)))
    named = _named_columns(data)
    found = named or list(enumerate(_plain_columns(name, data, rows_are_lists)))
    columns = [Column(str(title), list(map(as_cell, cells))) for title, cells in found]
    if len(lengths := {len(column.cells) for column in columns}) > 1:
        raise InputError(
            f"The columns of {name} have {min(lengths):,} and {max(lengths):,} rows. Give each the "
            "same number."
        )
    return Table(path, columns, range(max(lengths, default=0)), has_header=bool(named))


def _named_columns(data: Any) -> list[tuple[Any, Iterable[Any]]]:
    if isinstance(data, Mapping):
        if wrong := [k for k, v in data.items() if not _is_a_list(v) or hasattr(v, "column_names")]:
            raise InputError(f"{wrong[0]!r} should hold a list, with an item for each row.")
        return list(data.items())
    if hasattr(data, "columns"):
        return (
            list(data.items()) if hasattr(data, "items") else [(n, data[n]) for n in data.columns]
        )
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return [(name, [row.get(name) for row in data]) for name in names]
    return []


def _plain_columns(name: str, data: Any, rows_are_lists: bool) -> list[Iterable[Any]]:
    if not _is_a_list(data) or isinstance(data, set | frozenset):
        raise InputError(
            f"{name} should be a list, an array, a Series, a DataFrame or a Dataset, and is of the "
            f"type {type(data).__name__}. For one row, pass a list of one."
        )
    rows = list(data)
    are_lists = [_is_a_list(row) and getattr(row, "ndim", 1) == 1 for row in rows]
    if rows_are_lists or not any(are_lists):
        return [rows]
    if not all(are_lists) or len(set(map(len, rows))) > 1:
        raise InputError(f"The rows of {name} differ in their number of columns.")
    return list(zip(*rows, strict=True))


def _is_a_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def is_missing(value: Any) -> bool:
    """Return whether a value is None, or one of NumPy's and pandas' marks for none."""
    is_nan = getattr(value, "ndim", 0) == 0 and str(value) == "nan" and not isinstance(value, str)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def as_cell(value: Any) -> Any:
    """Return a value as a text, an image, a list or a dict, or as None if it is missing."""
    if isinstance(value, str):
        return clean(value) or ""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes):
        return Stored(value)
    if isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1:
        return _stored_image(value)
    if isinstance(value, Mapping):
        return {key: as_cell(item) for key, item in value.items()}
    if _is_a_list(value) and getattr(value, "ndim", 1) == 1:
        return list(map(as_cell, value))
    if is_missing(value):
        return None
    text = str(value.item() if hasattr(value, "item") else value)
    return text.lower() if text in ("True", "False") else text


def _stored_image(value: Any) -> Stored:
    image = ImageOps.exif_transpose(value if isinstance(value, Image.Image) else _image_of(value))
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if image.mode in _PNG_MODES else "TIFF", compress_level=1)
    return Stored(buffer.getvalue())


def _image_of(value: Any) -> Image.Image:
    import numpy as np

    pixels = np.asarray(value)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_shaped = pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))
    if is_shaped and pixels.dtype.kind in "biuf" and pixels.size and pixels.min() >= 0:
        levels = pixels * 255 if pixels.dtype.kind in "bf" else pixels
        if levels.max() <= 255:
            return Image.fromarray(levels.round().astype(np.uint8))
    raise InputError(
        "An image that is an array needs the shape (height, width) or (height, width, channels), "
        "and whole numbers from 0 to 255, or floats from 0 to 1. This one has the shape "
        f"{pixels.shape} and the type {pixels.dtype}."
    )
