"""The report as plain text."""

from __future__ import annotations

import textwrap

from rich.cells import cell_len

from torchdrop.report import wording
from torchdrop.report.columns import Column, columns_of, rows_of, split_in_two
from torchdrop.report.escaping import plain
from torchdrop.report.reading import Comparison, is_single
from torchdrop.report.wrapping import pad, wrap

_WIDTH = 100
_NARROWEST_LABEL = 20
_WIDEST_TITLE = 18


def as_text(comparison: Comparison) -> str:
    """The table, then failures, advice and notes, and last the recommendation."""
    columns = columns_of(comparison)
    fits = sum(_width(column) + 2 for column in columns) - 2 <= _WIDTH
    blocks = [
        _paragraph(wording.headline(comparison)),
        *map(_table, [columns] if fits else split_in_two(columns)),
        _paragraph(wording.legend(comparison, columns)),
        _listed("Failed runs", wording.failures(comparison)),
        _listed("Unclear", wording.advice(comparison, brief=True)),
        _listed("Notes", comparison["notes"]),
    ]
    if not is_single(comparison):
        blocks.append(_recommendation(comparison))
    return "\n\n".join(filter(None, blocks))


def _width(column: Column) -> int:
    return max(min(cell_len(column.title), _WIDEST_TITLE), *map(cell_len, column.cells))


def _table(columns: list[Column]) -> str:
    widths = [_width(column) for column in columns]
    room = _WIDTH - sum(width + 2 for width in widths[1:])
    widths[0] = min(widths[0], max(room, _NARROWEST_LABEL))
    titles, rules = [column.title for column in columns], ["-" * width for width in widths]
    lines = []
    for row in (titles, rules, *rows_of(columns)):
        cells = [wrap(cell, width) for cell, width in zip(row, widths, strict=True)]
        for depth in range(max(map(len, cells))):
            padded = (
                pad(cell[depth] if depth < len(cell) else "", width, column.numeric)
                for cell, width, column in zip(cells, widths, columns, strict=True)
            )
            lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _paragraph(text: str, first: str = "", later: str = "") -> str:
    # A path or a flag stays on one line, so that it can be copied.
    return textwrap.fill(
        plain(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _listed(title: str, items: list[str]) -> str:
    lines = [_paragraph(item, "  ", "    ") for item in items]
    return "\n".join([f"{title}:", *lines]) if lines else ""


def _recommendation(comparison: Comparison) -> str:
    lines = [f"Recommended: {plain(comparison['recommended'])}"]
    if comparison["reason"]:
        lines.append(_paragraph(comparison["reason"], "  ", "  "))
    if comparison["apply"]:
        lines += ["", f"  {plain(comparison['apply'])}"]
    return "\n".join(lines)
