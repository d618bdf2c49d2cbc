"""95% intervals for a score: how far it may lie from the score on many more rows of the kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchdrop.scoring.metrics import Metric, class_counts, f1_of, matthews_of

Interval = tuple[float, float]

_Z = 1.959963984540054
_BLOCKS = 80


def wilson(right: float, rows: float) -> Interval:
    """Return Wilson's 95% interval for the share of ``rows`` that are right."""
    low, high = _wilson(right / rows, rows)
    return (float(low) if right else 0.0), (float(high) if right < rows else 1.0)


def score_interval(
    metric: Metric, answers: Mapping[str, Any], groups: Sequence[int] | None = None, seed: int = 0
) -> Interval | None:
    """Return the 95% interval of a metric's score, or None where the rows cannot give one.

    Args:
        groups: A number for each row that is equal for copies, which count as one observation.
    """
    arrays = [np.asarray(answers[name]) for name in metric.arrays]
    given = np.arange(len(arrays[0])) if groups is None else np.asarray(groups)
    names, units = np.unique(given, return_inverse=True)
    if len(names) < 2 or (score := metric.compute(*arrays)) is None:
        return None
    generator = np.random.default_rng(seed)
    found: Interval | None
    if metric.name == "accuracy":
        found = _wilson(score, _effective_rows(units))
    elif metric.name in ("f1", "f1_macro") and "truth" in metric.arrays:
        found = _f1_interval(score, arrays, units, metric.name == "f1_macro", generator)
    elif metric.name == "matthews" and max(array.max() for array in arrays) < 2:
        found = _binary_matthews_interval(2 * arrays[0] + arrays[1], units, generator)
    else:
        found = _jackknife_interval(metric, score, arrays, units, generator)
    return found and (float(min(found[0], score)), float(max(found[1], score)))


def _wilson(share: Any, rows: Any, z: float = _Z) -> tuple[Any, Any]:
    centre = share * rows + z**2 / 2
    reach = z * np.sqrt(share * (1 - share) * rows + z**2 / 4)
    return ((centre - reach) / (rows + z**2)).clip(0), ((centre + reach) / (rows + z**2)).clip(0, 1)


def _effective_rows(units: Any) -> float:
    """Return how many independent rows these are worth, if copies get one answer (Kish)."""
    return len(units) ** 2 / max(1, np.square(np.bincount(units)).sum())


def _f1_interval(
    score: float, arrays: list[Any], units: Any, is_macro: bool, generator: np.random.Generator
) -> Interval:
    """Return the interval of macro F1, or of the F1 of class 1.

    A bootstrap cannot do this: it never draws a hit for a class that has had none.
    """
    predicted, truth = arrays
    counts = class_counts(predicted, truth, 2, 1 / np.bincount(units)[units])
    counts = counts if is_macro else counts[:, 1:2]
    right, called, true = counts[:, counts.any(0)]
    if not len(involved := called + true - right):
        return 0.0, 1.0
    # F1 is 2J / (1 + J), where J is the share of hits among the rows that involve the class.
    lows, highs = (2 * j / (1 + j) for j in _wilson(right / involved, involved))
    scores = f1_of(right, called, true)
    mean, seen = scores.mean(), true > 0
    if len(scores) == 1 or not seen.any():
        return lows.mean(), highs.mean()
    # The classes' errors add up in squares. That is too little where each has a row or two, and
    # there the mean varies as a share of rows does.
    low, high = _wilson(mean, len(scores) ** 2 / (1 / np.maximum(true, 1)).sum())
    below = max(np.linalg.norm(scores - lows) / len(scores), mean - low)
    above = max(np.linalg.norm(highs - scores) / len(scores), high - mean)
    unbiased = scores[seen].mean() - _f1_bias(right[seen], called[seen], true[seen], generator)
    return (
        max(min(score, mean, unbiased) - below, lows.mean()),
        min(max(score, mean, unbiased) + above, highs.mean()),
    )


