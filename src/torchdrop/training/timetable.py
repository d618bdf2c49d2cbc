"""The steps after which a run logs, evaluates and saves."""

from __future__ import annotations

import math

import torch

from torchdrop.training.setup import Setup

_SAVE_EVERY = 500
_MOST_ROUNDS = 30
_FEWEST_EVALUATIONS = 4
_STEPS_FOR_AN_EVALUATION = 50
# A checkpoint takes 12 bytes a parameter. At 600 MB/s, saving then takes about 1% of the time.
_PARAMETERS_FOR_A_SECOND = 400_000
_LONGEST_PAUSE = 300


class Timetable:
    """Divides a run into rounds of an epoch or a few, after which it may evaluate and save.

    Short rounds would spend much of their time on evaluation, so some go without it, unless
    ``--eval-every`` or ``--keep best`` needs each one.
    """

    def __init__(self, setup: Setup) -> None:
        settings, steps, epoch = setup.settings, setup.steps, setup.steps_per_epoch
        epochs = max(1, min(steps // _MOST_ROUNDS, _SAVE_EVERY) // epoch)
        self._steps, self._round = steps, settings.eval_every or epoch * epochs
        self.evaluation_period = self._round
        if not (settings.eval_every or settings.keep == "best"):
            evaluations = max(_FEWEST_EVALUATIONS, steps // _STEPS_FOR_AN_EVALUATION)
            self.evaluation_period *= math.ceil(steps / self._round / evaluations)

    def evaluates(self, step: int) -> bool:
        return step % self.evaluation_period == 0 or step == self._steps

    def may_save(self, step: int) -> bool:
        return step % self._round == 0 or step % _SAVE_EVERY == 0 or step == self._steps

    def logs(self, step: int) -> bool:
        return self.may_save(step) or step % min(50, self._steps // 50 + 1) == 0

    def draw_after_round(self, step: int) -> None:
        """Draw one random number if a round ends here. Stored runs' masks depend on that draw."""
        if step % self._round == 0:
            torch.empty((), dtype=torch.int64).random_()


def checkpoint_pause(setup: Setup) -> float:
    """Return the default for the fewest seconds between checkpoints. It grows with their size."""
    if setup.settings.eval_every:
        return 0
    return min(setup.task_model.model.num_parameters() // _PARAMETERS_FOR_A_SECOND, _LONGEST_PAUSE)
