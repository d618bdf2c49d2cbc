"""Trains a model that has been set up, under one method, and scores it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from transformers import TrainerState

import torchdrop as td
from torchdrop import private_names
from torchdrop.callbacks import TrainerCallback
from torchdrop.tasks import registry
from torchdrop.tasks.answers import Answers, select
from torchdrop.tasks.calibration import calibration, judge_rows
from torchdrop.tasks.model import EncodedSplit
from torchdrop.training.flow import Flow
from torchdrop.training.history import best_step, history_lines
from torchdrop.training.optimizers import optimizer_arguments, other_optimizer
from torchdrop.training.probe import Probe
from torchdrop.training.reporter import Reporter
from torchdrop.training.sampler import SeededRows
from torchdrop.training.setup import Setup
from torchdrop.training.trainer import RunArguments, RunTrainer

_CALIBRATION_SENTENCES = 256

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
    """What ``Training.fit`` measured."""

    splits: dict[str, SplitResult]
    """Every split but ``train``."""
    kept_step: int
    seconds: float
    train_seconds: float
    history: list[dict[str, Any]]


class Training:
    """One training of a model. Making one applies the method, and ``fit`` removes it at the end."""

    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self.setup, self.reporter = setup, reporter
        settings, model = setup.settings, setup.task_model.model
        self.handle = td.apply(model, settings.method, loss_fn=setup.loss_fn)
        self._metrics = registry.task_of(setup.corpus).metrics_for(setup.corpus)
        by_name = {metric.name: metric for metric in self._metrics}
        self._keep_best_by = by_name[str(settings.metric)] if settings.keep == "best" else None
        self._latest_prediction: Any = None

    def build_trainer(self, checkpoints: Path, pause: float = 0) -> RunTrainer:
        """Return a Trainer that saves to ``checkpoints``, at least ``pause`` seconds apart."""
        setup, settings, task_model = self.setup, self.setup.settings, self.setup.task_model
        train, evaluated = setup.splits["train"], _shortest_first(setup.splits["eval"])

        def compute_metrics(prediction: Any) -> Scores:
            self._latest_prediction = prediction
            scores = self._score(task_model.answers(prediction, evaluated))
            self.reporter.evaluated(trainer.state.global_step, setup.steps, dict(scores))
            return scores

        rows = SeededRows(train.rows, settings.seed) if task_model.augments else train.rows
        trainer = RunTrainer(
            model=task_model.model,
            args=_training_arguments(setup, checkpoints),
            train_dataset=rows,
            eval_dataset=evaluated.rows,
            data_collator=task_model.collate,
            compute_metrics=compute_metrics,
            callbacks=[TrainerCallback()],
            optimizer_cls_and_kwargs=other_optimizer(settings, task_model.defaults.beta2),
            task_model=task_model,
            flow=Flow(setup.steps_per_epoch, settings.eval_every, pause, self.reporter),
            probe=Probe(task_model, train, setup.eval_batch_size),
            sampler=setup.sampler,
            keep_best_by=self._keep_best_by,
        )
        return trainer

    def fit(self, checkpoints: Path, pause: float = 0) -> TrainingResult:
        """Train, from the last checkpoint if there is one. The model is left as it was scored.

        Checkpoints are ``pause`` seconds apart or more, unless the best of them is to be kept.

        Raises:
            DivergedError: If the loss or the outputs turn NaN or infinite.
        """
        setup = self.setup
        trainer = self.build_trainer(checkpoints, 0 if self._keep_best_by else pause)
        self._train(trainer)
        log, started = list(trainer.state.log_history), time.monotonic()
        kept = setup.steps
        if self._keep_best_by:
            kept = best_step(log, self._keep_best_by) or kept
            trainer.load_weights(kept)

        # The last evaluation stands, if it used these weights, full precision and no greedy search.
        exact = setup.settings.precision == "fp32" and not setup.task_model.generates
        known = {"eval": self._latest_prediction} if exact and kept == setup.steps else {}
        scored = [name for name in setup.splits if name != "train"]
        splits = {name: self._evaluate(trainer, name, known.get(name)) for name in scored}
        self.handle.remove()
        return TrainingResult(
            splits=splits,
            kept_step=kept,
            seconds=round(log[-1]["seconds"] + time.monotonic() - started, 2),
            train_seconds=round(log[-1]["train_seconds"], 3),
            history=history_lines(log),
        )

    def _train(self, trainer: RunTrainer) -> None:
        last = trainer.last_checkpoint()
        if last is not None:
            trainer.state = TrainerState.load_from_json(str(last / "trainer_state.json"))
            self.reporter.fact("Resuming", f"from step {trainer.state.global_step:,}")
        if trainer.state.global_step < self.setup.steps:
            trainer.train(resume_from_checkpoint=str(last) if last else None)
        else:  # the Trainer would take one more step
            trainer.load_weights(self.setup.steps)

    def _evaluate(self, trainer: RunTrainer, name: str, prediction: Any) -> SplitResult:
        """Score the trained model on a split. ``prediction`` is None unless it is known already."""
        split = self.setup.splits[name]
        by_length = _shortest_first(split)
        prediction = prediction or trainer.final_prediction(by_length.rows)
        answers = self.setup.task_model.answers(prediction, by_length)
        return SplitResult(
            scores=self._score(answers),
            answers=select(answers, np.argsort(_order_by_length(split))),
            diagnostics=self._diagnose(split, prediction) if name in ("eval", "test") else None,
        )

    def _score(self, answers: Answers) -> Scores:
        return {metric.name: metric.score(answers) for metric in self._metrics}

    def _diagnose(self, split: EncodedSplit, prediction: Any) -> Scores:
        setup = self.setup
        probe = partial(Probe, setup.task_model, split, setup.eval_batch_size)
        found: Scores = {"log_loss": None, "calibration_error": None}
        if setup.task_model.generates:  # the prediction holds tokens, and no logits
            found = probe(_CALIBRATION_SENTENCES).calibration()
        elif setup.corpus.classes is not None:
            logits, labels = map(torch.as_tensor, (prediction.predictions, prediction.label_ids))
            found = calibration(judge_rows(logits, labels))
        return found | {"shift": probe().shift()}


def _training_arguments(setup: Setup, checkpoints: Path) -> RunArguments:
    settings = setup.settings
    args = RunArguments(
        output_dir=str(checkpoints),
        max_steps=setup.steps,
        **optimizer_arguments(settings, setup.steps, setup.task_model.defaults.beta2),
        per_device_train_batch_size=setup.batch_size,
        per_device_eval_batch_size=setup.eval_batch_size,
        gradient_accumulation_steps=settings.accumulate,
        seed=settings.seed,
        use_cpu=setup.device == "cpu",
        bf16=settings.precision == "bf16",
        fp16=settings.precision == "fp16",
        dataloader_pin_memory=setup.device == "cuda",
        dataloader_num_workers=settings.workers,
        label_names=["labels"],
        remove_unused_columns=False,
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    # Left to itself, the Trainer spreads over GPUs by DataParallel, whose threads share hooks.
    one_gpu = min(args.n_gpu, 1)
    private_names.TRAINING_ARGUMENTS.require(args)
    args._n_gpu = one_gpu
    return args


def _order_by_length(split: EncodedSplit) -> list[int]:
    rows = list(range(len(split.rows)))
    return sorted(rows, key=split.lengths.__getitem__) if split.lengths else rows


def _shortest_first(split: EncodedSplit) -> EncodedSplit:
    """Return the split in an order that needs little padding. Metrics do not depend on it."""
    if split.lengths is None:
        return split
    order = _order_by_length(split)
    references = [split.references[i] for i in order] if split.references else []
    return EncodedSplit(Subset(split.rows, order), references=references)
