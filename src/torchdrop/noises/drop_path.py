"""DropPath, or stochastic depth (Huang et al., 2016)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchdrop.engine import masks
from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.layers import SHORTCUT, Layer
from torchdrop.engine.anatomy.parts import CONVOLUTIONS, Part, named
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import Rate, check_choice
from torchdrop.engine.method.sites import Drop, OutputSite, Site
from torchdrop.engine.stage import Stage


@dataclass
class _Examples:
    """Finds the examples in the branches of one layer."""

    count: int | None = None

    def dropper(self, anatomy: Anatomy, part: Part) -> Drop:
        return partial(self.drop, time_first=anatomy.is_time_first(part))

    def drop(self, x: Tensor, p: float, time_first: bool = False) -> Tensor:
        if x.ndim == 2 and self.count and len(x) % self.count == 0:
            # The feed-forward block flattened batch and time, as OPT's does.
            grouped = x.unflatten(0, (self.count, -1))
            return masks.drop_slices(grouped, p, (self.count, 1, 1)).flatten(0, 1)
        axis = int(time_first and x.ndim == 3)
        if x.ndim > 2:
            self.count = x.shape[axis]
        return masks.drop_slices(x, p, [n if i == axis else 1 for i, n in enumerate(x.shape)])


@dataclass(eq=False)
class _OwnSite(Site):
    """Takes the place of a drop path module that the model has."""

    drop: Drop = field(kw_only=True)

    acts_at_zero = True

    def call(self, stage: Stage, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.fired = True
        return self.drop(args[0], rate) if rate else args[0]


def _is_drop_path(part: Part) -> bool:
    by_class = named(r"DropPath|StochasticDepth", part.class_name)
    return by_class or (isinstance(part.module, nn.Identity) and named(r"drop_?path", part.name))


def _branch_ends(layer: Layer) -> list[Part]:
    """The modules whose outputs the layer adds to its shortcut."""
    children = {child.name: child for child in layer.part.children}
    closing = [children.get(f"post_{name}_layernorm") for name in ("attention", "feedforward")]
    if all(closing):  # a norm closes each branch, and would undo the scaling
        return [norm for norm in closing if norm]
    mixtures = [p.parent for p in layer.outside_attention if p.name == "experts" and p.parent]
    if layer.part in mixtures:
        mixtures = [children["experts"]]
    ends = [attention.output for attention in layer.attentions if attention.output]
    ends += mixtures or layer.contractions
    if ends:
        return ends
    weighted = [
        part
        for part in layer.part.walk()
        if (isinstance(part.module, (*CONVOLUTIONS, nn.Linear)) or part.is_map_norm)
        and not named(rf"{SHORTCUT}|(^|\.)(se|squeeze\w*|proj)\.", part.below(layer.part))
    ]
    return weighted[-1:]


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

    _needs = "residual branch"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("DropPath", "by_depth", self.by_depth, True, False)

    def _find(self, anatomy: Anatomy) -> list[Site]:
        layers = [layer for layer in anatomy.layers if layer.is_residual]
        if not anatomy.layers:
            holders = dict.fromkeys(p.parent for p in anatomy.root.walk() if _is_drop_path(p))
            layers = [Layer(holder, []) for holder in holders if holder] or anatomy.lone_layer
        sites: list[Site] = []
        for in_decoder in (False, True):  # each stack of an encoder-decoder has its own depth
            stack = [layer for layer in layers if named("decoder", layer.part.path) == in_decoder]
            for depth, layer in enumerate(stack):
                sites += self._within(anatomy, layer, self._share(depth, len(stack)))
        return sites

    def _share(self, depth: int, count: int) -> float:
        return depth / (count - 1) if self.by_depth and count > 1 else 1.0

    def _within(self, anatomy: Anatomy, layer: Layer, share: float) -> list[Site]:
        examples = _Examples()
        own = [part for part in layer.part.walk() if _is_drop_path(part)]
        site = _OwnSite if own else OutputSite
        return [
            site("branch", part, self.p, drop=examples.dropper(anatomy, part), share=share)
            for part in own or dict.fromkeys(_branch_ends(layer))
        ]

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        return [OutputSite("branch", part, self.p, _Examples().dropper(anatomy, part))]

    def _sites(self, anatomy: Anatomy) -> list[Site]:
        sites = super()._sites(anatomy)
        if self.target is not None:
            # Depth counts among the targets, so that the last of them drops at p.
            layers = {layer.part for layer in anatomy.layers}
            homes = [next((a for a in s.part.ancestors() if a in layers), s.part) for s in sites]
            order = list(dict.fromkeys(homes))
            for site, home in zip(sites, homes, strict=True):
                site.share = self._share(order.index(home), len(order))
        return sites
