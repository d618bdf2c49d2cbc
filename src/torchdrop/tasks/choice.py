"""Picks the task for a corpus."""

from __future__ import annotations

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.tasks.images import ImageTask
from torchdrop.tasks.targets import Classes, Numbers
from torchdrop.tasks.task import Task
from torchdrop.tasks.text import TextTask


def build_task(model: str, corpus: Corpus, max_length: int | None) -> Task:
    train = corpus.splits["train"]
    targets = Classes(corpus.classes) if corpus.classes else Numbers(train.targets)
    if corpus.modality == "text":
        task: Task = TextTask(model, targets, max_length, pairs=len(corpus.input_columns) == 2)
    elif max_length is not None:
        raise TorchdropError(f"--max-length counts tokens, and {train.path} holds images.")
    else:
        task = ImageTask(model, targets, train)
    targets.prepare(task.model)
    return task
