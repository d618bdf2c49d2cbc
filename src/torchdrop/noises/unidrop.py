"""UniDrop (Wu et al., 2021)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torchdrop.extend import (
    Noise,
    Rate,
    peak_rate,
    validate,
    validate_rate,
)
from torchdrop.noises.feature_dropout import FeatureDropout
from torchdrop.noises.layer_drop import LayerDrop
from torchdrop.noises.token_dropout import TokenDropout


@dataclass(frozen=True)
class UniDrop(Noise):
    """Feature, structure and data dropout together. A rate of 0 leaves that part out.

    >>> handle = td.apply(model, td.UniDrop())

    Args:
        feature: The rate of ``FeatureDropout``.
        structure: The rate of ``LayerDrop``.
        data: The rate of ``TokenDropout``.
        keep: The probability that a sequence stays whole.
        batch_axis: That of ``TokenDropout``.
    """

    feature: Rate = 0.1
    _: KW_ONLY
    structure: Rate = 0.1
    data: Rate = 0.2
    keep: float = 0.5
    batch_axis: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("feature", "structure", "data"):
            validate_rate("UniDrop", name, getattr(self, name))
        validate.number("UniDrop", "keep", self.keep, 0, 1)
        validate.axis("UniDrop", "batch_axis", self.batch_axis)

    def component_noises(self) -> dict[str, Noise]:
        where: dict[str, Any] = {"target": self.target, "exclude": self.exclude}
        noises = {
            "feature": FeatureDropout(self.feature, **where),
            "structure": LayerDrop(self.structure, **where),
            "data": TokenDropout(self.data, keep=self.keep, batch_axis=self.batch_axis, **where),
        }
        return {name: noise for name, noise in noises.items() if peak_rate(getattr(self, name)) > 0}
