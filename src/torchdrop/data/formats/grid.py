"""Finds the table in the rows of a CSV file or a sheet: its titles, header, data and footer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from torchdrop.data import names
from torchdrop.data.images import is_image_file
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, check_padding, clean, name_key, some_rows
from torchdrop.errors import TorchdropError

MAX_TITLE_ROWS = 20


class Row(NamedTuple):
    """The fields of one row, and its number in a spreadsheet."""

    number: int
    fields: list[str]
    written: Sequence[Any] | None = None
    """The values as the file has them, where those are not the fields."""


def table_from_rows(
    path: Path, rows: list[Row], expected: Collection[str], notes: list[str], labelled: bool = True
) -> Table:
    """Return the table in ``rows``, and add to ``notes`` what was skipped above and below it.

    ``expected`` column names help to find the header. If the file need not be ``labelled``, a
    last row with only a text is data, and not a footer.

    Raises:
        TorchdropError: If a row has more fields than the table has columns.
    """
    # A row of empty cells is a row, and an empty line at the end of a file is none.
    last = max((row.number for row in rows if len(row.fields) > 1), default=0)
    if not (rows := without_blanks(rows)):
        return Table(path, [], [])
    check_padding(path, [len(row.fields) for row in rows])
    width = usual_width(rows)
    start, has_header = _find_start([row.fields for row in rows], width, expected)
    end = _find_end(rows, width, start, has_header, labelled)
    for skipped, what in ((rows[:start], "a title above"), (rows[end:], "a note or total below")):
        if skipped:
            where = some_rows([row.number for row in skipped])
            notes.append(f"{path}: skipped {where} as {what} the table.")
    first = rows[start].number + has_header if start or has_header else 1
    extent = range(first, max(rows[end - 1].number, last if end == len(rows) else 0) + 1)
    rows, left_out = rows[start:end], start + len(rows) - end

    cells = [list(map(clean, row.fields)) for row in rows]
    header: list[str | None] = cells[0] if has_header else [None] * width
    # This leaves out the header, and its repeats in files that were joined end to end.
    data = [i for i, row in enumerate(cells) if not has_header or row != header]
    if has_header and _has_pandas_index([row.fields for row in rows]):
        header = ["Unnamed: 0", *header[1:]]  # as pandas names it; "0" may name another column
    rows, cells = [rows[i] for i in data], [cells[i] for i in data]
    for row in rows:
        if "".join(row.fields[len(header) :]).strip():
            raise TorchdropError(
                f"{path}, row {row.number}: it has {len(row.fields)} fields where "
                f"{len(header)} are expected. Put quotes around a text that holds the separator."
            )
    columns = [
        Column(name or str(i), [row[i] if i < len(row) else None for row in cells])
        for i, name in enumerate(header)
    ]
    numbers, widths = [row.number for row in rows], [len(row.fields) for row in rows]
    as_written = partial(_as_written, [column.name for column in columns], rows)
    return Table(
        path, columns, numbers, has_header, widths, notes, left_out, as_written, extent=extent
    )


def _as_written(header: list[str], rows: list[Row]) -> list[Column]:
    values = [row.written or row.fields for row in rows]
    return [
        Column(name, [row[i] or None if i < len(row) else None for row in values])
        for i, name in enumerate(header)
    ]


def without_blanks(rows: list[Row]) -> list[Row]:
    """Return the rows that hold more than spaces."""
    return [row for row in rows if "".join(row.fields).strip()]


def usual_width(rows: list[Row]) -> int:
    """Return the commonest number of fields among the rows that have several, or else 1."""
    widths = Counter(len(row.fields) for row in rows if len(row.fields) > 1)
    return widths.most_common(1)[0][0] if widths else 1


def _find_start(
    rows: Sequence[list[str]], width: int, expected: Collection[str]
) -> tuple[int, bool]:
    """Return how many title rows there are, and whether a header follows them."""
    given = {name_key(name) for name in expected if not name.isdecimal()}
    known = names.KNOWN | given
    top = rows[:MAX_TITLE_ROWS]
    for start, row in enumerate(top):
        has_two_names = len({name_key(cell) for cell in row} & known) >= 2
        if has_two_names and not _names_are_data(rows, start, width, given):
            return start, True
    if _has_pandas_index(rows):
        return 0, True
    if width == 1:  # A short text looks like a name, so only a clear sign makes it a header.
        first, last = rows[0][0].strip(), rows[-1][0].strip()
        is_above_images = is_image_file(Path(last)) and not is_image_file(Path(first))
        return 0, name_key(first) in known or is_above_images
    start = next((i for i, row in enumerate(top) if not _is_title(row, width)), 0)
    body = [row for row in rows[start + 1 :] if row != rows[start]]
    return start, _is_header(rows[start], body, known)


def _has_pandas_index(rows: Sequence[list[str]]) -> bool:
    """Return whether the first column holds row numbers under an empty name, as pandas writes."""
    (corner, *others), *body = rows
    if corner.strip() or not body or not all(name.strip() for name in others):
        return False
    numbers = {row[0].strip() for row in body}
    return len(numbers) == len(body) and all(number.isdecimal() for number in numbers)


def _is_title(row: list[str], width: int) -> bool:
    return len(row) < width or sum(bool(cell.strip()) for cell in row) < min(2, width)


def _names_are_data(rows: Sequence[list[str]], at: int, width: int, given: Collection[str]) -> bool:
    """Return whether a row of names, such as "stars,rating", is data of a table begun above it."""
    above = [row for row in rows[:at] if not _is_title(row, width)]
    if not above:
        return False
    below = [row for row in rows[at + 1 :] if row != rows[at]]
    columns = [{row[i].strip() for row in below if i < len(row)} - {""} for i in range(width)]

    def recurs_below(row: list[str]) -> bool:
        cells = zip(map(str.strip, row), columns, strict=False)
        return any(cell in column and not is_number(cell) for cell, column in cells)

    for cell, column in zip(rows[at], columns, strict=False):
        if column and all(map(is_number, column)) and not is_number(cell.strip()):
            return False
    has_header_above = any(name_key(cell) in names.KNOWN for row in above for cell in row)
    if len({name_key(cell) for cell in rows[at]} & {*names.INPUTS, *names.LABELS, *given}) >= 2:
        return has_header_above and recurs_below(rows[at])
    return has_header_above or any(map(recurs_below, [*above, rows[at]]))


def _is_header(row: list[str], body: Sequence[list[str]], known: Collection[str]) -> bool:
    """Return whether the table's first row names its columns, judging by the rows below it."""
    first = [cell.strip() for cell in row]
    if first == [str(i) for i in range(len(first))]:  # pandas' header for unnamed columns
        return True
    is_above_numbers = is_above_answers = is_like_the_rest = False
    for i, cell in enumerate(first):
        below = Counter(other[i].strip() for other in body if i < len(other))
        del below[""]
        if not cell or not below:
            continue
        if name_key(cell) in known and cell not in below:
            return True
        if all(is_number(value) for value in below):
            is_above_numbers |= not is_number(cell)
            is_like_the_rest |= is_number(cell)
        is_like_the_rest |= cell in below
        is_above_answers |= _is_question_above_answers(cell, below)
    if is_above_numbers or is_like_the_rest:
        return is_above_numbers
    return is_above_answers or all(
        len(cell.split()) <= 3 and not cell.endswith((".", "?", "!")) for cell in first
    )


