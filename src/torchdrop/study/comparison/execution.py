"""``torchdrop compare``: does a comparison's missing runs, and writes its result."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.study.comparison import best, outputs
from torchdrop.study.comparison.collecting import collect
from torchdrop.study.comparison.plan import Failure, Plan, RunId, lock_comparison
from torchdrop.study.comparison.preparation import CompareRequest, PendingRun, prepare
from torchdrop.study.runner import open_runner
from torchdrop.study.runner.events import Ended, Progressed
from torchdrop.study.runner.pool import Runner
from torchdrop.training.reporter import Reporter

_SECONDS_TO_START = 10


@dataclass(frozen=True)
class FinishedComparison:
    comparison: dict[str, Any]
    page: Path
    model: str
    """Where the recommended model is, or why it was not kept."""


def compare(request: CompareRequest, reporter: Reporter) -> FinishedComparison:
    """Do the runs that the folder lacks, and report on all the runs that it has."""
    out = request.out
    with lock_comparison(out):
        with open_runner(out, request.threads, request.ray) as runner:
            with _as_a_worker(request.threads):
                plan, pending = prepare(request, reporter)
            capacity = runner.capacity()
            runner.max_workers = min(request.jobs or capacity, max(1, len(pending)))
            _announce(plan, pending, runner.max_workers, capacity, reporter)
            plan.save(out)
            plan = _run_all(runner, plan, pending, out, reporter)
        comparison = collect(plan, out)
        page = outputs.publish(comparison, out)
        model = best.copy_best(best.median_run(comparison, plan, out), out)
    return FinishedComparison(comparison, page, model)


@contextmanager
def _as_a_worker(threads: int) -> Iterator[None]:
    """Use a worker's number of threads, so that timings hold, and free the memory afterwards."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
    gc.collect()
    torch.cuda.empty_cache()


def _announce(
    plan: Plan, pending: list[PendingRun], workers: int, capacity: int, reporter: Reporter
) -> None:
    reporter.fact("Methods", "  ".join(plan.arms))
    if plan.same:
        reporter.fact(
            "", "The model has no noise of its own, so none and default share their runs."
        )
    total = len(plan.all_runs())
    folds = f" of {plan.folds} folds" if plan.folds else ""
    done = f", {total - len(pending):,} done before" if len(pending) < total else ""
    reporter.fact("Runs", f"{total:,}, for {len(plan.seeds)} seed(s){folds}{done}")
    if pending:
        times = [run.seconds for run in pending]
        seconds = _SECONDS_TO_START + max(sum(times) / min(workers, capacity), *times)
        reporter.fact("Estimate", f"about {_duration(seconds)}, {workers} at a time")


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def _run_all(
    runner: Runner, plan: Plan, pending: list[PendingRun], out: Path, reporter: Reporter
) -> Plan:
    """Do the runs, and return the plan with their warnings. Progress is in percent of the time."""
    runs = {runner.submit(run.job): run for run in pending}
    total = sum(run.seconds for run in pending)
    seconds_done: dict[int, float] = {}
    percent = 0
    if runs:
        reporter.progress(0, 100)
    while runner.unfinished:
        for event in runner.wait():
            run = runs[event.job_id]
            if isinstance(event, Progressed):
                seconds_done[event.job_id] = run.seconds * event.step / event.steps
            elif isinstance(event, Ended):
                seconds_done[event.job_id] = run.seconds
                plan = _record(run.id, event, plan, out, reporter)
        while percent < int(100 * sum(seconds_done.values()) / total + 1e-6):
            percent += 1
            reporter.progress(percent, 100)
    return plan


def _record(run: RunId, ended: Ended, plan: Plan, out: Path, reporter: Reporter) -> Plan:
    """Store and show a run's failure and its new warnings."""
    from torchdrop.training.trainer import DivergedError

    if ended.error is None:
        run.clear_failure(out)
    else:
        run.write_failure(out, Failure(ended.error, final=ended.error_type is DivergedError))
        reporter.note(f"{run} failed, and the others go on. {ended.error}")
    for note in (f"{run.method}: {warning}" for warning in ended.warnings):
        if note not in plan.notes:
            reporter.note(note)
            plan = replace(plan, notes=[*plan.notes, note])
            plan.save(out)
    return plan
