"""CSV and TSV files."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from torchdrop.data.decoding import read_text
from torchdrop.data.dialect import Row, split_rows, usual_width
from torchdrop.data.header import find_start, heads_an_index
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, clean, some_rows
from torchdrop.errors import TorchdropError


def read_delimited(path: Path, expected: Collection[str]) -> Table:
    notes: list[str] = []
    return table_from_rows(path, split_rows(path, read_text(path, notes)), expected, notes)


def table_from_rows(
    path: Path, rows: list[Row], expected: Collection[str], notes: list[str]
) -> Table:
    """Find the table among the rows of a file or a sheet."""
    if not rows:
        return Table(path, [], [])
    width = usual_width(rows)
    start, has_header = find_start([row.fields for row in rows], width, expected)
    end = len(rows)
    while width > 1 and end > start + 1 and _is_footer(rows[end - 1].fields):
        end -= 1
    for left_out, what in ((rows[:start], "a title above"), (rows[end:], "a note or total below")):
        if left_out:
            where = some_rows([row.number for row in left_out])
            notes.append(f"{path}: skipped {where} as {what} the table.")
    rows, skipped = rows[start:end], start + len(rows) - end

    header: list[str | None]
    header = [clean(field) for field in rows[0].fields] if has_header else [None] * width
    if has_header:
        is_indexed = heads_an_index([row.fields for row in rows])
        # Files that were joined end to end repeat their header.
        rows = [row for row in rows if [clean(field) for field in row.fields] != header]
        if is_indexed:
            header[0] = "Unnamed: 0"  # as pandas reads it back; "0" may be another column's name
    for row in rows:
        if any(field.strip() for field in row.fields[len(header) :]):
            raise TorchdropError(
                f"{path}, row {row.number}: it has {len(row.fields)} fields where "
                f"{len(header)} are expected. Put quotes around a text that holds the separator."
            )
    columns = [
        Column(
            name or str(i),
            [clean(row.fields[i]) if i < len(row.fields) else None for row in rows],
        )
        for i, name in enumerate(header)
    ]
    numbers, widths = [row.number for row in rows], [len(row.fields) for row in rows]
    return Table(path, columns, numbers, has_header, widths, notes, skipped)


def _is_footer(fields: list[str]) -> bool:
    first, *rest = [field.strip() for field in fields if field.strip()]
    is_total = re.fullmatch(r"(?i)((grand )?totals?|sum|average|mean):?", first)
    return len(fields) == 1 or (bool(is_total) and all(map(is_number, rest)))
