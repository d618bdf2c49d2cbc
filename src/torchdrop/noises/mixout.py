"""Mixout (Lee, Cho and Kang, 2020)."""

from __future__ import annotations

import traceback
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from torchdrop.extend import (
    ModelView,
    Noise,
    Part,
    Patch,
    Rate,
    Site,
    TorchdropError,
    Weight,
    WeightSite,
    masks,
    refuse_recording,
    uncompiled,
    validate,
)


def _was_trained_from(value: Tensor, start: Tensor) -> bool:
    """Whether a weight still carries its start, as a checkpoint does and other weights do not."""
    if value.shape != start.shape:
        return False
    now, then = (x.detach().flatten().float() for x in (value, start))
    now, then = now - now.mean(), then - then.mean()
    if not then.any() or now.equal(then):  # a constant start, such as zeros, leaves no trace
        return True
    share = now @ then / (then @ then)
    deviations = torch.cosine_similarity(now, then, dim=0) * len(now) ** 0.5
    return bool(deviations > 5 or (share > 0.5 and deviations > 2))


def _is_fine_tuned(value: Tensor, start: Tensor) -> bool:
    """Whether a weight has moved from its start by more than a cast to 16 bits would move it."""
    has_moved = bool(start.any()) and not value.allclose(start, rtol=2**-7, atol=1e-6)
    return has_moved and _was_trained_from(value, start)


def _is_resumed_by_a_trainer() -> bool:
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    states = (vars(caller).get("state") for caller in callers if hasattr(caller, "__dict__"))
    return any(getattr(state, "global_step", 0) for state in states)


@dataclass(eq=False, kw_only=True)
class _MixedWeightSite(WeightSite):
    anchor: str | None

    def setup(self) -> None:
        # A handle's state from later in training lacks this key, so loading one fixes the anchor.
        if self.anchor != "applied":
            self.memory["untrained"] = self.memory["_before first pass"] = True
        self._copy_starts()

    def prepare(self, patch: Patch) -> None:
        """Settle what fine-tuned weights that were loaded since ``td.apply`` stand for."""
        is_first = "_before first pass" in self.memory and "untrained" in self.memory
        for index, weight in enumerate(self.weights if is_first else ()):
            value, start = weight.value, self.memory.get(f"_start {index}")
            if start is None or not masks.is_plain(value) or value.shape != start.shape:
                continue
            if self.anchor == "loaded":
                self.memory[f"_start {index}"] = value.detach().clone()
            elif _is_fine_tuned(value, start.to(value)) and not _is_resumed_by_a_trainer():
                raise TorchdropError(
                    f"The weights of {self.path!r} were replaced after td.apply by ones that were "
                    "trained from them, and Mixout could mix toward either. To resume a run, pass "
                    "anchor='applied', or load the handle's state. To start from the new weights, "
                    "pass anchor='loaded'."
                )
        self.memory.pop("_before first pass", None)

    def _copy_starts(self) -> None:
        for index, weight in enumerate(self.weights):
            # A frozen weight equals its start, so it needs no copy until it is trained.
            value, key = weight.value, f"_start {index}"
            is_due = key not in self.memory and value.requires_grad
            if is_due and not (nn.parameter.is_lazy(value) or value.is_meta):
                self.memory[key] = value.detach().clone()

    def change(self, weight: Weight, rate: float) -> Tensor:
        self._copy_starts()  # for weights that were frozen or lazy at td.apply
        value, key = weight.value, f"_start {self.weights.index(weight)}"
        if key not in self.memory:
            return value
        self.memory[key] = self.memory[key].to(value.device)
        if "untrained" in self.memory:
            refuse_recording(
                "Mixout settles its anchor in an eager step. Take one at a rate above 0."
            )
            value = self._before_training(value, key)
        start = self.memory[key].to(value.dtype)
        columns = [n if axis == weight.input_axis else 1 for axis, n in enumerate(value.shape)]
        return start + masks.drop_slices(value - start, rate, columns)

    @uncompiled
    def _before_training(self, value: Tensor, key: str) -> Tensor:
        """Move the anchor to weights that have replaced it. The first gradient ends that."""
        if not _was_trained_from(value, self.memory[key]):
            self.memory[key] = value.detach().clone()
        value = value.view_as(value)
        if value.requires_grad:
            value.register_hook(self._end_of_waiting)
        return value

    def _end_of_waiting(self, _gradient: Tensor) -> None:
        self.memory.pop("untrained", None)


@dataclass(frozen=True)
class Mixout(Noise):
    """Swap each input column of a linear weight for its start, with probability ``p``.

    >>> handle = td.apply(model, td.Mixout(0.7))

    A weight ``w`` that was ``w0`` when training began becomes ``w0 + mask * (w - w0) / (1 - p)``.

    Args:
        anchor: What ``w0`` is if other weights are loaded after ``td.apply``: those that it was
            ``"applied"`` to, or the ``"loaded"`` ones. Only a fine-tuned checkpoint needs it.
    """

    p: Rate = 0.7
    _: KW_ONLY
    anchor: Literal["applied", "loaded"] | None = None

    looks_for = "linear layer"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.choice("Mixout", "anchor", self.anchor, "applied", "loaded", None)

    def find_sites(self, model: ModelView) -> list[Site]:
        return [site for part in model.linear_layers for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        site = _MixedWeightSite("mixed weights", part, self.p, anchor=self.anchor)
        return [site] if site.weights else []
