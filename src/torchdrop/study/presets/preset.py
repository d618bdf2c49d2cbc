"""The fields of a preset. Published figures are scaled as ours: BLEU to 100, the others to 1."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PresetArm:
    """One arm of a preset, with the figures of its row in the paper."""

    method: str
    """One spec, without a sweep."""
    row: str
    """The paper's name for it. MoReDrop's two gradient forms share a row, and its figures."""
    published: float | None = None
    also: dict[str, float] = field(default_factory=dict)
    """Second figures: ``f1``, or ``mismatched`` for the accuracy on MNLI's other dev set."""
    average: float | None = None
    """The row's published mean over all the data sets of its table."""
    ours: frozenset[str] = frozenset()
    """The method's parameters that the paper does not give, those left at their default too."""


@dataclass(frozen=True)
class Preset:
    """The settings and arms of one paper's experiment with one model and data set."""

    name: str
    paper: str
    data: str
    settings: dict[str, Any]
    """Fields of ``Settings``, plus ``seeds``, and ``baseline`` where that is not ``default``."""
    ours: frozenset[str]
    """The settings that the paper does not give."""
    method: str
    """The spec of the paper's main method, which ``train --preset`` uses."""
    arms: tuple[PresetArm, ...]
    notes: tuple[str, ...]
    inputs: str
    """The data flags that a run needs, with placeholders for the paths."""

    @property
    def baseline(self) -> str:
        return str(self.settings.get("baseline", "default"))

    def arm(self, method: str) -> PresetArm | None:
        """Return the arm with this spec, as the preset spells it."""
        return next((arm for arm in self.arms if arm.method == method), None)
