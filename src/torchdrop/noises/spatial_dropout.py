"""Spatial dropout (Tompson et al., 2015)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from torchdrop.extend import ModelView, Noise, Part, Rate, Site
from torchdrop.noises.examples import ExampleSite


@dataclass(frozen=True)
class SpatialDropout(Noise):
    """Drop whole channels for each example, by default in the last two stages.

    >>> handle = td.apply(model, td.SpatialDropout(0.1))

    On an embedding or a linear layer that ``target=`` names, the channels are the last axis.
    """

    p: Rate = 0.1

    looks_for = "convolutional feature map"

    def find_sites(self, model: ModelView) -> list[Site]:
        maps = model.feature_maps(everywhere=self.target is not None)
        return [site for part in maps for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        sequential = (nn.Embedding, nn.Linear, nn.RNNBase)
        if any(isinstance(inner.module, sequential) for inner in part.walk()):
            time_first = model.is_time_first(part)
            return [ExampleSite("channels", part, self.p, channel_axis=-1, time_first=time_first)]
        return [ExampleSite("channels", part, self.p, channel_axis=1)]
