"""Measures how fast a model trains and predicts, for the estimates of ``fit`` and ``compare``."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean, median

import torch

import torchdrop as td
from torchdrop.training.evaluation import predict
from torchdrop.training.session import make_loop
from torchdrop.training.setup import Setup

_TIMED_UPDATES = 3
_ENOUGH_SECONDS = 1.5
_SCORED_ROWS = 32
_TRANSLATED_ROWS = 8


@dataclass(frozen=True)
class Speed:
    """The seconds that an average update takes, and that predicting an average row takes."""

    update_seconds: float
    row_seconds: float


def measure_speed(setup: Setup, now: Callable[[], float] = time.monotonic) -> Speed:
    """Time a few updates under the setup's method, and the prediction of a few rows.

    This may change the model's state, such as BatchNorm's statistics, and the global generators.
    """
    setup = replace(setup, settings=replace(setup.settings, workers=0, compile=False))

    def read_clock() -> float:
        if setup.device != "cpu":
            torch.accelerator.synchronize()
        return now()

    return Speed(_time_update(setup, read_clock), _time_row(setup, read_clock))


def _time_update(setup: Setup, now: Callable[[], float]) -> float:
    batches, lengths = setup.batches(), setup.splits["train"].lengths

    def size(update: list[list[int]]) -> int:
        """The tokens of an update, padding included, or else its rows."""
        return sum(len(rows) * max(lengths[i] if lengths else 1 for i in rows) for rows in update)

    # Batches are grouped by length, so the first few may be far from the average.
    epoch = batches.order(0)
    average = fmean(map(size, epoch))
    typical = sorted(epoch, key=lambda update: abs(size(update) - average))
    chosen = [typical[i % len(typical)] for i in range(1 + _TIMED_UPDATES)]
    model, ends = setup.task_model.model, [now()]
    with warnings.catch_warnings(), setup.kernels():
        warnings.simplefilter("ignore", td.TorchdropWarning)  # the training itself will warn
        with td.apply(model, setup.settings.method, loss_fn=setup.loss_fn):
            loop = make_loop(setup)
            loop.steps, loop.learning_rate = len(chosen), lambda _: 0.0

            def after_step() -> None:
                ends.append(now())
                if ends[-1] - ends[1] > _ENOUGH_SECONDS:
                    loop.steps = loop.step

            loop.train(batches.load(chosen), after_step)
    # The first update also pays for what is set up once.
    return average * median((ends[i + 1] - ends[i]) / size(chosen[i]) for i in range(1, loop.step))


def _time_row(setup: Setup, now: Callable[[], float]) -> float:
    split = setup.splits.get("eval") or setup.splits["train"]
    lengths = split.lengths or [1] * len(split.rows)
    average = fmean(lengths)
    count = _TRANSLATED_ROWS if setup.task_model.generates else _SCORED_ROWS
    typical = sorted(range(len(lengths)), key=lambda row: abs(lengths[row] - average))
    rows = typical[: min(count, setup.eval_batch_size)]
    started = now()
    predict(setup, split.select(rows))
    return (now() - started) * average / sum(lengths[row] for row in rows)


def method_fits(setup: Setup, spec: str) -> bool:
    """Return whether a method applies to the model without an error or a warning."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", td.TorchdropWarning)
            td.apply(setup.task_model.model, spec, loss_fn=setup.loss_fn).remove()
    except (td.TorchdropError, td.TorchdropWarning):
        return False
    return True
