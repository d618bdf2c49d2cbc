"""Computes once what the passes of a step have in common: the modules before the first noise."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.patching import randomness
from torchdrop.engine.patching.patch import Inputs, Patch
from torchdrop.engine.torch_internals import is_saving_through_hooks, version_of

_UNKNOWN = object()
FEWEST_WEIGHTS = 1 << 16
"""A linear layer with fewer runs in less time than it takes to share its output."""


def is_worth_sharing(part: Part) -> bool:
    if part.is_convolution or isinstance(part.module, nn.Embedding):
        return True
    return part.features is not None and math.prod(part.features) >= FEWEST_WEIGHTS


@dataclass
class _Output:
    tensor: Tensor
    version: int
    patch: Patch


class CommonStart:
    """Hands a later pass the outputs of an earlier one, for as long as no noise has entered.

    Each tensor that follows from the batch through modules without noise gets a name, which says
    what made it. A call is repeated only if all its tensors have the same names as before.
    """

    def __init__(self) -> None:
        self._outputs: dict[Hashable, _Output] = {}
        self._names: dict[int, tuple[Tensor, int, Hashable]] = {}

    def install(self, patch: Patch, parts: list[Part], *, updates_statistics: bool) -> None:
        """Record the changes for one pass. ``parts`` are the modules without noise."""
        self._names.clear()
        if updates_statistics:  # BatchNorm must run in this pass
            self._outputs.clear()
        patch.input_rewrites.insert(0, self._name_inputs)
        changed = patch.changed_modules()
        for part in parts:
            inside = list(part.walk())
            is_watched = any(inner.hooks for inner in inside[1:])  # they would not run again
            if not is_watched and changed.isdisjoint(id(inner.module) for inner in inside):
                patch.wrap(part.module, partial(self._call, patch, part), in_backward=False)

    def release(self) -> None:
        self._outputs.clear()
        self._names.clear()

    def _name_inputs(self, inputs: Inputs) -> Inputs:
        for name, value in inputs.items():
            self._name(value, name)
        return {}

    def _name(self, value: Any, name: Hashable) -> None:
        if type(value) is Tensor and not value.is_inference():
            self._names[id(value)] = (value, version_of(value), name)

    def _name_of(self, value: Any) -> Hashable:
        if value is None or isinstance(value, int | float | str):
            return (value,)
        _, version, name = self._names.get(id(value), (None, None, _UNKNOWN))
        return name if version is not None and version == version_of(value) else _UNKNOWN

    def _call(self, patch: Patch, part: Part, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = tuple(map(self._name_of, (*args, *kwargs.values())))
        # A checkpoint must find the same operations when it computes its part again.
        if _UNKNOWN in names or is_saving_through_hooks():
            return forward(*args, **kwargs)
        key = (part.module, names, tuple(kwargs))
        earlier = self._outputs.get(key)
        if earlier and earlier.patch is not patch and earlier.version == version_of(earlier.tensor):
            output = earlier.tensor.clone()  # which later code may write to
        else:
            output, is_repeatable = self._run(part.module, forward, args, kwargs)
            if not is_repeatable:
                return output
            # A module that writes to its input, as a ReLU may, has to run in every pass.
            is_pure = names == tuple(map(self._name_of, (*args, *kwargs.values())))
            if is_pure and torch.is_grad_enabled() and key not in self._outputs:
                self._outputs[key] = _Output(output, version_of(output), patch)
        self._name(output, key)
        return output

    @staticmethod
    def _run(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        before = randomness.states(module)
        output = forward(*args, **kwargs)
        is_tensor = type(output) is Tensor and not output.is_inference()
        return output, is_tensor and not randomness.drew_since(module, before)
