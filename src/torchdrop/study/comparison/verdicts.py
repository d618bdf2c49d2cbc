"""From each arm's scores to the verdicts and the recommendation: ``comparison.json``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchdrop.study.comparison.arms import apply_line, family
from torchdrop.study.comparison.statistics import CONFIDENCE, Difference

FORMAT = 1
DIAGNOSTICS = ("log_loss", "calibration_error", "shift")
_MANY_SEEDS = (10, 20, 50, 100)
LARGEST_SCORE = 1e100
"""Beyond it a run has diverged, and squares overflow."""
LOOKED_TWICE = (
    "Seeds were added after a first result. The error rate holds for a number of seeds fixed "
    "beforehand, and adding seeds until a verdict appears raises it."
)
Seed = int | str


@dataclass
class Arm:
    """What was measured of one method. The dicts go by seed."""

    method: str
    scores: dict[Seed, float] = field(default_factory=dict)
    parts: dict[Seed, Any] = field(default_factory=dict)
    """The score on each row, or its pseudo-value on each group of rows."""
    eval_scores: dict[Seed, float] = field(default_factory=dict)
    """Where ``scores`` are of a test split."""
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
    about: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    per_class: list[dict[str, Any]] | None = None
    settings: dict[str, Any] | None = None
    versions: dict[str, str] | None = None

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1


def judge(arms: list[Arm], context: Context) -> dict[str, Any]:
    arms = sorted(arms, key=lambda arm: arm.method != context.baseline)
    # Every setting of a sweep counts, even with a test split: the seeds that were lucky on eval
    # are the same seeds there.
    comparisons = sum(arm.same_as is None for arm in arms) - 1
    by_rows = all(arm.parts.keys() == arm.scores.keys() for arm in arms)
    grain = _grain(arms)
    lines = [_line(arm, context.seeds) for arm in arms]
    for arm, line in zip(arms[1:], lines[1:], strict=True):
        if found := _difference(arm, arms[0], context.rows if by_rows else None, grain):
            line |= _verdict(found, arm, arms[0], max(comparisons, 1), context.sign)
        line["cost"] = _cost(arm, arms[0])
    lines[0] |= {"difference": 0.0, "verdict": "baseline", "advice": None}
    lines[0]["cost"] = _cost(arms[0], arms[0])
    _choose_settings(lines, {arm.method for arm in arms if arm.errors}, context.sign)
    recommended, reason = _recommend(lines, context.sign)
    return {
        "format": FORMAT,
        **vars(context),
        "recommended": recommended,
        "apply": apply_line(recommended),
        "reason": reason,
        "confidence": CONFIDENCE,
        "comparisons": comparisons,
        "allows_for": ["seeds", "rows"] if by_rows else ["seeds"],
        "notes": [*_caveats(lines, by_rows), *context.notes],
        "arms": lines,
        "failures": [
            {"method": arm.method, "seed": seed, "error": error}
            for arm in arms
            for seed, error in arm.errors.items()
        ],
    }


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _line(arm: Arm, seeds: list[Seed]) -> dict[str, Any]:
    scores = list(arm.scores.values())
    name, values = family(arm.method)
    return {
        "method": arm.method,
        "scores": [arm.scores.get(seed) for seed in seeds],
        "mean": mean(scores),
        "std": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
        "difference": None,
        "interval": None,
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


def _grain(arms: list[Arm]) -> float:
    """The finest step between two scores: one row's worth of accuracy, or the last digit given."""
    steps = np.diff(np.unique([score for arm in arms for score in arm.scores.values()]))
    steps = steps[steps > 1e-9 * steps.max(initial=0)]
    return float(steps.min()) if len(steps) else 0.0


def _difference(arm: Arm, baseline: Arm, rows: int | None, grain: float) -> Difference | None:
    seeds = [seed for seed in arm.scores if seed in baseline.scores]
    if not seeds:
        return None
    differences = [arm.scores[seed] - baseline.scores[seed] for seed in seeds]
    if rows:
        parts = np.array([arm.parts[seed] - baseline.parts[seed] for seed in seeds])
        return Difference.of(differences, parts, rows)
    found = Difference.of(differences)
    # Coarse scores often differ by the same amount in every seed, which is no sign of certainty.
    return replace(found, of_seed=max(found.of_seed, grain**2 / 6))


