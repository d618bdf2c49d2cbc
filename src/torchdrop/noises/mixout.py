"""Mixout (Lee, Cho and Kang, 2020)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchdrop.extend import (
    ModelView,
    Noise,
    Part,
    Rate,
    Site,
    Weight,
    WeightSite,
    masks,
    uncompiled,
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


class _MixedWeightSite(WeightSite):
    def setup(self) -> None:
        # A handle's state from later in training lacks this key, so loading one fixes the anchor.
        self.memory["untrained"] = True
        self._copy_starts()

    def _copy_starts(self) -> None:
        for index, weight in enumerate(self.weights):
            # A frozen weight equals its start, so it needs no copy until it is trained.
            value, key = weight.value, f"_start {index}"
            has_values = not (nn.parameter.is_lazy(value) or value.is_meta)
            if key not in self.memory and value.requires_grad and has_values:
                self.memory[key] = value.detach().clone()

    def change(self, weight: Weight, rate: float) -> Tensor:
        self._copy_starts()  # for weights that were frozen or lazy at td.apply
        value, key = weight.value, f"_start {self.weights.index(weight)}"
        if key not in self.memory:
            return value
        self.memory[key] = self.memory[key].to(value.device)
        if "untrained" in self.memory:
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
    """

    p: Rate = 0.7

    looks_for = "linear layer"

    def find_sites(self, model: ModelView) -> list[Site]:
        return [site for part in model.linear_layers for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        site = _MixedWeightSite("mixed weights", part, self.p)
        return [site] if site.weights else []
