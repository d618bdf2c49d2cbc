"""DropConnect (Wan et al., 2013)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from torchdrop.extend import (
    ModelView,
    Noise,
    Part,
    Rate,
    Site,
    Weight,
    WeightSite,
    masks,
)


class _MaskedWeightSite(WeightSite):
    def change(self, weight: Weight, rate: float) -> Tensor:
        return masks.dropout(weight.value, rate)


@dataclass(frozen=True)
class DropConnect(Noise):
    """Drop the weights of linear layers, afresh in each pass and alike for the whole batch.

    >>> handle = td.apply(model, td.DropConnect(0.1))

    ``target=`` can also name a convolution, or a recurrent layer for its hidden-to-hidden weights.
    """

    p: Rate = 0.1

    looks_for = "linear layer"

    def find_sites(self, model: ModelView) -> list[Site]:
        return [site for part in model.linear_layers for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        site = _MaskedWeightSite("weights", part, self.p)
        return [site] if site.weights else []