def _verdict(
    found: Difference, arm: Arm, baseline: Arm, comparisons: int, sign: int
) -> dict[str, Any]:
    line: dict[str, Any] = {"difference": found.mean, "advice": None}
    if (arm.same_as or arm.method) == (baseline.same_as or baseline.method):
        return line | {"interval": [0.0, 0.0], "advice": "on this model it is the baseline"}
    if found.seeds < 2:
        return line | {"advice": "one seed cannot tell a method from luck: use 5"}
    half = found.half_width(comparisons)
    line["interval"] = [found.mean - half, found.mean + half]
    if sign * found.mean < -half:
        return line | {"verdict": "worse"}
    if arm.errors:  # the runs that are left may be its lucky ones
        return line | {"advice": "it cannot win until its failed runs finish"}
    if sign * found.mean > half:
        return line | {"verdict": "better"}
    return line | {"advice": _advice(found, comparisons)}


def _advice(found: Difference, comparisons: int) -> str:
    if seeds := found.seeds_to_settle(comparisons):
        return f"about {seeds} seeds would settle a difference of this size"
    for seeds in (max(found.seeds, many) for many in _MANY_SEEDS):
        if times := found.rows_to_settle(comparisons, seeds):
            return f"{seeds} seeds and {times} times the rows to score on would settle it"
    return "a difference this small would take over 100 seeds to settle"


def _on_eval(line: dict[str, Any]) -> float:
    return line["mean"] if line["eval_mean"] is None else line["eval_mean"]


def _choose_settings(lines: list[dict[str, Any]], failed: set[str], sign: int) -> None:
    families = defaultdict(list)
    for line in lines:
        families[line["family"]].append(line)
    for sweep in (sweep for sweep in families.values() if len(sweep) > 1):
        whole = [x for x in sweep if x["mean"] is not None and x["method"] not in failed]
        best = max(whole, key=lambda line: sign * _on_eval(line), default=None)
        for line in sweep:
            line["chosen"] = line is best


def _recommend(lines: list[dict[str, Any]], sign: int) -> tuple[str, str]:
    better = [line for line in lines if line["verdict"] == "better"]
    has_test = lines[0]["eval_mean"] is not None
    winners = [line for line in better if not (has_test and line["chosen"] is False)]
    if not winners:
        reason = "No method is shown to beat the baseline."
        if better:
            reason = "The settings that won on test are not those that eval chose."
        return lines[0]["method"], reason
    best = max(winners, key=lambda line: sign * _on_eval(line))
    reason = f"It beats the baseline{' on the test split' * has_test}, beyond the noise."
    if len(winners) > 1:
        reason += (
            f" Of the {len(winners)} that do, it has the best {'eval ' * has_test}score; they "
            "were not tested against each other."
        )
    return best["method"], reason


def _caveats(lines: list[dict[str, Any]], by_rows: bool) -> list[str]:
    notes = []
    if any(line["chosen"] for line in lines) and lines[0]["eval_mean"] is None:
        notes.append(
            "The best setting of a sweep was chosen on the scores that are shown, so its score is "
            "optimistic. A separate test split (--test) gives a fair one."
        )
    if not by_rows and len(lines) > 1:
        notes.append(
            "The intervals allow for the seeds alone, as there are no scores row by row. Other "
            "rows to score on could give another verdict."
        )
    if len(lines) > 1 and all(line["std"] == 0 for line in lines):
        notes.append("Every seed gave the same scores. Check that the model learns, and is seeded.")
    return notes


def _cost(arm: Arm, baseline: Arm) -> float | None:
    seeds = [seed for seed in arm.seconds if seed in baseline.seconds]
    theirs = sum(baseline.seconds[seed] for seed in seeds)
    return sum(arm.seconds[seed] for seed in seeds) / theirs if theirs > 0 else None
