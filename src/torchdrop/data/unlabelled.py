"""What a trained model is asked about: every row of the input, with or without labels."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from torchdrop.data import names
from torchdrop.data.columns import infer_inputs, with_image_files
from torchdrop.data.formats.delimited import read_delimited
from torchdrop.data.formats.folders import files_under, is_image_file, is_text_file, read_texts
from torchdrop.data.formats.parallel import language_file, read_lines
from torchdrop.data.formats.text import read_text
from torchdrop.data.header import MAX_TITLE_ROWS
from torchdrop.data.numbers import is_number
from torchdrop.data.readers import Reader, find_reader, format_of, read_table, reading
from torchdrop.data.table import Column, Table, clean, holds_images, name_key
from torchdrop.errors import TorchdropError


def read_unlabelled(
    path: Path, trained: Sequence[str], images: bool, text: Sequence[str] = ()
) -> tuple[Table, tuple[int, ...]]:
    """Return the table and its input columns. ``trained`` names those of the training file."""
    if text and len(text) != len(trained):
        raise TorchdropError(
            f"The model reads {len(trained)} column(s) a row, and --text names {len(text)}."
        )
    with reading(path):
        path = path if path.exists() else language_file(path, trained[0]) or path
        reader = _choose_reader(path, images, len(trained) == 1)
    table = read_table(path, [*text, *trained], reader)
    positions = tuple(map(table.find, text)) or _match(table, trained)
    table = with_image_files(table, positions)
    if len(positions) != len(trained) or holds_images(table.columns[positions[0]]) != images:
        reads = "images" if images else "one text" if len(trained) == 1 else "two texts"
        raise TorchdropError(
            f"The model reads {reads} a row, which {path} does not seem to hold. "
            f"Name the input with --text. {table.listing()}"
        )
    for column in (table.columns[i] for i in positions if not images):
        for row, cell in enumerate(column.cells):
            if not isinstance(cell, str | None):
                raise TorchdropError(
                    f"{table.where(row)}: column {column.name!r} should hold one text, "
                    f"not {repr(cell)[:40]}."
                )
    return table, positions


def _choose_reader(path: Path, images: bool, single: bool) -> Reader | None:
    if path.is_dir() or (is_image_file(path) and path.exists()):
        return _read_images if images or not path.is_dir() else _read_text_files
    reader = find_reader(path)
    if single and reader is None and not images:
        return _read_lines
    if reader is read_delimited:
        return _read_column if single else partial(read_delimited, labelled=False)
    return reader


def _match(table: Table, trained: Sequence[str]) -> tuple[int, ...]:
    if len(table.columns) == len(trained) == 1:
        return (0,)
    keys = [name_key(column.name) for column in table.columns]
    if table.has_header and all(name_key(name) in keys for name in trained):
        return tuple(map(table.find, trained))
    filled = [i for i, column in enumerate(table.columns) if any(column.cells)]
    found = tuple(filled) if len(filled) == len(trained) else infer_inputs(table, filled)
    if not table.has_header and set(trained) <= set(map(str, found)):
        found = tuple(map(int, trained))  # the run may have taken one of two, or another order
    chosen = " and ".join(repr(table.columns[i].name) for i in found)
    table.notes.append(f"{table.path}: took the input from column {chosen}. --text names another.")
    return found


def _read_images(path: Path, expected: Collection[str]) -> Table:
    files = [file for file in files_under(path) if is_image_file(file)] if path.is_dir() else [path]
    if not files:
        raise TorchdropError(f"The model reads images, and {path} holds none.")
    return Table(path, [Column("image", files)], range(1, len(files) + 1))


def _read_text_files(path: Path, expected: Collection[str]) -> Table:
    notes: list[str] = []
    if not (files := [file for file in files_under(path) if is_text_file(file)]):
        raise TorchdropError(f"The model reads text, and {path} holds no .txt files.")
    columns = [Column("file", list(map(str, files))), Column("text", read_texts(files, notes))]
    return Table(path, columns, range(1, len(files) + 1), notes=notes)


def _read_lines(path: Path, expected: Collection[str]) -> Table:
    notes: list[str] = []
    lines = read_lines(path, notes)
    return Table(path, [Column("text", lines)], range(1, len(lines) + 1), notes=notes)


def _read_column(path: Path, expected: Collection[str]) -> Table:
    """A file that may have one column only, in which a comma is then part of the text."""
    notes: list[str] = []
    lines = read_text(path, notes).removesuffix("\n").split("\n")
    known = {*names.TEXTS, *(name_key(name) for name in expected if not name.isdecimal())}
    is_plain = format_of(path) == ".txt" and "\t" not in lines[0]
    top = [name_key(line.strip('" ')) for line in lines[: 1 if is_plain else MAX_TITLE_ROWS]]
    if is_plain and not _starts_with_names(path, lines, known):
        return _read_lines(path, expected)
    start = next((i + 1 for i, key in enumerate(top) if key in known), 0)
    if not start:
        table = read_delimited(path, expected, labelled=False)
        # Where only some lines hold a separator, the others must not pass for titles and notes.
        is_even = len(set(table.widths or ())) == 1 and not table.left_out
        keys = {name_key(column.name) for column in table.columns}
        is_named = table.has_header and not keys.isdisjoint({*known, *names.IDS})
        if len(table.columns) > 1 and (is_named or is_even):
            if is_named or not _is_cut_prose(table, lines):
                return table
            notes.append(f"{path}: read each line as one text. If it is a table, add a header.")
        if top[0] in names.LABELS:
            raise TorchdropError(f"{path} has labels, and no column of texts.")
    if start > 1:
        notes.append(f"{path}: skipped {start - 1} row(s) as a title above the table.")
    rest = lines[start:]
    cells = _unquoted(rest[:-1] if rest[-1:] == ["```"] else rest)
    name = lines[start - 1].strip('" ') if start else "text"
    return Table(path, [Column(name, cells)], range(start + 1, start + 1 + len(cells)), notes=notes)


def _starts_with_names(path: Path, lines: list[str], known: set[str]) -> bool:
    """Whether the first line of a .txt file is a header, and not a text that mentions a name."""
    keys = [name_key(field) for field in re.split("[,;|]", lines[0].replace('"', ""))]
    if known.isdisjoint(keys):
        return False
    if len(keys) == 1 or len(set(keys) & (known | names.KNOWN)) > 1:
        return True
    rest = [line for line in lines[1:] if line.strip()]
    if not (spaced := re.search("([,;]) ", lines[0])) or not rest:
        return bool(rest)
    if all(line.count(spaced[1]) == lines[0].count(spaced[1]) for line in rest):
        raise TorchdropError(
            f"{path}, row 1: {lines[0][:60]!r} could be a header or a text. For a table, rename "
            "the file to .csv. For one text a line, add a first line that says: text"
        )
    return False


def _is_cut_prose(table: Table, lines: list[str]) -> bool:
    """Whether the columns only come from each text having as many commas as the others."""
    lines, commas = [line for line in lines if line.strip()], len(table.columns) - 1
    if any(line.count(",") != commas or line.startswith('"') or ',"' in line for line in lines):
        return False
    for column in table.columns:
        cells = set(column.cells)
        if (
            name_key(column.name) in names.KNOWN
            or None in cells
            or 1 < len(cells) <= len(table) / 2
            or all(is_number(cell) or is_image_file(Path(cell)) for cell in cells)
        ):
            return False
    if all(line.count(", ") == commas for line in lines):
        return True
    if table.has_header:
        raise TorchdropError(
            f"{table.path}, row 1: {lines[0][:60]!r} could be a header or a text. For a table, "
            "name its input column with --text. For one text a line, add a first line that "
            "says: text"
        )
    return False


def _unquoted(lines: list[str]) -> list[str | None]:
    """Each line is a cell, except that a quoted cell may go on over several."""
    try:  # with a separator that the text cannot hold
        rows = list(csv.reader(io.StringIO("\n".join(lines)), delimiter="\x00", strict=True))
    except csv.Error:  # then the quotes are text
        return list(map(clean, lines))
    return [clean("".join(row)) for row in rows]
