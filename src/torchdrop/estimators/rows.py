"""Checks an estimator's ``X``, and finds the model's input in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchdrop.data.columns import with_image_files
from torchdrop.data.images import ImageSource
from torchdrop.data.memory import as_table
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, holds_images, name_key
from torchdrop.errors import InputError, suggest
from torchdrop.estimators.labels import as_rows
from torchdrop.tasks.base import Task


def labels_in(rows: Any, y: Any) -> Any:
    """Return the labels. ``y`` may name a column of ``rows``."""
    if not isinstance(y, str):
        return y
    table = as_table("X", rows)
    name = table.columns[_position(table, y)].name
    return [row.get(name) for row in rows] if isinstance(rows, list | tuple) else rows[name]


def training_table(rows: Any, y: Any) -> tuple[Table, Any, str]:
    """Return the input columns, the labels, and a name for them."""
    table, label = as_table("X", rows), getattr(y, "name", None) or "label"
    if isinstance(name := getattr(rows, "name", None), str) and not table.has_header:  # a Series
        table = _named(table, [name], True) if len(table.columns) == 1 else table
    if isinstance(y, str):
        label, position, y = y, _position(table, y), labels_in(rows, y)
        table = replace(table, columns=[c for i, c in enumerate(table.columns) if i != position])
    if not len(table) or not table.columns:
        raise InputError("X has no rows. Give some texts or images.")
    _check_present(table)
    if not table.has_header:
        are_images = holds_images(with_image_files(table, range(len(table.columns))).columns[0])
        names = [f"text{i}" for i in range(1, len(table.columns) + 1)]
        table = _named(table, names if names[1:] else ["image" if are_images else "text"], False)
    for column in table.columns:
        cells = list(column.filled())
        if cells and all(isinstance(cell, str) and is_number(cell) for cell in cells):
            raise InputError(
                f"Column {column.name!r} of X holds numbers, and the model reads texts or images. "
                "Give it only those columns, and each image as a PIL image, an array or a path."
            )
    while name_key(str(label)) in (name_key(column.name) for column in table.columns):
        label = f"{label} (label)"
    return table, y, str(label)


def check_labels(table: Table, labels: Column, y: Any) -> None:
    """Refuse labels that are not one for each row, or that the model could read in its input."""
    check_lengths(len(table), len(labels.cells))
    spelt = as_table("y", y if hasattr(y, "columns") else as_rows(y), rows_are_lists=True).columns
    for column in table.columns:
        if any(list(column.cells) == list(own.cells) for own in spelt):
            raise InputError(f"Column {column.name!r} of X is y itself. Leave it out of X.")


def check_lengths(rows: int, labels: int) -> None:
    if rows != labels:
        raise InputError(f"X has {rows:,} rows and y has {labels:,}. Give one label for each row.")


def input_table(
    name: str, rows: Any, columns: Sequence[str], are_named: bool, task: Task | None = None
) -> Table:
    """Return the columns that the model reads, under their names in training.

    Args:
        columns: Those names. ``rows`` may lack them only where it has none of its own.
        are_named: Whether the user gave them. Otherwise any names will do.
    """
    table = as_table(name, rows, rows_are_lists=task is not None and task.name == "tokens")
    if not len(table):
        return replace(table, columns=[Column(column, []) for column in columns], has_header=True)
    if getattr(getattr(rows, "dtype", None), "kind", "O") in "biuf" and rows.ndim < 3:
        raise InputError(f"{name} holds numbers, and the model reads texts or images.")
    has_names = all(name_key(n) in (name_key(c.name) for c in table.columns) for n in columns)
    fits = len(table.columns) == len(columns)
    if table.has_header and (has_names or are_named or not fits):
        table = replace(table, columns=[table.columns[_position(table, n)] for n in columns])
    elif not fits:
        raise InputError(
            f"The model reads {len(columns)} column(s), {', '.join(map(repr, columns))}, and "
            f"{name} has {len(table.columns)}."
        )
    _check_present(table)
    return _named(table, columns, True)


def model_inputs(table: Table, task: Task) -> list[tuple[Any, ...]]:
    """Return each row as the model takes it.

    Raises:
        InputError: If a cell is not of the kind that the model reads.
    """
    are_images = task.modality == "image"
    kind: Any = ImageSource if are_images else str | list if task.name == "tokens" else str
    if are_images and len(table):
        table = with_image_files(table, [0])
    rows = [
        tuple(c or "" for c in row) for row in zip(*(c.cells for c in table.columns), strict=True)
    ]
    for number, row in enumerate(rows):
        if wrong := [cell for cell in row if not isinstance(cell, kind)]:
            found = "an image" if isinstance(wrong[0], ImageSource) else repr(wrong[0])[:40]
            wanted = "images, or paths to them" if are_images else "texts"
            raise InputError(f"The model reads {wanted}, and {table.where(number)} holds {found}.")
    return (
        rows if are_images else list(task.arrange_inputs(table, dict(enumerate(rows)), []).values())
    )


def _named(table: Table, names: Sequence[str], has_header: bool) -> Table:
    columns = [replace(c, name=name) for c, name in zip(table.columns, names, strict=True)]
    return replace(table, columns=columns, has_header=has_header)


def _position(table: Table, wanted: str) -> int:
    names = [column.name for column in table.columns] if table.has_header else []
    for same in (str, name_key):
        if same(wanted) in (keys := list(map(same, names))):
            return keys.index(same(wanted))
    has = (
        f"Its columns are {', '.join(map(repr, names[:60]))}."
        if names
        else "Its columns have no names."
    )
    raise InputError(
        f"{table.path.name[1:-1]} has no column {wanted!r}.{suggest(wanted, names)} {has}"
    )


def _check_present(table: Table) -> None:
    """Refuse a row of missing values. An empty text is a text."""
    for number, cells in enumerate(zip(*(column.cells for column in table.columns), strict=True)):
        if all(cell is None for cell in cells):
            raise InputError(
                f"{table.where(number)} is missing. Leave such rows out, since any answer to "
                "them would be made up."
            )
