"""Turns a request into a plan and its pending runs. Bad input is refused here, before any run."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.data.copies import copy_groups
from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.plugins import load_plugins
from torchdrop.settings import HOLDOUT, Settings
from torchdrop.study.budget import Clock
from torchdrop.study.comparison.allotting import fit_into, wall_seconds
from torchdrop.study.comparison.arms import expand, find, gather
from torchdrop.study.comparison.collecting import renumber
from torchdrop.study.comparison.outputs import COMPARISON, check_empty
from torchdrop.study.comparison.plan import Plan, RunId
from torchdrop.study.comparison.statistics import POOLED
from torchdrop.study.comparison.verdicts import SEEDS_ADDED_NOTE
from torchdrop.study.runner.training_job import TrainingJob
from torchdrop.tasks.metrics import choose_metric
from torchdrop.training import distributed
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.identity import DATA_KEY, differences, identity, left_to_the_run, resumed
from torchdrop.training.inputs import describe_data, divide, read
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import describe_training
from torchdrop.training.unlabelled import check_method, uses_unlabelled

if TYPE_CHECKING:
    from torchdrop.study.comparison.preflight import Preflight

_DEFAULT_SEEDS = 5


@dataclass(frozen=True)
class CompareRequest:
    """The arguments of ``torchdrop compare``. ``published`` holds a preset's figures, by spec."""

    settings: Settings
    out: Path
    methods: Sequence[str] = ()
    seeds: int | None = None
    baseline: str | None = None
    folds: int | None = None
    jobs: int | None = None
    threads: int = 1
    ray: str | None = None
    save_models: bool = True
    preset: str | None = None
    published: dict[str, float] = field(default_factory=dict)
    budget: float | None = None

    def __post_init__(self) -> None:
        for name, least in ("seeds", 1), ("folds", 2), ("jobs", 1), ("threads", 1):
            if (value := getattr(self, name)) is not None and value < least:
                raise TorchdropError(f"--{name} must be {least} or more, not {value}.")
        if self.settings.seed + (self.seeds or _DEFAULT_SEEDS) > 2**32:
            raise TorchdropError(f"The last seed must be below {2**32}. Lower --seed or --seeds.")
        if self.folds and self.settings.split_seed is not None:
            raise TorchdropError("Each seed draws its own --folds. Leave --split-seed out.")
        if self.folds and self.settings.holdout != HOLDOUT:
            raise TorchdropError("--holdout and --folds both choose the eval rows. Pass one.")
        if not self.settings.has_eval:
            raise TorchdropError(
                "compare needs rows to evaluate on, and --holdout 0 leaves none. "
                "Pass --eval, or leave --holdout out."
            )
        if distributed.count() > 1:
            raise TorchdropError(
                "compare starts its own processes. Run it without a launcher, with --jobs or --ray."
            )


@dataclass(frozen=True)
class PendingRun:
    """A run that is still to be done, and an estimate of its time."""

    id: RunId
    job: TrainingJob
    seconds: float


class _Recorder(Reporter):
    """Passes facts and notes on, and keeps them for the report."""

    def __init__(self, shown: Reporter) -> None:
        self.facts: dict[str, str] = {}
        self.notes: list[str] = []
        self._shown = shown

    def fact(self, topic: str, text: str) -> None:
        if topic != "Method":
            self.facts[topic] = text
            self._shown.fact(topic, text)

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._shown.note(text)


