"""The steps of a fit, in order. They work on rows in memory, and write no file themselves."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from torchdrop.errors import TorchdropWarning
from torchdrop.report.fit.reading import Reference
from torchdrop.scoring.answers import pool
from torchdrop.study.fitting.candidate import Candidate
from torchdrop.study.fitting.encoders import EncoderChoice
from torchdrop.study.fitting.journal import TrialJournal
from torchdrop.study.fitting.learning_curve import learning_curve
from torchdrop.study.fitting.problem import Problem
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.refit import frozen_model, refit
from torchdrop.study.fitting.result import FittedModel, early_result, encoder_score, final_result
from torchdrop.study.fitting.search import Search
from torchdrop.study.fitting.trials import Trial
from torchdrop.study.fitting.workers import Workers
from torchdrop.tasks.metrics import score_answers
from torchdrop.training.reporter import warnings_as_notes
from torchdrop.training.setup import check_probe_temperature

# The classical baseline is left out where it would take more than a few percent of the time.
_REFERENCE_CHARACTERS_A_SECOND, _REFERENCE_ROWS_A_SECOND = 16_000, 20


def fit_rows(
    problem: Problem,
    workers: Workers,
    stored: Recipe | None = None,
    open_journal: Callable[[], TrialJournal] = TrialJournal,
    save_early: Callable[[FittedModel], None] | None = None,
) -> FittedModel:
    """Make the best model that the problem's clock allows.

    Args:
        stored: The model that the journal's trials have trained, if it has any.
        open_journal: Is called once a model has loaded, so that bad input changes nothing.
        save_early: Is given a frozen model as soon as there is one, and again if a better follows.

    Raises:
        TorchdropError: If no model can be loaded or trained.
    """

    def save(candidate: Candidate, trial: Trial) -> None:
        if save_early:
            save_early(early_result(problem, frozen_model(candidate, trial)))

    with _fit_context(problem):
        check_probe_temperature(
            replace(problem.settings, head=problem.head or "probe"), problem.corpus
        )
        choice = EncoderChoice(problem, stored)
        journal = open_journal()
        choice.compare(save)
        for note in choice.best.bench.notes:
            problem.note(note)
        journal.encoders = journal.encoders or [encoder_score(problem, t) for t in choice.trials]
        search = Search(choice, workers, journal)
        reference, curve = _reference(search), learning_curve(search)
        search.run()
        return final_result(search, refit(search, workers), journal.encoders, reference, curve)


def _reference(search: Search) -> Reference | None:
    """Score the task's classical baseline on the rows that the recipes are scored on."""
    problem, left = search.best.problem, search.best.time_left
    task, train = problem.task, problem.train
    if task.reference_name is None or len(train) > _REFERENCE_ROWS_A_SECOND * left:
        return None
    characters = search.plan.scored * sum(len(text) for row in train.inputs for text in row)
    if characters > _REFERENCE_CHARACTERS_A_SECOND * left:
        return None
    scored, answers = set(search.trials[0].rows if search.trials else range(len(train))), []
    for fold in range(search.plan.scored):
        known = [row for row, own in enumerate(search.folds) if own != fold]
        if held := sorted(scored.difference(known)):
            splits = {"train": train.select(known), "eval": train.select(held)}
            answers.append(
                task.reference_answers(replace(problem.corpus, splits=splits)) | {"row": held}
            )
    return {"name": task.reference_name, "score": score_answers(problem.metric, pool(answers))}


@contextmanager
def _fit_context(problem: Problem) -> Iterator[None]:
    """Turn torchdrop's warnings into the result's notes, and restore torch's threads afterwards."""
    threads = torch.get_num_threads()
    with warnings_as_notes(problem.note):
        warnings.simplefilter("always", TorchdropWarning)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
