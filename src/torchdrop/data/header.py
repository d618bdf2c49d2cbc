"""Where a delimited file's table starts, and whether its first row names the columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from torchdrop.data import names
from torchdrop.data.formats.folders import is_image_file
from torchdrop.data.numbers import is_number
from torchdrop.data.table import name_key

MAX_TITLE_ROWS = 20


def find_start(
    rows: Sequence[list[str]], width: int, expected: Collection[str]
) -> tuple[int, bool]:
    """Return how many title rows there are, and whether a header follows them."""
    given = {name_key(name) for name in expected if not name.isdecimal()}
    known = names.KNOWN | given
    top = rows[:MAX_TITLE_ROWS]
    for start, row in enumerate(top):
        if len({name_key(cell) for cell in row} & known) >= 2 and not _is_data(
            rows, start, width, given
        ):
            return start, True
    if heads_an_index(rows):
        return 0, True
    if width == 1:  # nothing tells a short text from a name, and no text may be lost
        first, last = rows[0][0].strip(), rows[-1][0].strip()
        heads_images = is_image_file(Path(last)) and not is_image_file(Path(first))
        return 0, name_key(first) in known or heads_images
    start = next((i for i, row in enumerate(top) if not _is_title(row, width)), 0)
    body = rows[start + 1 :]
    return start, _is_header(rows[start], [row for row in body if row != rows[start]], known)


def heads_an_index(rows: Sequence[list[str]]) -> bool:
    """Whether the first column is pandas' row numbers, over which it leaves the header empty."""
    (corner, *others), *body = rows
    if corner.strip() or not body or not all(name.strip() for name in others):
        return False
    numbers = {row[0].strip() for row in body}
    return len(numbers) == len(body) and all(number.isdecimal() for number in numbers)


def _is_title(row: list[str], width: int) -> bool:
    return len(row) < width or sum(bool(cell.strip()) for cell in row) < min(2, width)


def _is_data(rows: Sequence[list[str]], at: int, width: int, given: Collection[str]) -> bool:
    """Whether a row of words such as "stars" and "rating" is in a table that began above it."""
    above = [row for row in rows[:at] if not _is_title(row, width)]
    if not above:
        return False
    below = [row for row in rows[at + 1 :] if row != rows[at]]
    columns = [{row[i].strip() for row in below if i < len(row)} - {""} for i in range(width)]

    def recurs(row: list[str]) -> bool:
        cells = zip(map(str.strip, row), columns, strict=False)
        return any(cell in column and not is_number(cell) for cell, column in cells)

    for cell, column in zip(rows[at], columns, strict=False):
        if column and all(map(is_number, column)) and not is_number(cell.strip()):
            return False
    is_headed = any(name_key(cell) in names.KNOWN for row in above for cell in row)
    if len({name_key(cell) for cell in rows[at]} & {*names.INPUTS, *names.LABELS, *given}) >= 2:
        return is_headed and recurs(rows[at])
    return is_headed or any(map(recurs, [*above, rows[at]]))


def _heads_classes(cell: str, below: Counter[str]) -> bool:
    """Whether a cell is a question or a phrase over short answers that repeat."""
    if cell in below or 2 * sum(n for n in below.values() if n > 1) <= below.total():
        return False
    is_question = cell.endswith(("?", ":")) and not any(v.endswith(cell[-1]) for v in below)
    is_list = any(mark in cell for mark in "|;,")  # several labels, in a mix that may be rare
    longest = max(len(value.split()) for value in below)
    return is_question or (not is_list and len(cell.split()) > longest + 2)


def _is_header(row: list[str], body: Sequence[list[str]], known: Collection[str]) -> bool:
    first = [cell.strip() for cell in row]
    if first == [str(i) for i in range(len(first))]:  # how pandas heads unnamed columns
        return True
    heads_numbers = heads_classes = is_like_the_rest = False
    for i, cell in enumerate(first):
        below = Counter(other[i].strip() for other in body if i < len(other))
        del below[""]
        if not cell or not below:
            continue
        if name_key(cell) in known and cell not in below:
            return True
        if all(is_number(value) for value in below):
            heads_numbers |= not is_number(cell)
            is_like_the_rest |= is_number(cell)
        is_like_the_rest |= cell in below
        heads_classes |= _heads_classes(cell, below)
    if heads_numbers or is_like_the_rest:
        return heads_numbers
    return heads_classes or all(
        len(cell.split()) <= 3 and not cell.endswith((".", "?", "!")) for cell in first
    )
