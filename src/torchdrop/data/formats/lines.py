"""Reads one text a line, and tells such a file from a table. Only `predict` accepts it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from torchdrop.data import names
from torchdrop.data.formats import fasttext
from torchdrop.data.formats.delimited import NO_SEPARATOR, split_rows
from torchdrop.data.formats.grid import MAX_TITLE_ROWS, table_from_rows
from torchdrop.data.formats.text import as_one_line, read_raw_lines, read_text
from torchdrop.data.images import is_image_file
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, clean, name_key
from torchdrop.errors import TorchdropError


def read_plain_lines(path: Path, expected: Collection[str]) -> Table:
    """Read every line as one text, with no header and no quoting."""
    notes: list[str] = []
    lines = read_raw_lines(path, notes)
    if fasttext.holds_fasttext("\n".join(lines)):
        return fasttext.table_of_lines(path, "\n".join(lines), notes)
    cells, numbers = list(map(as_one_line, lines)), range(1, len(lines) + 1)
    return _table_of(path, Column("text", cells), lines, numbers, notes)


def _table_of(
    path: Path, column: Column, written: list[str], numbers: Sequence[int], notes: list[str]
) -> Table:
    originals = [Column(column.name, [text or None for text in written])]
    return Table(path, [column], numbers, notes=notes, as_written=originals.copy)


def read_table_or_lines(path: Path, expected: Collection[str], is_txt: bool) -> Table:
    """Read a delimited file that may have only one column, whose commas are then text.

    A .txt file is a table only if its first line has a tab or column names.

    Raises:
        TorchdropError: If the first line could be either a header or a text.
    """
    notes: list[str] = []
    text = read_text(path, notes)
    if fasttext.holds_fasttext(text):
        return fasttext.table_of_lines(path, text, notes)
    lines = text.removesuffix("\n").split("\n")
    text_names = {*names.TEXTS, *(name_key(name) for name in expected if not name.isdecimal())}
    is_plain = is_txt and "\t" not in lines[0]
    if is_plain and not _starts_with_header(path, lines, text_names):
        return read_plain_lines(path, expected)
    top = [name_key(line.strip('" ')) for line in lines[: 1 if is_plain else MAX_TITLE_ROWS]]
    header_line = next((n for n, key in enumerate(top, 1) if key in text_names), 0)
    header_line = header_line or int(top[0] in (*names.HEADINGS, *names.BODIES))
    if not header_line:
        table = table_from_rows(path, split_rows(path, text), expected, [*notes], labelled=False)
        if _has_several_columns(table, lines, text_names, notes):
            return table
        if top[0] in names.LABELS:
            raise TorchdropError(f"{path} has labels, and no column of texts.")
    return _one_column(path, lines, header_line, notes)


def _one_column(path: Path, lines: list[str], header_line: int, notes: list[str]) -> Table:
    """Return the lines below the header as one column. Without a header, ``header_line`` is 0."""
    if header_line > 1:
        notes.append(f"{path}: skipped {header_line - 1} row(s) as a title above the table.")
    name = lines[header_line - 1].strip('" ') if header_line else "text"
    body = lines[header_line : -1 if lines[-1] == "```" else None]  # the end of a Markdown block
    rows = split_rows(path, "\n".join(body), NO_SEPARATOR) if any(body) else []
    texts, numbers = ["".join(row.fields) for row in rows], [header_line + r.number for r in rows]
    return _table_of(path, Column(name, list(map(clean, texts))), texts, numbers, notes)


def _starts_with_header(path: Path, lines: list[str], text_names: set[str]) -> bool:
    """Return whether a .txt file starts with a header, and not a text that mentions a name."""
    keys = [name_key(field) for field in re.split("[,;|]", lines[0].replace('"', ""))]
    if text_names.isdisjoint(keys):
        return False
    if len(keys) == 1 or len(set(keys) & (text_names | names.KNOWN)) > 1:
        return True
    rest = [line for line in lines[1:] if line.strip()]
    if not (spaced := re.search("([,;]) ", lines[0])) or not rest:
        return bool(rest)
    if all(line.count(spaced[1]) == lines[0].count(spaced[1]) for line in rest):
        raise _header_or_text(path, lines[0], "rename the file to .csv")
    return False


def _has_several_columns(
    table: Table, lines: list[str], text_names: set[str], notes: list[str]
) -> bool:
    """Return whether the table's columns are real, and not texts that were cut at their commas."""
    if len(table.columns) < 2:
        return False
    keys = {name_key(column.name) for column in table.columns}
    if table.has_header and not keys.isdisjoint({*text_names, *names.IDS}):
        return True
    # Where only some lines hold a separator, the others are texts too, and not titles or notes.
    if len(set(table.widths or ())) != 1 or table.left_out:
        return False
    lines, commas = [line for line in lines if line.strip()], len(table.columns) - 1
    if any(line.count(",") != commas or line.startswith('"') or ',"' in line for line in lines):
        return True
    if not all(map(_could_be_clauses, table.columns)):
        return True
    if all(line.count(", ") == commas for line in lines):
        notes.append(f"{table.path}: read each line as one text. If it is a table, add a header.")
        return False
    if table.has_header:
        raise _header_or_text(table.path, lines[0], "name its input column with --text")
    return True


def _could_be_clauses(column: Column) -> bool:
    """Return whether a column could hold parts of sentences: no labels, numbers or file names."""
    cells = set(column.cells)
    return not (
        name_key(column.name) in names.KNOWN
        or None in cells
        or 1 < len(cells) <= len(column.cells) / 2
        or all(is_number(cell) or is_image_file(Path(cell)) for cell in cells)
    )


def _header_or_text(path: Path, line: str, advice_for_a_table: str) -> TorchdropError:
    return TorchdropError(
        f"{path}, row 1: {line[:60]!r} could be a header or a text. For a table, "
        f"{advice_for_a_table}. For one text a line, add a first line that says: text"
    )
