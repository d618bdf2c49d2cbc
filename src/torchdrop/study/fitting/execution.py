"""``fit`` from start to end: profile the model, save a first one, search, and make the last."""

from __future__ import annotations

import time
from dataclasses import asdict, replace
from typing import Any

import joblib

import torchdrop as td
from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.plugins import load_plugins
from torchdrop.report import write_fit_page
from torchdrop.settings import Settings
from torchdrop.study.fitting import candidates
from torchdrop.study.fitting.climbing import Climb
from torchdrop.study.fitting.dispatch import Dispatcher, result_of
from torchdrop.study.fitting.jobs import Data, ProfileJob, warm_up
from torchdrop.study.fitting.plan import ModelProfile, Plan, check_budget, make_plan, speed_up
from torchdrop.study.fitting.publishing import PublishJob, first_model_job
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.request import FitRequest
from torchdrop.study.fitting.store import FitFolder, open_folder
from torchdrop.study.runner import open_runner
from torchdrop.study.runner.events import Ended
from torchdrop.study.runner.pool import Job, Runner
from torchdrop.tasks import registry
from torchdrop.training import distributed
from torchdrop.training.folder import read_result
from torchdrop.training.inputs import divide, read, resolve_metric
from torchdrop.training.reporter import Reporter

_FEWEST_ROWS = 10
_SHARE_TO_FINISH = 0.5
_MOST_DEFAULT_WORKERS = 4
"""Each needs about 1 GB. Further cores go to the workers' threads."""


def run_fit(request: FitRequest, reporter: Reporter) -> dict[str, Any]:
    """Do what the folder still lacks within the budget, and return the content of result.json.

    Raises:
        TorchdropError: If the input is bad, or no model can be made within the budget.
    """
    started = time.monotonic()
    if distributed.count() > 1:
        raise TorchdropError(
            "fit starts its own processes. Run it without a launcher, with --jobs or --ray."
        )
    settings = request.settings()
    whole = read(settings)
    corpus = _check(request, settings, whole)
    task = registry.task_of(whole)
    suggested, reason = task.suggest_model(whole)
    models = list(dict.fromkeys(request.models)) or [suggested]
    for model in models:
        registry.check_model(task, model)
    metric = str(
        resolve_metric(settings, replace(corpus, splits={"train": corpus.splits["train"]})).metric
    )
    _describe(corpus, reporter)
    reporter.fact("Model", ", ".join(models) + ("" if request.models else f". {reason}"))

    with open_folder(request, models, whole, started) as folder:
        goal = {"budget": request.budget, "data": whole.digest()}
        done, result = folder.state.finished_for, read_result(request.out)
        if result and done and done["data"] == goal["data"] and done["budget"] >= request.budget:
            reporter.note(f"{request.out} is finished. A larger --budget searches on.")
            return result
        if folder.state.profiles:
            spent = f"after {folder.state.spent:.0f} of {request.budget:g} seconds"
            reporter.fact("Resuming", spent)
        # A fit that is killed near its end, or gets new test rows, still needs a final model.
        budget = max(request.budget, folder.spent + _SHARE_TO_FINISH * request.budget)
        data, test_rows = Data(settings, str(goal["data"])), len(corpus.splits.get("test", ()))
        with open_runner(request.out, 1, request.ray) as runner:
            _size(runner, request)
            dispatcher = Dispatcher(runner, folder, budget, reporter)
            fields = {
                "arguments": request.arguments(),
                "budget": request.budget,
                "seconds": folder.spent,
                "model_reason": None if request.models else reason,
                "notes": corpus.notes,
            }
            asked = {"metric": metric, "head": request.given.get("head", "probe")}
            each = {model: replace(request.settings(model), **asked) for model in models}
            leading, first = each[models[0]], None
            if (request.overwrite or "fit" not in (result or {})) and leading.head == "probe":
                first = first_model_job(data, leading, corpus, request.out, fields)
            if "head" not in request.given and _are_pairs_with_classes(corpus):
                together = replace(leading, head="random", probe_temperature=None)
                each[models[0] + candidates.TOGETHER] = together
            profiles = _profile(data, each, first, corpus, folder, dispatcher, reporter)
            plan = _plan(profiles, corpus, folder, dispatcher)
            recipes = Recipes(
                request,
                metric,
                profiles,
                plan,
                len(corpus.splits["train"]),
                len(corpus.unlabelled or ()),
            )
            result = Climb(data, recipes, folder, dispatcher, reporter, test_rows, fields).run()
        write_fit_page(result, request.out)
        if result["fit"]["finished"] and result["fit"]["budget"] == request.budget:
            folder.state.finished_for = goal
    return result


