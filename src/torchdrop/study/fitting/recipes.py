"""A recipe is one way to make a model. Each belongs to a step of the ladder."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torchdrop as td
from torchdrop.settings import ReadAs
from torchdrop.training.unlabelled import uses_unlabelled

# The steps of the ladder, from the simplest model to the last.
FROZEN = "Frozen"
FINE_TUNED = "Fine-tuned"
REGULARISED = "Regularised"
UNLABELLED = "Unlabelled"
FINAL = "Final"

_COST_WITHOUT_GRADIENTS = 0.35
_ROWS_WITH_UNLABELLED = 3.5
"""Three times the rows, with a little more padding."""


@dataclass(frozen=True)
class Recipe:
    """One way to make a model. ``lr``, ``length`` and ``strength`` are factors on the usual values.

    Attributes:
        method: The spec that it trains under, or None to leave the encoder frozen.
        unlabelled: Whether it learns from the rows without labels too.
    """

    model: str
    read_as: ReadAs | None = None
    method: str | None = None
    unlabelled: bool = False
    lr: float = 1.0
    length: float = 1.0
    strength: float = 1.0

    @property
    def step(self) -> str:
        if self.unlabelled:
            return UNLABELLED
        if self.method is None:
            return FROZEN
        is_plain = td.parse(self.method) in map(td.parse, ("default", "none"))
        return FINE_TUNED if is_plain else REGULARISED

    @property
    def name(self) -> str:
        """The model, and how it reads the columns."""
        return self.model + (f" (--read-as {self.read_as})" if self.read_as else "")

    def under(self, method: str) -> Recipe:
        return replace(self, method=method, unlabelled=uses_unlabelled(method))

    @property
    def update_cost(self) -> float:
        """Roughly how many plain updates one of its updates costs."""
        objectives = [m for m in td.parse(self.method or "none") if isinstance(m, td.Objective)]
        try:
            passes = objectives[0].plan() if objectives else [td.Pass(noisy=True)]
        except NotImplementedError:  # it chooses its passes as it goes
            return 2.0
        run = [step for step in passes if not (step.shares_backbone and step.noisy)]
        cost = sum(1.0 if step.grad else _COST_WITHOUT_GRADIENTS for step in run)
        return cost * (_ROWS_WITH_UNLABELLED if self.unlabelled else 1)
