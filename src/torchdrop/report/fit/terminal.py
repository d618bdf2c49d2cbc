"""The report of a fit as text for the terminal."""

from __future__ import annotations

from pathlib import Path

from rich.cells import cell_len, set_cell_size

from torchdrop.report import layout
from torchdrop.report.columns import class_cells
from torchdrop.report.escaping import plain
from torchdrop.report.fit import summary
from torchdrop.report.fit.commands import next_commands
from torchdrop.report.reading import Stored

_MOST_CLASSES = 8
_MOST_LISTED = 5
_WIDEST_LABEL = 44


def fit_as_text(result: Stored, folder: Path) -> str:
    """Return the report of the fit in ``folder``, given the content of its ``result.json``.

    The score and the next commands come last, so that they are on the screen when it ends.
    """
    analysis = result["fit"]["analysis"]
    commands = [
        f"  {purpose}:\n    {plain(command)}" for purpose, command in next_commands(result, folder)
    ]
    classes = summary.TitledTable(
        "Classes, weakest first",
        "",
        ["Class", "Precision", "Recall", "F1", analysis["counted"].capitalize()],
        list(map(class_cells, analysis["classes"])),
    )
    blocks = [
        _facts(summary.facts(result)),
        _table(classes, _MOST_CLASSES),
        _table(summary.confusions(analysis), _MOST_LISTED),
        _listing(summary.mistakes(analysis)),
        _table(summary.coverage(analysis)),
        _table(summary.encoders(result)),
        _table(summary.steps(result)),
        _facts(summary.details(result)),
        layout.titled_list("Notes", result["fit"]["notes"]),
        "\n".join(map(layout.paragraph, [summary.headline(result), *summary.caveats(result)])),
        "\n".join(["Next:", *commands]),
    ]
    return "\n\n".join(filter(None, blocks))


def _facts(facts: dict[str, str]) -> str:
    width = max(map(len, facts), default=0) + 2
    return "\n".join(
        layout.paragraph(text, topic.ljust(width), " " * width) for topic, text in facts.items()
    )


def _table(table: summary.TitledTable, most: int | None = None) -> str:
    if not table.rows:
        return ""
    rows = [[_shorten(cell, _WIDEST_LABEL) for cell in row] for row in table.rows[:most]]
    numeric = range(table.words, len(table.titles))
    lines = [
        _title(table.title, len(rows), len(table.rows)),
        layout.table(table.titles, rows, numeric=numeric, rule=True),
        layout.paragraph(table.caption),
    ]
    return "\n".join(filter(None, lines))


def _listing(listing: summary.Listing) -> str:
    if not (shown := listing.entries[:_MOST_LISTED]):
        return ""
    lines = [_title(listing.title, len(shown), len(listing.entries))]
    for about, *texts in shown:
        lines.append(layout.paragraph(about, "  ", "      "))
        lines += [_shorten(f"    {text}", layout.WIDTH) for text in texts]
    return "\n".join([*lines, layout.paragraph(listing.caption)])


def _title(title: str, shown: int, stored: int) -> str:
    return f"{title} ({shown} here, {stored:,} in report.html):" if shown < stored else f"{title}:"


def _shorten(text: str, width: int) -> str:
    text = plain(text)
    return set_cell_size(text, width - 1) + "…" if cell_len(text) > width else text
