"""The base of every objective, and the two that add nothing."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import check_number, check_rate
from torchdrop.engine.method.result import Result
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Pass:
    """One run of the model: a sub-model if ``noisy``, else the dense model."""

    noisy: bool
    grad: bool = True


@dataclass(frozen=True)
class Run(Pass):
    """A pass, with what the engine must know beyond an objective's plan."""

    moves_statistics: bool = False
    seed: int | None = None
    """Passes with one seed draw the same masks."""


@dataclass
class Outcome:
    """A step's loss, and the figures to report beside it."""

    loss: Tensor
    metrics: dict[str, Tensor | float] = field(default_factory=dict)


Steps = Generator[Run, Result, Outcome]


def mean_loss(results: Sequence[Result]) -> Tensor:
    return torch.stack([result.loss for result in results]).mean()


@dataclass(frozen=True)
class Objective:
    """Which passes a training step runs, and how their results combine.

    A subclass is a frozen dataclass with ``plan`` and ``loss``. The model's call returns the
    output of the first pass that has gradients. A field ``p`` is short for adding ``Dropout(p)``.

    >>> @dataclass(frozen=True)
    ... class Worst(td.Objective):
    ...     def plan(self): return [td.Pass(noisy=True), td.Pass(noisy=True)]
    ...     def loss(self, first, second): return torch.maximum(first.loss, second.loss)
    """

    _regularises = True
    """False where the model's own loss is left alone, so that a call needs none."""
    _head_only = False
    """True where a sub-model is the dense model but for noise at its last linear layer."""

    def __post_init__(self) -> None:
        if getattr(self, "p", None) is not None:
            check_rate(type(self).__name__, "p", self.p)  # type: ignore[attr-defined]
        if hasattr(self, "weight"):
            check_number(type(self).__name__, "weight", self.weight, 0)

    def plan(self) -> list[Pass]:
        """The passes of the next step, in order."""
        raise NotImplementedError

    def loss(self, *results: Any, **_: Any) -> Tensor:
        """The step's loss, from one ``Result`` for each pass of the plan."""
        raise NotImplementedError

    def _noises(self) -> list[Noise]:
        """The noises that the objective brings. With none, its ``p`` stands for dropout."""
        return []

    def _task_loss(self, dense: list[Result], subs: list[Result]) -> Tensor:
        """The part of the loss that is not the regulariser."""
        return mean_loss(dense or subs)

    def _step(self, memory: dict[str, Any]) -> Steps:
        """Yield each pass and receive its result. ``memory`` lasts from step to step."""
        plan = self.plan()
        if not any(step.grad for step in plan):
            raise TorchdropError(f"{type(self).__name__}.plan() needs a pass with gradients.")
        # Running statistics serve the dense model, so they learn from it where they can.
        teacher = next((index for index, step in enumerate(plan) if not step.noisy), 0)
        results = []
        for index, step in enumerate(plan):
            results.append((yield Run(step.noisy, step.grad, index == teacher)))
        return self._outcome(plan, results)

    def _outcome(self, plan: Sequence[Pass], results: list[Result]) -> Outcome:
        outcome = Outcome(self.loss(*results))
        dense = [result for step, result in zip(plan, results, strict=True) if not step.noisy]
        subs = [result for step, result in zip(plan, results, strict=True) if step.noisy]
        if self._regularises:
            with torch.no_grad():
                if dense:
                    outcome.metrics["dense_loss"] = mean_loss(dense)
                if subs:
                    outcome.metrics["sub_loss"] = mean_loss(subs)
                if dense and subs:
                    outcome.metrics["gap"] = mean_loss(subs) - mean_loss(dense)
                trained = any(step.grad and not step.noisy for step in plan)
                task = self._task_loss(dense if trained else [], subs)
                outcome.metrics["regularizer"] = outcome.loss - task
        return outcome


@dataclass(frozen=True)
class Default(Objective):
    """The spec ``default``, and what runs when only noises are given: one noisy pass."""

    _regularises = False

    def plan(self) -> list[Pass]:
        return [Pass(noisy=True)]

    def loss(self, result: Result) -> Tensor:
        return result.loss


@dataclass(frozen=True)
class NoNoise(Default):
    """The spec ``none``: one dense pass."""

    def plan(self) -> list[Pass]:
        return [Pass(noisy=False)]
