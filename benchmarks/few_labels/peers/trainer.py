"""A plain transformers Trainer. A third of the time chooses its learning rate."""

from __future__ import annotations

import tempfile
import time
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.model_selection import train_test_split
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from benchmarks.few_labels.peers import Answer, Problem
from benchmarks.few_labels.peers.clock import MOST_STEPS, ScheduleByTime

_RATES = (5e-5, 1.5e-4, 4e-4)


def solve(problem: Problem) -> Answer:
    tokenizer = AutoTokenizer.from_pretrained(problem.model)
    labelled = zip(problem.texts, problem.labels.tolist(), strict=True)
    rows = [{**tokenizer(text, truncation=True), "labels": label} for text, label in labelled]
    kept, held = train_test_split(rows, test_size=0.2, stratify=problem.labels, random_state=0)
    seconds = (problem.deadline - time.time()) / 3 / len(_RATES)

    def trial(rate: float) -> tuple[float, float]:
        schedule = ScheduleByTime(rate, time.time() + seconds)
        found = _train(problem, tokenizer, kept, schedule).predict(held)
        return np.mean(found.predictions.argmax(1) == found.label_ids), -found.metrics["test_loss"]

    schedule = ScheduleByTime(max(_RATES, key=trial), problem.deadline)
    questions = [dict(tokenizer(text, truncation=True)) for text in problem.questions]
    logits = _train(problem, tokenizer, rows, schedule).predict(questions).predictions
    chosen = f"lr {schedule.peak:g}, {schedule.steps} steps"
    return Answer.from_probabilities(softmax(logits, 1), chosen)


def _train(problem: Problem, tokenizer: Any, rows: list, schedule: ScheduleByTime) -> Trainer:
    set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        problem.model, num_labels=int(problem.labels.max()) + 1
    )
    arguments = TrainingArguments(
        tempfile.gettempdir(),  # nothing is saved
        max_steps=MOST_STEPS,
        per_device_train_batch_size=16,
        weight_decay=0.01,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[schedule]
    )
    trainer.train()
    trainer.args.train_sampling_strategy = "random"  # or else predict would reorder its rows
    return trainer
