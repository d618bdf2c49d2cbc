"""Reads the cells of scores and of seconds as numbers."""

from __future__ import annotations

import re
from contextlib import suppress

from torchdrop.data.numbers import Written, is_number, parse_numbers
from torchdrop.data.readers import is_delimited
from torchdrop.errors import TorchdropError
from torchdrop.study.comparison.score_tables import words
from torchdrop.study.comparison.score_tables.runs import ScoreCell
from torchdrop.study.comparison.score_tables.sheet import Sheet


def read_values(sheet: Sheet, cells: list[ScoreCell]) -> dict[ScoreCell, float]:
    """Return the number in each cell that has one. All share a decimal mark and a unit."""
    cells = [cell for cell in cells if _has_number(sheet, cell)]
    texts = [sheet.text(cell.row, cell.column) for cell in cells]
    if any(text.endswith("%") for text in texts):
        for cell, text in zip(cells, texts, strict=True):
            if not text.endswith("%") and text.strip("0.,"):
                advice = "Write it on every score or on none."
                raise sheet.error_in(cell.row, f"{text!r} has no percent sign. {advice}")
    is_typed = not is_delimited(sheet.path)
    (values,) = parse_numbers([Written(texts, lambda i: sheet.table.where(cells[i].row), is_typed)])
    # Beside 85,2 a point is read as a thousands separator, but a score is rarely that large.
    if not any("." in text and "," in text for text in texts):  # 1.250,5 shows what a point is
        for cell, text, value in zip(cells, texts, values, strict=True):
            if re.fullmatch(r"-?\d+\.\d{3}", text) and value != float(text):
                raise sheet.error_in(
                    cell.row,
                    f"{text!r} has a point, but other numbers have a decimal comma. Use one of "
                    "them throughout, and no thousands separator.",
                )
    return dict(zip(cells, values, strict=True))


def _has_number(sheet: Sheet, cell: ScoreCell) -> bool:
    """Return False for a failed run's cell, and refuse any other cell without a number."""
    text, name = sheet.text(cell.row, cell.column), sheet.names[cell.column]
    if sheet.table.widths and sheet.table.widths[cell.row] <= cell.column:
        advice = "Add the score, or an empty field for a run that failed."
        raise sheet.error_in(cell.row, f"it ends before the column {name!r}. {advice}")
    if text and not is_number(text) and not words.FAILED.fullmatch(text):
        cause = "is infinite" if words.INFINITE.fullmatch(text) else "is not a number"
        advice = "Give one number, or leave it empty for a run that failed."
        raise sheet.error_in(cell.row, f"{text[:40]!r} in the column {name!r} {cause}. {advice}")
    return is_number(text)


def read_seconds(sheet: Sheet, runs: list[ScoreCell], column: int) -> dict[ScoreCell, float]:
    """Return the runs' durations. A column of dates or clock times is skipped with a note."""
    with suppress(TorchdropError):
        values = read_values(sheet, [run._replace(column=column) for run in runs])
        if all(0 <= value < 1e9 for value in values.values()):  # 31 years or more is a timestamp
            return {cell: value for cell, value in values.items() if value}
    sheet.note(f"skipped the column {sheet.names[column]!r}, which is not plain seconds.")
    return {}
