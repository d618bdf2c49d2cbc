"""When a run logs, evaluates and saves, and what it shows meanwhile."""

from __future__ import annotations

import time
from typing import Any

from transformers import DefaultFlowCallback

from torchdrop.training.reporter import Reporter

_SAVE_EVERY = 500
_MOST_EVALUATIONS = 30


def evaluation_period(steps: int, epoch: int, wanted: int | None) -> int:
    """Return the steps between evaluations, in a run of ``steps`` with ``epoch`` in an epoch."""
    # Hundreds of short epochs would otherwise spend their time on evaluation.
    return wanted or epoch * max(1, min(steps // _MOST_EVALUATIONS, _SAVE_EVERY) // epoch)


class Flow(DefaultFlowCallback):
    """A callback that decides when the Trainer logs, evaluates and saves.

    It evaluates after each epoch and at the end, and saves then and within long epochs.
    A checkpoint is left out if less than ``pause`` seconds have passed since the last.
    """

    def __init__(
        self, steps_per_epoch: int, eval_every: int | None, pause: float, reporter: Reporter
    ) -> None:
        self.steps_per_epoch, self.eval_every = steps_per_epoch, eval_every
        self.pause, self.reporter, self._saved = pause, reporter, time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reporter.progress(state.global_step, state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_end(args, state, control)
        step, steps = state.global_step, state.max_steps
        period = evaluation_period(steps, self.steps_per_epoch, self.eval_every)
        control.should_evaluate = step % period == 0 or step == steps
        is_due = control.should_evaluate or step % _SAVE_EVERY == 0
        control.should_save = is_due and time.monotonic() - self._saved >= self.pause
        control.should_log = is_due or step % min(50, steps // 50 + 1) == 0
        self.reporter.progress(step, steps)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self.reporter.logged(logs)
