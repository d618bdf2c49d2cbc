"""Reads CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from torchdrop.data.formats.text import read_text
from torchdrop.data.table import Column, Table, clean, name_key
from torchdrop.errors import TorchdropError

ENDINGS = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes")
WORD_NAMES = ("tokens", "words", "token", "word")
TAG_NAMES = ("nertags", "nertag", "ner", "tags", "labels", "tag", "label")
"""Names of columns, in the form that `name_key` returns. An earlier name is preferred."""
TAG = re.compile(r"[Oo]|([BIESLUMbi])[-_](.+)|([BIESLUM])")
"""Matches an entity tag. Its groups are the prefix and the type, or else a prefix alone."""

_ANY_TAG = re.compile(rf"{TAG.pattern}|\w+[-_][BIESLU]")
_SAMPLE_LINES = 2000
_FIRST_NUMBER = re.compile(r"1|1-\d+|0\.1")
_NO_WORD = re.compile(r"\d+[-.]\d+")
"""CoNLL-U numbers a contraction as 1-2, and a word that is only implied as 1.1."""
_EMPTY_CELLS = re.compile(r'""([ \t]"")+')
_QUOTED = re.compile(r'"(?:[^"]|"")+"')


def read_conll(path: Path, expected: Collection[str]) -> Table:
    """Read each sentence as a row, in which each cell lists one field of every word.

    A row's number is the line of its first word.

    Raises:
        TorchdropError: If a line has more or fewer fields than most lines have.
    """
    notes: list[str] = []
    text = read_text(path, notes)
    lines = [_split(line) for line in text.split("\n")]
    plain = [fields for fields in lines if fields and not fields[0].startswith("#")]
    width = _usual_width(plain or lines)
    last_fields = {fields[-1] for fields in plain}
    header: list[str] | None = None
    numbers: list[int] = []
    sentences: list[list[list[str]]] = []
    is_between = True
    for number, fields in enumerate(lines, 1):
        if not fields or "-DOCSTART-" in fields:
            is_between = True
        elif is_between and _is_comment(fields, width, last_fields):
            continue
        elif len(fields) != width:
            raise TorchdropError(
                f"{path}, line {number}: {' '.join(fields)[:60]!r} has {len(fields)} field(s), and "
                f"most lines have {width}. Put one word and its tag on each line, and an empty "
                "line after each sentence. Use tabs between them if a word holds a space."
            )
        elif not sentences and header is None and _is_header(fields):
            header = [field.strip('"') for field in fields]
        else:
            if is_between:
                numbers.append(number)
                sentences.append([])
            sentences[-1].append(fields)
            is_between = False
    if width > 2 and all(_FIRST_NUMBER.fullmatch(words[0][0]) for words in sentences):
        sentences = [[f for f in words if not _NO_WORD.fullmatch(f[0])] for words in sentences]
    columns = [
        Column(name, [[fields[i] for fields in sentence] for sentence in sentences])
        for i, name in enumerate(header or map(str, range(width)))
    ]
    return Table(
        path,
        list(map(_unquote, columns)),
        numbers,
        header is not None,
        notes=notes,
        has_word_rows=True,
    )


def holds_conll(path: Path) -> bool:
    """Return whether a text file's first lines have words and entity tags, whatever its ending."""
    lines = read_text(path, []).split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    rows = [fields for line in lines if (fields := line.split()) and line[0] != "#"]
    width = _usual_width(rows)
    tagged = sum(len(row) == width and any(map(_ANY_TAG.fullmatch, row)) for row in rows)
    # The prefixes alone, such as "I", are words too.
    return width > 1 and tagged > len(rows) / 2 and any("O" in row for row in rows)


def _split(line: str) -> list[str]:
    """Return a line's fields, or none if it is empty. Between tabs, a word may hold spaces."""
    line = line.rstrip(" \t").lstrip(" \ufeff")
    if clean(line) is None or _EMPTY_CELLS.fullmatch(line):
        return []
    return re.split(r" *\t[ \t]*" if "\t" in line else " +", line)


def _usual_width(lines: list[list[str]]) -> int:
    widths = Counter(len(fields) for fields in lines if fields)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _is_comment(fields: list[str], width: int, last_fields: set[str]) -> bool:
    """Return whether a line above a sentence is a comment, and not a word such as a hashtag."""
    first, last = fields[0], fields[-1]
    if not first.startswith("#"):
        return False
    if len(fields) == width and (width == 1 or last in last_fields or TAG.fullmatch(last)):
        return False
    # A hashtag that lacks its tag is a mistake, and must not vanish.
    return len(fields) > width or not first.strip("#") or " " in first or "=" in first


def _is_header(fields: list[str]) -> bool:
    keys = {name_key(field.strip('"')) for field in fields}
    return not keys.isdisjoint(TAG_NAMES) and not keys.isdisjoint(("text", *WORD_NAMES))


def _unquote(column: Column) -> Column:
    """Remove the quotes that a spreadsheet adds, if every field with a quote is quoted."""
    quoted = {field for cell in column.cells for field in cell if '"' in field}
    if not quoted or not all(map(_QUOTED.fullmatch, quoted)):
        return column
    bare = {field: field[1:-1].replace('""', '"') for field in quoted}
    return Column(column.name, [[bare.get(f, f) for f in cell] for cell in column.cells])
