"""Reads Excel workbooks. ``book.xlsx#Sheet2`` names one of several sheets."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from torchdrop.data.formats.grid import Row, table_from_rows, without_blanks
from torchdrop.data.table import Table, name_key
from torchdrop.errors import TorchdropError

ENDINGS = (".xlsx", ".xlsm")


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
    return table_from_rows(path, sheets[filled[0]] if filled else [], expected, notes)


def _is_table(rows: list[Row]) -> bool:
    return sum(sum(map(bool, row.fields)) > 1 for row in rows) > 1


def _read_sheets(file: Path, wanted: str | None) -> dict[str, list[Row]]:
    """Return the rows of the wanted sheet, or else of all sheets that are not hidden."""
    from openpyxl import load_workbook

    with file.open("rb") as opened, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about styles and other things left unread
        try:
            sheets = {}
            for sheet in load_workbook(opened, read_only=True, data_only=True).worksheets:
                is_wanted = wanted is not None and name_key(sheet.title) == name_key(wanted)
                is_shown = wanted is None and sheet.sheet_state == "visible"
                sheets[sheet.title] = _used_rows(sheet) if is_wanted or is_shown else []
        except Exception as error:  # zip, XML and openpyxl each raise types of their own
            raise TorchdropError(
                f"{file} is not a readable workbook ({error}). Save it again as .xlsx, "
                "without a password."
            ) from None
    return sheets


def _used_rows(sheet: Any) -> list[Row]:
    """Return the block of cells that are in use, wherever on the sheet it lies."""
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the rows short
    rows = [Row(n, list(map(_cell_text, cells))) for n, cells in enumerate(sheet.iter_rows(), 1)]
    rows = without_blanks(rows)
    used = {i for row in rows for i, field in enumerate(row.fields) if field.strip()}
    block = range(min(used, default=0), max(used, default=0) + 1)
    return [
        Row(row.number, [row.fields[i] if i < len(row.fields) else "" for i in block])
        for row in rows
    ]


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"  # all that Excel keeps: the rest is rounding noise
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(unescape(str(value))).replace("\r\n", "\n")
