"""Dropout (Srivastava et al., 2014)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchdrop.extend import (
    ModelView,
    Noise,
    OutputSite,
    Part,
    Patch,
    Rate,
    RateAttribute,
    Site,
    tensors,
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
        patch.set_rate(self.attribute, rate)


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


class _HiddenSite(Site):
    """Dropout on a layer's input. A graph layer may take a pair or a dict of node features."""

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        def drop(x: Any) -> Any:
            if isinstance(x, Tensor) and x.is_floating_point() and not self.is_withdrawn:
                self.fired = True
                return patch.dropout(x, rate)
            if type(x) is dict:
                return {key: drop(item) for key, item in x.items()}
            if hasattr(x, "batch_sizes"):  # a PackedSequence
                return tensors.map_output(drop, x)
            return tuple(map(drop, x)) if type(x) is tuple else x

        key = 0 if args else next((name for name in ("x", "input") if name in kwargs), None)
        if key is not None:
            features = args[0] if args else kwargs[str(key)]
            args, kwargs = tensors.with_input(args, kwargs, key, drop(features))
        return forward(*args, **kwargs)


@dataclass(frozen=True)
class Dropout(Noise):
    """Set every element-wise dropout rate that the model has, those at 0 too.

    >>> handle = td.apply(model, td.Dropout(0.2))

    A model that has none gets it before each linear or graph layer but the first. With
    ``target=``, a module that has no dropout gets it on its output.

    Args:
        p: The probability that an element is zeroed.
    """

    p: Rate

    looks_for = "dropout rate or hidden layer"

    def find_sites(self, model: ModelView) -> list[Site]:
        rates = [rate for rate in model.rates if rate.elementwise]
        sites: list[Site] = [
            *(_AttributeSite(KIND, rate.part, self.p, attribute=rate) for rate in rates),
            *(_HardCodedSite(KIND, part, self.p) for part in model.hard_coded_dropouts),
            *(_AddedSite(KIND, part, self.p) for part in model.dropout_placeholders),
        ]
        if sites or self.target is not None:
            return sites
        return [
            _HiddenSite("hidden units", part, self.p, note="added, on its input")
            for part in model.hidden_layers
        ]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return [OutputSite(KIND, part, self.p)]
