"""Reads fastText's lines: a text, with each of its labels as a word that starts with __label__."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from torchdrop.data.formats.text import read_text
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError

PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){PREFIX}\S+")
_AT_AN_END = re.compile(rf"\A\s*(?:{PREFIX}[^\s,;]+\s+)++(?!{PREFIX})\S|\s{PREFIX}[^\s,;\"]+\s*\Z")
_SAMPLE_LINES, _START_BYTES = 300, 100_000


def holds_fasttext(text: str, may_be_table: bool = True) -> bool:
    """Return whether lines are fastText's, and not a table with such labels in a column."""
    lines = [line for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if line.strip()]
    labelled = [line for line in lines if PREFIX in line and _AT_AN_END.search(line)]
    if not labelled or labelled[0] is not lines[0] or 2 * len(labelled) < len(lines):
        return False
    in_a_cell = re.compile(rf"[,;\"]{PREFIX}|{PREFIX}\S*[,;]\S")
    is_table = all(line.count("\t") == labelled[0].count("\t") > 0 for line in labelled)
    is_table &= not any(re.search(rf"{PREFIX}\S+\t{PREFIX}", line) for line in labelled)
    return not (is_table and may_be_table) and not any(map(in_a_cell.search, lines))


def is_fasttext_file(path: Path) -> bool:
    """Return whether a file of any ending, such as fastText's usual .train, holds its lines."""
    if not path.is_file():
        return False
    with path.open("rb") as file, suppress(TorchdropError):
        start = file.read(_START_BYTES).replace(b"\x00", b"")
        if PREFIX.encode() in start or path.suffix == ".gz":  # or any archive would be read whole
            return holds_fasttext(read_text(path, []), may_be_table=False)
    return False


def read_fasttext(path: Path, expected: Collection[str]) -> Table:
    notes: list[str] = []
    return table_of_lines(path, read_text(path, notes), notes)


def table_of_lines(path: Path, text: str, notes: list[str]) -> Table:
    """Return the columns ``label`` and ``text``."""
    rows = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    labels = [" ".join(_LABEL.findall(line)) or None for _, line in rows]
    # fastText's own scripts leave the comma of the CSV file that they convert.
    texts = [clean(_LABEL.sub("", line).strip().removeprefix(", ")) for _, line in rows]
    columns = [Column("label", labels), Column("text", texts)]
    numbers = [number for number, _ in rows]
    return Table(path, columns, numbers, notes=notes, extent=range(1, numbers[-1] + 1))


def label_names(cell: object) -> list[str] | None:
    """Return the names in a cell such as ``__label__a __label__b``, or None for any other."""
    if not isinstance(cell, str) or not cell.startswith(PREFIX):
        return None
    return [name.strip(" \t,") for name in cell.split(PREFIX)[1:]]
