"""MoReDropL, the light form of MoReDrop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from torchdrop.extend import (
    DropoutSite,
    ModelView,
    Noise,
    Part,
    Pass,
    Rate,
    Site,
    TorchdropError,
    validate_rate,
)
from torchdrop.objectives.moredrop import GapObjective


@dataclass(frozen=True)
class _LastLayer(Noise):
    p: Rate

    looks_for = "last linear layer"
    display_name = "MoReDropL"

    def find_sites(self, model: ModelView) -> list[Site]:
        return [] if model.head is None else self.sites_at(model, model.head)

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return [DropoutSite("output", part, self.p, required=True)]

    def review_sites(self, model: ModelView, sites: list[Site]) -> None:
        if len(sites) > 1:
            raise TorchdropError(
                f"MoReDropL drops before one layer, but target={self.target!r} matches "
                f"{len(sites)}. Give its whole path, such as {sites[-1].path!r}."
            )


@dataclass(frozen=True)
class MoReDropL(GapObjective):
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

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_rate("MoReDropL", "p", self.p)
        self.own_noises()  # which checks target

    def plan(self) -> list[Pass]:
        return [replace(step, shares_backbone=True) for step in super().plan()]

    def sub_model_pass(self) -> Pass:
        return self.plan()[1]

    def own_noises(self) -> list[Noise]:
        return [_LastLayer(self.p, target=self.target)]

    def review_noises(self, noises: Sequence[Noise]) -> None:
        if noises:
            raise TorchdropError(
                "MoReDropL runs the backbone once, dense, so it takes no other noise. "
                "Use MoReDrop to train with noise in the backbone."
            )
