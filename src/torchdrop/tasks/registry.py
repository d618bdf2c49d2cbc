"""The tasks that torchdrop can train. This module imports neither torch nor transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError, suggest
from torchdrop.settings import TrainingSettings, flag
from torchdrop.tasks.base import DataSource, Task
from torchdrop.tasks.images.task import IMAGE_TASKS
from torchdrop.tasks.text.task import TEXT_TASKS
from torchdrop.tasks.tokens.task import TokensTask
from torchdrop.tasks.translation.task import TranslationTask

if TYPE_CHECKING:
    from torchdrop.tasks.model import TaskModel

TASKS: tuple[Task, ...] = (
    *TEXT_TASKS,
    *IMAGE_TASKS,
    TranslationTask(),
    TokensTask(),
)
"""The first task reads the data that no task recognises."""


def names() -> tuple[str, ...]:
    """Return the values that ``--task`` takes."""
    return tuple(dict.fromkeys(task.name for task in TASKS))


def find(name: str, modality: str) -> Task:
    """Return the task that a corpus or a stored result names.

    Raises:
        TorchdropError: If there is no such task.
    """
    for task in TASKS:
        if (task.name, task.modality) == (name, modality):
            return task
    raise TorchdropError(
        f"This version of torchdrop has no {modality} {name} task. Upgrade torchdrop."
    )


def task_of(corpus: Corpus) -> Task:
    """Return the task that a corpus was read for."""
    return find(corpus.task, corpus.modality)


def load_corpus(
    train: Path,
    eval: Path | Sequence[Path] | None = None,
    test: Path | None = None,
    *,
    text: Sequence[str] = (),
    label: str | Sequence[str] | None = None,
    task: str | None = None,
    languages: tuple[str, str] | None = None,
    label_separator: str | None = None,
    decimal_mark: str | None = None,
    as_written: bool = False,
) -> Corpus:
    """Read the splits. The columns and the task are inferred from the training file unless given.

    Raises:
        TorchdropError: If a file cannot be read, or does not suit the task.
    """
    paths = {"train": train}
    for i, path in enumerate([eval] if isinstance(eval, Path) else eval or ()):
        paths[f"eval{i + 1}" if i else "eval"] = path
    if test:
        paths["test"] = test
    labels = [label] if isinstance(label, str) else label or ()
    source = DataSource(
        paths, text, labels, task, languages, label_separator, decimal_mark, as_written
    )
    if task is None:
        return _read_for_inferred_task(source)
    if task not in names():
        raise TorchdropError(
            f"There is no task {task!r}.{suggest(task, names())} "
            f"The choices are: {', '.join(names())}."
        )
    return next(t for t in TASKS if t.name == task).read(source)


def _read_for_inferred_task(source: DataSource) -> Corpus:
    if task := next((t for t in TASKS if t.recognises(source)), None):
        return task.read(source)
    try:
        return TASKS[0].read(source)
    except TorchdropError:
        other = next((task for task in TASKS if task.reads_instead(source)), None)
        if other is None:
            raise
        return other.read(source)


def check_flags(task: Task, values: Mapping[str, Any]) -> None:
    """Refuse a flag that only other tasks read. ``values`` holds flags by their field's name."""
    for name, value in values.items():
        readers = [other for other in TASKS if name in other.flags]
        if value and readers and task not in readers:
            raise TorchdropError(
                f"{flag(name)} is for {_describe_group(readers)} tasks, and this one is {task}. "
                "Leave it out."
            )


def _describe_group(tasks: list[Task]) -> str:
    """Name some tasks by their modality, if they are all the tasks that have it."""
    modality = tasks[0].modality
    if tasks == [task for task in TASKS if task.modality == modality]:
        return modality
    names = " or ".join(dict.fromkeys(task.name for task in tasks))
    return (
        f"{modality} {names}"
        if set(TEXT_TASKS) <= set(tasks) and not set(IMAGE_TASKS) & set(tasks)
        else names
    )


def built_in_task(model: str) -> Task | None:
    """Return a task that has ``model`` built in, or None for a folder or a name on the Hub.

    Raises:
        TorchdropError: If the name starts with ``scratch/``, and is neither built in nor a folder.
    """
    known = {name: task for task in TASKS for name in task.built_in_models}
    if model in known or not model.startswith("scratch/") or Path(model).is_dir():
        return known.get(model)
    raise TorchdropError(
        f"There is no built-in model {model!r}.{suggest(model, known)} "
        f"The built-in models are: {', '.join(known)}."
    )


def check_model(task: Task, model: str) -> None:
    """Refuse a built-in model that is misspelt, or is for another task."""
    owner = built_in_task(model)
    if owner is not None and model not in task.built_in_models:
        raise TorchdropError(
            f"The task is {task}, and {model} {owner.purpose}. "
            f"Choose another --model, such as {task.example_model}."
        )


def load_model(settings: TrainingSettings, corpus: Corpus) -> TaskModel:
    """Load or build ``settings.model`` for the task of a corpus.

    Raises:
        TorchdropError: If the model cannot be loaded, or does not suit the task.
    """
    task = task_of(corpus)
    check_model(task, settings.model)
    return task.load_model(settings, corpus)
