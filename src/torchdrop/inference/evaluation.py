"""Scores a saved model on labelled rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchdrop.data.copies import copy_groups
from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.errors import TorchdropError
from torchdrop.inference.model import LoadedModel
from torchdrop.inference.run import FinishedRun
from torchdrop.report.fit.analysis import analyse
from torchdrop.report.fit.evaluation import evaluation_as_page
from torchdrop.report.fit.reading import Evaluation, Scores
from torchdrop.scoring.answers import Answers, select
from torchdrop.scoring.intervals import score_interval
from torchdrop.storage import write_atomically, write_versioned
from torchdrop.tasks import registry
from torchdrop.tasks.metrics import choose_metric, find_metric
from torchdrop.training.reporter import Reporter
from torchdrop.training.row_files import TRAINED_ROWS, read_trained_rows, row_keys

if TYPE_CHECKING:
    from torchdrop.tasks.predictor import Predictor, RowPrediction

EVALUATION, _PAGE = "evaluation.json", "report.html"
_FORMAT = 1


def evaluate(folder: Path, data: Path, flags: Mapping[str, Any], reporter: Reporter) -> Evaluation:
    """Score the model in ``folder`` on ``data``. ``flags`` holds those of the command, by field.

    Raises:
        TorchdropError: If the run, the rows or a flag cannot be used.
    """
    run = FinishedRun(folder, reporter)
    registry.check_flags(run.task, flags)
    corpus = run.read_labelled(run.source(data, flags))
    metric = choose_metric(corpus, flags.get("metric") or run.result["metric"])
    examples, notes = corpus.splits["train"], list(corpus.notes)
    is_seen = trained_on(run, examples)
    if is_seen is None:
        notes.append(
            f"{folder} has no {TRAINED_ROWS}, and its training file was not found. Any row that "
            "the model was trained on is counted with the others, and flatters the score."
        )
    model = LoadedModel(run, flags, flags.get("trust_remote_code", False))
    found = model.predict(examples.inputs, reporter)
    notes += [f"{examples.path}: {note}" for note in model.predictor.notes()]
    for note in notes:
        reporter.note(note)
    answers = model.predictor.answers(found, examples.targets)
    seen = np.zeros(len(examples), bool) if is_seen is None else is_seen
    new, old = np.flatnonzero(~seen).tolist(), np.flatnonzero(seen).tolist()
    fresh = examples.select(new)
    return {
        "metric": metric,
        **_scores(corpus, metric, answers, new),
        "run": str(folder),
        "data": str(data),
        "task": run.task.name,
        "modality": run.task.modality,
        "labels": corpus.classes,
        "trained_on": None if is_seen is None else _scores(corpus, metric, answers, old),
        "calibration_error": _calibration_error(model.predictor, [found[i] for i in new], fresh)
        if new and corpus.classes
        else None,
        "analysis": analyse(corpus, fresh, select(answers, new)) if new else None,
        "notes": notes,
    }


def trained_on(run: FinishedRun, examples: Examples) -> Any:
    """Return whether the model was trained on each row, or None if that cannot be told.

    Near copies count too, while the training file is there and unchanged.
    """
    stored, train = run.read(TRAINED_ROWS), None
    with suppress(TorchdropError):
        train = run.training_rows()[1].splits["train"]
    if train is None:
        return stored and np.isin(row_keys(examples), read_trained_rows(stored))
    if stored:  # the file also holds the rows that were held out, or left out by --limit
        is_used = np.isin(row_keys(train), read_trained_rows(stored))
        train = train.select(np.flatnonzero(is_used).tolist())
    return np.array(copy_groups(Examples.joined([train, examples]))[len(train) :]) < len(train)


def _scores(corpus: Corpus, metric: str, answers: Answers, rows: list[int]) -> Scores:
    if not rows:
        return {"rows": 0, "score": None, "interval": None, "metrics": {}}
    own, groups = select(answers, rows), copy_groups(corpus.splits["train"].select(rows))
    metrics = {each.name: each.score(own) for each in registry.task_of(corpus).metrics_for(corpus)}
    interval = score_interval(find_metric(metric, own), own, groups)
    bounds = None if interval is None else list(interval)
    return {"rows": len(rows), "score": metrics[metric], "interval": bounds, "metrics": metrics}


def _calibration_error(
    predictor: Predictor, found: Sequence[RowPrediction], examples: Examples
) -> float | None:
    import torch

    from torchdrop.scoring.calibration import calibration, per_row_metrics

    outputs = map(torch.as_tensor, predictor.outputs(found, examples.targets))
    return calibration(per_row_metrics(*outputs))["calibration_error"]


def check_folder(out: Path) -> None:
    """Refuse a folder in which anything but an earlier evaluation would be replaced."""
    if not (above := next(p for p in (out, *out.absolute().parents) if p.exists())).is_dir():
        raise TorchdropError(f"--out {out} cannot be a folder: {above} is a file.")
    stored = out / EVALUATION
    is_ours = stored.is_file() and b'"trained_on":' in stored.read_bytes()
    for name in ("result.json", *(() if is_ours else (EVALUATION, _PAGE))):
        if (out / name).exists():
            raise TorchdropError(f"{out / name} is not an evaluation's. Choose another --out.")


def write_evaluation(evaluation: Evaluation, out: Path) -> Path:
    """Write ``evaluation.json`` and the page, and return the page."""
    out.mkdir(parents=True, exist_ok=True)
    write_versioned(out / EVALUATION, dict(evaluation), _FORMAT)
    write_atomically(out / _PAGE, evaluation_as_page(evaluation).encode())
    return out / _PAGE
