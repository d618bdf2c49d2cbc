"""``torchdrop compare``: does a comparison's missing runs, and writes its result."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.errors import DivergedError
from torchdrop.study.budget import Clock, duration
from torchdrop.study.comparison import best, outputs
from torchdrop.study.comparison.allotting import time_for_runs, wall_seconds
from torchdrop.study.comparison.collecting import collect
from torchdrop.study.comparison.plan import Failure, Plan, RunId, lock_comparison
from torchdrop.study.comparison.preparation import CompareRequest, PendingRun, prepare
from torchdrop.study.runner import open_runner
from torchdrop.study.runner.events import Ended, Progressed
from torchdrop.study.runner.pool import Runner
from torchdrop.training.folder import read_result
from torchdrop.training.reporter import Reporter


@dataclass(frozen=True)
class FinishedComparison:
    comparison: dict[str, Any]
    page: Path
    model: str
    """Where the recommended model is, or why it was not kept."""


def compare(request: CompareRequest, reporter: Reporter) -> FinishedComparison:
    """Do the runs that the folder lacks, and report on all the runs that it has."""
    out, clock = request.out, Clock(request.budget)
    with lock_comparison(out):
        with open_runner(out, request.threads, request.ray) as runner:
            with _as_a_worker(request.threads):
                plan, pending = prepare(request, reporter, clock, runner.capacity)
            capacity = runner.capacity()
            runner.max_workers = min(request.jobs or capacity, max(1, len(pending)))
            _announce(plan, pending, runner.max_workers, capacity, reporter)
            plan.save(out)
            plan = _run_all(runner, plan, pending, out, reporter, clock)
        comparison = collect(plan, out)
        page = outputs.publish(comparison, out)
        model = best.copy_best(out / comparison["best"]["run"], out)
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
        seconds = wall_seconds(times, min(workers, capacity))
        reporter.fact("Estimate", f"about {duration(seconds)}, {workers} at a time")


def _run_all(
    runner: Runner,
    plan: Plan,
    pending: list[PendingRun],
    out: Path,
    reporter: Reporter,
    clock: Clock,
) -> Plan:
    """Do the runs, and return the plan with their warnings. Progress is in percent of the time."""
    runs = {runner.submit(run.job): run for run in pending}
    total = sum(run.seconds for run in pending)
    seconds_done: dict[int, float] = {}
    percent = 0
    if runs:
        reporter.progress(0, 100)
    while runner.unfinished:
        # Without a score for the baseline there would be nothing to report.
        can_stop = math.isfinite(clock.budget) and _has_baseline(plan, out)
        if can_stop and time_for_runs(clock) <= 0:
            reporter.note("--budget is spent, as the runs took longer than estimated.")
            break
        for event in runner.wait(time_for_runs(clock) if can_stop else None):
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


def _has_baseline(plan: Plan, out: Path) -> bool:
    return all(read_result(run.path(out)) for run in plan.runs(plan.baseline, plan.seeds[0]))


def _record(run: RunId, ended: Ended, plan: Plan, out: Path, reporter: Reporter) -> Plan:
    """Store and show a run's failure and its new warnings."""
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
