"""Trains one model on one corpus, and scores it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.utils.data import Subset
from transformers import TrainerState, TrainingArguments, set_seed

import torchdrop as td
from torchdrop.callbacks import TrainerCallback
from torchdrop.data.corpus import Corpus
from torchdrop.study.flow import Flow
from torchdrop.study.hardware import choose_device, choose_precision
from torchdrop.study.history import best_step, history_lines
from torchdrop.study.reporter import Reporter
from torchdrop.study.sampler import SeededSampler
from torchdrop.study.settings import Settings
from torchdrop.study.trainer import RunTrainer
from torchdrop.tasks.choice import build_task
from torchdrop.tasks.targets import balanced_loss
from torchdrop.tasks.task import Encoded

# Three epochs of a small file are too few updates for a new head to learn.
_FEWEST_STEPS = 200
_MOST_EPOCHS = 50
_WARMUP = 0.1


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float | None]
    test_metrics: dict[str, float | None] | None
    kept_step: int
    seconds: float
    history: list[dict[str, Any]]


class Training:
    """Making one loads the model, applies the method and fills in ``settings``."""

    def __init__(self, settings: Settings, corpus: Corpus, reporter: Reporter) -> None:
        self.reporter, self.device = reporter, choose_device()
        precision = choose_precision(settings.precision, self.device)
        set_seed(settings.seed)
        self.task = build_task(settings.model, corpus, settings.max_length)
        train, recipe = corpus.splits["train"], self.task.recipe
        loss_fn = None
        if settings.class_weight and corpus.classes:
            loss_fn = balanced_loss(corpus.classes, train.targets)
        self.handle = td.apply(self.task.model, settings.method, loss_fn=loss_fn)

        notes: list[str] = []
        self.splits = {name: self.task.encode(s, notes) for name, s in corpus.splits.items()}
        for note in notes:
            reporter.note(note)

        self.batch_size = settings.batch_size or recipe.batch_size
        self.steps_per_epoch = math.ceil(len(train) / (self.batch_size * settings.accumulate))
        enough = min(math.ceil(_FEWEST_STEPS / self.steps_per_epoch), _MOST_EPOCHS)
        epochs = settings.epochs or max(recipe.epochs, enough)
        self.steps = settings.max_steps or math.ceil(epochs * self.steps_per_epoch)
        self.lr = settings.lr or recipe.lr
        self.settings = replace(
            settings,
            epochs=None if settings.max_steps else float(epochs),
            lr=self.lr,
            batch_size=self.batch_size,
            max_length=self.task.max_length,
            precision=precision,
        )

    def build_trainer(self, checkpoints: Path) -> RunTrainer:
        settings, train = self.settings, self.splits["train"]
        args = TrainingArguments(
            output_dir=str(checkpoints),
            max_steps=self.steps,
            learning_rate=self.lr,
            warmup_steps=int(_WARMUP * self.steps),
            weight_decay=self.task.recipe.weight_decay,
            optim="adamw_torch_fused",
            per_device_train_batch_size=self.batch_size,
            per_device_eval_batch_size=2 * self.batch_size,
            gradient_accumulation_steps=settings.accumulate,
            seed=settings.seed,
            use_cpu=self.device == "cpu",
            bf16=settings.precision == "bf16",
            fp16=settings.precision == "fp16",
            dataloader_pin_memory=self.device == "cuda",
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
        update_size = self.batch_size * settings.accumulate
        return RunTrainer(
            model=self.task.model,
            args=args,
            train_dataset=train.rows,
            eval_dataset=_shortest_first(self.splits["eval"]),
            data_collator=self.task.collate,
            compute_metrics=self.task.score,
            callbacks=[TrainerCallback()],
            flow=Flow(self.steps_per_epoch, self.reporter),
            sampler=SeededSampler(len(train.rows), update_size, settings.seed, train.lengths),
            keep_best_by=settings.metric if settings.keep == "best" else None,
        )

    def fit(self, checkpoints: Path) -> Outcome:
        """Train, from the last checkpoint if there is one. The model is left as it was scored."""
        trainer = self.build_trainer(checkpoints)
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

        # In full precision, so that the saved model gives these very scores.
        trainer.accelerator.unwrap_model(self.task.model, keep_fp32_wrapper=False)
        trainer.accelerator.native_amp = False
        history = history_lines(log)
        if self.settings.precision == "fp32":
            metrics = _scores(next(line for line in history if line["step"] == kept), "eval_")
        else:
            metrics = self._score(trainer, "eval")
        test_metrics = self._score(trainer, "test") if "test" in self.splits else None
        self.handle.remove()
        seconds = log[-1]["seconds"] + time.monotonic() - started
        return Outcome(metrics, test_metrics, kept, round(seconds, 2), history)

    def _score(self, trainer: RunTrainer, split: str) -> dict[str, float | None]:
        return self.task.score(trainer.predict(_shortest_first(self.splits[split])))


def _scores(line: dict[str, Any], prefix: str) -> dict[str, float | None]:
    return {
        name.removeprefix(prefix): value
        for name, value in line.items()
        if name.startswith(prefix) and name != f"{prefix}loss"
    }


def _shortest_first(split: Encoded) -> Any:
    """The split in an order that needs little padding. Metrics do not depend on the order."""
    if split.lengths is None:
        return split.rows
    return Subset(split.rows, sorted(range(len(split.lengths)), key=split.lengths.__getitem__))
