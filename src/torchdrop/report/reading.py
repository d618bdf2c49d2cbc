"""The layout of ``comparison.json``, and the questions that the report asks of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, TypeGuard, cast

Stored = Mapping[str, Any]
"""The content of a ``comparison.json``, as ``json.loads`` returns it."""


class ArmResult(TypedDict):
    """One compared method and its scores. None marks what was not measured."""

    method: str
    scores: list[float | None]
    """One for each of the comparison's seeds."""
    mean: float | None
    std: float | None
    difference: float | None
    """The mean difference from the baseline, paired by seed."""
    interval: list[float] | None
    pooled: NotRequired[bool]
    """Whether its interval borrows variance from the other arms."""
    verdict: Literal["baseline", "better", "worse", "unclear"]
    advice: str | None
    """What would settle an unclear verdict."""
    cost: float | None
    """Training time, as a multiple of the baseline's."""
    eval_mean: float | None
    family: str
    """The spec with ``*`` for each number. The arms of one sweep share it."""
    values: dict[str, float]
    """The numbers that ``family`` leaves out."""
    chosen: bool | None
    """Whether it is the best setting of its sweep. None outside a sweep."""
    log_loss: float | None
    calibration_error: float | None
    shift: float | None
    published: float | None
    curves: dict[str, list[Any]] | None
    """``step``, and each measure's value or None at those steps."""


class FailedRun(TypedDict):
    """A run that ended without a score."""

    method: str
    seed: int | str
    error: str


class BestRun(TypedDict):
    """The recommended arm's median run, which ``best/`` holds, and its own score."""

    run: str
    seed: int
    fold: int | None
    score: float | None
    rows: int


class ClassScores(TypedDict):
    """The scores of one class."""

    label: str
    precision: float | None
    recall: float | None
    f1: float | None
    rows: int


class Results(TypedDict):
    """A comparison of methods. A single run is a comparison with one arm."""

    format: int
    metric: str
    lower_is_better: bool
    baseline: str
    arms: list[ArmResult]
    """The baseline comes first."""
    seeds: list[int | str]
    split: Literal["test", "eval", "folds"] | None
    """None for scores that the user supplied."""
    rows: int | None
    confidence: float
    comparisons: int
    """The number of intervals that hold jointly."""
    allows_for: list[str]
    """The sources of variance in the intervals: seeds, and perhaps rows."""
    rule: NotRequired[Literal["own", "pooled"]]
    """How the variance between seeds is estimated. A result without it used each arm's own."""
    best: NotRequired[BestRun]
    recommended: str
    reason: str
    apply: str | None
    """A line of Python that applies the recommended method."""
    about: dict[str, str]
    notes: list[str]
    failures: list[FailedRun]
    per_class: list[ClassScores] | None
    settings: dict[str, Any] | None
    versions: dict[str, str] | None


def as_comparison(stored: Stored) -> Results:
    """Give stored JSON its type. Whoever loaded it has checked its format."""
    return cast(Results, stored)


def known(value: float | None) -> TypeGuard[float]:
    """Return whether a value is a finite number. A run that diverged may leave NaN or infinity."""
    return value is not None and math.isfinite(value)


def scaled(value: float | None, factor: float = 1) -> float:
    """Return ``value * factor``, or NaN if the value is missing. matplotlib leaves NaN out."""
    return value * factor if known(value) else math.nan


def is_single(comparison: Results) -> bool:
    """Return whether there is one arm, and so no baseline, verdict or recommendation."""
    return len(comparison["arms"]) == 1


def is_recommended(comparison: Results, arm: ArmResult) -> bool:
    return not is_single(comparison) and arm["method"] == comparison["recommended"]


def interval_of(arm: ArmResult) -> list[float] | None:
    return arm["interval"] if arm["interval"] and all(map(known, arm["interval"])) else None


def featured(comparison: Results) -> list[ArmResult]:
    """Return the baseline, the arms outside any sweep, and the chosen setting of each sweep."""
    baseline, *others = comparison["arms"]
    kept = (arm for arm in others if arm["chosen"] is not False or is_recommended(comparison, arm))
    return [baseline, *kept]


def families(comparison: Results) -> dict[str, list[ArmResult]]:
    """Group the arms by sweep. An arm outside any sweep is a group of one."""
    grouped: dict[str, list[ArmResult]] = {}
    for arm in comparison["arms"]:
        grouped.setdefault(arm["family"], []).append(arm)
    return grouped
