"""Lays out rows for a person to label, so that ``fit`` can read the edited file."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from torchdrop.data.cells import Records
from torchdrop.data.columns import with_image_files
from torchdrop.data.images import Stored
from torchdrop.data.reviewed import is_from_review
from torchdrop.data.table import Column, Table, name_key

_SENTENCE = "sentence_number"


def own_columns(
    table: Table, rows: Sequence[int], inputs: Sequence[int], out: Path, are_images: bool
) -> list[Column]:
    """Return some rows with the user's own columns and values, for the file ``out``."""
    columns = list(table.as_written() if table.as_written else table.columns)
    if are_images:
        columns[inputs[0]] = with_image_files(table, inputs).columns[inputs[0]]
    return [
        Column(column.name, [_cell(column.cells[row], out) for row in rows])
        for column in columns
        if not is_from_review(column)
    ]


def renamed(columns: list[Column], names: Mapping[int, str]) -> list[Column]:
    return [replace(column, name=names.get(i, column.name)) for i, column in enumerate(columns)]


def stacked(first: list[Column], second: list[Column]) -> list[Column]:
    """Return the rows of two tables as one, in the columns of the second and then any others."""
    above, waiting = len(first[0].cells), list(first)
    columns = []
    for column in second:
        same = next((c for c in waiting if name_key(c.name) == name_key(column.name)), None)
        waiting = [other for other in waiting if other is not same]
        columns.append(
            Column(column.name, [*(same.cells if same else [None] * above), *column.cells])
        )
    below = [None] * len(second[0].cells)
    return columns + [Column(column.name, [*column.cells, *below]) for column in waiting]


def a_word_a_row(own: list[Column], added: list[Column]) -> list[Column]:
    """Spread sentences, whose own cells are lists, over a row for each word, and number them."""
    sizes = list(map(len, own[0].cells))
    numbers = Column(_SENTENCE, range(1, len(sizes) + 1))
    return [
        Column(
            column.name,
            [
                item
                for cell, size in zip(column.cells, sizes, strict=True)
                for item in (cell if isinstance(cell, list) else [cell] * size)
            ],
        )
        for column in (*(c for c in own if c.name != _SENTENCE), numbers, *added)
    ]


def _cell(cell: Any, out: Path) -> Any:
    if isinstance(cell, Stored):
        cell = _as_file(bytes(cell.data), out.with_name(f"{out.stem}-images"))
    if isinstance(cell, Path):  # fit looks for an image from the folder of the table that names it
        with suppress(ValueError):  # it is on another drive
            return Path(
                os.path.relpath(cell.parent.resolve() / cell.name, out.parent.resolve())
            ).as_posix()
        return cell.absolute()
    return Records(cell) if isinstance(cell, list) else cell


def _as_file(content: bytes, folder: Path) -> Path | None:
    """Write an image that was stored inside a table, under a name that no other content has."""
    try:
        ending = str(Image.open(io.BytesIO(content)).format).lower()
    except OSError:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / f"{hashlib.sha256(content).hexdigest()[:16]}.{ending}").write_bytes(content)
    return file
