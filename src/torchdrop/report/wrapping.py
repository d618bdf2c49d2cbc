"""Breaks labels into lines, by the width that they take up."""

from __future__ import annotations

import re

from rich.cells import cell_len, chop_cells

# A spec has no spaces, so it breaks after its separators.
_BREAKS = re.compile(r"(?<=[ +:,/])")


def wrap(text: str, width: int) -> list[str]:
    lines = [""]
    for word in _BREAKS.split(text):
        for piece in chop_cells(word, width):
            if lines[-1] and cell_len((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def pad(text: str, width: int, right: bool) -> str:
    space = " " * (width - cell_len(text))
    return space + text if right else text + space


def tail(text: str, width: int) -> str:
    """As much of the end as fits after an ellipsis."""
    return "…" + chop_cells(text[::-1], width - 1)[0][::-1]
