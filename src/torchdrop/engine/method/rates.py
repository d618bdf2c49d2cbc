"""Rates: plain numbers, or schedules over the progress of training."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real

from torchdrop.errors import TorchdropError


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """A rate that is linear between points of progress, and level outside them.

    >>> early_dropout = td.Dropout(td.Schedule({0: 0.1, 0.2: 0.0}))
    """

    _points: tuple[tuple[float, float], ...]

    def __init__(self, points: Mapping[float, float]) -> None:
        if not isinstance(points, Mapping) or not points:
            raise TorchdropError(
                f"Schedule takes a dict from progress to rate, such as {{0: 0.1, 0.2: 0.0}}, "
                f"but got {points!r}."
            )
        for progress, rate in points.items():
            check_number("Schedule", "progress", progress, 0, 1)
            check_rate("Schedule", f"the rate at {progress}", rate, schedule=False)
        ordered = sorted((float(progress), float(rate)) for progress, rate in points.items())
        object.__setattr__(self, "_points", tuple(ordered))

    def __call__(self, progress: float) -> float:
        """The rate at ``progress``, which runs from 0 to 1."""
        if progress <= self._points[0][0]:
            return self._points[0][1]
        for (start, first), (end, last) in pairwise(self._points):
            if progress < end:
                return first + (last - first) * (progress - start) / (end - start)
        return self._points[-1][1]

    def __repr__(self) -> str:
        return f"Schedule({dict(self._points)})"


Rate = float | Schedule


def rate_at(rate: Rate, progress: float) -> float:
    return rate(progress) if isinstance(rate, Schedule) else float(rate)


def peak(rate: Rate) -> float:
    """The highest value that a rate ever takes."""
    return max(value for _, value in rate._points) if isinstance(rate, Schedule) else rate


def check_rate(owner: str, name: str, value: object, *, schedule: bool = True) -> None:
    if schedule and isinstance(value, Schedule):
        return
    if not (is_number(value) and 0 <= value < 1):  # type: ignore[operator]
        raise TorchdropError(
            f"{owner}: {name} is {value!r}, but a rate must be a number in [0, 1), such as 0.1."
        )


def check_number(owner: str, name: str, value: object, low: float, high: float = math.inf) -> None:
    if not (is_number(value) and low <= value <= high):  # type: ignore[operator]
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise TorchdropError(f"{owner}: {name} is {value!r}, but must be a number, {allowed}.")


def check_count(owner: str, name: str, value: object, low: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise TorchdropError(
            f"{owner}: {name} is {value!r}, but must be a whole number, {low} or more."
        )


def check_choice(owner: str, name: str, value: object, *choices: object) -> None:
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise TorchdropError(f"{owner}: {name} is {value!r}, but must be {allowed}.")