def prepare(
    request: CompareRequest, reporter: Reporter, clock: Clock, capacity: Callable[[], int]
) -> tuple[Plan, list[PendingRun]]:
    """Check a request against the data, the model and the folder's earlier runs.

    Args:
        capacity: Returns how many runs the hardware can do at a time.

    Returns:
        The plan, which includes the folder's earlier arms and seeds, and the runs that it lacks.
    """
    out, given, earlier = request.out, request.settings, _earlier_plan(request.out)
    load_plugins(given.plugin)
    if request.baseline and len(expand(request.baseline)) > 1:
        raise TorchdropError("--baseline is one arm. Give it one value for each parameter.")
    baseline = request.baseline or (earlier.baseline if earlier else "default")
    specs = [*(earlier.arms if earlier else ()), *request.methods]
    for arm in gather([*specs, baseline]):  # a mistake in a spec should not wait for the data
        if uses_unlabelled(arm):
            check_method(replace(given, method=arm))

    first_fold = f"1/{request.folds}" if request.folds else None
    first = replace(given, split_seed=given.data_seed, fold=first_fold)
    whole, recorder = read(first), _Recorder(reporter)
    stored = earlier.identity if earlier else {}
    first = resumed(first, stored, whole)
    corpus = divide(whole, first)
    recorder.fact("Data", str(given.train))
    describe_data(first, corpus, recorder)
    metric = choose_metric(corpus, given.metric or (earlier.metric if earlier else None))

    from torchdrop.study.comparison.frozen import frozen_scores
    from torchdrop.study.comparison.preflight import Preflight
    from torchdrop.training.loggers import make_loggers

    make_loggers(given.report_to, out)  # to refuse a missing one now
    preflight = Preflight(replace(first, metric=metric), corpus, recorder)
    describe_training(preflight.training, recorder)
    if request.preset:
        recorder.fact("Preset", request.preset)
    # A worker may have other hardware, and then chooses the precision for itself.
    resolved = first.with_training(preflight.training.settings)
    shared = replace(resolved, precision=given.precision, fold=None)
    fixed = _shared_identity(shared, whole, request.folds) | left_to_the_run(given, stored)
    if earlier:
        _check_unchanged(earlier, fixed, out)
    arms = gather([*(specs or preflight.suggest()), baseline])
    preflight.check(arms)
    if given.unlabelled is not None and not any(map(uses_unlabelled, arms)):
        reporter.note("No arm uses --unlabelled. Add one with consistency, as --method.")

    seeds = _choose_seeds(request, earlier, reporter)
    notes = [*(earlier.notes if earlier else ()), *recorder.notes]
    published = {find(spec, arms): figure for spec, figure in request.published.items()}
    plan = Plan(
        arms=arms,
        seeds=seeds,
        baseline=str(find(baseline, arms)),
        metric=metric,
        folds=request.folds,
        identity=fixed,
        settings={k: v for k, v in shared.to_json().items() if k not in ("method", "fold")},
        about=recorder.facts,
        notes=list(dict.fromkeys(notes)),
        same=earlier.same if earlier else _identical_arms(preflight),
        published={arm: figure for arm, figure in published.items() if arm},
        frozen=earlier.frozen if earlier else None,
        rule=earlier.rule if earlier else POOLED,
        left_out=[arm for arm in earlier.left_out if not find(arm, arms)] if earlier else [],
        copies=None if first.copies == "anywhere" else _judged_copies(whole, corpus, request.folds),
    )
    if plan.frozen is None:
        one_seed = [_settings_of(run, shared, plan.folds) for run in plan.runs("default", seeds[0])]
        plan = replace(plan, frozen=frozen_scores(preflight, whole, one_seed))
    if request.budget is not None:
        of_arm = {arm: preflight.seconds(arm) for arm in arms}
        workers = min(request.jobs or math.inf, capacity())  # which those steps' memory sets

        def seconds(candidate: Plan) -> float:
            runs = [run for run in candidate.all_runs() if _is_pending(run, out)]
            return wall_seconds([of_arm[run.method] for run in runs], workers)

        may_grow = request.seeds is None and earlier is None
        plan = fit_into(plan, earlier, clock, seconds, reporter, may_grow=may_grow)
    if earlier and (out / COMPARISON).exists() and len(plan.seeds) > len(earlier.seeds):
        plan = replace(plan, notes=list(dict.fromkeys([*plan.notes, SEEDS_ADDED_NOTE])))
    runs = [run for run in plan.all_runs() if _is_pending(run, out)]
    if request.save_models:
        _check_disk_space(len(runs), preflight, out)
    pending = []
    labelled_digest = replace(whole, unlabelled=None).digest()
    for run in runs:
        settings = _settings_of(run, shared, plan.folds)
        digest = labelled_digest if settings.unlabelled is None else fixed[DATA_KEY]
        job = TrainingJob(settings, run.path(out), digest, request.save_models)
        pending.append(PendingRun(run, job, preflight.seconds(run.method)))
    for arm, seed in {(run.method, run.seed) for run in runs if run.fold}:
        for run in plan.runs(arm, seed):
            if read_result(run.path(out)):
                held = divide(whole, _settings_of(run, shared, plan.folds)).splits["eval"]
                renumber(run.path(out), held.numbers)
    return plan, pending


