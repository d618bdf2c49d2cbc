"""The recipes that ``fit`` can try: its first guesses, and the space that it then searches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torchdrop as td
from torchdrop.training.unlabelled import uses_unlabelled

FROZEN, FINE_TUNED, REGULARISED, UNLABELLED, FINAL = STEPS = (
    *("Frozen", "Fine-tuned", "Regularised", "Unlabelled", "Final"),
)
"""The steps of the ladder, from the simplest model to the last."""
FROZEN_DETAIL = "a linear head on frozen features"
TOGETHER = " reading each pair as one text"
"""Follows a model's name in a candidate that starts from a random head, as ``train`` does."""

# Each step's methods, the most promising first (docs/evidence.md). One that does not fit the model
# is left out.
METHODS = {
    FINE_TUNED: ("default",),
    REGULARISED: (
        "patchdropout:p=0.5",
        "moredropl:p=0.3",
        "moredrop:p=0.1",
        "unidrop:structure=0",
        "droppath",
        "rdrop:p=0.1",
        "unidrop:structure=0+rdrop",
        "mixout:p=0.5",
        "dropout:p=0.2",
        "dropblock",
        "cutout",
    ),
    UNLABELLED: (
        "unidrop:structure=0+consistency",
        "consistency:p=0.1",
        "unidrop:structure=0+consistency:align=true",
        "consistency:p=0.1,align=true",
        "cutout+consistency",
        "cutout+consistency:align=true",
    ),
}
_GUESSED_METHODS = 3
_GUESSED_LR_FACTORS = (1.0, 2.5)
# Unlabelled rows are dear, so their first guess is shortened until it fits the time.
_GUESSED_LENGTHS = (1.0, 0.8, 0.6, 0.4, 0.15)
# Factors on the usual learning rate, number of updates and dropout rates, searched on a log scale.
RANGES = {"lr": (0.3, 5.0), "length": (0.5, 3.0), "strength": (0.5, 2.5)}
_COST_WITHOUT_GRADIENTS = 0.35
_ROWS_WITH_UNLABELLED = 3.5
"""Three times the rows, with a little more padding."""
UNLABELLED_LENGTH = 0.8
"""A factor on the usual number of updates, since each sees more rows."""
UNLABELLED_COST = UNLABELLED_LENGTH * _ROWS_WITH_UNLABELLED * (1 + _COST_WITHOUT_GRADIENTS)


@dataclass(frozen=True)
class Candidate:
    """One recipe. ``lr``, ``length`` and ``strength`` are factors on the usual values."""

    step: str
    model: str
    method: str = "default"
    lr: float = 1.0
    length: float = 1.0
    strength: float = 1.0

    @property
    def cost(self) -> float:
        """Roughly how many plain updates one of its updates costs."""
        objectives = [m for m in td.parse(self.method) if isinstance(m, td.Objective)]
        try:
            passes = objectives[0].plan() if objectives else [td.Pass(noisy=True)]
        except NotImplementedError:  # it chooses its passes as it goes
            return 2.0
        run = [step for step in passes if not (step.shares_backbone and step.noisy)]
        cost = sum(1.0 if step.grad else _COST_WITHOUT_GRADIENTS for step in run)
        return cost * (_ROWS_WITH_UNLABELLED if uses_unlabelled(self.method) else 1)


def step_of(method: str) -> str:
    """Return the step of the ladder that a method given by the user belongs to."""
    if uses_unlabelled(method):
        return UNLABELLED
    return FINE_TUNED if td.parse(method) in map(td.parse, ("default", "none")) else REGULARISED


def range_of(step: str, factor: str) -> tuple[float, float]:
    """Return the least and the most that a step tries of one of ``RANGES``."""
    least, most = RANGES[factor]
    return (min(_GUESSED_LENGTHS) if (step, factor) == (UNLABELLED, "length") else least), most


def guesses(step: str, models: list[str], methods: list[str]) -> list[dict[str, Any]]:
    """Return the parameters that a step tries before it searches, as Optuna takes them."""
    usual = dict.fromkeys(RANGES, 1.0)
    factors = _GUESSED_LR_FACTORS if len(methods) == 1 else (1.0,)
    shorter = _GUESSED_LENGTHS if step == UNLABELLED else ()
    first = usual | {"model": models[0], "method": methods[0]}
    return [first | {"length": length} for length in shorter] + [
        usual | {"model": model, "method": method, "lr": lr}
        for lr in factors
        for method in methods[:_GUESSED_METHODS]
        for model in models
    ]
