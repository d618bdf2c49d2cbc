"""Lets a file that ``torchdrop review`` wrote be read as the user's own."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from torchdrop.data.table import Column, Table, name_key
from torchdrop.data.writers import is_formula

SUGGESTED, PROBABILITY = "suggested_label", "label_probability"


def is_from_review(column: Column) -> bool:
    return column.name.strip().lower() in (SUGGESTED, PROBABILITY)


def without_review_marks(table: Table, wanted: Collection[str]) -> Table:
    """Hide the columns that ``review`` added, unless they are ``wanted``, and its apostrophes."""
    if not 0 < sum(map(is_from_review, table.columns)) <= len(table.columns) - 2:
        return table

    def unescaped(columns: list[Column]) -> list[Column]:
        return list(map(_unescaped, columns) if table.separator else columns)

    # The others keep their positions, which --text and --label may give.
    hidden, keys = Column("", [None] * len(table)), set(map(name_key, wanted))
    columns = [
        hidden if is_from_review(column) and name_key(column.name) not in keys else column
        for column in unescaped(table.columns)
    ]
    while columns[-1] is hidden:
        columns.pop()
    written = table.as_written or (lambda: table.columns)
    return replace(table, columns=columns, as_written=lambda: unescaped(written()))


def _unescaped(column: Column) -> Column:
    cells = [c[1:] if c and c[0] == "'" and is_formula(c[1:]) else c for c in column.cells]
    return replace(column, cells=cells)
