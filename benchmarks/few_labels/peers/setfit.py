"""The SetFit library, with a tuned head and as many contrastive steps as the time allows."""

from __future__ import annotations

import tempfile

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

from benchmarks.few_labels.peers import Answer, Problem
from benchmarks.few_labels.peers.clock import MOST_STEPS, ScheduleByTime
from benchmarks.few_labels.peers.frozen import tune_head


def solve(problem: Problem) -> Answer:
    strategy = "one-vs-rest" if problem.labels.ndim > 1 else None
    model = SetFitModel.from_pretrained(problem.model, multi_target_strategy=strategy)
    # The head is tuned first, since a body that knows these rows makes any head look good.
    model.model_head, head = tune_head(model.encode(problem.texts), problem.labels)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_iterations=20,
            max_steps=MOST_STEPS,
            save_strategy="no",
            report_to="none",
            show_progress_bar=False,
        )
        schedule = ScheduleByTime(arguments.body_embedding_learning_rate, problem.deadline)
        rows = Dataset.from_dict({"text": problem.texts, "label": problem.labels})
        Trainer(model, arguments, train_dataset=rows, callbacks=[schedule]).train()
    features = model.encode(problem.questions)
    return Answer.from_head(model.model_head, features, f"{head}, {schedule.steps} steps")
