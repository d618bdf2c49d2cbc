"""From a request to a plan and its jobs. Everything that can be refused is refused here."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.errors import TorchdropError
from torchdrop.settings import Settings
from torchdrop.study.comparison.arms import expand, find, gather
from torchdrop.study.comparison.outputs import COMPARISON, check_empty
from torchdrop.study.comparison.plan import Plan, RunId
from torchdrop.study.comparison.verdicts import LOOKED_TWICE
from torchdrop.study.runner.jobs import Job
from torchdrop.tasks.metrics import choose_metric
from torchdrop.training import ranks
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.identity import identity
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import describe_data, describe_training, divide, read

if TYPE_CHECKING:
    from torchdrop.study.comparison.preflight import Preflight

_SEEDS = 5


@dataclass(frozen=True)
class CompareRequest:
    """Each field but ``settings`` and ``published`` is a flag of ``torchdrop compare``."""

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

    def __post_init__(self) -> None:
        for name, least in ("seeds", 1), ("folds", 2), ("jobs", 1), ("threads", 1):
            if (value := getattr(self, name)) is not None and value < least:
                raise TorchdropError(f"--{name} must be {least} or more, not {value}.")
        if self.settings.seed + (self.seeds or _SEEDS) > 2**32:
            raise TorchdropError(f"The last seed must be below {2**32}. Lower --seed or --seeds.")
        if self.folds and self.settings.split_seed is not None:
            raise TorchdropError("Each seed deals its own --folds. Leave --split-seed out.")
        if ranks.count() > 1:
            raise TorchdropError(
                "compare starts its own processes. Run it without a launcher, with --jobs or --ray."
            )


@dataclass(frozen=True)
class Work:
    plan: Plan
    jobs: list[Job]
    seconds: list[float]
    """An estimate for each job."""


class _Recorder(Reporter):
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


def prepare(request: CompareRequest, reporter: Reporter) -> Work:
    out, given, earlier = request.out, request.settings, _earlier(request.out)
    if request.baseline and len(expand(request.baseline)) > 1:
        raise TorchdropError("--baseline is one arm. Give it one value for each parameter.")
    baseline = request.baseline or (earlier.baseline if earlier else "default")
    specs = [*(earlier.arms if earlier else ()), *request.methods]
    find(baseline, gather(specs))  # a typing mistake should not wait for the data

    split_seed = given.seed if given.split_seed is None else given.split_seed
    first = replace(
        given, split_seed=split_seed, fold=f"1/{request.folds}" if request.folds else None
    )
    whole, recorder = read(first), _Recorder(reporter)
    corpus = divide(whole, first)
    recorder.fact("Data", str(given.train))
    describe_data(first, corpus, recorder)
    metric = choose_metric(corpus, given.metric or (earlier and earlier.metric) or None)

    from torchdrop.study.comparison.preflight import Preflight

    trial = Preflight(replace(first, metric=metric), corpus, recorder)
    describe_training(trial.training, recorder)
    if request.preset:
        recorder.fact("Preset", request.preset)
    # A worker may have other hardware, and then chooses the precision for itself.
    shared = replace(trial.training.settings, precision=given.precision, fold=None)
    fixed = _fixed(identity(shared, whole), shared, request.folds)
    if earlier:
        _check_unchanged(earlier, fixed, out)
    arms = gather([*(specs or trial.suggest()), baseline])
    trial.check(arms)

    count = max(request.seeds or 0, len(earlier.seeds) if earlier else 0) or _SEEDS
    notes = [*(earlier.notes if earlier else ()), *recorder.notes]
    if earlier and (out / COMPARISON).exists() and count > len(earlier.seeds):
        notes.append(LOOKED_TWICE)
    if earlier and (request.seeds or count) < count:
        reporter.note(f"{out} has {count} seeds already, and keeps them.")
    published = {find(spec, arms): figure for spec, figure in request.published.items()}
    plan = Plan(
        arms=arms,
        seeds=list(range(given.seed, given.seed + count)),
        baseline=str(find(baseline, arms)),
        metric=metric,
        folds=request.folds,
        identity=fixed,
        settings={k: v for k, v in shared.to_json().items() if k not in ("method", "fold")},
        about=recorder.facts,
        notes=list(dict.fromkeys(notes)),
        same=earlier.same if earlier else {} if trial.has_noise() else {"none": "default"},
        published={arm: figure for arm, figure in published.items() if arm},
    )
    slots = [slot for slot in plan.all_slots() if _is_due(slot, out)]
    if request.save_models:
        _check_room(len(slots), trial, out)
    common = (shared, plan.folds, out, whole.digest(), request.threads, request.save_models)
    jobs = [Job(slot, *common, Path.cwd()) for slot in slots]
    return Work(plan, jobs, [trial.seconds(slot.method) for slot in slots])


def _earlier(out: Path) -> Plan | None:
    """The folder's plan. It binds only once a run has finished, or has a checkpoint."""
    plan = Plan.load(out)
    if plan is None:
        check_empty(out, "runs", "best", "result.json")
        return None
    folders = [slot.path(out) for slot in plan.all_slots()]
    if any(read_result(f) or RunFolder(f, overwrite=False).can_resume() for f in folders):
        return plan
    for slot in plan.all_slots():
        slot.record(out, None)
    return None


def _fixed(of_run: dict[str, Any], shared: Settings, folds: int | None) -> dict[str, Any]:
    """Scores are computed from stored answers, so the metric may change unless it chose them."""
    free = ("--method", "--fold", "--metric" * (shared.keep == "last"))
    return {name: value for name, value in of_run.items() if name not in free} | {"--folds": folds}


def _check_unchanged(earlier: Plan, fixed: dict[str, Any], out: Path) -> None:
    changed = [
        f"{name} (was {earlier.identity.get(name)})" if name.startswith("--") else name
        for name, value in fixed.items()
        if earlier.identity.get(name) != value
    ]
    if changed:
        raise TorchdropError(
            f"{out} holds a comparison that differs in {', '.join(changed)}. Only methods and "
            "seeds can be added to it. Repeat its settings, or choose another --out."
        )


def _is_due(slot: RunId, out: Path) -> bool:
    return read_result(slot.path(out)) is None and not (slot.failure(out) or {}).get("final")


def _check_room(runs: int, trial: Preflight, out: Path) -> None:
    needed, free = (runs + 1) * trial.model_bytes, shutil.disk_usage(out).free
    if runs and needed > free:
        raise TorchdropError(
            f"The {runs:,} runs' models need {math.ceil(needed / 1e9):,} GB, and {out} has "
            f"{free / 1e9:,.1f} GB free. Make room, or pass --no-models to keep only the scores."
        )
