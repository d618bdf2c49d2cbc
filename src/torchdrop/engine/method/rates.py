"""Rates: plain numbers, or schedules over the progress of training."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from torchdrop.engine.method import validate
from torchdrop.errors import TorchdropError


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """A rate that is linear between points of progress, and constant outside them.

    >>> early_dropout = td.Dropout(td.Schedule({0: 0.1, 0.2: 0.0}))

    Args:
        points: The rate at each point of progress, which runs from 0 to 1 over training.

    Raises:
        TorchdropError: If there is no point, or a progress or a rate is out of range.
    """

    _points: tuple[tuple[float, float], ...]

    def __init__(self, points: Mapping[float, float]) -> None:
        if not isinstance(points, Mapping) or not points:
            raise TorchdropError(
                f"Schedule takes a dict from progress to rate, such as {{0: 0.1, 0.2: 0.0}}, "
                f"but got {points!r}."
            )
        for progress, rate in points.items():
            validate.number("Schedule", "progress", progress, 0, 1)
            validate.probability("Schedule", f"the rate at {progress}", rate)
        ordered = sorted((float(progress), float(rate)) for progress, rate in points.items())
        object.__setattr__(self, "_points", tuple(ordered))

    def __call__(self, progress: float) -> float:
        """The rate at ``progress``, which runs from 0 to 1."""
        if isinstance(progress, Tensor):  # in a recorded step
            rate = torch.full_like(progress, self._points[0][1])
            for (start, first), (end, last) in pairwise(self._points):
                rate = rate + (last - first) * ((progress - start) / (end - start)).clamp(0, 1)
            return rate
        if progress <= self._points[0][0]:
            return self._points[0][1]
        for (start, first), (end, last) in pairwise(self._points):
            if progress < end:
                return first + (last - first) * (progress - start) / (end - start)
        return self._points[-1][1]

    def __repr__(self) -> str:
        return f"Schedule({dict(self._points)})"


Rate = float | Schedule


def peak_rate(rate: Rate) -> float:
    """The highest value that a rate ever takes."""
    return max(value for _, value in rate._points) if isinstance(rate, Schedule) else rate


def validate_rate(owner: str, name: str, value: object) -> None:
    """Require a ``Schedule`` or a number in [0, 1), as the functions of ``validate`` do."""
    if not isinstance(value, Schedule):
        validate.probability(owner, name, value)
