"""Time budgets: how they are written, and the clock that keeps one."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from torchdrop.errors import TorchdropError

_SHORTEST_BUDGET = 10
_UNITS = {"h": 3600, "m": 60, "s": 1}


class Clock:
    """Counts the seconds since it was made, against a ``budget``. None sets no limit.

    Args:
        now: Returns the time. A test passes its own.
    """

    def __init__(self, budget: float | None, now: Callable[[], float] = time.monotonic) -> None:
        self.budget, self.now, self._origin = math.inf if budget is None else budget, now, now()

    @property
    def spent(self) -> float:
        return self.now() - self._origin

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def charge(self, seconds: float) -> None:
        """Count time that an earlier command has used. A negative amount gives time back."""
        self._origin -= seconds

    def deadline(self, seconds: float) -> Deadline:
        return Deadline(self.now(), seconds, self.now)


@dataclass(frozen=True)
class Deadline:
    """The end of a stretch of ``seconds``."""

    started: float
    seconds: float
    now: Callable[[], float]

    @property
    def left(self) -> float:
        return self.started + self.seconds - self.now()

    def has_passed(self) -> bool:
        return self.left <= 0

    def share_used(self) -> float:
        return (self.now() - self.started) / max(self.seconds, 1e-9)


def parse_budget(budget: str | float) -> float:
    """Return the seconds in ``90s``, ``10m``, ``1h30m``, or a number of seconds.

    Raises:
        TorchdropError: If it has another form, or is too short for any model to load.
    """
    text = re.sub(r"\s", "", str(budget).lower())
    amount = r"(\d+(?:\.\d*)?)(?:(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?)"
    if re.fullmatch(r"\d+(\.\d*)?", text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{amount})+", text):
        seconds = sum(float(n) * _UNITS["".join(unit)] for n, *unit in re.findall(amount, text))
    else:
        raise TorchdropError(f"--budget takes a time such as 90s, 10m or 1h30m, not {budget!r}.")
    if seconds < _SHORTEST_BUDGET:
        raise TorchdropError(
            f"--budget {budget} is {seconds:g} seconds, too little to load a model and train it. "
            "Give it a minute or more, as in --budget 5m."
        )
    return seconds


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"
