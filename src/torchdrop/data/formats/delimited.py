"""CSV and TSV files."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from torchdrop.data.dialect import Row, split_rows, usual_width
from torchdrop.data.formats.text import read_text
from torchdrop.data.header import find_start, heads_an_index
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, clean, some_rows
from torchdrop.errors import TorchdropError


def read_delimited(path: Path, expected: Collection[str], labelled: bool = True) -> Table:
    notes: list[str] = []
    rows = split_rows(path, read_text(path, notes))
    return table_from_rows(path, rows, expected, notes, labelled)


def table_from_rows(
    path: Path, rows: list[Row], expected: Collection[str], notes: list[str], labelled: bool = True
) -> Table:
    """Find the table in a file or a sheet. Unless ``labelled``, a text alone is a row of it."""
    if not rows:
        return Table(path, [], [])
    width = usual_width(rows)
    start, has_header = find_start([row.fields for row in rows], width, expected)
    end = len(rows)
    while width > 1 and end > start + 1 and _is_footer(rows[end - 1].fields):
        end -= 1
    body = rows[start + has_header : end]
    while end < len(rows) and _goes_on(rows[end], rows[end - 1], body, labelled):
        end += 1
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


def _goes_on(row: Row, previous: Row, body: list[Row], labelled: bool) -> bool:
    """Whether what looks like a footer is data: a text without a label, or one such as "mean"."""
    if row.number > previous.number + 1 + sum(field.count("\n") for field in previous.fields):
        return False

    def above(i: int) -> set[str]:
        return {other.fields[i].strip() for other in body if i < len(other.fields)} - {""}

    (first, _), *rest = [(i, field.strip()) for i, field in enumerate(row.fields) if field.strip()]
    if (texts := above(first)) and all(map(is_number, texts)):
        return False
    if not rest:
        return not labelled
    return all(re.fullmatch(r"-?\d+([.,]0)?", cell) and cell in above(i) for i, cell in rest)


def _is_footer(fields: list[str]) -> bool:
    first, *rest = [field.strip() for field in fields if field.strip()]
    is_total = re.fullmatch(r"(?i)((grand )?totals?|sum|average|mean):?", first)
    return len(fields) == 1 or (bool(is_total) and all(map(is_number, rest)))
