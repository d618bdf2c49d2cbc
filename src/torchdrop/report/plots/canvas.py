"""Creates figures in one style, and saves them reproducibly."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from rich.cells import cell_len

from torchdrop.report.plots.fonts import font_settings
from torchdrop.report.reading import Results

WIDTH = 6.0  # inches, about the text of a one-column paper
GREY = "#666666"

_LINE_HEIGHT = 0.17
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 2.8,
    "lines.linewidth": 1.4,
    "lines.markersize": 5,
    "text.parse_math": False,
    "svg.fonttype": "none",  # text stays text, in the reader's fonts
    "svg.hashsalt": "torchdrop",  # ids are random otherwise
}
_NO_DATES: dict[str, dict[str, Any]] = {
    "svg": dict.fromkeys(["Date", "Creator", "Format", "Type"]),
    "pdf": {"CreationDate": None, "Creator": "torchdrop"},
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    figure: Figure


@contextmanager
def report_style(comparison: Results) -> Iterator[None]:
    """Use the report's style inside the block, whatever the user's matplotlibrc says."""
    words = [comparison["metric"]]
    for arm in comparison["arms"]:
        words += [arm["method"], arm["family"], *arm["values"]]
    style = _STYLE | font_settings("".join(words))
    with matplotlib.style.context(style, after_reset=True), warnings.catch_warnings():
        # If no installed font has a character, the PDF shows a box. The SVG keeps the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield


def new_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def add_legend(figure: Figure, entries: Sequence[tuple[Artist, str]]) -> None:
    """Add a legend below the axes, and make the figure taller to hold it."""
    handles, labels = zip(*entries, strict=True)
    longest = max(cell_len(line) for label in labels for line in label.split("\n"))
    across = 3 if longest <= 18 else 2 if longest <= 34 else 1
    down = math.ceil(len(labels) / across)
    lines = [label.count("\n") + 1 for label in labels]
    tallest = max(sum(lines[at : at + down]) for at in range(0, len(lines), down))
    figure.set_figheight(figure.get_figheight() + tallest * _LINE_HEIGHT + 0.15)
    figure.legend(handles, labels, loc="outside lower center", ncols=across, columnspacing=1.4)


def save(figure: Figure, formats: tuple[str, ...]) -> dict[str, bytes]:
    # Laying out is the slow part, and savefig would do it again for each format.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    files = {}
    for kind in formats:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=kind, metadata=_NO_DATES[kind])
        files[kind] = buffer.getvalue()
    return files
