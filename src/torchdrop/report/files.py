"""Writes the report's files."""

from __future__ import annotations

import re
from pathlib import Path

from torchdrop.report.page import page
from torchdrop.report.plots import draw
from torchdrop.report.reading import Stored, as_comparison
from torchdrop.report.tables import latex_file, markdown_file
from torchdrop.storage import write_atomically

_OUR_PLOTS = re.compile(r"(differences|cost|(curves|gap|rate|heatmap)(-[1-9]\d?)?)\.(svg|pdf)")


def write_report(stored: Stored, folder: Path, *, page_only: bool = False) -> Path:
    """Write report.html and return its path; unless ``page_only``, the tables and plots too."""
    comparison = as_comparison(stored)
    plots = draw(comparison, ("svg",) if page_only else ("svg", "pdf"))
    folder.mkdir(parents=True, exist_ok=True)
    if not page_only:
        write_atomically(folder / "table.md", markdown_file(comparison).encode())
        write_atomically(folder / "table.tex", latex_file(comparison).encode())
        files = {f"{p.name}.{kind}": content for p in plots for kind, content in p.files.items()}
        _replace_plots(folder / "plots", files)
    path = folder / "report.html"
    write_atomically(path, page(comparison, plots).encode())
    return path


def _replace_plots(folder: Path, files: dict[str, bytes]) -> None:
    if files:
        folder.mkdir(exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    for path in folder.glob("*"):
        if path.name not in files and _OUR_PLOTS.fullmatch(path.name) and path.is_file():
            path.unlink()
