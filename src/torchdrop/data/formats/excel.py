"""Reads Excel workbooks. ``book.xlsx#Sheet2`` names one of several sheets."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from torchdrop.data.cells import SheetValue
from torchdrop.data.formats.grid import Row, table_from_rows
from torchdrop.data.formats.packing import most_unpacked, too_packed
from torchdrop.data.table import Table, check_padding, name_key
from torchdrop.errors import TorchdropError

ENDINGS = (".xlsx", ".xlsm")
_WIDEST_GAP = 100
"""A longer run of empty columns is closed up: it lies between the table and a stray cell."""
_Cells = dict[int, dict[int, "str | SheetValue"]]
"""A sheet's values, by row number and then by column."""


class _Unsaved(str):
    """A formula for which the file holds no value."""

    __slots__ = ()


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """Split ``book.xlsx#Sheet2`` into the file and the sheet, which is None if none is named."""
    name, mark, sheet = path.name.rpartition("#")
    if mark and name.lower().endswith(ENDINGS) and not path.exists():
        return path.with_name(name), sheet
    return path, None


def read_excel(path: Path, expected: Collection[str]) -> Table:
    """Read the named sheet, or else the only one that holds a table.

    Raises:
        TorchdropError: If the workbook is damaged, or it is not clear which sheet to read.
    """
    file, wanted = split_sheet(path)
    sheets = _read_sheets(file, wanted)
    filled = [name for name, rows in sheets.items() if rows]
    tables = [name for name in filled if _is_table(sheets[name])]
    notes = []
    if len(filled) > 1 and len(tables) == 1:
        notes.append(f"{file}: read the sheet {tables[0]!r}, the only one that holds a table.")
        filled = tables
    if len(filled) > 1:
        raise TorchdropError(
            f"{file} has data in {len(filled)} sheets: {', '.join(map(repr, filled))}. "
            f"Name one, as in '{file}#{filled[0]}'."
        )
    if wanted is not None and name_key(wanted) not in map(name_key, sheets):
        known = ", ".join(map(repr, sheets))
        raise TorchdropError(f"{file} has no sheet {wanted!r}. Its sheets are: {known}.")
    rows = sheets[filled[0]] if filled else []
    table = table_from_rows(path, rows, expected, notes)
    kept = set(table.numbers)
    unsaved = {
        i: row.number
        for row in reversed(rows)
        for i, field in enumerate(row.fields)
        if isinstance(field, _Unsaved) and row.number in kept
    }
    return replace(table, unsaved=unsaved)


def _is_table(rows: list[Row]) -> bool:
    return sum(sum(map(bool, row.fields)) > 1 for row in rows) > 1


def _read_sheets(file: Path, wanted: str | None) -> dict[str, list[Row]]:
    """Return the rows of the wanted sheet, or else of all sheets that are not hidden."""
    with file.open("rb") as opened, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about styles and other things left unread
        try:
            most = most_unpacked(file.stat().st_size)
            if sum(part.file_size for part in ZipFile(opened).infolist()) > most:
                raise too_packed(file, most, "Save the sheet as CSV.")
            return {name: _as_rows(file, cells) for name, cells in _read_cells(opened, wanted)}
        except (TorchdropError, MemoryError):
            raise
        except Exception as error:  # zip, XML and openpyxl each raise types of their own
            raise TorchdropError(
                f"{file} is not a readable workbook ({error}). Save it again as .xlsx, "
                "without a password."
            ) from None


def _read_cells(opened: IO[bytes], wanted: str | None) -> Iterator[tuple[str, _Cells]]:
    from openpyxl import load_workbook

    for sheet in load_workbook(opened, read_only=True, data_only=True).worksheets:
        is_wanted = wanted is not None and name_key(sheet.title) == name_key(wanted)
        is_shown = wanted is None and sheet.sheet_state == "visible"
        cells: _Cells = {}
        blank = set()
        for cell in _stored_cells(sheet) if is_wanted or is_shown else ():
            if cell.value is not None:
                cells.setdefault(cell.row, {})[cell.column] = _value(cell)
            elif cell.data_type != "str":  # which marks a formula that gave an empty text
                blank.add((cell.row, cell.column))
        # Without its formula, a cell that was never calculated looks like a formatted empty one.
        if blank:
            for cell in _stored_cells(load_workbook(opened, read_only=True)[sheet.title]):
                if cell.data_type == "f" and (cell.row, cell.column) in blank:
                    formula = getattr(cell.value, "text", cell.value)
                    cells.setdefault(cell.row, {})[cell.column] = _Unsaved(formula)
        yield sheet.title, cells


def _stored_cells(sheet: Any) -> Iterator[Any]:
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the rows short
    return (cell for row in sheet.iter_rows() for cell in row if cell is not EMPTY_CELL)


def _as_rows(file: Path, cells: _Cells) -> list[Row]:
    """Return the block of cells that are in use, wherever on the sheet it lies."""
    used = {n: [i for i, value in row.items() if _text(value).strip()] for n, row in cells.items()}
    block: list[int] = []
    for column in sorted({column for columns in used.values() for column in columns}):
        is_near = block and column - block[-1] <= _WIDEST_GAP
        block += range(block[-1] + 1 if is_near else column, column + 1)
    numbers = sorted(number for number, columns in used.items() if columns)
    check_padding(file, [len(block), *(len(used[number]) for number in numbers)])
    values = ((n, [cells[n].get(column, "") for column in block]) for n in numbers)
    return [Row(number, list(map(_text, row)), row) for number, row in values]


def _text(value: str | SheetValue) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n") if "\r" in value else value
    return "" if value.is_error else value.text


def _value(cell: Any) -> str | SheetValue:
    text, is_error = _cell_text(cell), cell.data_type == "e"
    is_text = isinstance(cell.value, str) and not is_error
    return text if is_text else SheetValue(text, cell.value, cell.number_format, is_error)


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"  # all that Excel keeps: the rest is rounding noise
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(unescape(str(value)))
