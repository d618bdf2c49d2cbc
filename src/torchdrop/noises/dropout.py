"""Dropout (Srivastava et al., 2014)."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchdrop.extend import (
    ModelView,
    Noise,
    OutputSite,
    Part,
    Patch,
    Rate,
    RateAttribute,
    Site,
)

KIND = "dropout"


@dataclass(eq=False)
class _AttributeSite(Site):
    """An attribute that holds one of the model's dropout rates."""

    attribute: RateAttribute = field(kw_only=True)

    acts_at_zero = is_own_noise = True

    @property
    def path(self) -> str:
        return self.attribute.path

    def install(self, patch: Patch, rate: float) -> None:
        patch.set(self.attribute.owner, self.attribute.name, rate)


class _HardCodedSite(Site):
    """The ``F.dropout`` calls in a module's own code."""

    acts_at_zero = is_own_noise = True

    def install(self, patch: Patch, rate: float) -> None:
        patch.intercept(self.part.module).rate = rate


class _AddedSite(Site):
    """Dropout on a module's output, which a more specific noise can replace like any other."""

    is_own_noise = True

    def install(self, patch: Patch, rate: float) -> None:
        OutputSite(self.kind, self.part, rate, patch.dropout).install(patch, rate)


@dataclass(frozen=True)
class Dropout(Noise):
    """Set every element-wise dropout rate that the model has, those at 0 too.

    >>> handle = td.apply(model, td.Dropout(0.2))

    With ``target=``, a module that has no dropout gets it on its output.
    """

    p: Rate

    looks_for = "dropout rate"

    def find_sites(self, model: ModelView) -> list[Site]:
        rates = [rate for rate in model.rates if rate.elementwise]
        return [
            *(_AttributeSite(KIND, rate.part, self.p, attribute=rate) for rate in rates),
            *(_HardCodedSite(KIND, part, self.p) for part in model.hard_coded_dropouts),
            *(_AddedSite(KIND, part, self.p) for part in model.dropout_placeholders),
        ]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return [OutputSite(KIND, part, self.p)]
