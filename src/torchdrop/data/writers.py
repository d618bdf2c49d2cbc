"""Writes a table of results, in the format that the file's ending asks for."""

from __future__ import annotations

import csv
import errno
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torchdrop.data.cells import Number, Records, SheetValue, SparseCells, by_row
from torchdrop.data.images import Stored
from torchdrop.data.table import MAX_PADDING, Column
from torchdrop.errors import TorchdropError
from torchdrop.storage import write_atomically

# A sign before digits alone is an amount or a phone number, and @ before a word is a mention.
_FORMULA = re.compile(r"\s*(=|@.*[(|]|[+-](?![\d\s.,()/%$\u20ac\xa3\xa5-]*\Z))", re.DOTALL)
_NUMBER = re.compile(r"[+-]?[\d.,]+[eE][+-]?\d+")
_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CELL = 1_048_575, 16_384, 32_767
_WIDEST_COLUMN = 80
# XML cannot hold these, so Excel spells them as _x001B_. A text of that form is escaped in turn.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_destination(path: Path) -> None:
    """Check, before any work is done, that results can be written to ``path``.

    Raises:
        TorchdropError: If its ending is unknown, it is a folder, or it lies below a file.
    """
    if path.suffix.lower() not in _FORMATS:
        raise TorchdropError(f"--out {path} must end in {', '.join(_FORMATS)}.")
    with _explain_write_errors(path):
        if path.is_dir():
            raise TorchdropError(f"--out {path} is a folder. Name a file.")
        above = next(folder for folder in path.absolute().parents if folder.exists())
        if not above.is_dir():
            raise TorchdropError(f"--out {path} cannot be written: {above} is a file.")


def check_fit(path: Path | None, columns: list[Column]) -> None:
    """Check, before any work is done, that the columns fit in ``path``, or else in a CSV file."""
    ending = ".csv" if path is None else path.suffix.lower()
    sparse = [column.cells for column in columns if isinstance(column.cells, SparseCells)]
    lacking = sum(len(cells) - len(cells.present) for cells in sparse)
    if ending not in (".jsonl", ".txt") and lacking > MAX_PADDING:
        raise TorchdropError(
            f"The rows have {len(columns):,} different keys, so a table of them would have over "
            f"{MAX_PADDING:,} empty cells. Write a .jsonl file with --out."
        )
    if ending == ".xlsx" and (len(columns[0].cells) > _EXCEL_ROWS or len(columns) > _EXCEL_COLUMNS):
        raise TorchdropError("There are more rows or columns than Excel holds. Write a .csv file.")


def write_columns(path: Path, columns: list[Column]) -> None:
    """Write the columns to ``path`` atomically, creating its folder if needed.

    Raises:
        TorchdropError: If the path cannot be written, or the rows do not fit in a workbook.
        OSError: If the disk is full.
    """
    content = _FORMATS[path.suffix.lower()](columns)
    if isinstance(content, str):  # half an emoji has no UTF-8, and is spelt as JSON spells it
        content = content.encode(errors="backslashreplace")
    with _explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a full disk is no fault of the path
            raise
        raise TorchdropError(
            f"--out {path} cannot be written: {error.strerror or error}. Choose another file."
        ) from None


def as_csv(columns: list[Column], separator: str = ",") -> str:
    """Return the columns as CSV text with a header. No cell can run as a spreadsheet formula."""
    lines: list[str] = []
    # The writer quotes a lone \r only if its line end has one. Unquoted, that starts a new row.
    sink = SimpleNamespace(write=lines.append)
    writer = csv.writer(sink, delimiter=separator, lineterminator="\r\n")
    writer.writerows([_escape_formula(_flatten(cell)) for cell in row] for row in _rows(columns))
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def _as_jsonl(columns: list[Column]) -> str:
    objects: list[dict[str, Any]] = [{} for _ in columns[0].cells]
    for column in columns:
        for row, cell in by_row(column.cells):
            objects[row][column.name] = _serialisable(cell)
    return "".join(_json(one) + "\n" for one in objects)


def _json(value: Any) -> str:
    """As `json.dumps`, which cannot write a number in the digits that it came in."""
    if isinstance(value, SheetValue):
        return _json(value.text if isinstance(value.value, date) else value.value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(str(k))}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, Number | Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_lines(columns: list[Column]) -> str:
    """Return only the predictions, one a line, as sacreBLEU and similar tools read them."""
    cells = next(column.cells for column in columns if column.name == "prediction")
    lines = ("" if cell is None else str(_flatten(cell)) for cell in cells)
    return "".join(" ".join(line.splitlines()) + "\n" for line in lines)


def _as_workbook(columns: list[Column]) -> bytes:
    from openpyxl import Workbook

    book, buffer = Workbook(), io.BytesIO()
    for number, row in enumerate(_rows(columns), 1):
        for position, given in enumerate(row, 1):
            value = _sheet_value(given)
            if number > _EXCEL_ROWS + 1 or len(str(value)) > _EXCEL_CELL:
                raise TorchdropError(f"Row {number:,} does not fit in Excel. Write a .csv file.")
            cell = book.active.cell(number, position, value)
            if isinstance(given, SheetValue):
                cell.number_format = given.number_format
            elif isinstance(value, str):
                cell.data_type = "s"
    book.active.freeze_panes = "A2"
    for cells in book.active.iter_cols(max_row=min(book.active.max_row, 200)):
        width = max(len(str(cell.value or "")) for cell in cells)
        book.active.column_dimensions[cells[0].column_letter].width = min(width + 2, _WIDEST_COLUMN)
    book.save(buffer)
    return buffer.getvalue()


def _sheet_value(cell: Any) -> Any:
    """Return the value that a workbook holds for a cell: text, where nothing else is exact."""
    if isinstance(cell, SheetValue):
        return cell.value
    if cell is None or isinstance(cell, bool) or (isinstance(cell, float) and math.isfinite(cell)):
        return cell
    if isinstance(cell, date | time | timedelta) and getattr(cell, "tzinfo", None) is None:
        return cell
    if isinstance(cell, int | Number | Decimal):
        number = float(text := str(cell))
        if len(text) < 40 and Decimal(f"{number:.15g}") == Decimal(text):  # Excel keeps 15 digits
            return number
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", str(_flatten(cell)))


def _rows(columns: list[Column]) -> list[list[Any]]:
    rows = zip(*(column.cells for column in columns), strict=True)
    return [[column.name for column in columns], *(list(map(_serialisable, row)) for row in rows)]


def _serialisable(cell: Any) -> Any:
    if isinstance(cell, Path):  # a name may hold bytes that are in no encoding
        return str(cell).encode("utf-8", "replace").decode()
    return "(image)" if isinstance(cell, Stored) else cell


def _flatten(cell: Any) -> Any:
    if isinstance(cell, SheetValue):
        return cell.text
    is_list = isinstance(cell, list) and not isinstance(cell, Records)
    if is_list and all(isinstance(item, str) for item in cell):
        return "|".join(cell)
    return _json(cell) if isinstance(cell, list | dict | bool) else cell


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{cell}" if is_formula(cell) else cell


def is_formula(cell: Any) -> bool:
    return bool(isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell))


_FORMATS: dict[str, Callable[[list[Column]], str | bytes]] = {
    ".csv": as_csv,
    ".tsv": partial(as_csv, separator="\t"),
    ".jsonl": _as_jsonl,
    ".xlsx": _as_workbook,
    ".txt": _as_lines,
}
