"""Plots the learning curves, and the dense and sub-model losses during training."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from torchdrop.report.plots import marks
from torchdrop.report.plots.canvas import GREY, Chart, add_legend, new_figure
from torchdrop.report.reading import ArmResult, Results, featured, is_single, known
from torchdrop.report.scale import scale_of

_MOST_LINES = 9
_ACROSS = 3
_MARKERS_A_LINE = 5
_DENSE: dict[str, Any] = {"color": "black", "linestyle": "-", "linewidth": 1.1}
_SUB: dict[str, Any] = {"color": marks.COLOURS[1], "linestyle": (0, (3, 1.5))}


def learning(comparison: Results) -> Iterator[Chart]:
    panels = {
        "eval_score": (f"Eval {marks.score_label(comparison)}", scale_of(comparison).factor),
        "eval_loss": ("Eval loss", 1),
    }
    names, styles = marks.labels(comparison), marks.styles(comparison)
    for arms, scope in _arms_per_figure(comparison, list(panels)):
        keys = [key for key in panels if any(_points(arm, key) for arm in arms)]
        figure = new_figure(2.8)
        for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            title, factor = panels[key]
            for arm in arms:
                _draw(axes, arm, key, styles[arm["method"]], factor)
            axes.set(xlabel="Step", ylabel=title)
            _mark_steps(axes, 4)
        if not is_single(comparison):
            add_legend(figure, [_entry(styles[a["method"]], names[a["method"]]) for a in arms])
        caption = f"Measured on the eval split during training.{scope}"
        yield Chart("curves", "Learning curves", caption, figure)


def gaps(comparison: Results) -> Iterator[Chart]:
    names, styles = marks.labels(comparison), marks.styles(comparison)
    titles = marks.labels(comparison, 22, 3)
    for arms, scope in _arms_per_figure(comparison, ["dense_loss", "sub_loss"]):
        across = 2 if len(arms) == 4 else min(len(arms), _ACROSS)
        down = math.ceil(len(arms) / across)
        gapped = [arm for arm in arms if _points(arm, "gap")]
        heights = [1.0] * down + ([1.4] if gapped else [])
        figure = new_figure(1.4 * sum(heights) + 0.7)
        grid = figure.add_gridspec(len(heights), across, height_ratios=heights)
        first = None
        for at, arm in enumerate(arms):
            axes = figure.add_subplot(grid[divmod(at, across)], sharex=first, sharey=first)
            first = first or axes
            _draw_losses(axes, arm)
            axes.set_title("" if is_single(comparison) else titles[arm["method"]], size=8.5)
            axes.set_ylabel("" if at % across else "Loss")
            axes.set_xlabel("" if gapped or at + across < len(arms) else "Step")
            axes.tick_params(labelleft=not at % across, labelbottom=at + across >= len(arms))
            _mark_steps(axes, 3 if across > 1 else 6)
        if first is not None:
            key = [_entry(_DENSE, "dense"), _entry(_SUB, "sub-model")]
            first.legend(*zip(*key, strict=True), loc="upper right", handlelength=1.6)
        if gapped:
            axes = figure.add_subplot(grid[-1, :])
            axes.axhline(0, color=GREY, linewidth=0.8)
            for arm in gapped:
                _draw(axes, arm, "gap", styles[arm["method"]])
            axes.set(xlabel="Step", ylabel="Gap")
            _mark_steps(axes, 6)
            if not is_single(comparison):
                add_legend(
                    figure, [_entry(styles[a["method"]], names[a["method"]]) for a in gapped]
                )
        caption = (
            "The loss on fixed training rows with the noise off (dense) and on (sub-model). "
            "The gap is the sub-model loss minus the dense loss. Under the method none, the "
            f"sub-model has the model's own dropout, if it has any.{scope}"
        )
        yield Chart("gap", "Dense and sub-model loss, and their gap", caption, figure)


def _arms_per_figure(comparison: Results, keys: list[str]) -> Iterator[tuple[list[ArmResult], str]]:
    """Yield each figure's arms, which include the baseline, and the end of its caption."""
    arms = [arm for arm in comparison["arms"] if any(_points(arm, key) for key in keys)]
    scope = " Lines are means over seeds." if len(comparison["seeds"]) > 1 else ""
    if len(arms) > _MOST_LINES:
        kept = [arm for arm in featured(comparison) if arm in arms] or arms
        scope += " A sweep is shown by its chosen setting." if len(kept) < len(arms) else ""
        arms = kept
    if len(arms) > _MOST_LINES:
        first, *others = arms
        size = math.ceil(len(others) / math.ceil(len(others) / (_MOST_LINES - 1)))
        starts = range(0, len(others), size)
        for number, at in enumerate(starts, 1):
            yield [first, *others[at : at + size]], f"{scope} Part {number} of {len(starts)}."
    elif arms:
        yield arms, scope


def _points(arm: ArmResult, key: str) -> dict[float, float]:
    """Return a measure's values by step, leaving out the steps where it was not taken."""
    curves = arm["curves"] or {"step": [], key: []}
    return {x: y for x, y in zip(curves["step"], curves[key], strict=True) if known(y)}


def _draw(axes: Axes, arm: ArmResult, key: str, style: dict[str, Any], factor: int = 1) -> None:
    if points := _points(arm, key):
        every = max(1, len(points) // _MARKERS_A_LINE)
        # A line through one point would be invisible.
        style = {"marker": "o" if len(points) == 1 else ""} | style
        ys = [y * factor for y in points.values()]
        axes.plot(list(points), ys, markevery=((len(ys) - 1) % every, every), markersize=4, **style)


def _draw_losses(axes: Axes, arm: ArmResult) -> None:
    dense, sub = _points(arm, "dense_loss"), _points(arm, "sub_loss")
    steps = [step for step in dense if step in sub]
    band = ([dense[step] for step in steps], [sub[step] for step in steps])
    axes.fill_between(steps, *band, color=_SUB["color"], alpha=0.15, linewidth=0)
    _draw(axes, arm, "dense_loss", _DENSE)
    _draw(axes, arm, "sub_loss", _SUB)


def _entry(style: dict[str, Any], name: str) -> tuple[Line2D, str]:
    return Line2D([], [], **style), name


def _mark_steps(axes: Axes, most: int) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
