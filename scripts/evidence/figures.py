"""Draws the baselines' loss curves, the curves of translation, and accuracy against time."""

from __future__ import annotations

from typing import Any

import numpy as np

from scripts.evidence import pruning
from scripts.evidence.designs import DESIGNS
from scripts.evidence.judging import arm_of, compared, runs
from scripts.evidence.studies import TITLES
from torchdrop.report.plots.canvas import new_figure, report_style, save


def _overfitting(names: list[str]) -> Any:
    down = (len(names) + 1) // 2
    figure = new_figure(1.9 * down)
    for index, name in enumerate(names):
        axes, curves = figure.add_subplot(down, 2, index + 1), compared(name)["arms"][0]["curves"]
        axes.plot(curves["step"], curves["eval_loss"], "o-", label="Held-out rows")
        axes.plot(curves["step"], curves["dense_loss"], "s--", label="Training rows")
        axes.set(title=TITLES[name], xlabel="Step", ylabel="Loss", ylim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _development_bleu() -> Any:
    figure = new_figure(2.8)
    axes, styles = figure.subplots(), ("-", "--", "-.", ":")
    for (method, records), style in zip(runs("multi30k").items(), styles, strict=True):
        steps = records[0]["curves"]["step"]
        by_seed = np.array([record["curves"]["eval_score"] for record in records])
        (line,) = axes.plot(steps, by_seed.mean(0), style, label=method)
        axes.fill_between(steps, by_seed.min(0), by_seed.max(0), fc=line.get_color(), alpha=0.2)
    axes.set(xlabel="Step", ylabel="Development BLEU, greedy", ylim=(26, None))
    axes.legend(loc="lower right", title="Mean and range over seeds")
    return figure


def _against_time() -> Any:
    figure = new_figure(2.6)
    left, right = figure.subplots(1, 2)
    pruned = compared("prune")
    for method in pruning.METHODS:
        arms = [arm_of(pruned, pruning.label(method, keep)) for keep in pruning.KEEPS]
        left.plot([a["cost"] for a in arms], [100 * a["mean"] for a in arms], "o-", label=method)
    left.set(title="td.prune on MiniLM", xlabel="Inference time", ylabel="Accuracy, %")
    left.set_ylim(0, 100)
    left.legend(loc="lower right")
    for arm in compared("vit")["arms"]:
        point = arm["cost"], 100 * arm["mean"]
        right.errorbar(*point, 100 * arm["std"], fmt="o")
        right.annotate(arm["method"], point, (-6, 0), textcoords="offset points", ha="right")
    right.set(title=TITLES["vit"], xlabel="Training time")
    for axes in (left, right):
        axes.set_xlim(0, 1.1)
    return figure


def figures() -> dict[str, bytes]:
    """Return the SVG of each figure, by its file's name."""
    with report_style({"metric": "", "arms": []}):  # type: ignore[typeddict-item]
        drawn = {
            "overfitting.svg": _overfitting([name for name in TITLES if name in DESIGNS]),
            "translation.svg": _development_bleu(),
            "time.svg": _against_time(),
        }
        return {name: save(figure, ("svg",))["svg"] for name, figure in drawn.items()}
