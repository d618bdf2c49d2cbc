"""Writes a table of results, in the format that the file's ending asks for."""

from __future__ import annotations

import csv
import errno
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torchdrop.data.images import Stored
from torchdrop.data.table import Column, Records
from torchdrop.errors import TorchdropError
from torchdrop.storage import write_atomically

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")
_EXCEL_ROWS, _EXCEL_CELL = 1_048_575, 32_767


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


def write_columns(path: Path, columns: list[Column]) -> None:
    """Write the columns to ``path`` atomically, creating its folder if needed.

    Raises:
        TorchdropError: If the path cannot be written, or the rows do not fit in a workbook.
        OSError: If the disk is full.
    """
    content = _FORMATS[path.suffix.lower()](columns)
    with _explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content if isinstance(content, bytes) else content.encode())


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
    header, *rows = _rows(columns)
    objects = (dict(zip(header, row, strict=True)) for row in rows)
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in objects)


def _as_lines(columns: list[Column]) -> str:
    """Return only the predictions, one a line, as sacreBLEU and similar tools read them."""
    cells = next(column.cells for column in columns if column.name == "prediction")
    lines = ("" if cell is None else str(_flatten(cell)) for cell in cells)
    return "".join(" ".join(line.splitlines()) + "\n" for line in lines)


def _as_workbook(columns: list[Column]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book, buffer = Workbook(), io.BytesIO()
    for number, row in enumerate(_rows(columns), 1):
        for position, value in enumerate(map(_flatten, row), 1):
            if number > _EXCEL_ROWS or len(str(value)) > _EXCEL_CELL:
                raise TorchdropError(f"Row {number:,} does not fit in Excel. Write a .csv file.")
            cell = book.active.cell(number, position)
            if isinstance(value, str):
                cell.value, cell.data_type = ILLEGAL_CHARACTERS_RE.sub(" ", value), "s"
            else:
                cell.value = value
    book.save(buffer)
    return buffer.getvalue()


def _rows(columns: list[Column]) -> list[list[Any]]:
    rows = zip(*(column.cells for column in columns), strict=True)
    return [[column.name for column in columns], *(list(map(_serialisable, row)) for row in rows)]


def _serialisable(cell: Any) -> Any:
    if isinstance(cell, Path):  # a name may hold bytes that are in no encoding
        return str(cell).encode("utf-8", "replace").decode()
    return "(image)" if isinstance(cell, Stored) else cell


def _flatten(cell: Any) -> Any:
    is_list = isinstance(cell, list) and not isinstance(cell, Records)
    if is_list and all(isinstance(item, str) for item in cell):
        return "|".join(cell)
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


_FORMATS: dict[str, Callable[[list[Column]], str | bytes]] = {
    ".csv": as_csv,
    ".tsv": partial(as_csv, separator="\t"),
    ".jsonl": _as_jsonl,
    ".xlsx": _as_workbook,
    ".txt": _as_lines,
}