def _f1_bias(right: Any, called: Any, true: Any, generator: np.random.Generator) -> float:
    """Simulate how far macro F1 on so few rows a class lies from its value on many."""
    # Each class borrows two rows from the average class, since one row shows no rate.
    recall, false = ((n + 2 * (n / true).mean()) / (true + 2) for n in (right, called - right))
    rows = np.maximum(true.round(), 1).astype(int)
    shape = (1 + 40_000 // len(rows), len(rows))
    hits = generator.binomial(rows, recall.clip(0, 1), shape)
    drawn = f1_of(hits, hits + generator.poisson(false * rows, shape), rows)
    return float(drawn.mean() - f1_of(recall, recall + false, 1).mean())


def _binary_matthews_interval(cells: Any, units: Any, generator: np.random.Generator) -> Interval:
    """Draw tables of two classes from Jeffreys' posterior, in which no cell is empty for sure."""
    rows = np.bincount(cells, minlength=4)
    effective = np.array([_effective_rows(units[cells == cell]) for cell in range(4)])
    copies = np.where(rows, rows / np.maximum(effective, 1), len(units) / _effective_rows(units))
    tables = (generator.gamma(effective + 0.5, size=(4000, 4)) * copies).reshape(-1, 2, 2)
    drawn = matthews_of(tables.diagonal(0, 1, 2), tables.sum(2), tables.sum(1))
    low, high = np.quantile(drawn, [0.025, 0.975])
    return low, high


def _jackknife_interval(
    metric: Metric, score: float, arrays: list[Any], units: Any, generator: np.random.Generator
) -> Interval | None:
    """Return an interval from the jackknife's error, on a scale that suits the metric's range."""
    compute = metric.compute
    if metric.name == "f1_micro":  # counting once is far quicker, where there are many classes
        arrays = [array.sum(1) for array in (arrays[0] & arrays[1], *arrays)]
        compute = _f1_of_rows
    error, t, wary_t = _jackknife(compute, arrays, units, generator)
    if metric.lower_is_better:
        return tuple(score * np.exp(np.array([-1, 1]) * wary_t * error / score)) if error else None
    if metric.name in ("pearson", "spearman"):
        if not error or abs(score) >= 1:
            return None
        reach = wary_t * error / (1 - score**2)
        return tuple(np.tanh(np.arctanh(score) + np.array([-reach, reach])))
    worst = -1 if metric.name == "matthews" else 0
    span = metric.best - worst
    share = min((score - worst) / span, 1)
    if error > 1e-9 and 0 < share < 1:
        low, high = _wilson(share, share * (1 - share) / (error / span) ** 2, t)
    else:  # no row changes the score, so all that is known is how many rows could have
        blank = np.bincount(arrays[1]).argmax() if metric.name == "matthews" else 0
        counted = (np.column_stack(arrays) != blank).any(1)
        low, high = _wilson(share, _effective_rows(units[counted]))
    return worst + span * low, worst + span * high


def _f1_of_rows(*counts: Any) -> float:
    return float(f1_of(*(count.sum() for count in counts)))


def _jackknife(
    compute: Callable[..., float | None],
    arrays: list[Any],
    units: Any,
    generator: np.random.Generator,
) -> tuple[float, float, float]:
    """Leave out one block of groups at a time. Return the standard error, and two of Student's t.

    The second is larger where a few blocks make most of the error, as outliers do (Satterthwaite).
    """
    from scipy.special import stdtrit

    blocks = generator.permutation(units.max() + 1)[units] % _BLOCKS
    found = (compute(*(a[blocks != block] for a in arrays)) for block in range(blocks.max() + 1))
    scores = np.array([score for score in found if score is not None])
    if len(scores) < 2 or np.ptp(scores) < 1e-12:
        return 0.0, _Z, _Z
    squares = np.square(scores - scores.mean())
    freedom = len(scores) - 1
    wary = min(freedom, 2 * squares.sum() ** 2 / np.square(squares).sum())
    return np.sqrt(freedom * squares.mean()), stdtrit(freedom, 0.975), stdtrit(wary, 0.975)
