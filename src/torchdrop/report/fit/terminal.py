"""The report of a fit as text for the terminal."""

from __future__ import annotations

from pathlib import Path

from rich.cells import cell_len, set_cell_size

from torchdrop.report import layout
from torchdrop.report.escaping import plain
from torchdrop.report.fit import summary, tables
from torchdrop.report.fit.commands import next_commands
from torchdrop.report.fit.reading import Analysis
from torchdrop.report.reading import Stored

_MOST_CLASSES = 8
_MOST_LISTED = 5
_WIDEST_LABEL = 44


def fit_as_text(result: Stored, folder: Path | None) -> str:
    """Return the report of the fit in ``folder``, given the content of its ``result.json``.

    The score is repeated at the end, so that it is on the screen when the fit ends.
    """
    analysis, headline = result["fit"]["analysis"], summary.headline(result)
    commands = [
        f"{layout.paragraph(purpose, '  ', '  ')}:\n    {plain(command)}"
        for purpose, command in next_commands(result, folder)
    ]
    blocks = [
        _facts(summary.facts(result)),
        table(summary.encoders(result)),
        table(summary.steps(result)),
        _facts(summary.details(result)),
        "== How good is it?",
        "\n".join(map(layout.paragraph, [headline, *summary.caveats(result)])),
        layout.titled_list("Notes", result["fit"]["notes"]),
        "== Where does it fail?",
        *failures(analysis),
        "== What to do next",
        table(summary.learning_curve(result)),
        table(tables.coverage(analysis)),
        "\n".join(["Next:", *commands]),
        layout.paragraph(headline),
    ]
    return "\n\n".join(filter(None, blocks))


def failures(analysis: Analysis) -> list[str]:
    """Return the weakest classes, the commonest confusions and the worst rows."""
    return [
        table(tables.classes(analysis), _MOST_CLASSES),
        table(tables.confusions(analysis), _MOST_LISTED),
        _listing(tables.mistakes(analysis)),
    ]


def _facts(facts: dict[str, str]) -> str:
    width = max(map(len, facts), default=0) + 2
    return "\n".join(
        layout.paragraph(text, topic.ljust(width), " " * width) for topic, text in facts.items()
    )


def table(whole: tables.TitledTable, most: int | None = None) -> str:
    if not whole.rows:
        return ""
    rows = [[_shorten(cell, _WIDEST_LABEL) for cell in row] for row in whole.rows[:most]]
    lines = [
        _title(whole.title, len(rows), len(whole.rows)),
        layout.table(whole.titles, rows, numeric=range(whole.words, len(whole.titles)), rule=True),
        layout.paragraph(whole.caption),
    ]
    return "\n".join(filter(None, lines))


def _listing(listing: tables.Listing) -> str:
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
