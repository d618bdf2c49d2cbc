"""Trains one model on one corpus, and scores it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from transformers import TrainerState, TrainingArguments, set_seed

import torchdrop as td
from torchdrop.callbacks import TrainerCallback
from torchdrop.data.corpus import Corpus
from torchdrop.settings import Settings
from torchdrop.tasks.answers import Answers, select
from torchdrop.tasks.calibration import calibration, judge_rows
from torchdrop.tasks.choice import build_task
from torchdrop.tasks.task import Encoded, Options, Recipe
from torchdrop.training import ranks
from torchdrop.training.flow import Flow
from torchdrop.training.hardware import choose_device, choose_precision
from torchdrop.training.history import best_step, history_lines
from torchdrop.training.optimizers import optimizer_arguments, other_optimizer
from torchdrop.training.probe import Probe
from torchdrop.training.reporter import Reporter
from torchdrop.training.sampler import SeededRows, SeededSampler, TokenBatches
from torchdrop.training.trainer import RunTrainer

# Three epochs of a small file are too few updates for a new head to learn.
_FEWEST_STEPS = 200
_MOST_EPOCHS = 50
_CALIBRATION_SENTENCES = 256
# AdamW and SGD need rates, and decays, that are orders of magnitude apart.
_ADAM = {"lr": 1e-3, "weight_decay": 0.05}
_SGD = {"lr": 1e-2, "weight_decay": 5e-4}

Scores = dict[str, float | None]


@dataclass(frozen=True)
class Outcome:
    metrics: Scores
    other_metrics: dict[str, Scores]
    """Of the test split and of further eval splits, by name."""
    details: dict[str, Any]
    kept_step: int
    seconds: float
    train_seconds: float
    history: list[dict[str, Any]]
    answers: dict[str, Answers]
    diagnostics: dict[str, Scores]


class Training:
    """Making one loads the model, applies the method and fills in ``settings``."""

    def __init__(self, settings: Settings, corpus: Corpus, reporter: Reporter) -> None:
        self.reporter, self.device = reporter, choose_device()
        self.threads = torch.get_num_threads()
        precision = choose_precision(settings.precision, self.device)
        self._latest: Any = None
        self._has_classes = corpus.classes is not None
        set_seed(settings.seed)
        options = Options(**{f.name: getattr(settings, f.name) for f in fields(Options)})
        self.task = build_task(settings.model, corpus, settings.max_length, options)
        train, recipe = corpus.splits["train"], self.task.recipe
        settings = _with_recipe(settings, recipe)
        balanced, smoothing = settings.class_weight is not None, settings.label_smoothing or 0.0
        self.loss_fn = self.task.loss_fn(train, balanced, smoothing)
        self.handle = td.apply(self.task.model, settings.method, loss_fn=self.loss_fn)

        notes: list[str] = []
        self.splits = {name: self.task.encode(s, notes) for name, s in corpus.splits.items()}
        for note in notes:
            reporter.note(note)

        self.batch_size = settings.batch_size or recipe.batch_size
        self.sampler, batches = self._choose_sampler(settings)
        self.steps_per_epoch = math.ceil(batches / settings.accumulate)
        enough = min(math.ceil(_FEWEST_STEPS / self.steps_per_epoch), _MOST_EPOCHS)
        epochs = settings.epochs or max(recipe.epochs, enough)
        self.steps = settings.max_steps or math.ceil(epochs * self.steps_per_epoch)
        self.settings = replace(
            settings,
            epochs=None if settings.max_steps else float(epochs),
            max_length=self.task.max_length,
            precision=precision,
            **self.task.chosen(),
        )

    def _choose_sampler(self, settings: Settings) -> tuple[SeededSampler | TokenBatches, int]:
        """The order of the training data, and how many batches each process takes an epoch."""
        train, seed = self.splits["train"], settings.seed
        if settings.batch_tokens:
            batches = TokenBatches(train, settings.batch_tokens, seed, ranks.rank(), ranks.count())
            return batches, len(batches)
        at_once, size = self.batch_size * ranks.count(), len(train.rows)
        sampler = SeededSampler(size, at_once * settings.accumulate, seed, train.lengths)
        return sampler, math.ceil(size / at_once)

    def build_trainer(self, checkpoints: Path, pause: float = 0) -> RunTrainer:
        settings, task, train = self.settings, self.task, self.splits["train"].rows
        args = TrainingArguments(
            output_dir=str(checkpoints),
            max_steps=self.steps,
            **optimizer_arguments(settings, self.steps, task.recipe.beta2),
            per_device_train_batch_size=self.batch_size,
            per_device_eval_batch_size=self._eval_batch_size(),
            gradient_accumulation_steps=settings.accumulate,
            seed=settings.seed,
            use_cpu=self.device == "cpu",
            bf16=settings.precision == "bf16",
            fp16=settings.precision == "fp16",
            dataloader_pin_memory=self.device == "cuda",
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
        args._n_gpu = min(args.n_gpu, 1)
        watched = _shortest_first(self.splits["eval"])
        self._trainer = RunTrainer(
            model=task.model,
            args=args,
            train_dataset=SeededRows(train, settings.seed) if task.augments else train,
            eval_dataset=watched.rows,
            data_collator=task.collate,
            compute_metrics=partial(self._watch, watched),
            callbacks=[TrainerCallback()],
            optimizer_cls_and_kwargs=other_optimizer(settings, task.recipe.beta2),
            task=task,
            flow=Flow(self.steps_per_epoch, settings.eval_every, pause, self.reporter),
            probe=Probe(task, self.splits["train"], self._eval_batch_size()),
            sampler=self.sampler,
            keep_best_by=settings.metric if settings.keep == "best" else None,
        )
        return self._trainer

    def _watch(self, split: Encoded, prediction: Any) -> Scores:
        self._latest = prediction
        scores = self.task.score(prediction, split)
        self.reporter.evaluated(self._trainer.state.global_step, self.steps, dict(scores))
        return scores

    def _eval_batch_size(self) -> int:
        if self.settings.batch_tokens is None:
            return 2 * self.batch_size
        scored = (split for name, split in self.splits.items() if name != "train")
        longest = max(max(split.lengths or [1]) for split in scored)
        return max(1, 2 * self.settings.batch_tokens // longest)

    def fit(self, checkpoints: Path, pause: float = 0) -> Outcome:
        """Train, from the last checkpoint if there is one. The model is left as it was scored.

        Checkpoints are ``pause`` seconds apart or more, unless the best of them is to be kept.
        """
        trainer = self.build_trainer(checkpoints, pause if self.settings.keep == "last" else 0)
        last = trainer.last_checkpoint()
        if last is not None:
            trainer.state = TrainerState.load_from_json(str(last / "trainer_state.json"))
            self.reporter.fact("Resuming", f"from step {trainer.state.global_step:,}")
        if trainer.state.global_step < self.steps:
            trainer.train(resume_from_checkpoint=str(last) if last else None)
        else:  # the Trainer would take one more step
            trainer.load_weights(self.steps)
        log, started = list(trainer.state.log_history), time.monotonic()
        kept = self.steps
        if self.settings.keep == "best":
            kept = best_step(log, str(self.settings.metric)) or kept
            trainer.load_weights(kept)

        # The last evaluation need not be repeated, if it was of these weights and no shortcut.
        exact = self.settings.precision == "fp32" and not self.task.generates
        known = {"eval": self._latest} if exact and kept == self.steps else {}
        scores, details, answers, diagnostics = {}, {}, {}, {}
        for name in [name for name in self.splits if name != "train"]:
            split = _shortest_first(self.splits[name])
            prediction = known.get(name) or trainer.predict_finally(split.rows)
            scores[name] = self.task.score(prediction, split)
            if name in ("eval", "test"):
                in_order = np.argsort(_by_length(self.splits[name]))
                answers[name] = select(self.task.answers(prediction, split), in_order)
                diagnostics[name] = self._diagnose(self.splits[name], prediction)
            if name == "eval":
                details = self.task.details(prediction)
        self.handle.remove()
        seconds = round(log[-1]["seconds"] + time.monotonic() - started, 2)
        return Outcome(
            metrics=scores.pop("eval"),
            other_metrics=scores,
            details=details,
            kept_step=kept,
            seconds=seconds,
            train_seconds=round(log[-1]["train_seconds"], 3),
            history=history_lines(log),
            answers=answers,
            diagnostics=diagnostics,
        )

    def _diagnose(self, split: Encoded, prediction: Any) -> Scores:
        probe = partial(Probe, self.task, split, self._eval_batch_size())
        found: Scores = {"log_loss": None, "calibration_error": None}
        if self.task.generates:
            found = calibration(probe(_CALIBRATION_SENTENCES).judged())
        elif self._has_classes:
            logits, labels = map(torch.as_tensor, (prediction.predictions, prediction.label_ids))
            found = calibration(judge_rows(logits, labels))
        return found | {"shift": probe().shift()}


def _with_recipe(settings: Settings, recipe: Recipe) -> Settings:
    """Fill in what the user left out."""
    names = ["lr", "optimizer", "schedule", "warmup", "weight_decay", "label_smoothing"]
    if not (settings.batch_size or settings.batch_tokens):
        names.append("batch_tokens" if recipe.batch_tokens else "batch_size")
    defaults = {name: getattr(recipe, name) for name in names}
    if settings.optimizer and (settings.optimizer == "sgd") != (recipe.optimizer == "sgd"):
        defaults |= _SGD if settings.optimizer == "sgd" else _ADAM
    if settings.optimizer == "adam":  # its decay goes through the moments, and is far stronger
        defaults["weight_decay"] = 0.0
    missing = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **missing)


def _by_length(split: Encoded) -> list[int]:
    rows = list(range(len(split.rows)))
    return sorted(rows, key=split.lengths.__getitem__) if split.lengths else rows


def _shortest_first(split: Encoded) -> Encoded:
    """The split in an order that needs little padding. Metrics do not depend on the order."""
    if split.lengths is None:
        return split
    order = _by_length(split)
    references = [split.references[i] for i in order] if split.references else []
    return Encoded(Subset(split.rows, order), references=references)
