"""Parses numbers as people write them. The decimal mark is chosen for a whole column at once."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchdrop.errors import TorchdropError

_WITH_POINT = re.compile(r"[+-]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_SWAP = str.maketrans(".,", ",.")


class Written(NamedTuple):
    """One file's column of numbers, still as text."""

    cells: Sequence[str]
    where: Callable[[int], str]
    """Names a cell's file and row."""
    is_typed: bool
    """Whether the format stores numbers as such, so that a point is a decimal point."""
    separator: str | None = None
    """Between the file's fields. Semicolons are usual where the decimal mark is a comma."""


def _normalise(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).removesuffix("%").rstrip()
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text).replace("\u2212", "-")


def _read(text: str, comma: bool) -> float | None:
    text = _normalise(text).translate(_SWAP) if comma else _normalise(text)
    value = float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    """Return whether the text is a finite number, with a decimal point or a decimal comma."""
    return _read(text, comma=False) is not None or _read(text, comma=True) is not None


def parse_numbers(
    columns: Sequence[Written], decimal_mark: str | None = None, flag: str | None = None
) -> list[list[float]]:
    """Return each split's numbers. A column whose decimal mark is unclear follows the others.

    Args:
        decimal_mark: The mark of such a column, if the user gave one.
        flag: The flag that gives it, for the error.

    Raises:
        TorchdropError: If a cell is not a number, or could be two different numbers.
    """
    readings = [_readings(column) for column in columns]
    _check_percentages(columns)
    shown = {mark for found in readings if len(found) == 1 for mark in found}
    numbers = []
    for column, found in zip(columns, readings, strict=True):
        mark = next(iter(found))
        if decimal_mark and decimal_mark not in found and not column.is_typed:
            i = next(i for i, c in enumerate(column.cells) if _read(c, decimal_mark == ",") is None)
            raise TorchdropError(
                f"{column.where(i)}: {column.cells[i]!r} is no number with the decimal mark "
                f"{decimal_mark!r}. Correct it, or choose the other mark."
            )
        if len(found) > 1 and found["."] != found[","]:
            has_comma = any("," in cell for cell in column.cells)
            is_plain = not has_comma and not _may_group_thousands(column)
            is_plain &= column.is_typed or not (shown or decimal_mark)
            if not is_plain and not decimal_mark and len(shown) != 1:
                i = next(i for i, value in enumerate(found["."]) if value != found[","][i])
                raise TorchdropError(
                    f"{column.where(i)}: {column.cells[i]!r} could mean {found[','][i]:g} or "
                    f"{found['.'][i]:g}. Write the numbers with a decimal point and no thousands "
                    "separator, in every split" + (f", or pass {flag}." if flag else ".")
                )
            mark = "." if is_plain else decimal_mark or next(iter(shown))
        numbers.append(found[mark])
    return numbers


def _may_group_thousands(column: Written) -> bool:
    """Beside 950, 1.234 may be a thousand and more. So may 1.200 beside any whole number."""
    cells = list(map(_normalise, column.cells))
    is_padded = any("." in cell and cell.endswith("0") for cell in cells)
    whole = [cell.lstrip("+-") for cell in cells if "." not in cell]
    return column.separator == ";" or any(is_padded or len(cell) > 2 for cell in whole)


def _readings(column: Written) -> dict[str, list[float]]:
    """Return the column's values under each decimal mark that fits all of its cells."""
    cells, where = column.cells, column.where
    points = [_read(cell, comma=False) for cell in cells]
    commas = [_read(cell, comma=True) for cell in cells]
    for i, cell in enumerate(cells):
        if points[i] is None and commas[i] is None:
            raise TorchdropError(
                f"{where(i)}: the label {cell!r} is not a number. Correct it or empty it, "
                "or pass --task classification if the labels are names."
            )
    if None in points and None in commas:
        i, j = points.index(None), commas.index(None)
        raise TorchdropError(
            f"{where(i)}: {cells[i]!r} has a decimal comma, but {cells[j]!r} ({where(j)}) has a "
            "decimal point. Use one of them throughout."
        )
    return {
        mark: [value for value in values if value is not None]
        for mark, values in ((".", points), (",", commas))
        if None not in values
    }


def _check_percentages(columns: Sequence[Written]) -> None:
    """Refuse a mix such as 50% and 0.5, in which 0.5 could mean 50% or 0.5%. Zero is allowed."""
    first: dict[bool, tuple[str, str]] = {}
    for cells, where, *_ in columns:
        for i, cell in enumerate(cells):
            has_percent = unicodedata.normalize("NFKC", cell).endswith("%")
            if has_percent not in first and (has_percent or cell.strip("0.,")):
                first[has_percent] = where(i), cell
    if len(first) > 1:
        (place, bare), (other, with_percent) = first[False], first[True]
        raise TorchdropError(
            f"{place}: {bare!r} has no percent sign, but {with_percent!r} ({other}) has one. "
            "Write it on every label or on none."
        )