def _judged_copies(whole: Corpus, divided: Corpus, folds: int | None) -> list[int] | None:
    """Return the groups of copies among the rows that the arms are judged on, if there are any."""
    if folds and "test" not in whole.splits:
        groups = whole.train_groups
    else:
        groups = copy_groups(divided.splits["test" if "test" in whole.splits else "eval"])
    return groups if len(set(groups)) < len(groups) else None


def _earlier_plan(out: Path) -> Plan | None:
    """Return the folder's plan. It counts only once a run has finished or has a checkpoint."""
    plan = Plan.load(out)
    if plan is None:
        check_empty(out, "runs", "best", "result.json")
        return None
    folders = [run.path(out) for run in plan.all_runs()]
    if any(read_result(f) or RunFolder(f, overwrite=False).can_resume() for f in folders):
        return plan
    for run in plan.all_runs():
        run.clear_failure(out)
    return None


def _choose_seeds(request: CompareRequest, earlier: Plan | None, reporter: Reporter) -> list[int]:
    count = max(request.seeds or 0, len(earlier.seeds) if earlier else 0) or _DEFAULT_SEEDS
    if request.seeds and request.seeds < count:
        reporter.note(f"{request.out} has {count} seeds already, and keeps them.")
    return list(range(request.settings.seed, request.settings.seed + count))


def _identical_arms(preflight: Preflight) -> dict[str, str]:
    return {} if preflight.has_noise() else {"none": "default"}


def _settings_of(run: RunId, shared: Settings, folds: int | None) -> Settings:
    settings = replace(shared, method=run.method, seed=run.seed)
    if not uses_unlabelled(run.method):
        settings = replace(settings, unlabelled=None)
    if run.fold is None:
        return settings
    # Each seed draws its own folds, so that a lucky division counts as noise between seeds.
    return replace(settings, split_seed=run.seed, fold=f"{run.fold}/{folds}")


def _shared_identity(shared: Settings, whole: Corpus, folds: int | None) -> dict[str, Any]:
    """Return what may not change while runs are added to a comparison."""
    free = ["--method", "--fold"]
    if shared.keep == "last":  # the metric chose no checkpoint, so stored answers serve any other
        free.append("--metric")
    of_run = identity(shared, whole)
    return {key: value for key, value in of_run.items() if key not in free} | {"--folds": folds}


def _check_unchanged(earlier: Plan, fixed: dict[str, Any], out: Path) -> None:
    stored = earlier.identity
    changed = [
        f"{key} (was {stored[key]})" if key.startswith("--") and key in stored else key
        for key in differences(stored, fixed)
    ]
    if changed:
        raise TorchdropError(
            f"{out} holds a comparison that differs in {', '.join(changed)}. Only methods and "
            "seeds can be added to it. Repeat its settings, or choose another --out."
        )


def _is_pending(run: RunId, out: Path) -> bool:
    failure = run.read_failure(out)
    return not failure.final if failure else read_result(run.path(out)) is None


def _check_disk_space(runs: int, preflight: Preflight, out: Path) -> None:
    needed, free = (runs + 1) * preflight.model_bytes, shutil.disk_usage(out).free
    if runs and needed > free:
        raise TorchdropError(
            f"The {runs:,} runs' models need {math.ceil(needed / 1e9):,} GB, and {out} has "
            f"{free / 1e9:,.1f} GB free. Make room, or pass --no-models to keep only the scores."
        )
