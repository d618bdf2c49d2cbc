"""When a run logs, evaluates and saves, and what it shows meanwhile."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from transformers import DefaultFlowCallback

from torchdrop.training import distributed
from torchdrop.training.reporter import Reporter
from torchdrop.training.setup import Setup

_SAVE_EVERY = 500
_MOST_ROUNDS = 30
_FEWEST_EVALUATIONS = 4
_STEPS_FOR_AN_EVALUATION = 50
# A checkpoint takes 12 bytes a parameter. At 600 MB/s, saving then takes about 1% of the time.
_PARAMETERS_FOR_A_SECOND = 400_000
_LONGEST_PAUSE = 300


def _round_length(setup: Setup) -> int:
    """Return the steps in a round: an epoch or a few, after which a run may evaluate and save."""
    epoch = setup.steps_per_epoch
    epochs = max(1, min(setup.steps // _MOST_ROUNDS, _SAVE_EVERY) // epoch)
    return setup.settings.eval_every or epoch * epochs


def evaluation_period(setup: Setup) -> int:
    """Return the steps between evaluations.

    Short rounds would spend much of their time on evaluation, so some go without it, unless
    ``--eval-every`` or ``--keep best`` needs each one.
    """
    length, settings = _round_length(setup), setup.settings
    if settings.eval_every or settings.keep == "best":
        return length
    evaluations = max(_FEWEST_EVALUATIONS, setup.steps // _STEPS_FOR_AN_EVALUATION)
    return length * math.ceil(setup.steps / length / evaluations)


def checkpoint_pause(setup: Setup) -> float:
    """Return the default for the fewest seconds between checkpoints. It grows with their size."""
    if setup.settings.eval_every:
        return 0
    return min(setup.task_model.model.num_parameters() // _PARAMETERS_FOR_A_SECOND, _LONGEST_PAUSE)


class Flow(DefaultFlowCallback):
    """A callback that decides when the Trainer logs, evaluates and saves.

    If it ``evaluates``, it does so after each ``evaluation_period`` and at the end. It saves after
    each round and within long rounds, unless less than ``pause`` seconds have passed since the
    last checkpoint. With a ``pause`` of None it never saves.
    """

    def __init__(
        self, setup: Setup, reporter: Reporter, evaluates: bool, pause: float | None
    ) -> None:
        self.reporter, self.evaluates, self.pause = reporter, evaluates, pause
        self._round, self._period = _round_length(setup), evaluation_period(setup)
        self._saved = time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reporter.progress(state.global_step, state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_end(args, state, control)
        step, steps = state.global_step, state.max_steps
        ends_round = step % self._round == 0 or step == steps
        control.should_evaluate = self.evaluates and (step % self._period == 0 or step == steps)
        if ends_round and not control.should_evaluate:
            # An evaluation's DataLoader draws its seed from the generator that makes the masks.
            # Drawing it all the same gives the same weights, whichever rounds are evaluated.
            torch.empty((), dtype=torch.int64).random_()
        is_due = ends_round or step % _SAVE_EVERY == 0
        control.should_save = is_due and self._pause_is_over()
        control.should_log = is_due or step % min(50, steps // 50 + 1) == 0
        self.reporter.progress(step, steps)

    def _pause_is_over(self) -> bool:
        if self.pause is None:
            return False
        # All processes save together, so one clock decides.
        return distributed.from_writer(time.monotonic() - self._saved >= self.pause)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self.reporter.logged(logs)
