"""Makes a Trainer use the time that it is given, however fast the machine is."""

from __future__ import annotations

import time
from typing import Any

from transformers import TrainerCallback

MOST_STEPS = 100_000
_WARMUP = 0.1


class ScheduleByTime(TrainerCallback):
    """Warms the learning rate up, lowers it linearly to 0 at a deadline, and stops there."""

    def __init__(self, peak: float, deadline: float) -> None:
        self.peak, self.deadline, self.start, self.steps = peak, deadline, 0.0, 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.time()

    def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        done = (time.time() - self.start) / max(self.deadline - self.start, 1e-9)
        for group in optimizer.param_groups:
            group["lr"] = self.peak * max(0, min(done / _WARMUP, (1 - done) / (1 - _WARMUP)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.steps = state.global_step
        if time.time() >= self.deadline:
            control.should_training_stop = True
