"""Convolutional feature maps."""

from __future__ import annotations

from itertools import zip_longest

from torch import nn

from torchdrop.engine.anatomy.layers import Layer
from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.engine.torch_internals import buffers_of, parameters_of


def _maps(parts: list[Part], convolutions: tuple[type[nn.Module], ...]) -> list[Part]:
    """Each convolution's norm, or the convolution itself where no norm comes next."""
    found = []
    weighted = [p for p in parts if parameters_of(p.module) or (p.is_norm and buffers_of(p.module))]
    for part, following in zip_longest(weighted, weighted[1:]):
        if not isinstance(part.module, convolutions):
            continue
        if following and following.is_map_norm:
            found.append(following)
        elif part.module.kernel_size != part.module.stride:  # neither patches nor a 1x1 gate
            found.append(part)
    return found


def find_feature_maps(
    root: Part, residual: list[Layer], convolutions: tuple[type[nn.Module], ...], everywhere: bool
) -> list[Part]:
    """The modules that make the feature maps of the last two stages, or else of all.

    A stage starts where the resolution drops, or where a new stack of layers does.
    """
    parts = [part for part in root.walk() if not named(r"(^|\.)aux", part.path)]
    maps = set(_maps(parts, convolutions))
    if everywhere:
        return [part for part in parts if part in maps]
    layers = [layer.part for layer in residual if not maps.isdisjoint(layer.part.walk())]
    stages: list[list[Part]] = [[]]
    previous = None
    for unit in layers or [part for part in parts if not part.children or part in maps]:
        moved = bool(layers) and previous is not None and unit.parent is not previous.parent
        if moved or any(part.is_strided for part in unit.walk()):
            stages.append([])
        stages[-1] += [part for part in unit.walk() if part in maps]
        previous = unit
    return [part for stage in [stage for stage in stages if stage][-2:] for part in stage]
