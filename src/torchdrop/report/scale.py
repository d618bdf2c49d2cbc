"""Chooses the unit and the number of digits for a comparison's scores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median

from torchdrop.report.reading import Comparison, known

TIMES = "\N{MULTIPLICATION SIGN}"

_RUN_TO_ONE = {"accuracy", "f1", "f1_macro", "f1_micro", "matthews", "pearson", "spearman"}
_RUN_TO_100 = {"bleu", "chrf"}
_MOST_FIGURES = 8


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


def scale_of(comparison: Comparison) -> Scale:
    metric = comparison["metric"]
    if comparison["split"] is not None:
        if metric in _RUN_TO_ONE:
            return Scale(f"{metric} {TIMES}100", 100)
        if metric in _RUN_TO_100:
            return Scale(metric)
    return Scale(metric, form=_number_format(comparison))


def _number_format(comparison: Comparison) -> str:
    """Return a format with four significant figures, or enough for two of a typical difference."""
    arms = comparison["arms"]
    means = [abs(arm["mean"]) for arm in arms if known(arm["mean"]) and arm["mean"]]
    if not means:
        return ".2f"
    size = median(means)  # not the largest, which may be a run that diverged
    first = math.floor(math.log10(size))
    last = first - 3
    for values in ([arm["difference"] for arm in arms], [arm["std"] for arm in arms]):
        # Anything smaller is the rounding error of equal scores.
        steps = [abs(value) for value in values if known(value) and abs(value) > size * 1e-12]
        if steps:
            last = min(last, math.floor(math.log10(median(steps))) - 1)
    last = max(last, first - _MOST_FIGURES + 1)
    return f".{max(-last, 0)}f" if -5 <= first < 9 else f".{first - last}e"
