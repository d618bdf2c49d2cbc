"""Keeps backward in one thread where a model spans several devices."""

from __future__ import annotations

import torch
from torch import nn

from torchdrop.engine.torch_internals import parameters_of


def _devices(holders: list[nn.Module]) -> list[torch.device]:
    found = (p for module in holders for p in parameters_of(module).values())
    return [p.device for p in found if p is not None and not p.is_meta]


class BackwardOrder:
    """Autograd runs a thread for each device, so one may enter a pass before another has left the
    last. A checkpoint would then be recomputed under the wrong pass's patch.

    Autograd reads its setting when ``backward`` is called, so the change must outlast the step.
    """

    def __init__(self) -> None:
        self._was_changed = False
        self._sample: list[torch.device] | None = None
        self._is_split = False

    def require(self, holders: list[nn.Module]) -> None:
        """Turn the threads off if these modules' parameters are on more than one device."""
        # Reading every parameter takes a fiftieth of a step, so a few say whether any has moved.
        sample = _devices(holders[:: max(1, len(holders) // 4)] + holders[-1:])
        if sample != self._sample:
            self._sample, self._is_split = sample, len(set(_devices(holders))) > 1
        if self._is_split:
            self._was_changed |= torch.autograd.is_multithreading_enabled()
            torch.autograd.set_multithreading_enabled(False)

    def release(self) -> None:
        if self._was_changed:
            torch.autograd.set_multithreading_enabled(True)
            self._was_changed = False
