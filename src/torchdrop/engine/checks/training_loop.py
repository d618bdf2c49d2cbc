"""Warns of training loops that leave a method without effect."""

from __future__ import annotations

from torch import Tensor

from torchdrop.engine import torch_internals
from torchdrop.engine.placement import Placement
from torchdrop.errors import warn

# Steps without progress before a warning: if it was never set, and if it is set but stays at 0.
_UNSET_PATIENCE, _STUCK_PATIENCE = 10, 1000


class LoopChecks:
    """Gives each of its warnings once for a model."""

    def __init__(self) -> None:
        self.progress_was_set = False
        self._steps = 0
        self._warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def expect_no_backward(self, placement: Placement, outputs: list[Tensor], since: int) -> None:
        """Warn if outputs that were computed in eval mode are back-propagated."""

        def check() -> None:
            if torch_internals.backward_is_training():
                self.warn_once(
                    f"A loss was back-propagated with {placement.view.name} in eval mode, "
                    "so nothing dropped. Call model.train() first: from_pretrained returns a "
                    "model in eval mode, and Lightning leaves it so."
                )

        if placement.noises or placement.regularizes:
            torch_internals.on_backward(outputs, check, since)

    def count_step(self, placement: Placement, progress: float) -> None:
        """Warn if a rate follows a schedule, and the loop does not advance it."""
        self._steps += 1
        patience = _STUCK_PATIENCE if self.progress_was_set else _UNSET_PATIENCE
        if self._steps == patience and progress == 0:
            self._warn_if_scheduled(placement, f"progress is still 0 after {patience} steps")

    def expect_progress(self, placement: Placement) -> None:
        """The same warning, for a loop whose steps cannot be counted."""
        if not self.progress_was_set:
            self._warn_if_scheduled(placement, "handle.progress has not been set")

    def _warn_if_scheduled(self, placement: Placement, fault: str) -> None:
        if placement.is_scheduled:
            self.warn_once(
                f"A rate follows a Schedule, but {fault}. Set handle.progress before each step, "
                "or add torchdrop.callbacks.TrainerCallback or LightningCallback."
            )
