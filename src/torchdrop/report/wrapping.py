"""Wraps labels by their display width, for tables and plots."""

from __future__ import annotations

import re

from rich.cells import cell_len, chop_cells

# A spec has no spaces, so it breaks after its separators.
_BREAKS = re.compile(r"(?<=[ +:,/])")


def wrap(text: str, width: int) -> list[str]:
    """Split text into lines of at most ``width`` terminal columns."""
    lines = [""]
    for word in _BREAKS.split(text):
        for piece in chop_cells(word, width):
            if lines[-1] and cell_len((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def tail(text: str, width: int) -> str:
    """Return an ellipsis, then as much of the text's end as fits."""
    return "…" + chop_cells(text[::-1], width - 1)[0][::-1]
