"""Ends a training run in time, with its learning-rate schedule complete."""

from __future__ import annotations

import math
import time
import warnings
from typing import Any

from transformers import TrainerCallback


class Deadline(TrainerCallback):
    """If training falls behind the clock, skips ahead in the schedule, and stops at its end."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._began, self._skipped = max(seconds, 1e-9), time.monotonic(), 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        share = min((time.monotonic() - self._began) / self._seconds, 1.0)
        due = math.floor(share * state.max_steps)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about steps without an update
            while state.global_step + self._skipped < due:
                kwargs["lr_scheduler"].step()
                self._skipped += 1
        if state.global_step + self._skipped >= state.max_steps:
            control.should_training_stop = control.should_log = True
