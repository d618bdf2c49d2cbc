"""Picks the task for a corpus."""

from __future__ import annotations

from torchdrop.data.corpus import Corpus
from torchdrop.tasks.images import ImageTask
from torchdrop.tasks.targets import Classes, Numbers, Tags, Targets
from torchdrop.tasks.task import Options, Task
from torchdrop.tasks.text import TextTask
from torchdrop.tasks.translation import TranslationTask


def build_task(
    model: str, corpus: Corpus, max_length: int | None, options: Options | None = None
) -> Task:
    train, options = corpus.splits["train"], options or Options()
    if corpus.task == "translation":
        return TranslationTask(model, corpus, max_length, options)
    targets: Targets
    if corpus.classes is None:
        targets = Numbers(train.targets)
    else:
        targets = (Tags if corpus.task == "multilabel" else Classes)(corpus.classes)
    if corpus.modality == "text":
        task: Task = TextTask(model, targets, max_length, len(corpus.input_columns) == 2, options)
    else:
        task = ImageTask(model, targets, train, options)
    targets.prepare(task.model)
    return task
