"""Keeps backward in one thread where a model spans several devices."""

from __future__ import annotations

import torch
from torch import nn

from torchdrop.engine.torch_internals import parameters_of


class BackwardOrder:
    """Autograd runs a thread for each device, so one may enter a pass before another has left the
    last. A checkpoint would then be recomputed under the wrong pass's patch.

    Autograd reads its setting when ``backward`` is called, so the change must outlast the step.
    """

    def __init__(self) -> None:
        self._was_changed = False

    def require(self, holders: list[nn.Module]) -> None:
        """Turn the threads off if these modules' parameters are on more than one device."""
        devices = {p.device for m in holders for p in parameters_of(m).values() if p is not None}
        if sum(device.type != "meta" for device in devices) > 1:
            self._was_changed |= torch.autograd.is_multithreading_enabled()
            torch.autograd.set_multithreading_enabled(False)

    def release(self) -> None:
        if self._was_changed:
            torch.autograd.set_multithreading_enabled(True)
            self._was_changed = False
