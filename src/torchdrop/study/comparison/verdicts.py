"""Turns the arms' scores into verdicts and a recommendation, as in ``comparison.json``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchdrop.study.comparison.arms import apply_line, family
from torchdrop.study.comparison.statistics import (
    CONFIDENCE,
    POOLED,
    Difference,
    Pool,
    pool_variances,
)

FORMAT = 1
DIAGNOSTICS = ("log_loss", "calibration_error", "shift")
_MANY_SEEDS = (10, 20, 50, 100)
LARGEST_SCORE = 1e100
"""A larger score counts as a diverged run, since its square would overflow."""
SEEDS_ADDED_NOTE = (
    "Seeds were added after a first result. The error rate holds for a number of seeds fixed "
    "beforehand, and adding seeds until a verdict appears raises it."
)
Seed = int | str


@dataclass
class Arm:
    """The measurements of one arm. Scores, seconds and errors are keyed by seed."""

    method: str
    scores: dict[Seed, float] = field(default_factory=dict)
    row_scores: dict[Seed, Any] = field(default_factory=dict)
    """The score on each row, or its pseudo-value on each group of rows."""
    eval_scores: dict[Seed, float] = field(default_factory=dict)
    """The scores on the eval split, when ``scores`` are those on a test split."""
    seconds: dict[Seed, float] = field(default_factory=dict)
    errors: dict[Seed, str] = field(default_factory=dict)
    diagnostics: dict[str, float | None] = field(default_factory=dict)
    curves: dict[str, list[Any]] | None = None
    published: float | None = None
    same_as: str | None = None


@dataclass(frozen=True)
class Context:
    """What the scores are, and where they come from."""

    metric: str
    lower_is_better: bool
    baseline: str
    seeds: list[Any]
    split: str | None = None
    rows: int | None = None
    distinct_rows: int | None = None
    """The rows without their copies, where there are any."""
    about: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    per_class: list[dict[str, Any]] | None = None
    settings: dict[str, Any] | None = None
    versions: dict[str, str] | None = None
    rule: str = POOLED

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1


def judge(arms: list[Arm], context: Context, arms_are_specs: bool = True) -> dict[str, Any]:
    """Compare each arm with the baseline, and return the content of ``comparison.json``.

    Args:
        arms_are_specs: False where the user named the arms freely, as in a table of scores.
    """
    arms = sorted(arms, key=lambda arm: arm.method != context.baseline)
    # Every setting of a sweep counts, even with a test split: the seeds that were lucky on eval
    # are the same seeds there.
    comparisons = sum(arm.same_as is None for arm in arms) - 1
    by_rows = all(arm.row_scores.keys() == arm.scores.keys() for arm in arms)
    rows = (context.distinct_rows or context.rows) if by_rows else None
    resolution = _resolution(arms)
    entries = [_summary(arm, context.seeds) for arm in arms]
    pools = _pools(arms) if context.rule == POOLED else {}
    for arm, entry in zip(arms[1:], entries[1:], strict=True):
        if found := _difference(arm, arms[0], rows, resolution):
            found = replace(found, pool=pools.get(arm.same_as or arm.method))
            entry["pooled"] = found.pool is not None
            entry |= _verdict(found, arm, arms[0], max(comparisons, 1), context.sign)
        entry["cost"] = _cost(arm, arms[0])
    entries[0] |= {"difference": 0.0, "verdict": "baseline", "advice": None}
    entries[0]["cost"] = _cost(arms[0], arms[0])
    _choose_settings(entries, {arm.method for arm in arms if arm.errors}, context.sign)
    recommended, reason = _recommend(entries, context.sign)
    return {
        "format": FORMAT,
        **vars(context),
        "recommended": recommended,
        "apply": apply_line(recommended, arms_are_specs),
        "reason": reason,
        "confidence": CONFIDENCE,
        "comparisons": comparisons,
        "allows_for": ["seeds", "rows"] if by_rows else ["seeds"],
        "notes": [*_caveats(entries, by_rows), *context.notes],
        "arms": entries,
        "failures": [
            {"method": arm.method, "seed": seed, "error": error}
            for arm in arms
            for seed, error in arm.errors.items()
        ],
    }


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there is none."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _summary(arm: Arm, seeds: list[Seed]) -> dict[str, Any]:
    scores = list(arm.scores.values())
    name, values = family(arm.method)
    return {
        "method": arm.method,
        "scores": [arm.scores.get(seed) for seed in seeds],
        "mean": mean(scores),
        "std": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
        "difference": None,
        "interval": None,
        "pooled": False,
        "verdict": "unclear",
        "advice": "it has no seed in common with the baseline" if scores else "no run has a score",
        "cost": None,
        "eval_mean": mean(arm.eval_scores.values()),
        "family": name,
        "values": values,
        "chosen": None,
        **{name: arm.diagnostics.get(name) for name in DIAGNOSTICS},
        "published": arm.published,
        "curves": arm.curves,
    }


def _resolution(arms: list[Arm]) -> float:
    """Return the smallest step between two scores, such as one row's share of an accuracy."""
    steps = np.diff(np.unique([score for arm in arms for score in arm.scores.values()]))
    steps = steps[steps > 1e-9 * steps.max(initial=0)]
    return float(steps.min()) if len(steps) else 0.0


