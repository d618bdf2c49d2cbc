"""Dropout with expectation-linear regularisation (Ma et al., 2017)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from torchdrop.engine.method.objective import Objective, Pass
from torchdrop.engine.method.rates import Rate
from torchdrop.engine.method.result import Result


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

    def _task_loss(self, dense: list[Result], subs: list[Result]) -> Tensor:
        return subs[0].loss
