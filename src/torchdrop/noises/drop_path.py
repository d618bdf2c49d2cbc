"""DropPath, or stochastic depth (Huang et al., 2016)."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn

from torchdrop.extend import Layer, ModelView, Noise, Part, Patch, Rate, Site, validate
from torchdrop.noises.examples import ExampleSite, Layout

_LIBRARIES = ("torch", "transformers", "timm", "torchvision")
"""The layout in their layers is known from their structure."""


class _ReplacementSite(ExampleSite):
    """Takes the place of a drop path module that the model has."""

    acts_at_zero = True

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.fired = True
        return self.drop_examples(args[0], rate, patch) if rate else args[0]


def _layout_of(layer: Layer) -> Layout:
    is_known = type(layer.part.module).__module__.partition(".")[0] in _LIBRARIES
    return Layout(None if is_known else next(iter(layer.attentions), None))


def _is_drop_path(part: Part) -> bool:
    by_class = re.search(r"DropPath|StochasticDepth", part.class_name, re.I)
    by_name = isinstance(part.module, nn.Identity) and re.search(r"drop_?path", part.name, re.I)
    return bool(by_class or by_name)


@dataclass(frozen=True)
class DropPath(Noise):
    """Drop each residual branch for each example, and scale the branches that are kept.

    >>> handle = td.apply(model, td.DropPath(0.1))

    It replaces a drop path that the model has.

    Args:
        by_depth: Grow the rate linearly, from 0 at the first layer to ``p`` at the last.
    """

    p: Rate = 0.1
    _: KW_ONLY
    by_depth: bool = True

    looks_for = "residual branch"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.choice("DropPath", "by_depth", self.by_depth, True, False)

    def find_sites(self, model: ModelView) -> list[Site]:
        layers = [layer for layer in model.layers if layer.is_residual]
        if not model.layers:
            holders = dict.fromkeys(p.parent for p in model.root.walk() if _is_drop_path(p))
            layers = [model.as_layer(holder) for holder in holders if holder] or model.lone_layer
        sites: list[Site] = []
        for in_decoder in (False, True):  # each stack of an encoder-decoder has its own depth
            stack = [
                layer for layer in layers if ("decoder" in layer.part.path.lower()) == in_decoder
            ]
            for depth, layer in enumerate(stack):
                sites += self._within(model, layer, self._depth_scale(depth, len(stack)))
        return sites

    def _depth_scale(self, depth: int, count: int) -> float:
        return depth / (count - 1) if self.by_depth and count > 1 else 1.0

    def _within(self, model: ModelView, layer: Layer, scale: float) -> list[Site]:
        layout = _layout_of(layer)
        own = [part for part in layer.part.walk() if _is_drop_path(part)]
        site = _ReplacementSite if own else ExampleSite
        return [
            site(
                "branch",
                part,
                self.p,
                scale=scale,
                layout=layout,
                time_first=model.is_time_first(part),
            )
            for part in own or layer.branch_outputs
        ]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return [ExampleSite("branch", part, self.p, time_first=model.is_time_first(part))]

    def review_sites(self, model: ModelView, sites: list[Site]) -> None:
        if self.target is not None:
            # Depth counts among the targets, so that the last of them drops at p.
            layers = {layer.part for layer in model.layers}
            homes = [next((a for a in s.part.ancestors() if a in layers), s.part) for s in sites]
            order = list(dict.fromkeys(homes))
            for site, home in zip(sites, homes, strict=True):
                site.scale = self._depth_scale(order.index(home), len(order))
