"""The interval of a paired difference, allowing for the seeds and for the rows that were scored.

A run's score on a row is modelled as mean + seed effect + row effect + residual. Every run is
scored on the same rows, so more seeds shrink the first and the last, and never the row effect.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
OWN, POOLED = "own", "pooled"
"""The rules for the variance between seeds: each arm's alone, or with that of the other arms."""
_GROUPS = 100
# Pooling assumes arms of about equal noise. These limits were set by simulating arms that are not.
_FEWEST_SEEDS_TO_POOL = 3
_OUTLIER_LEVEL, _OUTLIER_MARGIN = 0.0005, 4
_NOISY_BASELINE_LEVEL = 0.05
_OWN_LEVEL, _OWN_LEVEL_AT_FEWEST_SEEDS, _ARMS_AT_THAT_LEVEL = 0.04, 0.02, 6
_MOST_SEEDS = 100
# A difference is found 4 times in 5 once it exceeds the half-width by this many standard errors.
_POWER = float(stats.norm.ppf(0.8))


def pseudo_values(
    score: Callable[[Any], float | None], rows: int, copies: list[int] | None = None
) -> Any:
    """Return the grouped jackknife's pseudo-values, with which any metric is treated as a mean.

    The groups depend on the rows alone, so they pair between runs. Rows with one number in
    ``copies`` share a group. The result is None if a score is undefined.
    """
    distinct, units = np.unique(copies or range(rows), return_inverse=True)
    count = min(len(distinct), _GROUPS)
    if count < 3:
        return None
    group = np.random.default_rng(0).permutation(len(distinct))[units] % count
    without = np.array([score(group != g) for g in range(count)], dtype=float)
    if not np.isfinite(without).all():
        return None
    return (count - 1) * (without.mean() - without)


@cache
def _quantile(degrees: int, comparisons: float) -> float:
    """Return Student's t quantile, with the Bonferroni correction."""
    return float(stats.t.ppf(1 - (1 - CONFIDENCE) / (2 * comparisons), degrees))


def _own_quantile(seeds: int, comparisons: int) -> float:
    """The quantile that an arm's own variance must meet too, in case it is noisier than the pool.

    It lacks most of Bonferroni's correction, since few arms can be so noisy at once.
    """
    level = _OWN_LEVEL if seeds > _FEWEST_SEEDS_TO_POOL else _OWN_LEVEL_AT_FEWEST_SEEDS
    level *= min(1.0, math.sqrt(_ARMS_AT_THAT_LEVEL / comparisons))
    return _quantile(seeds - 1, min(comparisons, (1 - CONFIDENCE) / level))


class Pool(NamedTuple):
    """The variance of one seed's difference, estimated from several arms and their baseline."""

    variance: float
    arms: int


@cache
def _limits(seeds: int, arms: int) -> tuple[float, float]:
    """How many times the others' variance an arm, and the baseline, may have and still pool."""
    spread = stats.chi2(seeds - 1)
    outlier = _OUTLIER_MARGIN * spread.isf(_OUTLIER_LEVEL) / spread.median()
    return outlier, stats.f.isf(_NOISY_BASELINE_LEVEL, seeds - 1, (arms - 1) * (seeds - 1))


def pool_variances(differences: Any) -> list[Pool | None]:
    """Return, for each arm, the pool that it may borrow from.

    It is twice the residual variance of the table of arms by seeds. An arm that is far noisier
    than the median one stays out, or a method that collapses would hide every other's gain.

    Args:
        differences: A row for each arm, with its difference from the baseline in each seed.
    """
    arms, seeds = differences.shape
    if arms < 2 or seeds < _FEWEST_SEEDS_TO_POOL:
        return [None] * arms
    own = differences.var(1, ddof=1)
    inside = own <= _limits(seeds, arms)[0] * np.quantile(own, 0.5, method="higher")
    count = int(inside.sum())
    table = np.vstack([np.zeros(seeds), differences[inside]])
    table -= table.mean(1, keepdims=True)
    squares = ((table - table.mean(0)) ** 2).sum(1)
    # A noisy baseline enters every difference alike, so more arms say no more about it.
    of_baseline = squares[0] * (count + 1) / count
    if of_baseline * (count - 1) >= _limits(seeds, count)[1] * (squares.sum() - of_baseline):
        return [None] * arms
    pool = Pool(2 * float(squares.sum()) / count / (seeds - 1), count)
    return [pool if is_inside else None for is_inside in inside]


