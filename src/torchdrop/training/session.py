"""Trains a model that has been set up: in memory, or as a run that logs, saves and scores."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import set_seed

import torchdrop as td
from torchdrop.tasks import registry
from torchdrop.tasks.model import Outputs
from torchdrop.training import distributed
from torchdrop.training.checkpoint import Checkpoints
from torchdrop.training.evaluation import (
    SplitResult,
    answers_on,
    evaluate,
    predict,
    scores_of,
    split_result,
)
from torchdrop.training.gap_metrics import GapMetrics
from torchdrop.training.history import History
from torchdrop.training.loggers import Loggers
from torchdrop.training.loop import TrainingLoop
from torchdrop.training.optimizers import learning_rate, make_optimizer, max_grad_norm
from torchdrop.training.reporter import Reporter
from torchdrop.training.result_format import Scores
from torchdrop.training.setup import Setup
from torchdrop.training.strength import set_strength
from torchdrop.training.timetable import Timetable, checkpoint_pause

# The measured rows are sorted by length, so small batches of them need little padding.
_MEASURED_AT_ONCE = 16


@dataclass(frozen=True)
class TrainingResult:
    """What a training did and measured."""

    splits: dict[str, SplitResult]
    """Every split but ``train``."""
    steps: int
    kept_step: int
    seconds: float
    train_seconds: float
    history: list[dict[str, Any]]
    strength: float | None
    frozen_scores: Scores | None = None
    """The eval scores of a probe, before training."""


class _LevelledOff(Exception):
    """The eval score has not risen for as long as ``--patience`` allows."""


def make_loop(setup: Setup) -> TrainingLoop:
    """Seed the global generators, and return the loop for a model that has its method applied."""
    settings, model = setup.settings, setup.task_model.model
    set_seed(settings.seed)
    return TrainingLoop(
        model,
        make_optimizer(model, settings, setup.task_model.defaults.beta2),
        partial(learning_rate, settings, setup.steps),
        setup.steps,
        settings.precision,
        max_grad_norm(settings),
        setup.is_full if settings.compile else None,
    )


def train_in_memory(
    setup: Setup, reporter: Reporter, time_used: Callable[[], float] | None = None
) -> int:
    """Train to the weights that a run ends with, without evaluating, logging or writing a file.

    However training ends, the model is left in eval mode, with no method and no gradients.

    Args:
        time_used: Returns the share of the allowed time that has passed. Where the steps lag
            behind it, the schedules skip ahead, and training stops when it reaches 1.

    Returns:
        The number of updates that were done.

    Raises:
        DivergedError: If the loss turns NaN or infinite.
    """
    model, timetable = setup.task_model.model, Timetable(setup)
    with td.apply(model, setup.settings.method, loss_fn=setup.loss_fn) as handle, setup.kernels():
        set_strength(handle, setup)
        loop = make_loop(setup)

        def after_step() -> None:
            timetable.draw_after_round(loop.step)
            reporter.progress(loop.step, loop.steps)

        loop.train(setup.batches().from_step(0), after_step, time_used)
    return loop.step


class Training:
    """The training of one run. Making one applies the method, and ``fit`` removes it."""

    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self.setup, self.reporter = setup, reporter
        settings, model = setup.settings, setup.task_model.model
        self.handle = td.apply(model, settings.method, loss_fn=setup.loss_fn)
        self.strength = set_strength(self.handle, setup)
        self._timetable = Timetable(setup)
        self._evaluated: Outputs | None = None

    def fit(
        self, checkpoints: Path, pause: float | None = None, loggers: Sequence[Any] = ()
    ) -> TrainingResult:
        """Train, from the last checkpoint if there is one. The model is left as it was scored.

        Args:
            checkpoints: The folder for checkpoints.
            pause: The fewest seconds between checkpoints, unless the best of them is to be kept.
                The default suits the model's size.
            loggers: What ``make_loggers`` returned.

        Raises:
            DivergedError: If the loss or the outputs turn NaN or infinite.
        """
        setup, frozen = self.setup, None
        pause = checkpoint_pause(setup) if pause is None else pause
        self._pause = 0 if setup.settings.keep == "best" else pause
        with self.handle, setup.kernels():
            if setup.probe is not None and "eval" in setup.splits:
                frozen = scores_of(setup.corpus, answers_on(setup, "eval"))
            self._checkpoints = Checkpoints(checkpoints, setup.task_model.model)
            self._loggers = Loggers(loggers, setup, checkpoints)
            steps = self._train()
            kept = self._best_step() or steps
            if kept != steps:
                self._checkpoints.load_weights(kept)
            # The last evaluation stands, if it used these weights, fp32 and no greedy search.
            is_exact = setup.settings.precision == "fp32" and not setup.task_model.generates
            known = {"eval": self._evaluated} if is_exact and kept == steps else {}
            names = [name for name in setup.splits if name != "train"]
            splits = {name: self._score(name, known.get(name)) for name in names}
        return TrainingResult(
            splits=splits,
            steps=steps,
            kept_step=kept,
            seconds=round(self._history.seconds, 2),
            train_seconds=round(self._history.train_seconds, 3),
            history=self._history.lines(),
            strength=self.strength,
            frozen_scores=frozen,
        )

    def _train(self) -> int:
        """Return the number of steps that have been taken."""
        loop = make_loop(self.setup)
        self._history = History(self._checkpoints.resume(loop), self.setup.device)
        if best := self._best_step():
            self._checkpoints.require(best)
        if loop.step:
            self.reporter.fact("Resuming", f"from step {loop.step:,}")
        self.reporter.progress(loop.step, loop.steps)
        self._saved_at = time.monotonic()
        self._loggers.send("on_init_end", loop.step)
        self._loggers.send("on_train_begin", loop.step)
        if not self._has_levelled_off(loop.step):
            with suppress(_LevelledOff):
                loop.train(
                    self.setup.batches().from_step(loop.step), partial(self._after_step, loop)
                )
        loop.model.eval()
        self._loggers.send("on_train_end", loop.step)
        return loop.step

    def _has_levelled_off(self, step: int) -> bool:
        patience, best = self.setup.settings.patience, self._best_step()
        return bool(
            patience and best and step >= best + patience * self._timetable.evaluation_period
        )

    def _after_step(self, loop: TrainingLoop) -> None:
        step, timetable = loop.step, self._timetable
        timetable.draw_after_round(step)
        self.reporter.progress(step, loop.steps)
        self._loggers.send("on_step_end", step)
        if not timetable.logs(step):
            return
        with self._history.steps_paused():
            self._log(step, loop.metrics())
            if "eval" in self.setup.splits and timetable.evaluates(step):
                with loop.autocast():
                    metrics = self._evaluate(step)
                self._log(step, metrics)
                self._loggers.send("on_evaluate", step, metrics=metrics)
            # All processes save together, so one clock decides.
            is_rested = time.monotonic() - self._saved_at >= self._pause
            if timetable.may_save(step) and distributed.from_writer(is_rested):
                self._checkpoints.save(loop, self._history.entries, self._best_step())
                self._loggers.send("on_save", step)
                self._saved_at = time.monotonic()
        if distributed.from_writer(self._has_levelled_off(step)):
            raise _LevelledOff

    def _log(self, step: int, values: Mapping[str, float | None]) -> None:
        entry = self._history.add(step, self.setup.epochs_after(step), values)
        self.reporter.logged(entry)
        self._loggers.send("on_log", step, logs=entry)

    def _evaluate(self, step: int) -> Scores:
        setup, split = self.setup, self.setup.splits["eval"]
        found = evaluate(setup, split, step, is_final=False)
        assert found is not None
        self._evaluated, loss = found
        scores = scores_of(setup.corpus, setup.task_model.answers(self._evaluated, split))
        named = {f"eval_{name}": value for name, value in {"loss": loss, **scores}.items()}
        return {**named, **self._gap_metrics("train").losses()}

    def _best_step(self) -> int | None:
        """Return the step whose weights ``--keep best`` wants, as far as is known."""
        corpus, settings = self.setup.corpus, self.setup.settings
        if settings.keep != "best":
            return None
        metrics = {metric.name: metric for metric in registry.task_of(corpus).metrics_for(corpus)}
        return self._history.best_step(metrics[str(settings.metric)])

    def _score(self, name: str, known: Outputs | None) -> SplitResult:
        split = self.setup.splits[name]
        outputs = known or predict(self.setup, split)
        assert outputs is not None
        result = split_result(self.setup, split, outputs)
        if name not in ("eval", "test"):
            return replace(result, diagnostics=None)
        shift = {"shift": self._gap_metrics(name).shift()}
        return replace(result, diagnostics={**(result.diagnostics or {}), **shift})

    def _gap_metrics(self, name: str) -> GapMetrics:
        split, size = self.setup.splits[name], self.setup.eval_batch_size
        size = min(size, _MEASURED_AT_ONCE) if split.lengths else size
        return GapMetrics(self.setup.task_model, split, size)
