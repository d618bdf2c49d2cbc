"""Dropout with expectation-linear regularisation (Ma et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from torchdrop.extend import (
    Objective,
    Pass,
    Rate,
    Result,
)


@dataclass(frozen=True)
class ELD(Objective):
    """Train a sub-model, and make its logits and the dense model's agree.

    >>> handle = td.apply(model, td.ELD(weight=0.25))
    """

    p: Rate | None = None
    _: KW_ONLY
    weight: float = 0.25

    def plan(self) -> list[Pass]:
        return [Pass(noisy=False), Pass(noisy=True)]

    def loss(self, dense: Result, sub: Result) -> Tensor:
        return sub.loss + self.weight * sub.squared_error(dense)

    def trains_dense_model(self, plan: Sequence[Pass]) -> bool:
        return False
