"""Fraternal dropout (Zolna et al., 2018)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from torchdrop.extend import (
    Objective,
    Pass,
    Rate,
    Result,
)


@dataclass(frozen=True)
class Fraternal(Objective):
    """Train two sub-models, and make their logits agree.

    >>> handle = td.apply(model, td.Fraternal(weight=0.15))
    """

    p: Rate | None = None
    _: KW_ONLY
    weight: float = 0.15

    def plan(self) -> list[Pass]:
        return [Pass(noisy=True), Pass(noisy=True)]

    def loss(self, first: Result, second: Result) -> Tensor:
        return (first.loss + second.loss) / 2 + self.weight * first.squared_error(second)
