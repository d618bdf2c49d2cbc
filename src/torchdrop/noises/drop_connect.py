"""DropConnect (Wan et al., 2013)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from torchdrop.engine import masks
from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.parts import CONVOLUTIONS, Part
from torchdrop.engine.noise import Noise
from torchdrop.engine.rates import Rate
from torchdrop.engine.sites import Site
from torchdrop.engine.stage import Stage


@dataclass(eq=False)
class _WeightSite(Site):
    weights: list[tuple[nn.Module, str]] = field(kw_only=True)

    def call(self, stage: Stage, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.fired = True
        # An attribute hides the parameter of its name, which so is never written to.
        for module, name in self.weights:
            module.__dict__[name] = masks.dropout(getattr(module, name), rate)
        try:
            return forward(*args, **kwargs)
        finally:
            for module, name in self.weights:
                del module.__dict__[name]


def _matrices(part: Part) -> list[tuple[nn.Module, str]]:
    recurrent = isinstance(part.module, nn.RNNBase)
    return [
        (inner.module, name)
        for inner in part.walk()
        for name, weight in inner.module._parameters.items()
        if weight is not None and weight.ndim > 1 and weight.is_floating_point()
        if "weight" in name and (not recurrent or "_hh" in name)
    ]


@dataclass(frozen=True)
class DropConnect(Noise):
    """Drop the weights of linear layers, afresh in each pass and alike for the whole batch.

    >>> handle = td.apply(model, td.DropConnect(0.1))

    ``target=`` can also name a convolution, or a recurrent layer for its hidden-to-hidden weights.
    """

    p: Rate = 0.1

    _needs = "linear layer"

    def _find(self, anatomy: Anatomy) -> list[Site]:
        # These read their projections' weights without calling them.
        whole = [attention.part for attention in anatomy.attentions if attention.is_functional]
        inside = {inner for part in whole for inner in part.walk()}
        linears = [
            part
            for part in anatomy.root.walk()
            if part.features and not part.children and not isinstance(part.module, CONVOLUTIONS)
        ]
        parts = [*whole, *(part for part in linears if part not in inside)]
        return [site for part in parts for site in self._at(anatomy, part)]

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        weights = _matrices(part)
        return [_WeightSite("weights", part, self.p, weights=weights)] if weights else []
