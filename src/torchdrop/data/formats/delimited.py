"""Reads CSV and TSV files. CleverCSV scores the dialects, and the `csv` module splits the rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchdrop.data.formats import fasttext
from torchdrop.data.formats.grid import Row, table_from_rows, usual_width, without_blanks
from torchdrop.data.formats.text import read_text
from torchdrop.data.table import Table
from torchdrop.errors import TorchdropError

NO_SEPARATOR = "\x00"
"""The separator of a file with one column. `read_text` leaves no NUL in a text."""

# Pairs of a separator and a quote character. The first wins a tie, so commas, which also occur
# in prose and in numbers, come late. Only tab-separated files are often written without quoting.
_DIALECTS = (("\t", '"'), ("\t", ""), (";", '"'), (",", '"'), ("|", '"'))
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 300, 1_000_000
_QUOTED_FIELD = r'"(?:[^"]|"")*+"'


class _BadQuoteError(Exception):
    """The `csv` module rejected the row with this ``number``."""

    def __init__(self, number: int, cause: csv.Error) -> None:
        super().__init__(number, cause)
        self.number, self.cause = number, cause


def read_delimited(path: Path, expected: Collection[str], labelled: bool = True) -> Table:
    """Read a CSV or TSV file. The arguments are those of `table_from_rows`."""
    notes: list[str] = []
    if fasttext.holds_fasttext(text := read_text(path, notes)):
        return fasttext.table_of_lines(path, text, notes)
    separator, text = _find_separator(text)
    table = table_from_rows(path, split_rows(path, text, separator), expected, notes, labelled)
    return replace(table, separator=separator)


def split_rows(path: Path, text: str, separator: str | None = None) -> list[Row]:
    """Split a file's text into rows of fields, blank rows included.

    Without ``separator``, Excel's ``sep=`` line gives it, or else it is detected.

    Raises:
        TorchdropError: If a quote is not closed, and the quotes cannot be plain text.
    """
    if not separator:
        separator, text = _find_separator(text)
    plain = _split_plain(text, separator)
    if '"' not in text:
        return plain
    try:
        quoted = _split_leniently(text, separator)
    except _BadQuoteError as error:
        if separator in ("\t", NO_SEPARATOR) or _have_one_width(without_blanks(plain)):
            return plain
        raise TorchdropError(
            f"{path}, row {error.number}: a quoted field is not closed properly ({error.cause}). "
            'Inside quotes, write a quote twice: "she said ""no""".'
        ) from None
    if separator == "\t" and _quotes_are_text(without_blanks(plain), without_blanks(quoted)):
        return plain
    # A spreadsheet counts rows, and a row with a line break in a cell takes several lines.
    rows = enumerate(_with_leading_spaces(quoted, text, separator), 1)
    return [row._replace(number=number) for number, row in rows]


def _with_leading_spaces(rows: list[Row], text: str, separator: str) -> list[Row]:
    """Add each row's fields as they were written, where splitting skipped leading spaces."""
    if not re.search(f"(?m)(^|{re.escape(separator)}) ", text):
        return rows
    written = {row.number: row.fields for row in _split_quoted(text, separator, skip_spaces=False)}
    return [
        row._replace(written=fields)
        if (fields := written.get(row.number, row.fields)) != row.fields
        and [field.lstrip(" ") for field in fields] == [field.lstrip(" ") for field in row.fields]
        else row
        for row in rows
    ]


def _find_separator(text: str) -> tuple[str, str]:
    """Return the separator, and the text without any line that declares it."""
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text):  # Excel counts it as no row
        return declared[1], text[declared.end() :]
    return _detect_separator(text), text


def _detect_separator(text: str) -> str:
    lines = text[:_SAMPLE_CHARACTERS].split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    lines = [line for line in lines if line.strip()]
    return max(_DIALECTS, key=lambda dialect: _score(lines, *dialect))[0]


def _score(lines: list[str], separator: str, quote: str) -> float:
    """Score a dialect by how many rows it splits, and by CleverCSV's measure of their regularity.

    `clevercsv.Detector` is not used whole, because it takes labels such as ``cat|dog|bird`` for
    three columns, and is misled by titles and footers.
    """
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    rows = (_split_quoted if quote else _split_plain)("\n".join(lines), separator)
    if (width := usual_width(rows)) == 1:
        return 0.0
    ends = [row.number - 1 for row in rows[1:]] + [len(lines)]
    split = [
        "\n".join(lines[row.number - 1 : end]).rstrip(separator)
        for row, end in zip(rows, ends, strict=True)
        if len(row.fields) > 1
    ]
    regularity = pattern_score("\n".join(split), SimpleDialect(separator, quote, ""))
    regularity *= width / (width - 1)  # cancels CleverCSV's bonus for more columns
    return round((len(split) + regularity) / len(rows), 6)


def _split_plain(text: str, separator: str) -> list[Row]:
    """Split the text, taking quotes for ordinary characters."""
    lines = text.removesuffix("\n").split("\n")
    return [Row(number, line.split(separator)) for number, line in enumerate(lines, 1)]


def _split_quoted(text: str, separator: str, skip_spaces: bool = True, **options: Any) -> list[Row]:
    """Split the text as a CSV writer quotes it. ``options`` go to `csv.reader`."""
    # No field can reach this limit. `read_table` refuses long cells, in every format alike.
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, **options)
    rows, number = [], 1
    try:
        for fields in reader:
            rows.append(Row(number, fields))
            number = reader.line_num + 1
    except csv.Error as error:
        raise _BadQuoteError(len(rows) + 1, error) from None
    return rows


def _split_leniently(text: str, separator: str) -> list[Row]:
    """Split quoted text, also allowing spaces after a closing quote, and ``\\"`` for a quote."""
    try:
        return _split_quoted(text, separator, strict=True)
    except _BadQuoteError:
        if separator in ("\t", NO_SEPARATOR):
            raise
        edge = re.escape(separator)
        trimmed = re.sub(rf"(?m)(?:^|(?<={edge})) *({_QUOTED_FIELD}) *(?={edge}|$)", r"\1", text)
        if trimmed != text:
            return _split_quoted(trimmed, separator, strict=True)
        if '\\"' in text:
            return _split_quoted(text, separator, strict=True, escapechar="\\")
        raise


def _have_one_width(rows: list[Row]) -> bool:
    """Return whether all rows are equally wide, apart from titles above and notes below."""
    wide = [i for i, row in enumerate(rows) if len(row.fields) > 1]
    return bool(wide) and len({len(row.fields) for row in rows[wide[0] : wide[-1] + 1]}) == 1


def _quotes_are_text(plain: list[Row], quoted: list[Row]) -> bool:
    """Return whether a TSV file's quotes belong to its texts, given both ways to split it.

    A CSV writer quotes every field that holds a quote, and GLUE's files quote none. This looks at
    the whole file, since the first quote may come late, and a wrong choice merges rows.
    """
    if not _have_one_width(plain):
        return False
    if not _have_one_width(quoted):
        return True
    fields = [field.strip() for row in plain for field in row.fields if '"' in field]
    enclosed = [field for field in fields if re.fullmatch(_QUOTED_FIELD, field)]
    if len(enclosed) == len(fields) or any('""' in field[1:-1] for field in enclosed):
        return False
    # A line break in a quoted first or last field leaves a plain row with only one field.
    return usual_width(plain) == usual_width(quoted) and all(len(row.fields) > 1 for row in plain)
