"""Reads the files that a run's settings name, holds rows out of them, and describes them."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from torchdrop.data.corpus import Corpus
from torchdrop.settings import HOLDOUT, Settings, TrainingSettings
from torchdrop.tasks.metrics import choose_metric
from torchdrop.tasks.registry import check_flags, check_model, load_corpus, task_of
from torchdrop.training.reporter import Reporter
from torchdrop.training.unlabelled import with_unlabelled

_Settings = TypeVar("_Settings", bound=TrainingSettings)


def read(settings: Settings) -> Corpus:
    """Read a run's files, and refuse a flag or a built-in model that is not for their task."""
    languages = (settings.source, settings.target) if settings.source and settings.target else None
    corpus = load_corpus(
        settings.train,
        settings.evals,
        settings.test,
        text=settings.text,
        label=settings.label,
        task=settings.task,
        languages=languages,
        label_separator=settings.label_separator,
        decimal_mark=settings.decimal_mark,
        as_written=settings.as_written,
    )
    check_flags(task_of(corpus), vars(settings))
    check_model(task_of(corpus), settings.model)
    task_of(corpus).check_data(corpus, settings)
    return corpus if settings.unlabelled is None else with_unlabelled(corpus, settings.unlabelled)


def divide(whole: Corpus, settings: Settings) -> Corpus:
    """Hold out the eval rows and apply ``--limit``. Unlabelled rows stay only if asked for."""
    if settings.unlabelled is None and whole.unlabelled is not None:
        whole = replace(whole, unlabelled=None)
    together = settings.copies != "anywhere"
    return whole.divide(
        settings.limit, settings.data_seed, settings.held_fold, settings.holdout, together
    )


def resolve_metric(settings: _Settings, corpus: Corpus) -> _Settings:
    """Return the settings with a metric that is defined on this data."""
    # The default depends on how even the eval classes are. Without any, the training rows decide.
    judged = replace(corpus, splits={"eval": corpus.splits["train"], **corpus.splits})
    return replace(settings, metric=choose_metric(judged, settings.metric))


def describe_data(settings: Settings, corpus: Corpus, reporter: Reporter) -> None:
    """Report the task, the columns, the size of each split, and the notes on the data."""
    for topic, text in task_of(corpus).describe_data(corpus).items():
        reporter.fact(topic, text)
    # A held-out eval split is added after the test split, and is shown before it.
    names = sorted(corpus.splits, key=lambda name: name == "test")
    rows = {name: f"{len(corpus.splits[name]):,} {name.rstrip('0123456789')}" for name in names}
    if settings.fold:
        rows["eval"] += f" (fold {settings.fold})"
    elif settings.holdout and not settings.eval:
        share = "fifth" if settings.holdout == HOLDOUT else f"{100 * settings.holdout:g}%"
        rows["eval"] += f" (a held-out {share})"
    if corpus.unlabelled is not None:
        rows["unlabelled"] = f"{len(corpus.unlabelled):,} unlabelled"
    reporter.fact("Rows", ", ".join(rows.values()))
    for note in corpus.notes:
        reporter.note(note)
    if settings.epochs and settings.max_steps:
        reporter.note("--max-steps sets the length of training, so --epochs is not used.")
