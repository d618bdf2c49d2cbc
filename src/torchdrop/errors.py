"""The errors and warnings that torchdrop raises, and help with wording them."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable


class TorchdropError(Exception):
    """Base of every error that torchdrop raises. The message names the cause and the way out."""


class InputError(TorchdropError, ValueError):
    """An argument in Python cannot be used. scikit-learn's users expect a ``ValueError``."""


class NothingDropsError(TorchdropError):
    """Sub-models were to be sampled from a model that has no noise."""


class UnreachableGapError(TorchdropError):
    """No strength gives the loss gap that ``td.calibrate`` was asked for."""


class DivergedError(TorchdropError):
    """The loss or the model's outputs turned NaN or infinite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} NaN or infinite at step {step}, so the run was stopped. "
            "Try a lower --lr, lower rates, or --precision fp32."
        )


class TorchdropWarning(UserWarning):
    """Training goes on, but probably not as the user meant."""


def warn(message: str) -> None:
    """Give a ``TorchdropWarning``."""
    warnings.warn(message, TorchdropWarning, stacklevel=3)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return `` Did you mean 'x'?`` for the known name nearest to ``name``, or ``""``."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
