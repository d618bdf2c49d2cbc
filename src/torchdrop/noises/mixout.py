"""Mixout (Lee, Cho and Kang, 2020)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from torchdrop.extend import ModelView, Noise, Part, Rate, Site, Weight, WeightSite, masks


class _MixedWeightSite(WeightSite):
    def setup(self) -> None:
        for index, weight in enumerate(self.weights):
            # A frozen weight equals its start, so it needs no copy until it is trained.
            value, key = weight.value, f"_start {index}"
            if key not in self.memory and value.requires_grad and not nn.parameter.is_lazy(value):
                self.memory[key] = value.detach().clone()

    def change(self, weight: Weight, rate: float) -> Tensor:
        self.setup()  # for weights that were frozen or lazy at td.apply
        value, key = weight.value, f"_start {self.weights.index(weight)}"
        if key not in self.memory:
            return value
        self.memory[key] = self.memory[key].to(value.device)
        start = self.memory[key].to(value.dtype)
        columns = [n if axis == weight.input_axis else 1 for axis, n in enumerate(value.shape)]
        return start + masks.drop_slices(value - start, rate, columns)


@dataclass(frozen=True)
class Mixout(Noise):
    """Swap each input column of a linear weight for its start, with probability ``p``.

    >>> handle = td.apply(model, td.Mixout(0.7))

    A weight ``w`` that was ``w0`` at ``td.apply`` becomes ``w0 + mask * (w - w0) / (1 - p)``.
    """

    p: Rate = 0.7

    looks_for = "linear layer"

    def find_sites(self, model: ModelView) -> list[Site]:
        return [site for part in model.linear_layers for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        site = _MixedWeightSite("mixed weights", part, self.p)
        return [site] if site.weights else []
