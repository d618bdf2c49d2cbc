"""Judges each training label by what models that never saw that row would answer."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erfc, expit, softmax

from torchdrop.data.corpus import Corpus
from torchdrop.data.sampling import assign_folds
from torchdrop.errors import TorchdropError
from torchdrop.inference.model import undo_fine_tuning
from torchdrop.inference.run import FinishedRun
from torchdrop.settings import TrainingSettings
from torchdrop.tasks import registry
from torchdrop.tasks.model import Outputs
from torchdrop.training.reporter import Reporter
from torchdrop.training.row_files import HELD_OUT, NOVELTY, read_held_out, read_novelty
from torchdrop.training.workbench import Workbench

_FOLDS = 5
_ROWS_AT_ONCE = 256
_CLEARLY_WRONG = 0.05
"""A label's probability, as a share of that of the likeliest one."""
_HOW_ROWS_ARE_READ = (
    *("max_length", "long_texts", "prefix", "read_as", "features"),
    *("image_size", "white_level"),
)


class Verdict(NamedTuple):
    suggested: Any
    probability: float
    """That of the row's own label."""


def judge_labels(
    run: FinishedRun, corpus: Corpus, trust: bool, reporter: Reporter
) -> dict[int, Verdict]:
    """Return a verdict for each training row, by its number in its file.

    It averages the frozen encoder's cross-validation, which is made here for all rows, and the
    fine-tuned model's, for the rows that the fit held out.

    Raises:
        TorchdropError: If there is neither.
    """
    train, stored = corpus.splits["train"], run.read(HELD_OUT)
    sources = [read_held_out(stored, train)] if stored else []
    if len(set(corpus.train_groups)) >= _FOLDS and (bench := _frozen_bench(run, corpus, trust)):
        sources.append(dict(enumerate(bench.task_model.lines(_cross_validate(bench, reporter)))))
    if not sources:
        raise TorchdropError(
            f"{run.path} has no held-out answers to its training rows. They come from a pretrained "
            f"encoder and {_FOLDS} different rows or more, or from the trials of `torchdrop fit`."
        )
    as_answers = {"regression": np.asarray, "multilabel": expit}.get(corpus.task, _softmax)
    answers = {
        row: np.mean([as_answers(each[row].astype(float)) for each in known], 0)
        for row in range(len(train))
        if (known := [each for each in sources if row in each])
    }
    if corpus.classes is None:
        verdicts = _judge_numbers(list(answers.values()), [train.targets[row] for row in answers])
    else:
        places = {name: place for place, name in enumerate(corpus.classes)}
        threshold = run.result.get("fit", {}).get("threshold") or 0.5
        verdicts = [_judge(corpus, row, own, places, threshold) for row, own in answers.items()]
    return dict(zip((train.numbers[row] for row in answers), verdicts, strict=True))


def _softmax(logits: Any) -> Any:
    return softmax(logits, -1)


def _frozen_bench(run: FinishedRun, corpus: Corpus, trust: bool) -> Workbench | None:
    """Load the run's encoder as it was before fine-tuning, unless it cannot have a probe."""
    name, stored = run.settings["model"], run.read(NOVELTY)
    if registry.built_in_task(name):
        return None
    own = (run.path / "model").absolute() if stored else next(iter(run.find_data("model")), None)
    reading: dict[str, Any] = {flag: run.settings.get(flag) for flag in _HOW_ROWS_ARE_READ}
    settings = TrainingSettings(
        model=str(own or name), method="default", head="probe", trust_remote_code=trust, **reading
    )
    bench = Workbench(settings, corpus)
    if stored:
        undo_fine_tuning(bench.task_model.model, read_novelty(stored)[1])
    return None if bench.task_model.probe_problem() else bench


def _cross_validate(bench: Workbench, reporter: Reporter) -> Outputs:
    """Answer every row. With one class a row, do so again without the clearly wrong labels."""
    corpus = bench.corpus
    rows, strata = range(len(corpus.train_groups)), corpus.strata_of(corpus.splits["train"])
    reporter.progress(0, len(starts := rows[::_ROWS_AT_ONCE]))
    for done, start in enumerate(starts, 1):
        bench.embed(rows[start : start + _ROWS_AT_ONCE])
        reporter.progress(done, len(starts))
    first = bench.fit_probe(rows, assign_folds(strata, corpus.train_groups, _FOLDS, 0)).held_out
    if corpus.task != "classification":
        return first
    chances, folds = (
        softmax(first.predictions, 1),
        assign_folds(strata, corpus.train_groups, _FOLDS, 1),
    )
    is_plausible = chances[rows, first.label_ids] > _CLEARLY_WRONG * chances.max(1)
    kept, their_folds = list(compress(rows, is_plausible)), list(compress(folds, is_plausible))
    if set(their_folds) != set(folds):
        return first
    return bench.held_out(bench.fit_probe(kept, their_folds), rows, folds)


def _judge(
    corpus: Corpus, row: int, chances: Any, places: dict[str, int], threshold: float
) -> Verdict:
    """``chances`` has a line of probabilities for the row, or for each of its words."""
    train, classes = corpus.splits["train"], corpus.classes or []
    given = [places[name] for name in np.atleast_1d(train.targets[row])]
    if corpus.task == "multilabel":
        is_given = np.isin(np.arange(len(classes)), given)
        suggested = list(compress(classes, chances[0] > threshold))
        return Verdict(suggested, float(np.where(is_given, chances[0], 1 - chances[0]).prod()))
    likeliest = [classes[place] for place in chances.argmax(1)]
    least = float(chances[range(len(given)), given].min())
    return Verdict(likeliest[0] if corpus.task == "classification" else likeliest, least)


def _judge_numbers(answers: list[Any], labels: list[float]) -> list[Verdict]:
    """A label's probability is that of an error at least as large, if errors are normal."""
    predicted = np.ravel(answers)
    errors = np.abs(predicted - labels)
    # The median is not moved by the wrong labels themselves.
    deviation = 1.4826 * np.median(errors) or errors.mean() or 1
    chances = erfc(errors / deviation / 2**0.5)
    return [Verdict(float(f"{x:.6g}"), float(p)) for x, p in zip(predicted, chances, strict=True)]
