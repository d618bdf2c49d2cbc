"""Dropout (Srivastava et al., 2014)."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.own_noise import Knob
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import Rate
from torchdrop.engine.method.sites import OutputSite, Site
from torchdrop.engine.stage import Stage

KIND = "dropout"


@dataclass(eq=False)
class _KnobSite(Site):
    knob: Knob = field(kw_only=True)

    acts_at_zero = is_own = True

    @property
    def path(self) -> str:
        return self.knob.path

    def install(self, stage: Stage, rate: float) -> None:
        stage.assign(self.knob.store, self.knob.key, rate)


class _HardCodedSite(Site):
    """The ``F.dropout`` calls in a module's own code."""

    acts_at_zero = is_own = True

    def install(self, stage: Stage, rate: float) -> None:
        stage.scope(self.part.module).rate = rate


class _AddedSite(Site):
    """Dropout on a module's output, which a more specific noise can replace like any other."""

    is_own = True

    def install(self, stage: Stage, rate: float) -> None:
        OutputSite(self.kind, self.part, rate, stage.own_dropout).install(stage, rate)


@dataclass(frozen=True)
class Dropout(Noise):
    """Set every element-wise dropout rate that the model has, those at 0 too.

    >>> handle = td.apply(model, td.Dropout(0.2))

    With ``target=``, a module that has no dropout gets it on its output.
    """

    p: Rate

    _needs = "dropout rate"

    def _find(self, anatomy: Anatomy) -> list[Site]:
        own = anatomy.own
        hard_coded = [part for part in own.hard_coded if code_of(part.module).elementwise]
        return [
            *(_KnobSite(KIND, k.part, self.p, knob=k) for k in own.knobs if k.elementwise),
            *(_HardCodedSite(KIND, part, self.p) for part in hard_coded),
            *(_AddedSite(KIND, part, self.p) for part in own.placeholders),
        ]

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        return [OutputSite(KIND, part, self.p)]
