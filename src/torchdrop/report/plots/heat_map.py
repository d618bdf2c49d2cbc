"""The score over two numbers of a sweep, such as MoReDrop's p and alpha."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle

from torchdrop.report.columns import VERDICT_SIGNS
from torchdrop.report.plots import marks
from torchdrop.report.plots.canvas import Chart, new_figure
from torchdrop.report.plots.sweeps import section, section_name, short_name, sweeps, varying
from torchdrop.report.reading import ArmResult, Results, known, scaled
from torchdrop.report.scale import scale_of

_SHADES = 21  # few enough that matplotlib draws the colour bar as shapes, not as an image
# By whether some scores lie below the colour range, and whether some lie above it.
_COLOUR_BAR_ARROWS = {
    (False, False): "neither",
    (True, False): "min",
    (False, True): "max",
    (True, True): "both",
}
_ROOM = 470  # characters across the map, times their size in points


def heat_maps(comparison: Results) -> Iterator[Chart]:
    planes = []
    for arms in sweeps(comparison):
        keys = varying(arms)
        pair = sorted(keys, key=lambda key: (short_name(key) != "p", short_name(key) != "alpha"))
        # Of several rates, the one that goes with alpha is the objective's own.
        alpha = next((key for key in keys if short_name(key) == "alpha"), None)
        if alpha and len(keys) > 1:
            own = alpha.removesuffix("alpha") + "p"
            pair = [own if own in keys else next(key for key in pair if key != alpha), alpha]
        if len(keys) > 1 and (plane := section(arms, [key for key in keys if key in pair[:2]])):
            planes.append((pair[0], pair[1], plane))
    planes.sort(key=lambda plane: (short_name(plane[0]), short_name(plane[1])) != ("p", "alpha"))
    for across, up, arms in planes:
        yield _chart(comparison, across, up, arms)


def _chart(comparison: Results, across: str, up: str, arms: list[ArmResult]) -> Chart:
    scale, baseline = scale_of(comparison), comparison["arms"][0]
    xs, ys = (sorted({arm["values"][key] for arm in arms}) for key in (across, up))
    cells = {(xs.index(arm["values"][across]), ys.index(arm["values"][up])): arm for arm in arms}
    grid = np.full((len(ys), len(xs)), np.nan)
    for (x, y), arm in cells.items():
        grid[y, x] = scaled(arm["mean"], scale.factor)
    measured = known(baseline["mean"])
    centre = scaled(baseline["mean"], scale.factor) if measured else float(np.nanmedian(grid))
    distances = np.abs(grid[~np.isnan(grid)] - centre)
    # One setting that collapsed would wash out the rest.
    reach = min(distances.max(), 5 * np.median(distances) or np.inf) or 1
    colours = colormaps["RdBu_r" if comparison["lower_is_better"] else "RdBu"].resampled(_SHADES)
    norm = Normalize(centre - reach, centre + reach)

    figure = new_figure(max(2.4, 0.9 + 0.42 * len(ys)))
    axes = figure.subplots()
    axes.grid(False)
    edges = (np.arange(len(xs) + 1) - 0.5, np.arange(len(ys) + 1) - 0.5)
    mesh = axes.pcolormesh(*edges, grid, cmap=colours, norm=norm, edgecolors="white", linewidth=1)
    longest = max(len(scale.score(arm["mean"])) for arm in arms)
    size = min(9, _ROOM / (len(xs) * (longest + 1)))
    for (x, y), arm in cells.items():
        ink = "white" if abs(grid[y, x] - centre) > 0.6 * reach else "black"
        words = [
            scale.score(arm["mean"]) if size >= 5 else "",
            VERDICT_SIGNS.get(arm["verdict"], ""),
        ]
        text = "\n".join(filter(None, words))
        axes.text(x, y, text, color=ink, size=max(size, 5), ha="center", va="center")
        if arm["chosen"]:
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, lw=2, clip_on=False))
    for y, x in np.argwhere(np.isnan(grid)):
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc="none", ec="#ccc", hatch="//", lw=0))
    axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs], rotation=90 if len(xs) > 10 else 0)
    axes.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])
    axes.set(xlabel=marks.label(across), ylabel=marks.label(up, 24))
    axes.set_title(marks.label(section_name(arms), 56))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    low, high = min(np.nanmin(grid), centre), max(np.nanmax(grid), centre)
    beyond = _COLOUR_BAR_ARROWS[centre - low > reach, high - centre > reach]
    bar = figure.colorbar(mesh, label=marks.score_label(comparison), extend=beyond)
    if low < high:
        bar.ax.set_ylim(max(low, centre - reach), min(high, centre + reach))
    bar.ax.axhline(centre, color="black", linewidth=1.2)

    caption = f"Blue is ahead of {'the baseline' if measured else 'the median'}, which is the line "
    caption += "on the colour bar, and red is behind."
    if any(arm["verdict"] in VERDICT_SIGNS for arm in arms):
        caption += " ▲ is clearly better, and ▼ clearly worse."
    if any(arm["chosen"] for arm in arms):
        caption += " The frame marks the chosen setting."
    if np.isnan(grid).any():
        caption += " Hatched cells have no score."
    return Chart("heatmap", f"Score over {across} and {up}", caption, figure)
