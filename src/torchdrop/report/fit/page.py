"""The HTML page of a fit. Its bars are CSS, since matplotlib would use up the time budget."""

from __future__ import annotations

from pathlib import Path

from torchdrop.report.fit import summary
from torchdrop.report.fit.commands import next_commands
from torchdrop.report.reading import Stored
from torchdrop.report.templating import render
from torchdrop.storage import write_atomically


def write_fit_page(result: Stored, folder: Path, out: Path | None = None) -> Path:
    """Write ``report.html`` for the fit in ``folder``, there or in ``out``, and return its path."""
    analysis = result["fit"]["analysis"]
    page = render(
        "fit.html",
        result=result,
        headline=summary.headline(result),
        caveats=summary.caveats(result),
        facts=summary.facts(result),
        encoders=summary.encoders(result),
        steps=summary.steps(result),
        details=summary.details(result),
        coverage=summary.coverage(analysis),
        confusions=summary.confusions(analysis),
        mistakes=summary.mistakes(analysis),
        commands=next_commands(result, folder),
    )
    path = (out or folder) / "report.html"
    write_atomically(path, page.encode())
    return path
