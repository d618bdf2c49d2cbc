"""Differences with their intervals, and score against cost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from torchdrop.report import wording
from torchdrop.report.columns import CHOSEN, verdict_of
from torchdrop.report.plots import marks
from torchdrop.report.plots.canvas import GREY, Chart, add_legend, new_figure
from torchdrop.report.reading import (
    ArmResult,
    Results,
    families,
    featured,
    interval_of,
    is_recommended,
    known,
    scaled,
)
from torchdrop.report.scale import TIMES, scale_of

_VERDICTS: dict[str, dict[str, Any]] = {
    "better": {"color": marks.COLOURS[0], "marker": "^"},
    "worse": {"color": marks.COLOURS[1], "marker": "v"},
    "unclear": {"color": "#444444", "marker": "o", "markerfacecolor": "white"},
}


def differences(comparison: Results) -> Iterator[Chart]:
    baseline, *arms = comparison["arms"]
    if not any(known(arm["difference"]) for arm in arms):
        return
    names, factor = marks.labels(comparison, 30, 3), scale_of(comparison).factor
    ticks = [names[arm["method"]] + (f" {CHOSEN}" if arm["chosen"] else "") for arm in arms]
    heights = [0.09 + 0.15 * (tick.count("\n") + 1) for tick in ticks]
    rows = [sum(heights[:at]) + height / 2 for at, height in enumerate(heights)]
    figure = new_figure(sum(heights) + 0.9)
    axes = figure.subplots()
    axes.axvline(0, color="black", linewidth=0.9)
    for row, arm in zip(rows, arms, strict=True):
        _draw_difference(axes, row, arm, baseline, factor)
    axes.set_yticks(rows, ticks)
    for tick, arm in zip(axes.get_yticklabels(), arms, strict=True):
        tick.set_fontweight("bold" if is_recommended(comparison, arm) else "normal")
    axes.set_ylim(sum(heights) + 0.05, -0.05)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=5)
    side = "left" if comparison["lower_is_better"] else "right"
    axes.set_xlabel(f"Difference in {marks.score_label(comparison)}\n({side} is better)")
    intervals = any(map(interval_of, arms))
    caption = f"Each method minus the baseline ({baseline['method']}). "
    caption += "Small ticks are single seeds. " if len(comparison["seeds"]) > 1 else ""
    caption += wording.about_intervals(comparison, intervals)
    yield Chart("differences", "Differences from the baseline", caption, figure)


def _draw_difference(
    axes: Axes, row: float, arm: ArmResult, baseline: ArmResult, factor: int
) -> None:
    style = _VERDICTS.get(arm["verdict"], _VERDICTS["unclear"])
    pairs = zip(arm["scores"], baseline["scores"], strict=True)
    seeds = [scaled(ours, factor) - scaled(theirs, factor) for ours, theirs in pairs]
    if len(seeds) > 1:
        axes.plot(seeds, [row] * len(seeds), "|", color="#999999", markersize=8, mew=0.7)
    if interval := interval_of(arm):
        ends = [end * factor for end in interval]
        axes.plot(ends, [row, row], color=style["color"], linewidth=1.8, solid_capstyle="butt")
    axes.plot([scaled(arm["difference"], factor)], [row], markersize=6.5, **style)
    beside = axes.get_yaxis_transform()
    axes.text(1.02, row, verdict_of(arm), transform=beside, va="center", color=style["color"])


def cost(comparison: Results) -> Iterator[Chart]:
    if sum(map(_has_cost, comparison["arms"])) < 2:
        return
    names, styles = marks.labels(comparison), marks.styles(comparison)
    factor, sweeps, shown = scale_of(comparison).factor, families(comparison), featured(comparison)
    figure = new_figure(3.2)
    axes = figure.subplots()
    baseline = comparison["arms"][0]
    if known(baseline["mean"]):
        axes.axhline(baseline["mean"] * factor, color=GREY, linewidth=0.8, linestyle="--")
    entries = []
    style: dict[str, Any]
    for arm in filter(_has_cost, shown):
        style = styles[arm["method"]] | {"linestyle": "none"}
        point = (scaled(arm["cost"]), scaled(arm["mean"], factor))
        if known(arm["std"]):
            axes.errorbar(*point, arm["std"] * factor, color=style["color"], linewidth=0.9)
        (line,) = axes.plot(*point, markersize=10 if arm is baseline else 7, zorder=3, **style)
        entries.append((line, names[arm["method"]]))
    hollow = False
    for family, members in sweeps.items():
        if rest := [arm for arm in members if arm not in shown and _has_cost(arm)]:
            lead = next((arm for arm in reversed(members) if arm in shown), rest[0])
            style = styles[lead["method"]] | {"linestyle": "none", "markerfacecolor": "none"}
            means = [scaled(arm["mean"], factor) for arm in rest]
            (line,) = axes.plot([scaled(arm["cost"]) for arm in rest], means, mew=0.8, **style)
            entries.append((line, marks.label(family)))
            hollow = True
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}" + TIMES))
    axes.set(xlabel="Training time relative to the baseline", ylabel=marks.score_label(comparison))
    add_legend(figure, entries)
    corner = "lower" if comparison["lower_is_better"] else "upper"
    caption = f"The {corner} left is best. The dashed line is the baseline's score."
    if any(known(arm["std"]) for arm in shown):
        caption += " Bars are one standard deviation over seeds."
    if hollow:
        caption += " Hollow marks are the other settings of a sweep."
    yield Chart("cost", "Score against cost", caption, figure)


def _has_cost(arm: ArmResult) -> bool:
    return known(arm["cost"]) and known(arm["mean"])
