"""One run, from settings to a finished run folder. The cheapest checks come first."""

from __future__ import annotations

import platform
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import torchdrop as td
from torchdrop.data.corpus import Corpus, load_corpus
from torchdrop.settings import Settings
from torchdrop.tasks.answers import pack
from torchdrop.tasks.metrics import choose_metric
from torchdrop.training import ranks
from torchdrop.training.folder import RunFolder
from torchdrop.training.identity import identity
from torchdrop.training.reporter import Reporter, StopRun

if TYPE_CHECKING:
    from torchdrop.training.session import Outcome, Training

_LIBRARIES = ("torchdrop", "torch", "transformers", "accelerate", "datasets", "scikit-learn")


def run(
    settings: Settings,
    out: Path,
    *,
    overwrite: bool = False,
    reporter: Reporter | None = None,
    whole: Corpus | None = None,
    save_model: bool = True,
    pause: float = 0,
) -> dict[str, Any]:
    """Train, or resume an unfinished run of the same settings and data. Return the result.

    Under a launcher every process calls this, and only the first reports and writes.
    ``whole`` is the data, if it has been read already. ``pause`` is as for ``Training.fit``.
    """
    reporter = reporter if reporter and ranks.is_writer() else Reporter()
    folder = RunFolder(out, overwrite)
    with ranks.joined(), ExitStack() as held:
        with ranks.together():
            if ranks.is_writer():
                held.enter_context(folder.claim())
        with ranks.together():
            corpus = divide(whole or read(settings), settings)
            describe_data(settings, corpus, reporter)
            metric = choose_metric(corpus, settings.metric)
            td.parse(settings.method)

            # Importing transformers takes seconds, which a typing mistake should not wait for.
            from torchdrop.training.session import Training
            from torchdrop.training.trainer import DivergedError

            training = Training(replace(settings, metric=metric), corpus, reporter)
        with ranks.together():
            if ranks.is_writer():
                folder.start(identity(training.settings, corpus))
        with ranks.together():
            folder.check_shared()
        try:
            describe_training(training, reporter)
            outcome = training.fit(folder.checkpoints, pause)
        except StopRun:
            folder.discard_checkpoints()
            raise
        except DivergedError as error:
            if not ranks.is_writer():
                raise ranks.EchoedError(str(error)) from None
            folder.discard_checkpoints()  # resuming would only diverge again
            raise
        result = _result(training, corpus, outcome)
        if not ranks.is_writer():
            return result
        answers = {
            name: {**found, "row": np.array(corpus.splits[name].numbers)}
            for name, found in outcome.answers.items()
        }
        save = training.task.save if save_model else None
        return folder.publish(result, outcome.history, save, pack(answers))


def _result(training: Training, corpus: Corpus, outcome: Outcome) -> dict[str, Any]:
    settings, splits = training.settings, corpus.splits
    return {
        "method": settings.method,
        "seed": settings.seed,
        "task": corpus.task,
        "modality": corpus.modality,
        "columns": {"inputs": corpus.input_columns, "label": corpus.label_column},
        "rows": {name: len(splits.get(name, ())) for name in ("train", "eval", "test")},
        "labels": corpus.classes,
        "metric": settings.metric,
        "metrics": outcome.metrics,
        "test_metrics": outcome.other_metrics.get("test"),
        "other_evals": [
            {"path": str(splits[name].path), "rows": len(splits[name]), "metrics": metrics}
            for name, metrics in outcome.other_metrics.items()
            if name != "test"
        ],
        **outcome.details,
        "diagnostics": outcome.diagnostics,
        "steps": training.steps,
        "kept_step": outcome.kept_step,
        "seconds": outcome.seconds,
        "train_seconds": outcome.train_seconds,
        "device": training.device,
        "threads": training.threads,
        "processes": ranks.count(),
        "settings": {**settings.to_json(), "task": corpus.task},
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
    }


def read(settings: Settings) -> Corpus:
    languages = (settings.source, settings.target) if settings.source and settings.target else None
    corpus = load_corpus(
        settings.train,
        settings.evals,
        settings.test,
        text=settings.text,
        label=settings.label,
        task=settings.task,
        languages=languages,
    )
    settings.check_fits(corpus.task, corpus.modality)
    return corpus


def divide(whole: Corpus, settings: Settings) -> Corpus:
    seed = settings.seed if settings.split_seed is None else settings.split_seed
    return whole.divide(settings.limit, seed, settings.held_fold)


def describe_data(settings: Settings, corpus: Corpus, reporter: Reporter) -> None:
    inputs = " + ".join(map(repr, corpus.input_columns))
    classes = f", {len(corpus.classes):,} classes" if corpus.classes else ""
    names = sorted(corpus.splits, key=lambda name: name != "train" and 1 + (name == "test"))
    rows = {name: f"{len(corpus.splits[name]):,} {name.rstrip('0123456789')}" for name in names}
    if not settings.eval:
        rows["eval"] += f" (fold {settings.fold})" if settings.fold else " (a held-out fifth)"
    if corpus.task == "translation":
        reporter.fact("Task", f"translation from {inputs} to {corpus.label_column!r}")
    else:
        reporter.fact("Task", f"{corpus.modality} {corpus.task}{classes}")
        reporter.fact("Columns", f"{corpus.modality} {inputs}, label {corpus.label_column!r}")
    reporter.fact("Rows", ", ".join(rows.values()))
    for note in corpus.notes:
        reporter.note(note)


def describe_training(training: Training, reporter: Reporter) -> None:
    settings, size = training.settings, training.task.model.num_parameters()
    reporter.fact("Model", f"{settings.model}, {size:,} parameters")
    sites = len(training.handle.sites)
    reporter.fact("Method", settings.method + (f", at {sites:,} sites" if sites else ""))
    size = (settings.batch_tokens or training.batch_size) * settings.accumulate * ranks.count()
    update = f"up to {size:,} tokens" if settings.batch_tokens else f"{size} rows"
    reporter.fact(
        "Training",
        f"{training.steps:,} steps of {update} "
        f"({training.steps / training.steps_per_epoch:.3g} epochs), lr {settings.lr:g}, "
        f"{training.device}, {settings.precision}"
        + (f", {ranks.count()} processes" if ranks.count() > 1 else ""),
    )
    if training.task.augments:
        reporter.fact("Augment", ", ".join(settings.augment))
    if settings.prefix:
        reporter.fact("Prefix", repr(settings.prefix))
