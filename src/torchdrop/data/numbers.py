"""Numbers as people write them. The decimal mark is settled for whole columns at once."""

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
    """One file's column of numbers."""

    cells: Sequence[str]
    where: Callable[[int], str]
    """Names a cell's file and row."""
    is_typed: bool
    """Whether the format stores numbers as such, so that a point is a decimal point."""


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).removesuffix("%").rstrip()
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text).replace("\u2212", "-")


def _read(text: str, comma: bool) -> float | None:
    text = _tidy(text).translate(_SWAP) if comma else _tidy(text)
    value = float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return _read(text, comma=False) is not None or _read(text, comma=True) is not None


def parse_numbers(columns: Sequence[Written]) -> list[list[float]]:
    """Read each split's column. One that does not show its decimal mark follows the others."""
    readings = [_readings(column) for column in columns]
    _check_percentages(columns)
    shown = {mark for found in readings if len(found) == 1 for mark in found}
    numbers = []
    for column, found in zip(columns, readings, strict=True):
        mark = next(iter(found))
        if len(found) > 1 and found["."] != found[","]:
            has_comma = any("," in cell for cell in column.cells)
            is_plain = not has_comma and (column.is_typed or not shown)
            if not is_plain and len(shown) != 1:
                i = next(i for i, value in enumerate(found["."]) if value != found[","][i])
                raise TorchdropError(
                    f"{column.where(i)}: {column.cells[i]!r} could mean {found[','][i]:g} or "
                    f"{found['.'][i]:g}. Write the numbers with a decimal point and no thousands "
                    "separator, in every split."
                )
            mark = "." if is_plain else next(iter(shown))
        numbers.append(found[mark])
    return numbers


def _readings(column: Written) -> dict[str, list[float]]:
    """The column's values under each decimal mark that fits all of its cells."""
    cells, where, _ = column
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
    """Beside 50%, a bare 0.5 is either the same or a hundredth of it. Only 0 needs no sign."""
    first: dict[bool, tuple[str, str]] = {}
    for cells, where, _ in columns:
        for i, cell in enumerate(cells):
            is_signed = unicodedata.normalize("NFKC", cell).endswith("%")
            if is_signed not in first and (is_signed or cell.strip("0.,")):
                first[is_signed] = where(i), cell
    if len(first) > 1:
        (place, bare), (other, signed) = first[False], first[True]
        raise TorchdropError(
            f"{place}: {bare!r} has no percent sign, but {signed!r} ({other}) has one. "
            "Write it on every label or on none."
        )
