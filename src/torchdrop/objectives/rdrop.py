"""R-Drop (Liang et al., 2021)."""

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
class RDrop(Objective):
    """Train two sub-models, and make their predictions agree.

    >>> handle = td.apply(model, td.RDrop(weight=1.0))
    """

    p: Rate | None = None
    _: KW_ONLY
    weight: float = 1.0

    def plan(self) -> list[Pass]:
        return [Pass(noisy=True), Pass(noisy=True)]

    def loss(self, first: Result, second: Result) -> Tensor:
        return (first.loss + second.loss) / 2 + self.weight * first.divergence(second)
