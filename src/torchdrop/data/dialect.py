"""Delimited text to fields: which separator a file uses, and whether its quotes are markup."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from torchdrop.data.limits import MAX_FIELD
from torchdrop.errors import TorchdropError

# In order of preference: commas also turn up in prose and in numbers, so they lose a tie.
_SEPARATORS = "\t;,|"
_QUOTED = r'"(?:[^"]|"")*+"'


class Row(NamedTuple):
    number: int
    fields: list[str]


class _BadQuoteError(Exception):
    """Its arguments are the row's number and the parser's complaint."""


def split_rows(path: Path, text: str) -> list[Row]:
    """Return the rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text, candidate))
    bare = _bare(text, separator)
    if '"' not in text:
        return bare
    try:
        quoted = _quoted_leniently(text, separator)
    except _BadQuoteError as error:
        if separator == "\t" or _is_even(bare):
            return bare
        number, cause = error.args
        if "field limit" in cause:
            raise TorchdropError(
                f"{path}, row {number}: a field is over the limit of {MAX_FIELD:,} characters. "
                "Shorten it, or close its quote."
            ) from None
        raise TorchdropError(
            f"{path}, row {number}: a quoted field is not closed properly ({cause}). "
            'Inside quotes, write a quote twice: "she said ""no""".'
        ) from None
    return bare if _quotes_are_text(bare, quoted, separator) else quoted


def usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.fields) for row in rows if len(row.fields) > 1)
    return widths.most_common(1)[0][0] if widths else 1


def _bare(text: str, separator: str) -> list[Row]:
    lines = enumerate(text.split("\n"), 1)
    return [
        Row(n, line.split(separator)) for n, line in lines if line.replace(separator, "").strip()
    ]


def _quoted(text: str, separator: str, **options: Any) -> list[Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)
    rows, number = [], 1
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                rows.append(Row(number, fields))
            number = reader.line_num + 1
    except csv.Error as error:
        raise _BadQuoteError(number, str(error)) from None
    return rows


def _quoted_leniently(text: str, separator: str) -> list[Row]:
    """Also allow spaces after a closing quote, and quotes escaped by a backslash."""
    try:
        return _quoted(text, separator, strict=True)
    except _BadQuoteError:
        if separator == "\t":
            raise
        edge = re.escape(separator)
        tight = re.sub(rf"(?m)(?:^|(?<={edge})) *({_QUOTED}) *(?={edge}|$)", r"\1", text)
        if tight != text:
            return _quoted(tight, separator, strict=True)
        if '\\"' in text:
            return _quoted(text, separator, strict=True, escapechar="\\")
        raise


def _fit(text: str, separator: str) -> float:
    """The share of the first rows that this separator cuts into the same number of fields."""
    sample = "\n".join(text.split("\n", 300)[:300])
    try:
        readings = [_quoted(sample, separator)]
    except _BadQuoteError:
        readings = []
    if separator == "\t":
        readings.append(_bare(sample, separator))
    shares = [0.0]
    for rows in readings:
        if (width := usual_width(rows)) > 1:
            even = sum(len(row.fields) == width for row in rows)
            cut = sum(len(row.fields) > 1 for row in rows)
            shares.append((even + cut) / len(rows) / 2)
    return max(shares)


def _is_even(rows: list[Row]) -> bool:
    """Whether all rows are equally wide, once titles above and below are left out."""
    wide = [i for i, row in enumerate(rows) if len(row.fields) > 1]
    return bool(wide) and len({len(row.fields) for row in rows[wide[0] : wide[-1] + 1]}) == 1


def _quotes_are_text(bare: list[Row], quoted: list[Row], separator: str) -> bool:
    """A writer that quotes does so for every field that holds a quote; GLUE's does for none."""
    if separator != "\t" or not _is_even(bare):
        return False
    if not _is_even(quoted):
        return True
    fields = [field.strip() for row in bare for field in row.fields if '"' in field]
    whole = [field for field in fields if re.fullmatch(_QUOTED, field)]
    if len(whole) == len(fields) or any('""' in field[1:-1] for field in whole):
        return False
    # A line break inside a quoted first or last field can leave the bare reading even too.
    return usual_width(bare) == usual_width(quoted) and sum(
        len(row.fields) > 1 for row in bare
    ) == len(bare)
