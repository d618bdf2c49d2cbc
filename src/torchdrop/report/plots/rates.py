"""Score against rate, or against any other number that a sweep varies."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from torchdrop.report.plots import marks
from torchdrop.report.plots.canvas import Chart, add_legend, new_figure
from torchdrop.report.plots.sweeps import section, section_name, short_name, sweeps, varying
from torchdrop.report.reading import ArmResult, Results, known, scaled
from torchdrop.report.scale import scale_of

Line = tuple[str, list[ArmResult]]

_MOST_TICKS = 11
_LOG_SPAN = 50


def rates(comparison: Results) -> Iterator[Chart]:
    by_name: dict[str, list[Line]] = {}
    for arms in sweeps(comparison):
        for key in varying(arms):
            if short_name(key) == "alpha":
                continue
            # Values that move together, as in p=0.1,q=0.1 and p=0.2,q=0.2, make one line.
            distinct = len({arm["values"][key] for arm in arms}) == len(arms)
            if line := section(arms, [key]) or (arms if distinct else []):
                line = sorted(line, key=lambda arm: arm["values"][key])
                by_name.setdefault(short_name(key), []).append((key, line))
    for name in sorted(by_name, key=lambda name: name != "p"):
        yield _chart(comparison, name, by_name[name])


def _chart(comparison: Results, name: str, lines: list[Line]) -> Chart:
    factor, baseline = scale_of(comparison).factor, comparison["arms"][0]
    styles = marks.styles(comparison)
    figure = new_figure(3.2)
    axes = figure.subplots()
    entries = []
    if known(baseline["mean"]):
        level = baseline["mean"] * factor
        line = axes.axhline(level, color="black", linewidth=1, linestyle="--")
        entries.append((line, marks.label(f"{baseline['method']} (baseline)")))
        if known(baseline["std"]):
            spread = baseline["std"] * factor
            axes.axhspan(level - spread, level + spread, color="black", alpha=0.07, linewidth=0)
    leads = [max(arms, key=lambda a: (a is not baseline, bool(a["chosen"]))) for _, arms in lines]
    # Two lines of one family cross at its chosen setting, so they cannot both take its style.
    own_styles = len({lead["method"] for lead in leads}) == len(leads)
    for number, (key, arms) in enumerate(lines):
        style = styles[leads[number]["method"]] if own_styles else marks.style(number)
        xs = [arm["values"][key] for arm in arms]
        means = np.array([scaled(arm["mean"], factor) for arm in arms])
        spreads = np.array([scaled(arm["std"], factor) for arm in arms])
        band = (means - spreads, means + spreads)
        axes.fill_between(xs, *band, color=style["color"], alpha=0.15, linewidth=0)
        entries.append((axes.plot(xs, means, **style)[0], marks.label(section_name(arms))))
        for x, mean, arm in zip(xs, means, arms, strict=True):
            if arm["chosen"]:
                axes.plot(x, mean, "o", color=style["color"], markersize=12, markerfacecolor="none")
    _mark_values(axes, sorted({arm["values"][key] for key, arms in lines for arm in arms}))
    axes.set(xlabel="Rate p" if name == "p" else marks.label(name))
    axes.set(ylabel=marks.score_label(comparison))
    add_legend(figure, entries)
    drawn = [arm for _, arms in lines for arm in arms]
    caption = "Each line varies the number written as *."
    if any(known(arm["std"]) for arm in drawn):
        caption += " Bands are one standard deviation over seeds."
    if any(arm["chosen"] for arm in drawn):
        caption += " A ring marks the chosen setting."
    return Chart("rate", f"Score against {'rate' if name == 'p' else name}", caption, figure)


def _mark_values(axes: Axes, values: list[float]) -> None:
    """Put the ticks at the values that were tried, where they are far enough apart."""
    places = np.array(values)
    if values[0] > 0 and values[-1] / values[0] >= _LOG_SPAN:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        places = np.log(places)
    if np.diff(places).min() * _MOST_TICKS >= np.ptp(places):
        axes.set_xticks(values, [f"{value:g}" for value in values])
