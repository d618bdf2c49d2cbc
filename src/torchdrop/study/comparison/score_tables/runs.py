"""Finds the runs in a table: the method and the seed that each score belongs to."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from torchdrop.data.table import name_key, some_rows
from torchdrop.errors import TorchdropError
from torchdrop.study.comparison.score_tables import words
from torchdrop.study.comparison.score_tables.sheet import Sheet, check_spec_is_whole
from torchdrop.study.comparison.verdicts import Seed


class ScoreCell(NamedTuple):
    """A run, and the place of one of its numbers."""

    method: str
    seed: Seed
    row: int
    column: int


def rows_of_runs(sheet: Sheet) -> list[int]:
    """Return all rows but empty ones, and a spreadsheet's means and totals."""
    rows, summaries = [], []
    for row in range(len(sheet.table)):
        cells = [sheet.text(row, i) for i in range(len(sheet.names))]
        label = cells[sheet.seed] or next(filter(None, cells), "")
        if words.SUMMARY.fullmatch(name_key(label)):
            summaries.append(sheet.table.numbers[row])
        elif label:
            rows.append(row)
            if sheet.method is not None:
                _check_method(sheet, row, *cells[sheet.method : sheet.method + 2])
    if summaries:
        sheet.note(f"skipped {some_rows(summaries)} as a summary of other rows.")
    return rows


def _check_method(sheet: Sheet, row: int, name: str, following: str = "") -> None:
    # With an empty last field, a spec cut at its comma still fits the header's width.
    check_spec_is_whole(sheet.table.where(row), name, following)
    if words.TOTAL.fullmatch(name_key(name)):
        raise sheet.error_in(
            row,
            f"{name!r} could be a method, or a summary of other rows. "
            "Delete the row, or give the method another name.",
        )


def list_runs(sheet: Sheet, rows: list[int], columns: list[int]) -> list[ScoreCell]:
    """Return a run for each score cell. Names that differ in case or spaces are one method."""
    spellings: dict[str, str] = {}
    runs: dict[tuple[str, Seed], ScoreCell] = {}
    for column, row in ((column, row) for column in columns for row in rows):
        name = sheet.names[column] if sheet.method is None else _required(sheet, row, sheet.method)
        key = "".join(unicodedata.normalize("NFKC", name).split()).casefold()
        method, seed = spellings.setdefault(key, name), _seed(sheet, row)
        if name != method:
            sheet.note(f"read {name!r} as the method {method!r}.")
        first = runs.setdefault((method, seed), ScoreCell(method, seed, row, column))
        if first.column != column:
            raise TorchdropError(
                f"{sheet.path} has two columns for the method {method!r}. Keep or rename one."
            )
        if first.row != row:
            raise sheet.error_in(
                row,
                f"{method!r} has seed {seed} already, in row {sheet.table.numbers[first.row]}. "
                "Keep one row for each run, and give runs with other settings another name.",
            )
    return list(runs.values())


def _required(sheet: Sheet, row: int, column: int) -> str:
    if not (text := sheet.text(row, column)):
        advice = "Fill it in on every row, or delete the row."
        raise sheet.error_in(row, f"{sheet.names[column]!r} is empty. {advice}")
    return text


def _seed(sheet: Sheet, row: int) -> Seed:
    text = _required(sheet, row, sheet.seed)
    if words.FAILED.fullmatch(text):
        raise sheet.error_in(row, f"{text!r} is not a seed. Fill it in, or delete the row.")
    if re.fullmatch(r"[1-9]\d{0,2}([., '\u202f]\d{3}){1,9}", text):  # a spreadsheet's 1,234
        return int(re.sub(r"\D", "", text))
    # pandas writes 1.0 for 1 in a column that has a gap.
    whole = re.fullmatch(r"([+-]?\d{1,30})([.,]00?)?", text)
    return int(whole[1]) if whole else text
