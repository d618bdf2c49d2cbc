"""When a run logs, evaluates and saves, and what it shows meanwhile."""

from __future__ import annotations

from typing import Any

from transformers import DefaultFlowCallback

from torchdrop.study.reporter import Reporter

_SAVE_EVERY = 500
_MOST_EVALUATIONS = 30


class Flow(DefaultFlowCallback):
    """Evaluates after each epoch and at the end, and saves after that and within long epochs."""

    def __init__(self, steps_per_epoch: int, reporter: Reporter) -> None:
        self.steps_per_epoch, self.reporter = steps_per_epoch, reporter

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reporter.progress(state.global_step, state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_end(args, state, control)
        step, steps, epoch = state.global_step, state.max_steps, self.steps_per_epoch
        # Hundreds of short epochs would otherwise spend their time on evaluation.
        period = epoch * max(1, min(steps // _MOST_EVALUATIONS, _SAVE_EVERY) // epoch)
        control.should_evaluate = step % period == 0 or step == steps
        control.should_save = control.should_evaluate or step % _SAVE_EVERY == 0
        control.should_log = control.should_save or step % min(50, steps // 50 + 1) == 0
        self.reporter.progress(step, steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self.reporter.logged(logs)
