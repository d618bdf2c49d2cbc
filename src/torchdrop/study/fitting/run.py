"""``torchdrop fit`` on files: reads them, fits, and writes the run folder."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torchdrop as td
from torchdrop.data.corpus import Corpus, copy_notes
from torchdrop.errors import TorchdropError
from torchdrop.plugins import load_plugins
from torchdrop.report import write_fit_page
from torchdrop.report.fit.mistakes import MISTAKES, set_texts_apart, with_texts
from torchdrop.settings import Settings
from torchdrop.study.budget import Clock
from torchdrop.study.fitting.problem import Problem
from torchdrop.study.fitting.request import FitRequest
from torchdrop.study.fitting.store import FitFolder, open_folder
from torchdrop.study.runner import open_runner
from torchdrop.training import distributed
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.inputs import divide, read
from torchdrop.training.reporter import Reporter
from torchdrop.training.unlabelled import uses_unlabelled

if TYPE_CHECKING:
    from torchdrop.study.fitting.result import FittedModel

_SHARE_TO_FINISH = 0.5
_SECONDS_BETWEEN_SAVES = 5


def run_fit(request: FitRequest, reporter: Reporter, clock: Clock) -> dict[str, Any]:
    """Do what the folder still lacks within the budget, and return the content of result.json.

    Raises:
        TorchdropError: If the input is bad, or no model can be made.
    """
    settings = replace(request.settings(), holdout=0.0)
    _check(request, settings)
    whole = read(settings)
    corpus = divide(whole, settings)  # before any fold is drawn, so that --limit holds for all
    problem = Problem(
        corpus,
        settings,
        clock,
        reporter,
        models=request.models,
        method=request.given.get("method"),
        head=request.given.get("head"),
        fine_tune=request.fine_tune,
        split_seed=settings.data_seed,
    )
    _describe(problem, corpus)

    with open_folder(request, problem, whole) as folder:
        if result := folder.finished_result():
            reporter.note(f"{request.out} is finished. A larger --budget searches on.")
            return with_texts(result, request.out)
        if spent := folder.state.spent:
            reporter.fact("Resuming", f"after {spent:.0f} of {request.budget:g} seconds")
            # A fit that is killed near its end, or gets new test rows, still needs a final model.
            clock.budget = max(request.budget, spent + _SHARE_TO_FINISH * request.budget)
        return _fit(request, settings, problem, folder, whole)


def _fit(
    request: FitRequest, settings: Settings, problem: Problem, folder: FitFolder, whole: Corpus
) -> dict[str, Any]:
    # Importing transformers takes seconds, which a typing mistake should not wait for.
    from torchdrop.study.fitting.journal import TrialJournal
    from torchdrop.study.fitting.steps import fit_rows
    from torchdrop.study.fitting.workers import Workers
    from torchdrop.training.result import publish, result_of

    def save(fitted: FittedModel) -> dict[str, Any]:
        fit = fitted.fit | {"budget": request.budget, "arguments": request.arguments()}
        result = {
            **result_of(fitted.setup, fitted.trained, settings, whole),
            "ladder": fitted.ladder,
        }
        bare, texts = set_texts_apart(result | {"fit": fit})
        with (run := RunFolder(request.out, overwrite=True)).claim():
            stored = publish(
                run, fitted.setup, fitted.trained, bare, extras=fitted.files | {MISTAKES: texts}
            )
        return with_texts(stored, request.out)

    def save_early(fitted: FittedModel) -> None:
        save(fitted)
        where, model = request.out / "model", fitted.setup.settings.model
        problem.reporter.fact("Saved", f"a frozen {model}, in {where}. The fit goes on")

    # Whatever model the folder holds stays until the new one is finished.
    earlier = read_result(request.out)
    with open_runner(request.out, 1, request.ray) as runner, _showing_time(problem, folder):
        workers = Workers(problem, runner, request.jobs)
        plan = None if folder.is_new else TrialJournal(folder.search, request.models).plan
        fitted = fit_rows(
            problem,
            workers,
            plan.start if plan else None,
            lambda: TrialJournal(folder.begin(), request.models),
            save_early if earlier is None else None,
        )
        if fitted.is_fallback and earlier and folder.state.finished_for and earlier["steps"]:
            problem.reporter.note(
                f"There was no time to fine-tune again, so {request.out} keeps its earlier model "
                "and report. Pass a larger --budget."
            )
            return with_texts(earlier, request.out)
        result = save(fitted)
    write_fit_page(result, request.out)
    folder.finish()
    return result


@contextmanager
def _showing_time(problem: Problem, folder: FitFolder) -> Iterator[None]:
    """Show the time that has been used each second, and store it now and then against a kill."""
    clock, has_ended = problem.clock, threading.Event()

    def tick() -> None:
        while not has_ended.wait(1):
            problem.reporter.progress(int(min(clock.spent, clock.budget)), int(clock.budget))
            if abs(clock.spent - folder.state.spent) > _SECONDS_BETWEEN_SAVES:
                with suppress(OSError):  # the next result that is stored will report a full disk
                    folder.save()

    (thread := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _check(request: FitRequest, settings: Settings) -> None:
    if distributed.count() > 1:
        raise TorchdropError(
            "fit starts its own processes. Run it without a launcher, with --jobs or --ray."
        )
    load_plugins(settings.plugin)
    td.parse(settings.method)
    if "method" in request.given and uses_unlabelled(settings.method) != bool(settings.unlabelled):
        raise TorchdropError(
            "--unlabelled and a --method with consistency go together. Give both, or leave "
            "--method out."
        )


def _describe(problem: Problem, corpus: Corpus) -> None:
    reporter = problem.reporter
    for topic, text in problem.task.describe_data(corpus).items():
        reporter.fact(topic, text)
    splits = {**corpus.splits, **({"unlabelled": corpus.unlabelled} if corpus.unlabelled else {})}
    reporter.fact("Rows", ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items()))
    names = ", ".join(encoder.name for encoder in problem.encoders)
    reporter.fact("Models", names + ("" if problem.models else f". {problem.model_reason}"))
    for note in corpus.notes + copy_notes(problem.train, problem.groups):
        problem.note(note)