@dataclass(frozen=True)
class Difference:
    """The mean difference of two arms over paired seeds, and the components of its variance."""

    mean: float
    seeds: int
    of_seed: float
    """The observed variance of one seed's difference. It includes the residual."""
    of_residual: float = 0.0
    """The part of that variance that comes from the residual."""
    of_rows: float = 0.0
    """The variance of the row effect's mean over the rows that were scored."""
    groups: int = 0
    pool: Pool | None = None

    @classmethod
    def of(cls, differences: Any, parts: Any = None, rows: int = 0) -> Difference:
        """Estimate it. ``parts`` holds each seed's difference on each row, or group of rows."""
        seeds = len(differences)
        spread = float(np.var(differences, ddof=1)) if seeds > 1 else math.nan
        found = cls(float(np.mean(differences)), seeds, spread)
        if parts is None or seeds < 2:
            return found
        groups = parts.shape[1]
        parts = parts - parts.mean(1, keepdims=True)
        by_group = parts.mean(0)
        residual = float(((parts - by_group) ** 2).sum() / (seeds - 1) / (groups - 1) / groups)
        effect = max(0.0, float(by_group.var(ddof=1)) / groups - residual / seeds)
        # After Agresti and Min, add two rows that disagree, so that few rows cannot prove a gain.
        one_row = min(float(np.abs(by_group).max()) / groups, math.sqrt(effect * groups / rows))
        if not parts.any():  # all rows have the same difference
            one_row = (abs(found.mean) or 1) / rows
        return replace(found, of_residual=residual, of_rows=effect + 2 * one_row**2, groups=groups)

    def half_width(self, comparisons: int) -> float:
        """Return half the width of the confidence interval, by Banerjee's bound.

        Each variance takes the quantile of its own degrees of freedom. Pooling the degrees, as
        Satterthwaite does, finds too many winners at three seeds.
        """
        square = _quantile(self.seeds - 1, comparisons) ** 2 * self.of_seed
        if self.pool is not None:
            pooled = _quantile(self.pool.arms * (self.seeds - 1), comparisons)
            own = _own_quantile(self.seeds, comparisons)
            square = max(pooled**2 * self._variance, own**2 * self.of_seed)
        square /= self.seeds
        if self.groups:
            quantile = _quantile(self.groups - 1, comparisons) ** 2
            # Seeds may agree by luck, so their variance is at least that of the residuals.
            square = max(square, quantile * self.of_residual / self.seeds) + quantile * self.of_rows
        return math.sqrt(square)

    @property
    def _variance(self) -> float:
        return max(self.of_seed, self.pool.variance if self.pool else 0.0)

    def seeds_to_settle(self, comparisons: int) -> int | None:
        """Return how many seeds would detect a difference of this size 4 times in 5, if any."""
        counts = range(self.seeds + 1, _MOST_SEEDS + 1)
        at = bisect_left(counts, True, key=lambda n: replace(self, seeds=n)._is_found(comparisons))
        return counts[at] if at < len(counts) else None

    def rows_to_settle(self, comparisons: int, seeds: int) -> int | None:
        """Return by what factor the rows must grow to detect it with that many ``seeds``."""
        steady = max(0.0, self._variance - self.of_residual)
        for times in (2, 3, 5, 10, 20) if self.groups else ():
            residual, rows = self.of_residual / times, self.of_rows / times
            variance = steady + residual
            pool = self.pool and self.pool._replace(variance=variance)
            larger = Difference(self.mean, seeds, variance, residual, rows, self.groups, pool)
            if larger._is_found(comparisons):
                return times
        return None

    def _is_found(self, comparisons: int) -> bool:
        error = math.sqrt(max(self.of_seed, self.of_residual) / self.seeds + self.of_rows)
        return abs(self.mean) > self.half_width(comparisons) + _POWER * error
