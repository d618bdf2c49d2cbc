"""Numbers as people write them. The decimal mark is settled for a whole column at once."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Sequence

from torchdrop.errors import TorchdropError

_WITH_POINT = re.compile(r"[+-]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_SWAP = str.maketrans(".,", ",.")


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text).replace("\u2212", "-")


def _read(text: str, comma: bool) -> float | None:
    text = _tidy(text).translate(_SWAP) if comma else _tidy(text)
    value = float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return _read(text, comma=False) is not None or _read(text, comma=True) is not None


def parse_numbers(cells: Sequence[str], where: Callable[[int], str]) -> list[float]:
    """Read a column of numbers. ``where`` names a cell's file and row."""
    points = [_read(cell, comma=False) for cell in cells]
    with_comma = next((i for i, cell in enumerate(cells) if "," in cell), None)
    if None not in points and with_comma is None:
        return [value for value in points if value is not None]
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
    if None not in points and None not in commas and with_comma is not None:
        i = with_comma
        raise TorchdropError(
            f"{where(i)}: {cells[i]!r} could mean {commas[i]:g} or {points[i]:g}. "
            "Write the numbers with a decimal point and no thousands separator."
        )
    return [value for value in (commas if None in points else points) if value is not None]
