"""Where to listen for training that goes around the model's call."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.engine.layout import Layout
from torchdrop.engine.method.patterns import is_within


class Tripwire:
    """A forward pre-hook that reports each call.

    A copy reports to no one until a copy of its owner claims it. So copying one part of a model,
    as peft does with a head, neither copies the whole nor leaves a hook that raises.
    """

    def __init__(self, report: Callable[[nn.Module], None] | None = None) -> None:
        self.report = report

    def __reduce__(self) -> tuple[type[Tripwire], tuple[()]]:
        return Tripwire, ()

    def __call__(self, module: nn.Module, _args: object) -> None:
        if self.report is not None:
            self.report(module)


def _entrances(part: Part) -> list[Part]:
    found = []
    for child in part.children:
        listed = isinstance(child.module, nn.ModuleList | nn.ModuleDict)
        found += _entrances(child) if listed else [child]
    return found


def _can_hook(part: Part) -> bool:
    # A hook turns this class's fused eval path off, and so changes its output by a rounding.
    fused = any(isinstance(p.module, nn.TransformerEncoderLayer) for p in (part, *part.ancestors()))
    # Callers rightly embed tokens themselves, to pass inputs_embeds.
    return not fused and not named("embed", part.class_name)


def tripwires(layout: Layout) -> list[nn.Module]:
    """The few modules, one of which any bypass that loses a method must call."""
    if layout.changes_nothing:
        return []
    anatomy = layout.anatomy
    entrances = _entrances(anatomy.root)
    if layout.sites and not layout.objective._regularises:
        holders = [site.path for site in layout.sites]
        entrances = [
            part for part in entrances if any(not at or is_within(at, part.path) for at in holders)
        ]
    # One inside each stack too: for deeper entrances, and for a checkpoint recomputed at rest.
    firsts = {layer.part.parent: layer.part for layer in reversed(anatomy.layers)}
    inner = [
        linear
        for layer in firsts.values()
        if any(is_within(layer.path, part.path) for part in entrances)
        for linear in layer.linears(pointwise=True)[:1]
    ]
    hookable = [part for part in dict.fromkeys([*entrances, *inner]) if _can_hook(part)]
    return [part.module for part in hookable]