def _is_question_above_answers(cell: str, below: Counter[str]) -> bool:
    """Return whether a cell is a question or a phrase, and short answers repeat below it."""
    if cell in below or 2 * sum(n for n in below.values() if n > 1) <= below.total():
        return False
    is_question = cell.endswith(("?", ":")) and not any(v.endswith(cell[-1]) for v in below)
    is_list = any(mark in cell for mark in "|;,")  # several labels, in a mix that may be rare
    longest = max(len(value.split()) for value in below)
    return is_question or (not is_list and len(cell.split()) > longest + 2)


def _find_end(rows: list[Row], width: int, start: int, has_header: bool, labelled: bool) -> int:
    """Return the position after the table's last row, where its notes and totals begin."""
    end = len(rows)
    while width > 1 and end > start + 1 and _looks_like_footer(rows[end - 1].fields):
        end -= 1
    body = rows[start + has_header : end]

    @cache
    def column(i: int) -> tuple[set[str], bool]:
        cells = {row.fields[i].strip() for row in body if i < len(row.fields)} - {""}
        return cells, bool(cells) and all(map(is_number, cells))

    while end < len(rows) and _footer_is_data(rows[end], rows[end - 1], column, labelled):
        end += 1
    return end


def _looks_like_footer(fields: list[str]) -> bool:
    first, *rest = [field.strip() for field in fields if field.strip()]
    is_total = re.fullmatch(r"(?i)((grand )?totals?|sum|average|mean):?", first)
    return len(fields) == 1 or (bool(is_total) and all(map(is_number, rest)))


def _footer_is_data(
    row: Row, previous: Row, column: Callable[[int], tuple[set[str], bool]], labelled: bool
) -> bool:
    """Return whether a row is only a text without a label, or a text such as "mean".

    ``column`` gives the values in one of the table's columns, and whether they are all numbers.
    """
    if row.number > previous.number + 1:  # an empty line sets it apart
        return False
    (first, _), *rest = [(i, field.strip()) for i, field in enumerate(row.fields) if field.strip()]
    if column(first)[1]:
        return False
    if not rest:
        return not labelled
    return all(re.fullmatch(r"-?\d+([.,]0)?", cell) and cell in column(i)[0] for i, cell in rest)
