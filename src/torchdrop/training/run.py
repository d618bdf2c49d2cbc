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
from torchdrop.data.corpus import Corpus
from torchdrop.plugins import load_plugins
from torchdrop.settings import Settings
from torchdrop.tasks.answers import pack
from torchdrop.tasks.metrics import choose_metric
from torchdrop.tasks.registry import check_flags, check_model, load_corpus, task_of
from torchdrop.training import ranks
from torchdrop.training.folder import RunFolder
from torchdrop.training.identity import identity
from torchdrop.training.reporter import Reporter, StopRun

if TYPE_CHECKING:
    from torchdrop.training.session import Training, TrainingResult
    from torchdrop.training.setup import Setup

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
    """Train, or resume an unfinished run of the same settings and data.

    Under a launcher every process calls this, and only the first reports and writes.

    Args:
        out: The run folder.
        overwrite: Whether to replace a finished run, or an unfinished one of other settings.
        whole: What ``read`` returns for these settings, if the caller has it already.
        pause: The fewest seconds between two checkpoints.

    Returns:
        The content of ``result.json``.

    Raises:
        TorchdropError: If the input is bad, or the run diverges.
        StopRun: If ``reporter`` raises it. The run's checkpoints are deleted.
    """
    reporter = reporter if reporter and ranks.is_writer() else Reporter()
    folder = RunFolder(out, overwrite)
    with ranks.process_group(), ExitStack() as held:
        with ranks.fail_together():
            if ranks.is_writer():
                held.enter_context(folder.claim())
        try:
            with ranks.fail_together():
                training = _prepare(settings, whole, reporter)
        except StopRun:
            if overwrite:  # otherwise they may be another run's, which is not known yet
                folder.discard_checkpoints()
            raise
        setup = training.setup
        with ranks.fail_together():
            if ranks.is_writer():
                folder.start(identity(setup.settings, setup.corpus))
        with ranks.fail_together():
            folder.check_shared()
        trained = _fit(training, folder, pause)
        result = _result(setup, trained)
        if not ranks.is_writer():
            return result
        answers = {
            name: {**split.answers, "row": np.array(setup.corpus.splits[name].numbers)}
            for name, split in trained.splits.items()
            if name in ("eval", "test")
        }
        save = setup.task_model.save if save_model else None
        return folder.publish(result, trained.history, save, pack(answers))


def _prepare(settings: Settings, whole: Corpus | None, reporter: Reporter) -> Training:
    corpus = divide(whole or read(settings), settings)
    describe_data(settings, corpus, reporter)
    settings = replace(settings, metric=choose_metric(corpus, settings.metric))
    load_plugins(settings.plugin)
    td.parse(settings.method)

    # Importing transformers takes seconds, which a typing mistake should not wait for.
    from torchdrop.training.session import Training
    from torchdrop.training.setup import set_up

    return Training(set_up(settings, corpus, reporter), reporter)


def _fit(training: Training, folder: RunFolder, pause: float) -> TrainingResult:
    from torchdrop.training.trainer import DivergedError

    try:
        describe_training(training.setup, training.reporter, len(training.handle.sites))
        return training.fit(folder.checkpoints, pause)
    except (DivergedError, StopRun) as error:
        if not ranks.is_writer():
            raise ranks.EchoedError(str(error)) from None
        folder.discard_checkpoints()  # neither kind of run is worth resuming
        raise


def _result(setup: Setup, trained: TrainingResult) -> dict[str, Any]:
    import torch

    settings, corpus, scored = setup.settings, setup.corpus, trained.splits
    splits = corpus.splits
    return {
        "method": settings.method,
        "seed": settings.seed,
        "task": corpus.task,
        "modality": corpus.modality,
        "columns": {"inputs": corpus.input_columns, "label": corpus.label_column},
        "rows": {name: len(splits.get(name, ())) for name in ("train", "eval", "test")},
        "labels": corpus.classes,
        "metric": settings.metric,
        "metrics": scored["eval"].scores,
        "test_metrics": scored["test"].scores if "test" in scored else None,
        "other_evals": [
            {"path": str(splits[name].path), "rows": len(splits[name]), "metrics": split.scores}
            for name, split in scored.items()
            if name not in ("eval", "test")
        ],
        **setup.task_model.result_fields(scored["eval"].answers),
        "diagnostics": {name: s.diagnostics for name, s in scored.items() if s.diagnostics},
        "steps": setup.steps,
        "kept_step": trained.kept_step,
        "seconds": trained.seconds,
        "train_seconds": trained.train_seconds,
        "device": setup.device,
        "threads": torch.get_num_threads(),
        "processes": ranks.count(),
        "settings": {**settings.to_json(), "task": corpus.task},
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
    }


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
    )
    check_flags(task_of(corpus), vars(settings))
    check_model(task_of(corpus), settings.model)
    return corpus


def divide(whole: Corpus, settings: Settings) -> Corpus:
    """Hold out the eval rows and apply ``--limit``."""
    return whole.divide(settings.limit, settings.data_seed, settings.held_fold)


def describe_data(settings: Settings, corpus: Corpus, reporter: Reporter) -> None:
    """Report the task, the columns, the size of each split, and the notes on the data."""
    for topic, text in task_of(corpus).describe_data(corpus).items():
        reporter.fact(topic, text)
    # A held-out eval split is added after the test split, and is shown before it.
    names = sorted(corpus.splits, key=lambda name: name == "test")
    rows = {name: f"{len(corpus.splits[name]):,} {name.rstrip('0123456789')}" for name in names}
    if not settings.eval:
        rows["eval"] += f" (fold {settings.fold})" if settings.fold else " (a held-out fifth)"
    reporter.fact("Rows", ", ".join(rows.values()))
    for note in corpus.notes:
        reporter.note(note)


def describe_training(setup: Setup, reporter: Reporter, sites: int = 0) -> None:
    """Report the model, the method with the number of ``sites`` where it acts, and the schedule."""
    settings, parameters = setup.settings, setup.task_model.model.num_parameters()
    reporter.fact("Model", f"{settings.model}, {parameters:,} parameters")
    reporter.fact("Method", settings.method + (f", at {sites:,} sites" if sites else ""))
    size = (settings.batch_tokens or setup.batch_size) * settings.accumulate * ranks.count()
    update = f"up to {size:,} tokens" if settings.batch_tokens else f"{size} rows"
    reporter.fact(
        "Training",
        f"{setup.steps:,} steps of {update} "
        f"({setup.steps / setup.steps_per_epoch:.3g} epochs), lr {settings.lr:g}, "
        f"{setup.device}, {settings.precision}"
        + (f", {ranks.count()} processes" if ranks.count() > 1 else ""),
    )
    for topic, text in task_of(setup.corpus).describe_settings(settings).items():
        reporter.fact(topic, text)
