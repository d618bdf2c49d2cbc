"""Trains a model that has been set up, under one method, and scores it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from transformers import TrainerState

import torchdrop as td
from torchdrop.callbacks import TrainerCallback
from torchdrop.scoring.answers import Answers
from torchdrop.scoring.calibration import calibration, fit_temperature, per_row_metrics
from torchdrop.tasks import registry
from torchdrop.tasks.model import EncodedSplit, Outputs
from torchdrop.training.arguments import training_arguments
from torchdrop.training.deadline import Deadline
from torchdrop.training.flow import Flow, checkpoint_pause
from torchdrop.training.gap_metrics import GapMetrics
from torchdrop.training.hardware import kernels_for
from torchdrop.training.history import best_step, history_lines
from torchdrop.training.inference import predict_plainly
from torchdrop.training.optimizers import other_optimizer
from torchdrop.training.reporter import Reporter
from torchdrop.training.setup import Setup
from torchdrop.training.strength import set_strength
from torchdrop.training.trainer import RunTrainer
from torchdrop.training.unlabelled import uses_unlabelled

_CALIBRATION_SENTENCES = 256
# The measured rows are sorted by length, so small batches of them need little padding.
_MEASURED_AT_ONCE = 16

Scores = dict[str, float | None]


@dataclass(frozen=True)
class SplitResult:
    """How the trained model did on one split."""

    scores: Scores
    answers: Answers
    """In the order of the split."""
    diagnostics: Scores | None
    """These are measured on ``eval`` and ``test`` alone."""


@dataclass(frozen=True)
class TrainingResult:
    """What a ``Training`` did and measured."""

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


class Training:
    """One training of a model. Making one applies the method, and training removes it at the end.

    ``fit`` is a whole run. ``train_quickly``, ``predict`` and ``score`` are for a caller that
    trains many models in memory.
    """

    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self.setup, self.reporter = setup, reporter
        settings, model = setup.settings, setup.task_model.model
        self.handle = td.apply(model, settings.method, loss_fn=setup.loss_fn)
        self.strength = set_strength(self.handle, setup)
        self._metrics = registry.task_of(setup.corpus).metrics_for(setup.corpus)
        by_name = {metric.name: metric for metric in self._metrics}
        self._keep_best_by = by_name[str(settings.metric)] if settings.keep == "best" else None
        self._latest_prediction: Outputs | None = None
        self._trainer: RunTrainer | None = None

    def build_trainer(
        self, checkpoints: Path, pause: float | None = 0, loggers: Sequence[Any] = ()
    ) -> RunTrainer:
        """Return a Trainer that saves to ``checkpoints``, at least ``pause`` seconds apart.

        With a ``pause`` of None it is the Trainer of ``train_quickly``, which saves nothing.
        """
        setup, settings, task_model = self.setup, self.setup.settings, self.setup.task_model
        evaluated, is_quick = setup.splits.get("eval"), pause is None
        evaluates = evaluated is not None and (not is_quick or settings.eval_every is not None)

        def compute_metrics(by_length: Any) -> Scores:
            prediction = self._latest_prediction = _in_own_order(by_length, setup.splits["eval"])
            scores = self.scores_of(task_model.answers(prediction, setup.splits["eval"]))
            if is_quick and setup.corpus.classes is not None:
                scores["log_loss"] = _scaled_log_loss(prediction)
            return scores

        rows, collate = setup.training_rows(uses_unlabelled(settings.method))
        trainer = self._trainer = RunTrainer(
            model=task_model.model,
            args=training_arguments(setup, checkpoints),
            train_dataset=rows,
            eval_dataset=evaluated and _shortest_first(evaluated),
            data_collator=collate,
            compute_metrics=compute_metrics,
            callbacks=[TrainerCallback(), *loggers],
            optimizer_cls_and_kwargs=other_optimizer(settings, task_model.defaults.beta2),
            task_model=task_model,
            flow=Flow(setup, self.reporter, evaluates, pause),
            probe=None if is_quick else self._probe("train"),
            sampler=setup.sampler,
            keep_best_by=self._keep_best_by,
        )
        return trainer

    def fit(
        self, checkpoints: Path, pause: float | None = None, loggers: Sequence[Any] = ()
    ) -> TrainingResult:
        """Train, from the last checkpoint if there is one. The model is left as it was scored.

        Args:
            checkpoints: The folder for checkpoints.
            pause: The fewest seconds between checkpoints, unless the best of them is to be kept.
                The default suits the model's size.
            loggers: More callbacks for the Trainer.

        Raises:
            DivergedError: If the loss or the outputs turn NaN or infinite.
        """
        setup, frozen = self.setup, None
        if setup.probe is not None and "eval" in setup.splits:
            frozen = self.scores_of(self.answers("eval"))
        pause = checkpoint_pause(setup) if pause is None else pause
        trainer = self.build_trainer(checkpoints, 0 if self._keep_best_by else pause, loggers)
        self._train(trainer)
        for logger in loggers:  # they have closed their files
            trainer.remove_callback(logger)
        log, started = list(trainer.state.log_history), time.monotonic()
        kept = setup.steps
        if self._keep_best_by:
            kept = best_step(log, self._keep_best_by) or kept
            trainer.load_weights(kept)

        # The last evaluation stands, if it used these weights, full precision and no greedy search.
        exact = setup.settings.precision == "fp32" and not setup.task_model.generates
        known = self._latest_prediction if exact and kept == setup.steps else None
        splits = self._score_splits(known)
        for name, split in splits.items():
            if split.diagnostics is not None:
                split.diagnostics["shift"] = self._probe(name).shift()
        self.handle.remove()
        return self._result(splits, log, kept, started, frozen)

    def train_quickly(self, seconds: float | None = None) -> None:
        """Train to the weights that ``fit`` ends with, without checkpoints or measurements.

        It evaluates only if ``eval_every`` is set. Where there are classes, the reported scores
        then include ``log_loss``, at the temperature that suits the eval rows best. The method is
        removed, however training ends.

        Args:
            seconds: A time limit. Updates that would not fit into it are left out of the schedule.

        Raises:
            DivergedError: If the loss or the outputs turn NaN or infinite.
        """
        try:
            with TemporaryDirectory() as unused:
                trainer = self.build_trainer(Path(unused), None)
                if seconds is not None:
                    trainer.add_callback(Deadline(seconds))
                with self._kernels():
                    trainer.train()
        finally:
            self.handle.remove()

    def predict(self, name: str) -> Outputs:
        """Return the model's outputs for a split, in the split's order and in full precision."""
        trainer, split = self._trainer, self.setup.splits[name]
        predict = trainer.final_prediction if trainer else partial(predict_plainly, self.setup)
        with self._kernels():
            return _in_own_order(predict(_shortest_first(split)), split)

    def answers(self, name: str) -> Answers:
        """Return the model's answer to each row of a split."""
        return self.setup.task_model.answers(self.predict(name), self.setup.splits[name])

    def scores_of(self, answers: Answers) -> Scores:
        """Return each of the task's metrics on these answers."""
        return {metric.name: metric.score(answers) for metric in self._metrics}

    def score(self) -> TrainingResult:
        """Remove the method, and score the model as it is now. ``shift`` is not measured."""
        self.handle.remove()
        state = self._trainer.state if self._trainer else TrainerState()
        log, started = list(state.log_history), time.monotonic()
        return self._result(self._score_splits(None), log, state.global_step, started, None)

    def _kernels(self) -> AbstractContextManager[None]:
        return kernels_for(self.setup.settings.precision, bool(self.setup.splits["train"].lengths))

    def _train(self, trainer: RunTrainer) -> None:
        last = trainer.last_checkpoint()
        if last is not None:
            trainer.state = TrainerState.load_from_json(str(last / "trainer_state.json"))
            if self._keep_best_by and (
                best := best_step(trainer.state.log_history, self._keep_best_by)
            ):
                trainer.require_checkpoint(best)
            self.reporter.fact("Resuming", f"from step {trainer.state.global_step:,}")
        if trainer.state.global_step < self.setup.steps:
            with self._kernels():
                trainer.train(resume_from_checkpoint=str(last) if last else None)
        else:  # the Trainer would take one more step
            trainer.load_weights(self.setup.steps)

    def _result(
        self,
        splits: dict[str, SplitResult],
        log: list[dict[str, Any]],
        kept_step: int,
        scoring_began: float,
        frozen_scores: Scores | None,
    ) -> TrainingResult:
        last = log[-1] if log else {"step": 0, "seconds": 0.0, "train_seconds": 0.0}
        return TrainingResult(
            splits=splits,
            steps=max(int(last["step"]), kept_step),
            kept_step=kept_step,
            seconds=round(last["seconds"] + time.monotonic() - scoring_began, 2),
            train_seconds=round(last["train_seconds"], 3),
            history=history_lines(log),
            strength=self.strength,
            frozen_scores=frozen_scores,
        )

    def _score_splits(self, on_eval: Outputs | None) -> dict[str, SplitResult]:
        """Score every split but ``train``. ``on_eval`` is None unless it is known already."""
        scored = {}
        for name, split in self.setup.splits.items():
            if name == "train":
                continue
            prediction = on_eval if name == "eval" and on_eval is not None else self.predict(name)
            answers = self.setup.task_model.answers(prediction, split)
            diagnostics = self._diagnose(name, prediction) if name in ("eval", "test") else None
            scored[name] = SplitResult(self.scores_of(answers), answers, diagnostics)
        return scored

    def _diagnose(self, name: str, prediction: Outputs) -> Scores:
        setup = self.setup
        found: Scores = {"log_loss": None, "calibration_error": None}
        if setup.task_model.generates:  # the prediction holds tokens, and no logits
            split, size = setup.splits[name], setup.eval_batch_size
            found = GapMetrics(setup.task_model, split, size, _CALIBRATION_SENTENCES).calibration()
        elif setup.corpus.classes is not None:
            found = calibration(per_row_metrics(*_logits_and_labels(prediction)))
        return found | {"shift": None}

    def _probe(self, name: str) -> GapMetrics:
        split, size = self.setup.splits[name], self.setup.eval_batch_size
        size = min(size, _MEASURED_AT_ONCE) if split.lengths else size
        return GapMetrics(self.setup.task_model, split, size)


def _logits_and_labels(prediction: Outputs) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.as_tensor(prediction.predictions), torch.as_tensor(prediction.label_ids)


def _scaled_log_loss(prediction: Outputs) -> float | None:
    logits, labels = _logits_and_labels(prediction)
    return calibration(per_row_metrics(logits / fit_temperature(logits, labels), labels))[
        "log_loss"
    ]


def _order_by_length(split: EncodedSplit) -> list[int]:
    rows = list(range(len(split.rows)))
    return sorted(rows, key=split.lengths.__getitem__) if split.lengths else rows


def _shortest_first(split: EncodedSplit) -> Any:
    """Return the split's rows in an order that needs little padding."""
    return Subset(split.rows, _order_by_length(split)) if split.lengths else split.rows


def _in_own_order(by_length: Any, split: EncodedSplit) -> Outputs:
    """Put a prediction for ``_shortest_first(split)`` back into the order of the split."""
    places = np.argsort(_order_by_length(split))
    return Outputs(by_length.predictions[places], by_length.label_ids[places])