def _are_pairs_with_classes(corpus: Corpus) -> bool:
    """A probe compares two texts' vectors, which tells similarity but hardly entailment."""
    return len(corpus.input_columns) == 2 and corpus.classes is not None


def _size(runner: Runner, request: FitRequest) -> None:
    capacity = runner.capacity()
    runner.max_workers = request.jobs or min(capacity, _MOST_DEFAULT_WORKERS)
    if request.ray is None:
        runner.threads = max(1, joblib.cpu_count() // runner.max_workers)


def _profile(
    data: Data,
    each: dict[str, Settings],
    first: PublishJob | None,
    corpus: Corpus,
    folder: FitFolder,
    dispatcher: Dispatcher,
    reporter: Reporter,
) -> dict[str, ModelProfile]:
    """Time each model, unless an earlier command has. Meanwhile, save the ``first`` model."""
    state, workers = folder.state, dispatcher.runner.max_workers

    def saved(ended: Ended) -> None:  # if it failed, a trial will say why
        if ended.result is not None:
            reporter.fact("Saved", f"a first model, in {folder.out / 'model'}. The search goes on")

    if first is not None and workers > 1:
        dispatcher.submit(first, saved)
    if not state.profiles:
        methods = tuple(method for step in candidates.METHODS.values() for method in step)
        jobs: list[Job] = [ProfileJob(data, settings, methods) for settings in each.values()]
        ended = dispatcher.run(jobs + [warm_up] * (workers - len(jobs) - 1))
        found: list[ModelProfile] = [result_of(end) for end in ended[: len(jobs)]]
        folder.give_back(max(profile.download_seconds for profile in found))
        check_budget(found[0], sum(map(len, corpus.splits.values())), dispatcher.left, workers)
        state.profiles = dict(zip(each, map(asdict, found), strict=True))
        if found[0].no_probe:  # it reads pairs as one text anyway
            state.profiles.pop(next(iter(each)) + candidates.TOGETHER, None)
    if first is not None and workers == 1:
        dispatcher.submit(first, saved)
    return {model: ModelProfile(**stored) for model, stored in state.profiles.items()}


def _plan(
    profiles: dict[str, ModelProfile], corpus: Corpus, folder: FitFolder, dispatcher: Dispatcher
) -> Plan:
    """Return the folder's plan. One without trials binds nothing, and is made again."""
    state, workers = folder.state, dispatcher.runner.max_workers
    if state.plan is None or not state.plan["share_of_updates"]:
        own = (p for name, p in profiles.items() if not name.endswith(candidates.TOGETHER))
        slowest = max(own, key=lambda profile: profile.update_seconds)
        rows, test_rows = len(corpus.splits["train"]), len(corpus.splits.get("test", ()))
        predicted = (0 if slowest.no_probe else rows) + test_rows / speed_up(workers)
        left = dispatcher.left - predicted * slowest.row_seconds
        folder.forget_trials()
        dearest = candidates.UNLABELLED_COST if corpus.unlabelled else 1.0
        state.plan = asdict(make_plan(slowest, rows, left, workers, dearest))
    folder.save()
    return Plan(**state.plan)


def _check(request: FitRequest, settings: Settings, whole: Corpus) -> Corpus:
    """Refuse what would otherwise fail in the search. Return the data as the final run has it."""
    rows = min(len(whole.splits["train"]), settings.limit or _FEWEST_ROWS)
    if rows < _FEWEST_ROWS:
        raise TorchdropError(
            f"fit needs at least {_FEWEST_ROWS} labelled rows, to hold some out, and has {rows}. "
            "Label more rows."
        )
    if settings.unlabelled and not (task := registry.task_of(whole)).takes_unlabelled:
        raise TorchdropError(
            f"Rows without labels help only where each row or token has one class, and this task "
            f"is {task}. Leave out --unlabelled."
        )
    if "method" in request.given:
        load_plugins(settings.plugin)
        td.parse(settings.method)
        if (candidates.step_of(settings.method) == candidates.UNLABELLED) != bool(
            settings.unlabelled
        ):
            raise TorchdropError(
                "--unlabelled and a --method with consistency go together. Give both, or leave "
                "--method out."
            )
    return divide(whole, replace(settings, holdout=0.0))


def _describe(corpus: Corpus, reporter: Reporter) -> None:
    for topic, text in registry.task_of(corpus).describe_data(corpus).items():
        reporter.fact(topic, text)
    splits = {**corpus.splits, **({"unlabelled": corpus.unlabelled} if corpus.unlabelled else {})}
    reporter.fact("Rows", ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items()))
    for note in corpus.notes:
        reporter.note(note)
