"""Checks of a method's parameters. Each raises a ``TorchdropError`` that says what is allowed.

``owner`` is the method's name and ``name`` the parameter's, as the message should give them.
"""

from __future__ import annotations

import math
from numbers import Integral, Real

from torchdrop.errors import TorchdropError

__all__ = ["axis", "choice", "count", "number", "probability"]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def probability(owner: str, name: str, value: object) -> None:
    """Require a number in [0, 1)."""
    if not (_is_number(value) and 0 <= value < 1):  # type: ignore[operator]
        raise TorchdropError(
            f"{owner}: {name} is {value!r}, but a rate must be a number in [0, 1), such as 0.1."
        )


def number(owner: str, name: str, value: object, low: float, high: float = math.inf) -> None:
    """Require a finite number from ``low`` to ``high``, both included."""
    if not (_is_number(value) and low <= value <= high):  # type: ignore[operator]
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise TorchdropError(f"{owner}: {name} is {value!r}, but must be a number, {allowed}.")


def count(owner: str, name: str, value: object, low: int) -> None:
    """Require a whole number of at least ``low``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise TorchdropError(
            f"{owner}: {name} is {value!r}, but must be a whole number, {low} or more."
        )


def axis(owner: str, name: str, value: object) -> None:
    """Require None, or the number of an axis."""
    if value is not None:
        count(owner, name, value, 0)


def choice(owner: str, name: str, value: object, *choices: object) -> None:
    """Require one of ``choices``."""
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise TorchdropError(f"{owner}: {name} is {value!r}, but must be {allowed}.")
