"""Answers the questions that every part of the report asks of a comparison."""

from __future__ import annotations

import math
from typing import Any

Comparison = dict[str, Any]
Arm = dict[str, Any]


def known(value: float | None) -> bool:
    """A run that diverged may leave NaN or infinity, which is shown as missing."""
    return value is not None and math.isfinite(value)


def is_single(comparison: Comparison) -> bool:
    """With one arm there is nothing to compare, so no baseline, verdict or recommendation."""
    return len(comparison["arms"]) == 1


def is_recommended(comparison: Comparison, arm: Arm) -> bool:
    return not is_single(comparison) and arm["method"] == comparison["recommended"]


def interval_of(arm: Arm) -> list[float] | None:
    return arm["interval"] if arm["interval"] and all(map(known, arm["interval"])) else None


def featured(comparison: Comparison) -> list[Arm]:
    """The baseline, the arms outside any sweep, and the setting that stands for each sweep."""
    baseline, *others = comparison["arms"]
    kept = (arm for arm in others if arm["chosen"] is not False or is_recommended(comparison, arm))
    return [baseline, *kept]


def families(comparison: Comparison) -> dict[str, list[Arm]]:
    grouped: dict[str, list[Arm]] = {}
    for arm in comparison["arms"]:
        grouped.setdefault(arm["family"], []).append(arm)
    return grouped
