"""The base class of every objective, and the two objectives that add nothing to the loss."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine.method import validate
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import validate_rate
from torchdrop.engine.method.result import Result
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Pass:
    """One forward pass of a training step.

    Args:
        noisy: True for a sub-model, with all noise on. False for the dense model, with none.
        grad: Whether gradients flow through the pass.
        seed: Passes with the same seed draw the same masks.
        updates_statistics: Whether BatchNorm's running statistics may learn from this pass. Only
            the first such pass of a step updates them.
        shares_backbone: Passes that set this compute the modules before the first site only once,
            so the model's own noise is off in them. The first of them must be dense.
        own_noises: False leaves the objective's ``own_noises`` out of a noisy pass.
    """

    noisy: bool
    grad: bool = True
    _: KW_ONLY
    seed: int | None = None
    updates_statistics: bool = True
    shares_backbone: bool = False
    own_noises: bool = True


@dataclass
class Outcome:
    """The loss of a step, and further values for ``handle.metrics``."""

    loss: Tensor
    metrics: dict[str, Tensor | float] = field(default_factory=dict)


Passes = Generator[Pass, Result, Outcome]
"""What ``Objective.run_passes`` returns."""


@dataclass(frozen=True)
class Objective:
    """Says which forward passes a training step runs, and how their results combine.

    A subclass is a frozen dataclass with ``plan`` and ``loss``. The model's call returns the
    output of the first pass that has gradients. A field ``p`` is short for adding ``Dropout(p)``.

    >>> @dataclass(frozen=True)
    ... class Worst(td.Objective):
    ...     def plan(self): return [td.Pass(noisy=True), td.Pass(noisy=True)]
    ...     def loss(self, first, second): return torch.maximum(first.loss, second.loss)

    For passes that depend on earlier results or steps, override ``run_passes``.

    Attributes:
        needs_logits: False if the objective reads losses alone, so that a fused head will do.

    Raises:
        TorchdropError: If a field ``p`` is no rate, or a field ``weight`` is negative.
    """

    needs_logits = True

    def __post_init__(self) -> None:
        if getattr(self, "p", None) is not None:
            validate_rate(type(self).__name__, "p", self.p)  # type: ignore[attr-defined]
        if hasattr(self, "weight"):
            validate.number(type(self).__name__, "weight", self.weight, 0)

    def plan(self) -> list[Pass]:
        """Return the passes of the next step, in order."""
        raise NotImplementedError

    def loss(self, *results: Any, **_: Any) -> Tensor:
        """Return the step's loss, from one ``Result`` for each pass of the plan."""
        raise NotImplementedError

    def run_passes(self, memory: dict[str, Any]) -> Passes:
        """Yield each ``Pass``, receive its ``Result``, and return the step's ``Outcome``.

        Args:
            memory: State that lasts between steps. Its numbers and tensors go into
                ``handle.state_dict()``, unless their key starts with "_".
        """
        plan, results = self.plan(), []
        if not any(step.grad for step in plan):
            raise TorchdropError(f"{type(self).__name__}.plan() needs a pass with gradients.")
        # Running statistics serve the dense model, so they learn from it where there is one.
        dense_is_due = not all(step.noisy for step in plan)
        for step in plan:
            dense_is_due = dense_is_due and step.noisy
            results.append(
                (yield replace(step, updates_statistics=False) if dense_is_due else step)
            )
        return self.make_outcome(plan, results)

    def make_outcome(self, plan: Sequence[Pass], results: list[Result]) -> Outcome:
        """Return ``loss(*results)`` with the usual metrics, for use in ``run_passes``."""
        outcome = Outcome(self.loss(*results))
        losses: dict[str, list[Tensor]] = {}
        for step, result in zip(plan, results, strict=True):
            losses.setdefault("sub_loss" if step.noisy else "dense_loss", []).append(result.loss)
        metrics = outcome.metrics
        with torch.no_grad():
            for name in sorted(losses):
                found = losses[name]
                metrics[name] = torch.stack(found).mean() if len(found) > 1 else found[0].detach()
            if len(losses) == 2:
                metrics["gap"] = metrics["sub_loss"] - metrics["dense_loss"]
            task = "dense_loss" if self.trains_dense_model(plan) else "sub_loss"
            metrics["regularizer"] = outcome.loss - metrics[task]
        return outcome

    def review_step(self, metrics: Mapping[str, Tensor | float], memory: dict[str, Any]) -> None:
        """See a finished step's metrics, outside any graph, as to warn of them."""

    def trains_dense_model(self, plan: Sequence[Pass]) -> bool:
        """If so, the metric ``regularizer`` is taken from the dense loss, not the sub-models'."""
        return any(step.grad and not step.noisy for step in plan)

    def sub_model_pass(self) -> Pass:
        """Return the pass that ``handle.noisy()`` and the diagnostics take for a sub-model."""
        return Pass(noisy=True)

    def own_noises(self) -> list[Noise]:
        """Return noises that the objective brings. With none, its ``p`` stands for ``Dropout``."""
        return []

    def review_noises(self, noises: Sequence[Noise]) -> None:
        """Raise a ``TorchdropError`` if the objective cannot go with the noises that were given."""


@dataclass(frozen=True)
class Default(Objective):
    """The spec ``default``, and what runs when only noises are given: one noisy pass."""

    def plan(self) -> list[Pass]:
        return [Pass(noisy=True)]

    def make_outcome(self, plan: Sequence[Pass], results: list[Result]) -> Outcome:
        return Outcome(results[0].loss)


@dataclass(frozen=True)
class NoNoise(Default):
    """The spec ``none``: one dense pass."""

    def plan(self) -> list[Pass]:
        return [Pass(noisy=False)]

    def review_noises(self, noises: Sequence[Noise]) -> None:
        if noises:
            raise TorchdropError("'none' turns all noise off, so it goes with no other method.")
