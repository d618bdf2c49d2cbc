"""MoReDrop, from "Dropout without Dropping"."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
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
    refuse_recording,
    validate,
)

_DECAY = 0.8
_REFRESH_EVERY = 25
# The gap is judged over the few steps before each of these, against tanh's slope at 0.
_GAP_CHECKS, _GAP_STEPS, _FLAT_SLOPE = (3, 30, 300, 3000), 3, 0.1


class LargeGapWarning(TorchdropWarning):
    """The rates are too high for the model, which says nothing about where they act."""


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

    def review_step(self, metrics: Mapping[str, Tensor | float], memory: dict[str, Any]) -> None:
        self.watch_gap(metrics["gap"], memory)

    def watch_gap(self, gap: Tensor | float, memory: dict[str, Any]) -> None:
        """Warn once if the gap stays where tanh is flat. Only a few steps wait for the device."""
        step = memory["_watched_steps"] = memory.get("_watched_steps", 0) + 1
        check = min([check for check in _GAP_CHECKS if check >= step], default=0)
        if step > check - _GAP_STEPS and check and not memory.get("_warned"):
            memory["_gaps"] = [*memory.get("_gaps", []), torch.as_tensor(gap).detach().clone()]
        if step != check or memory.get("_warned"):
            return
        gaps = torch.tensor([float(gap) for gap in memory.pop("_gaps")])
        slope = float((1 - torch.tanh(self.alpha * gaps / 2) ** 2).mean())
        if slope < _FLAT_SLOPE:
            memory["_warned"] = True
            warnings.warn(
                f"{type(self).__name__}'s sub-models have a loss {gaps.abs().mean():.2g} from the "
                f"dense model's. tanh is flat there, so they get {slope * self.alpha / 2:.1%} of "
                f"the gradient in place of up to {self.alpha / 2:.0%}, and training is nearly "
                "that without dropout. Lower the rates: td.calibrate(model, batches) or "
                "--strength auto does it for you. Or lower alpha.",
                LargeGapWarning,
                stacklevel=2,
            )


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

    needs_logits = False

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
        refuse_recording(
            "MoReDrop(single_pass=True) draws in Python which pass to run. "
            "Use two passes, or MoReDropL."
        )
        step = memory.get("step", 0) + 1
        if step >= memory.get("read_at", 0):
            _update_means(memory)
        gap = memory["sub"] - memory["dense"] if {"sub", "dense"} <= memory.keys() else 0.0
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
            memory[f"{name}_latest"] = [*_unread(memory, name), loss.detach().clone()]
            memory[f"{name}_step"] = step
        # Reading a loss waits for an accelerator, so there they are read in batches.
        memory["read_at"] = step + 1 + (0 if losses[this].is_cpu else -step % _REFRESH_EVERY)
        return Outcome(losses[this], {f"{this}_loss": losses[this], "gap": gap})


def _unread(memory: dict[str, Any], name: str) -> list[Tensor]:
    losses = memory.pop(f"{name}_latest", [])
    return losses if isinstance(losses, list) else [losses]  # a state of format 1 holds one


def _update_means(memory: dict[str, Any]) -> None:
    """Fold the losses since the last reading into their running means."""
    for name in ("dense", "sub"):
        for loss in filter(math.isfinite, map(float, _unread(memory, name))):
            memory[name] = _DECAY * memory.get(name, loss) + (1 - _DECAY) * loss
