"""The HTML page of a fit. Its charts are CSS, since matplotlib would use up the time budget."""

from __future__ import annotations

from pathlib import Path

from torchdrop.report.fit import summary, tables
from torchdrop.report.fit.commands import next_commands
from torchdrop.report.reading import Stored
from torchdrop.report.templating import render
from torchdrop.storage import write_atomically


def fit_as_page(result: Stored, folder: Path | None) -> str:
    """Return the page of the fit in ``folder``, or of one that is only in memory."""
    commands = next_commands(result, folder)
    return render("fit.html", result=result, summary=summary, tables=tables, commands=commands)


def write_fit_page(result: Stored, folder: Path, out: Path | None = None) -> Path:
    """Write ``report.html`` for the fit in ``folder``, there or in ``out``, and return its path."""
    path = (out or folder) / "report.html"
    write_atomically(path, fit_as_page(result, folder).encode())
    return path
