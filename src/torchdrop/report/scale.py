"""Chooses the unit and the number of digits for scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from torchdrop.report.reading import Results, known
from torchdrop.tasks import registry

TIMES = "\N{MULTIPLICATION SIGN}"

_MOST_FIGURES = 8

Values = Sequence[float | None]


@dataclass(frozen=True)
class Scale:
    """How scores are shown: a column title, a factor, and a format specification."""

    title: str
    factor: int = 1
    form: str = ".2f"

    def score(self, value: float | None) -> str:
        if not known(value):
            return ""
        return format(value * self.factor, "z" + self.form)

    def signed(self, value: float | None) -> str:
        """Format a difference. One that rounds to zero keeps its sign, which the verdict uses."""
        if not known(value):
            return ""
        return format(value * self.factor, "+" + self.form) if value else self.score(value)


def scale_of(comparison: Results) -> Scale:
    """Return the scale of a comparison's scores."""
    name = comparison["metric"]
    arms = comparison["arms"]
    means = [arm["mean"] for arm in arms]
    spreads = [arm["difference"] for arm in arms], [arm["std"] for arm in arms]
    if comparison["split"] is None:
        return Scale(name, form=_number_format(means, spreads))
    return scale_of_scores(name, means, spreads)


def scale_of_scores(name: str, scores: Values, spreads: Sequence[Values] = ()) -> Scale:
    """Return the scale for some scores of the named metric, which must also show ``spreads``.

    A task's metric gets two decimals, and a factor that keeps its precision: 100 for accuracy.
    Errors, which are in the labels' units, and users' own scores get digits to suit their size.
    """
    metrics = {metric.name: metric for task in registry.TASKS for metric in task.metrics}
    if name not in metrics or metrics[name].lower_is_better:
        return Scale(name, form=_number_format(scores, spreads))
    factor = 10 ** max(metrics[name].decimals - 2, 0)
    return Scale(name if factor == 1 else f"{name} {TIMES}{factor}", factor)


def _number_format(scores: Values, spreads: Sequence[Values]) -> str:
    """Return a format with four significant figures, or enough for two of a typical difference."""
    means = [abs(score) for score in scores if known(score) and score]
    if not means:
        return ".2f"
    size = median(means)  # not the largest, which may be a run that diverged
    first = math.floor(math.log10(size))
    last = first - 3
    for values in spreads:
        # Anything smaller is the rounding error of equal scores.
        steps = [abs(value) for value in values if known(value) and abs(value) > size * 1e-12]
        if steps:
            last = min(last, math.floor(math.log10(median(steps))) - 1)
    last = max(last, first - _MOST_FIGURES + 1)
    return f".{max(-last, 0)}f" if -5 <= first < 9 else f".{first - last}e"
