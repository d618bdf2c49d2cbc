"""Tables, paragraphs and lists for the terminal. Each returns text with no escape sequences."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Collection, Iterable, Sequence

from rich.box import Box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from torchdrop.report.escaping import plain
from torchdrop.report.wrapping import wrap

WIDTH = 100

_NARROWEST_LABEL = 20
_WIDEST_TITLE = 18
_UNLIMITED = 1_000_000  # a narrower console would cut numbers short
# A rule under the titles and no other line, in ASCII so that any locale can print it.
_RULE = Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)


def table(
    titles: Sequence[str] | None,
    rows: Iterable[Sequence[object]],
    *,
    numeric: Collection[int] = (),
    rule: bool = False,
    wrap_labels: bool = False,
) -> str:
    """Return a table. Markup and escape sequences in its cells are shown, not interpreted.

    Args:
        titles: The columns' titles, or None for a table without a header.
        rows: The cells of each row.
        numeric: The columns to align right, counted from 0.
        rule: Whether a line is drawn under the titles.
        wrap_labels: Whether the first column wraps where the table would be wider than ``WIDTH``.
    """
    cells = [[plain(cell) for cell in row] for row in rows]
    text = _render(titles, cells, numeric, rule)
    excess = width_of(text) - WIDTH
    if wrap_labels and excess > 0:
        room = max(max(cell_len(row[0]) for row in cells) - excess, _NARROWEST_LABEL)
        wrapped = [["\n".join(wrap(label, room)), *rest] for label, *rest in cells]
        return _render(titles, wrapped, numeric, rule)
    return text


def _render(
    titles: Sequence[str] | None, rows: list[list[str]], numeric: Collection[int], rule: bool
) -> str:
    columns = [
        Column(
            Text("\n".join(wrap(plain(title), _WIDEST_TITLE))),
            justify="right" if number in numeric else "left",
        )
        for number, title in enumerate(titles or [""] * len(rows[0]))
    ]
    grid = Table(
        *columns,
        box=_RULE if rule else None,
        show_header=titles is not None,
        show_edge=False,
        pad_edge=False,
        padding=(0, 1 if rule else 2, 0, 0),  # a box adds a space of its own
    )
    for row in rows:
        grid.add_row(*map(Text, row))
    file = io.StringIO()
    console = Console(
        file=file,
        width=_UNLIMITED,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        legacy_windows=False,
    )
    console.print(grid)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def width_of(text: str) -> int:
    """Return the number of terminal columns that the widest line takes."""
    return max(map(cell_len, text.splitlines()), default=0)


def paragraph(text: str, first_indent: str = "", later_indent: str = "") -> str:
    """Wrap text to ``WIDTH``. A path or a flag stays on one line, so that it can be copied."""
    return textwrap.fill(
        plain(text),
        WIDTH,
        initial_indent=first_indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def titled_list(title: str, items: Iterable[str]) -> str:
    """Return the items indented under a title, or nothing if there are no items."""
    lines = [paragraph(item, "  ", "    ") for item in items]
    return "\n".join([f"{title}:", *lines]) if lines else ""
