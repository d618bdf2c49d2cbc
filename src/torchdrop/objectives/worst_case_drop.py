"""R-Drop on the worst pair of sub-models, after WordReg's worst-case drop regularisation."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from itertools import combinations
from typing import Any

import torch

from torchdrop.extend import (
    Pass,
    Passes,
    masks,
    validate,
)
from torchdrop.objectives.rdrop import RDrop


@dataclass(frozen=True)
class WorstCaseDrop(RDrop):
    """R-Drop on the most divergent pair among ``candidates`` sub-models.

    >>> handle = td.apply(model, td.WorstCaseDrop(candidates=4))

    The candidates run without gradients, and the chosen two run again with the same masks.
    """

    _: KW_ONLY
    candidates: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.count("WorstCaseDrop", "candidates", self.candidates, 2)

    def run_passes(self, memory: dict[str, Any]) -> Passes:
        tried = {}
        for seed in [masks.draw_seed() for _ in range(self.candidates)]:
            tried[seed] = yield Pass(noisy=True, grad=False, seed=seed, updates_statistics=False)
        pairs = list(combinations(tried, 2))
        divergences = torch.stack([tried[one].divergence(tried[other]) for one, other in pairs])
        one, other = pairs[int(divergences.argmax())]
        tried.clear()
        first = yield Pass(noisy=True, seed=one)
        second = yield Pass(noisy=True, seed=other)
        return self.make_outcome(self.plan(), [first, second])
