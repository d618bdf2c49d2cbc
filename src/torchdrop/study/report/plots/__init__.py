"""The plots. matplotlib is slow to import, so it is loaded only when they are drawn."""

from __future__ import annotations

from dataclasses import dataclass

from torchdrop.study.report.reading import Comparison


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    files: dict[str, bytes]


def draw(comparison: Comparison, formats: tuple[str, ...]) -> list[Plot]:
    """Each plot that has something to show, in the page's order."""
    return []
