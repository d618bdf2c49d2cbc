"""One run, from settings to a finished run folder. The cheapest checks come first."""

from __future__ import annotations

import os
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchdrop as td
from torchdrop.data.corpus import Corpus, load_corpus
from torchdrop.errors import TorchdropError
from torchdrop.study.folder import RunFolder
from torchdrop.study.reporter import Reporter
from torchdrop.study.settings import Settings, flag
from torchdrop.tasks.metrics import choose_metric

if TYPE_CHECKING:
    from torchdrop.study.training import Training

_LIBRARIES = ("torchdrop", "torch", "transformers", "accelerate", "datasets", "scikit-learn")


def run(
    settings: Settings, out: Path, *, overwrite: bool = False, reporter: Reporter | None = None
) -> dict[str, Any]:
    """Train, or resume an unfinished run of the same settings and data. Return the result."""
    reporter = reporter or Reporter()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise TorchdropError("torchdrop train runs in one process. Start it without a launcher.")
    folder = RunFolder(out, overwrite)
    with folder.claim():
        corpus = _read(settings, reporter)
        metric = choose_metric(corpus, settings.metric)
        td.parse(settings.method)

        # Importing transformers takes seconds, which a typing mistake should not wait for.
        from torchdrop.study.trainer import DivergedError
        from torchdrop.study.training import Training

        training = Training(replace(settings, metric=metric), corpus, reporter)
        folder.start(_identity(training.settings, corpus))
        _describe_training(training, reporter)
        try:
            outcome = training.fit(folder.checkpoints)
        except DivergedError:
            folder.discard_checkpoints()  # resuming would only diverge again
            raise
        rows = {name: len(split) for name, split in corpus.splits.items()}
        result = {
            "method": settings.method,
            "seed": settings.seed,
            "task": corpus.task,
            "modality": corpus.modality,
            "columns": {"inputs": corpus.input_columns, "label": corpus.label_column},
            "rows": {name: rows.get(name, 0) for name in ("train", "eval", "test")},
            "labels": corpus.classes,
            "metric": metric,
            "metrics": outcome.metrics,
            "test_metrics": outcome.test_metrics,
            "steps": training.steps,
            "kept_step": outcome.kept_step,
            "seconds": outcome.seconds,
            "device": training.device,
            "settings": {**training.settings.to_json(), "task": corpus.task},
            "versions": {
                "python": platform.python_version(),
                **{n: version(n) for n in _LIBRARIES},
            },
        }
        return folder.publish(result, outcome.history, training.task.save)


def _read(settings: Settings, reporter: Reporter) -> Corpus:
    corpus = load_corpus(
        settings.train,
        settings.eval,
        settings.test,
        text=settings.text,
        label=settings.label,
        task=settings.task,
    ).divide(settings.limit, settings.seed)
    if settings.class_weight and corpus.classes is None:
        raise TorchdropError("--class-weight needs classes, and this task is regression.")
    inputs = " + ".join(map(repr, corpus.input_columns))
    classes = f", {len(corpus.classes):,} classes" if corpus.classes else ""
    rows = {name: f"{len(split):,} {name}" for name, split in corpus.splits.items()}
    rows["eval"] += "" if settings.eval else " (a held-out fifth)"
    reporter.fact("Task", f"{corpus.modality} {corpus.task}{classes}")
    reporter.fact("Columns", f"{corpus.modality} {inputs}, label {corpus.label_column!r}")
    reporter.fact("Rows", ", ".join(rows[n] for n in ("train", "eval", "test") if n in rows))
    for note in corpus.notes:
        reporter.note(note)
    return corpus


def _describe_training(training: Training, reporter: Reporter) -> None:
    settings, size = training.settings, training.task.model.num_parameters()
    reporter.fact("Model", f"{settings.model}, {size:,} parameters")
    sites = len(training.handle.sites)
    reporter.fact("Method", settings.method + (f", at {sites:,} sites" if sites else ""))
    reporter.fact(
        "Training",
        f"{training.steps:,} steps of {training.batch_size * settings.accumulate} rows "
        f"({training.steps / training.steps_per_epoch:.3g} epochs), lr {settings.lr:g}, "
        f"{training.device}, {settings.precision}",
    )


def _identity(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """What must be unchanged for a resume. Data counts by its content, wherever it lies."""
    by_content = ("train", "eval", "test", "text", "label", "task")
    identity = {flag(k): v for k, v in settings.to_json().items() if k not in by_content}
    identity["its data"] = corpus.digest()
    if Path(settings.model).is_dir():
        files = sorted(file for file in Path(settings.model).iterdir() if file.is_file())
        identity["its model's files"] = [[f.name, f.stat().st_mtime_ns] for f in files]
    return identity
