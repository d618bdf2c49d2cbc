"""Spatial dropout (Tompson et al., 2015)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from torchdrop.extend import (
    ModelView,
    Noise,
    OutputSite,
    Part,
    Rate,
    Site,
    masks,
)


def drop_channels(x: Tensor, p: float, axes: tuple[int, int] = (0, 1)) -> Tensor:
    """``axes`` are those of the examples and of the channels."""
    drawn = {axis % x.ndim for axis in axes}
    return masks.drop_slices(x, p, [n if i in drawn else 1 for i, n in enumerate(x.shape)])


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
        axes = (0, 1)
        if any(isinstance(inner.module, sequential) for inner in part.walk()):
            axes = (int(model.is_time_first(part)), -1)
        return [OutputSite("channels", part, self.p, partial(drop_channels, axes=axes))]
