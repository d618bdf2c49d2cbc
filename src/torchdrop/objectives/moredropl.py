"""MoReDropL, the light form of MoReDrop."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.method import patterns
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import Rate, check_rate
from torchdrop.engine.method.sites import ReplacingSite, Site
from torchdrop.errors import TorchdropError
from torchdrop.objectives.moredrop import _GapObjective


@dataclass(frozen=True)
class _LastLayer(Noise):
    p: Rate

    _needs = "last linear layer"
    _label = "MoReDropL"

    def _find(self, anatomy: Anatomy) -> list[Site]:
        return [] if anatomy.head is None else self._at(anatomy, anatomy.head)

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        return [ReplacingSite("output", part, self.p)]

    def _caveat(self, anatomy: Anatomy, sites: list[Site]) -> None:
        if len(sites) > 1:
            raise TorchdropError(
                f"MoReDropL drops before one layer, but target={self.target!r} matches "
                f"{len(sites)}. Give its whole path, such as {sites[-1].path!r}."
            )


@dataclass(frozen=True)
class MoReDropL(_GapObjective):
    """MoReDrop whose sub-model drops before the last linear layer only.

    >>> handle = td.apply(model, td.MoReDropL(p=0.3))

    The backbone runs once, dense, so a step costs about as much as one without dropout.

    Args:
        p: The rate of dropout before the last linear layer.
        target: That layer's path, where it is not the last linear layer to run.
    """

    p: Rate = 0.1
    _: KW_ONLY
    target: str | None = None

    _head_only = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("MoReDropL", "p", self.p)
        patterns.normalise("MoReDropL", "target", self.target)

    def _noises(self) -> list[Noise]:
        return [_LastLayer(self.p, target=self.target)]
