"""The plots. matplotlib is slow to import, so it is loaded only when they are drawn."""

from __future__ import annotations

from dataclasses import dataclass

from torchdrop.report.reading import Results


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    files: dict[str, bytes]


def draw(comparison: Results, formats: tuple[str, ...]) -> list[Plot]:
    """Draw each plot that has something to show, in the page's order."""
    from torchdrop.report.plots import canvas, curves, heat_map, rates, scores

    kinds = (scores.differences, scores.cost, rates.rates, heat_map.heat_maps)
    plots = []
    with canvas.report_style(comparison):
        for kind in (*kinds, curves.learning, curves.gaps):
            for number, chart in enumerate(kind(comparison), 1):
                name = chart.name if number == 1 else f"{chart.name}-{number}"
                files = canvas.save(chart.figure, formats)
                plots.append(Plot(name, chart.title, chart.caption, files))
    return plots
