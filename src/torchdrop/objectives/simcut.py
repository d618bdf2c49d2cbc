"""SimCut (Gao et al., 2022)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from torchdrop.extend import ModelView, Noise, Objective, Outcome, Part, Pass, Rate, Result, Site
from torchdrop.noises.token_dropout import TokenDropout


@dataclass(frozen=True)
class _Cutoff(TokenDropout):
    """Zeroes token embeddings, beside any ``TokenDropout`` of the user's."""

    display_name = "SimCut"

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        sites = super().sites_at(model, part)
        for site in sites:
            site.kind = "token cutoff"
        return sites


@dataclass(frozen=True)
class SimCut(Objective):
    """Train a sub-model, and make it agree with one that lacks some of the tokens.

    >>> handle = td.apply(model, td.SimCut(p=0.05, weight=3.0))

    The loss is ``L1 + weight * KL(1‖2)``, with gradients through both. Both passes have all other
    noise.

    Args:
        p: The probability that the second pass zeroes a token's embedding, in source and target.
        weight: The weight of the mean KL divergence.
        target: The token embedding's path, where it is not found. As for a noise, it is a pattern.
        exclude: Embeddings to leave alone.
    """

    p: Rate = 0.05
    _: KW_ONLY
    weight: float = 3.0
    target: str | Sequence[str] | None = None
    exclude: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        (cutoff,) = self.own_noises()  # which checks the patterns, and makes lists hashable
        object.__setattr__(self, "target", cutoff.target)
        object.__setattr__(self, "exclude", cutoff.exclude)

    def plan(self) -> list[Pass]:
        return [Pass(noisy=True, own_noises=False), Pass(noisy=True)]

    def loss(self, whole: Result, cut: Result) -> Tensor:
        return whole.loss + self.weight * whole.kl(cut)

    def make_outcome(self, plan: Sequence[Pass], results: list[Result]) -> Outcome:
        loss, task = self.loss(*results), results[0].loss
        return Outcome(loss, {"sub_loss": task, "regularizer": loss - task})

    def own_noises(self) -> list[Noise]:
        return [_Cutoff(self.p, keep=0, mode="zero", target=self.target, exclude=self.exclude)]