def _pools(arms: list[Arm]) -> dict[str, Pool | None]:
    """Pool the arms that have every seed of the baseline's, and are no copy of it."""
    baseline, differences = arms[0].scores, {}
    for arm in arms[1:]:
        if baseline.keys() <= arm.scores.keys() and arm.scores != baseline:
            row = [arm.scores[seed] - score for seed, score in baseline.items()]
            differences[arm.same_as or arm.method] = row
    table = np.array(list(differences.values())).reshape(len(differences), len(baseline))
    return dict(zip(differences, pool_variances(table), strict=True))


def _difference(arm: Arm, baseline: Arm, rows: int | None, resolution: float) -> Difference | None:
    seeds = [seed for seed in arm.scores if seed in baseline.scores]
    if not seeds:
        return None
    differences = [arm.scores[seed] - baseline.scores[seed] for seed in seeds]
    if rows:
        parts = np.array([arm.row_scores[seed] - baseline.row_scores[seed] for seed in seeds])
        return Difference.of(differences, parts, rows)
    found = Difference.of(differences)
    # Coarse scores often differ by the same amount in every seed, which is no sign of certainty.
    return replace(found, of_seed=max(found.of_seed, resolution**2 / 6))


def _verdict(
    found: Difference, arm: Arm, baseline: Arm, comparisons: int, sign: int
) -> dict[str, Any]:
    entry: dict[str, Any] = {"difference": found.mean, "advice": None}
    if (arm.same_as or arm.method) == (baseline.same_as or baseline.method):
        return entry | {"interval": [0.0, 0.0], "advice": "on this model it is the baseline"}
    if found.seeds < 2:
        return entry | {"advice": "one seed cannot tell a method from luck: use 5"}
    half = found.half_width(comparisons)
    entry["interval"] = [found.mean - half, found.mean + half]
    if sign * found.mean < -half:
        return entry | {"verdict": "worse"}
    if arm.errors:  # the runs that are left may be its lucky ones
        return entry | {"advice": "it cannot win until its failed runs finish"}
    if sign * found.mean > half:
        return entry | {"verdict": "better"}
    return entry | {"advice": _advice(found, comparisons)}


def _advice(found: Difference, comparisons: int) -> str:
    if seeds := found.seeds_to_settle(comparisons):
        return f"about {seeds} seeds would settle a difference of this size"
    for seeds in (max(found.seeds, many) for many in _MANY_SEEDS):
        if times := found.rows_to_settle(comparisons, seeds):
            return f"{seeds} seeds and {times} times the rows to score on would settle it"
    return "a difference this small would take over 100 seeds to settle"


def _selection_score(entry: dict[str, Any]) -> float:
    return entry["mean"] if entry["eval_mean"] is None else entry["eval_mean"]


def _choose_settings(entries: list[dict[str, Any]], failed: set[str], sign: int) -> None:
    """Mark the best arm of each sweep as chosen. An arm with a failed run is never chosen."""
    families = defaultdict(list)
    for entry in entries:
        families[entry["family"]].append(entry)
    for sweep in (sweep for sweep in families.values() if len(sweep) > 1):
        complete = [x for x in sweep if x["mean"] is not None and x["method"] not in failed]
        best = max(complete, key=lambda entry: sign * _selection_score(entry), default=None)
        for entry in sweep:
            entry["chosen"] = entry is best


def _recommend(entries: list[dict[str, Any]], sign: int) -> tuple[str, str]:
    better = [entry for entry in entries if entry["verdict"] == "better"]
    has_test = entries[0]["eval_mean"] is not None
    winners = [entry for entry in better if not (has_test and entry["chosen"] is False)]
    if not winners:
        reason = "No method is shown to beat the baseline."
        if better:
            reason = "The settings that won on test are not those that eval chose."
        return entries[0]["method"], reason
    best = max(winners, key=lambda entry: sign * _selection_score(entry))
    where, score = (" on the test split", "eval score") if has_test else ("", "score")
    reason = f"It beats the baseline{where}, beyond the noise."
    if len(winners) > 1:
        reason += (
            f" Of the {len(winners)} that do, it has the best {score}; they "
            "were not tested against each other."
        )
    return best["method"], reason


def _caveats(entries: list[dict[str, Any]], by_rows: bool) -> list[str]:
    notes = []
    if any(entry["chosen"] for entry in entries) and entries[0]["eval_mean"] is None:
        notes.append(
            "The best setting of a sweep was chosen on the scores that are shown, so its score is "
            "optimistic. A separate test split (--test) gives a fair one."
        )
    if not by_rows and len(entries) > 1:
        notes.append(
            "The intervals allow for the seeds alone, as there are no scores row by row. Other "
            "rows to score on could give another verdict."
        )
    if len(entries) > 1 and all(entry["std"] == 0 for entry in entries):
        notes.append("Every seed gave the same scores. Check that the model learns, and is seeded.")
    return notes


def _cost(arm: Arm, baseline: Arm) -> float | None:
    seeds = [seed for seed in arm.seconds if seed in baseline.seconds]
    of_baseline = sum(baseline.seconds[seed] for seed in seeds)
    return sum(arm.seconds[seed] for seed in seeds) / of_baseline if of_baseline > 0 else None
