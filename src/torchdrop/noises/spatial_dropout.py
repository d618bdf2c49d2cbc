"""Spatial dropout (Tompson et al., 2015)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import nn

from torchdrop.extend import BatchAxis, ModelView, Noise, Part, Rate, Site, validate
from torchdrop.noises.examples import ExampleSite


@dataclass(frozen=True)
class SpatialDropout(Noise):
    """Drop whole channels for each example, by default in the last two stages.

    >>> handle = td.apply(model, td.SpatialDropout(0.1))

    On an embedding or a linear layer that ``target=`` names, the channels are the last axis.

    Args:
        batch_axis: The axis of the examples where it drops, if the first pass cannot show that.
    """

    p: Rate = 0.1
    _: KW_ONLY
    batch_axis: int | None = None

    looks_for = "convolutional feature map"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.axis("SpatialDropout", "batch_axis", self.batch_axis)

    def find_sites(self, model: ModelView) -> list[Site]:
        maps = model.feature_maps(everywhere=self.target is not None)
        return [site for part in maps for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        sequential = (nn.Embedding, nn.Linear, nn.RNNBase)
        if any(isinstance(inner.module, sequential) for inner in part.walk()):
            examples = BatchAxis(model, part, "SpatialDropout", self.batch_axis)
            return [ExampleSite("channels", part, self.p, channel_axis=-1, examples=examples)]
        return [ExampleSite("channels", part, self.p, channel_axis=1)]
