"""MoReDrop, from "Dropout without Dropping"."""

from __future__ import annotations

import math
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchdrop.extend import (
    Objective,
    Outcome,
    Pass,
    Passes,
    Rate,
    Result,
    TorchdropError,
    TorchdropWarning,
    validate,
)

_DECAY = 0.8
_REFRESH_EVERY = 25


@dataclass(frozen=True)
class GapObjective(Objective):
    """The loss that MoReDrop and MoReDropL share."""

    _: KW_ONLY
    alpha: float = 1.0
    stop_gradient: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        validate.number(name, "alpha", self.alpha, 0)
        validate.choice(name, "stop_gradient", self.stop_gradient, True, False)
        if self.stop_gradient and self.alpha >= 2:
            warnings.warn(
                f"{name}(stop_gradient=True) scales the gradient by 1 - alpha/2 near a gap of 0, "
                f"so at alpha={self.alpha:g} it vanishes or changes sign there. Use an alpha "
                "below 2.",
                TorchdropWarning,
                stacklevel=2,
            )

    def plan(self) -> list[Pass]:
        return [Pass(noisy=False), Pass(noisy=True, grad=not self.stop_gradient)]

    def loss(self, dense: Result, sub: Result) -> Tensor:
        return dense.loss + torch.tanh(self.alpha * (sub.loss - dense.loss) / 2)


@dataclass(frozen=True)
class MoReDrop(GapObjective):
    """Train the dense model, pulled toward a sub-model by their loss gap.

    >>> handle = td.apply(model, td.MoReDrop(p=0.2))

    The loss is ``Ld + tanh(alpha * (Ls - Ld) / 2)``. With ``w = alpha/2 * sech²(alpha * gap/2)``,
    its gradient is ``(1 - w) ∇Ld + w ∇Ls``.

    Args:
        p: Short for adding ``Dropout(p)``.
        stop_gradient: The paper's Algorithm 1, whose gradient is ``(1 - w) ∇Ld`` alone.
        single_pass: One pass a step, noisy with probability ``w``, and else dense.
    """

    p: Rate | None = None
    _: KW_ONLY
    single_pass: bool = False

    def __post_init__(self) -> None:
        validate.choice("MoReDrop", "single_pass", self.single_pass, True, False)
        if self.single_pass and self.stop_gradient:
            raise TorchdropError(
                "MoReDrop: single_pass samples the full gradient, so it cannot go with "
                "stop_gradient. Choose one of them."
            )
        super().__post_init__()
        if self.single_pass and self.alpha > 2:
            raise TorchdropError(
                f"MoReDrop: single_pass takes alpha/2 as a probability, so alpha={self.alpha:g} is "
                "too high. Use an alpha up to 2, or two passes."
            )

    def run_passes(self, memory: dict[str, Any]) -> Passes:
        return self._sampled_step(memory) if self.single_pass else super().run_passes(memory)

    def _sampled_step(self, memory: dict[str, Any]) -> Passes:
        step = memory.get("step", 0) + 1
        gap = _running_gap(memory)
        w = self.alpha / 2 * (1 - math.tanh(self.alpha * gap / 2) ** 2)
        noisy = bool(torch.rand((), device="cpu") < w)
        this, other = ("sub", "dense") if noisy else ("dense", "sub")
        losses = {this: (yield Pass(noisy)).loss}
        # Ranks differ in what is stale, but FSDP needs them all to run the same number of passes.
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        stale = several or step - memory.get(f"{other}_step", 0) >= _REFRESH_EVERY
        if step % _REFRESH_EVERY == 0 and stale:
            losses[other] = (yield Pass(not noisy, grad=False)).loss
        memory["step"] = step
        for name, loss in losses.items():
            # Read at the start of the next step, so that this one never waits for the device.
            memory[f"{name}_latest"], memory[f"{name}_step"] = loss.detach().clone(), step
        return Outcome(losses[this], {f"{this}_loss": losses[this], "gap": gap})


def _running_gap(memory: dict[str, Any]) -> float:
    """Fold the last step's losses into their running means. The gap is 0 until both exist."""
    for name in ("dense", "sub"):
        loss = float(memory.pop(f"{name}_latest", math.nan))
        if math.isfinite(loss):
            memory[name] = _DECAY * memory.get(name, loss) + (1 - _DECAY) * loss
    return memory["sub"] - memory["dense"] if {"sub", "dense"} <= memory.keys() else 0.0
