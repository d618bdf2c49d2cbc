"""``torchdrop compare``, from a request to the files that it leaves."""

from __future__ import annotations

import gc
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.study.comparison import best, outputs
from torchdrop.study.comparison.collecting import collect
from torchdrop.study.comparison.plan import Plan, lock_comparison
from torchdrop.study.comparison.preparation import CompareRequest, Work, prepare
from torchdrop.study.runner import local
from torchdrop.study.runner.jobs import Ending, Event, Job
from torchdrop.training.reporter import Reporter

Spread = Callable[[Sequence[Job], int], Generator[Event, None, None]]
_SECONDS_TO_START = 10


@dataclass(frozen=True)
class Finished:
    comparison: dict[str, Any]
    page: Path
    model: str
    """Where the recommended model is, or why it is not there."""


def compare(request: CompareRequest, reporter: Reporter) -> Finished:
    """Do the runs that the folder lacks, and report on all that it has."""
    out = request.out
    with lock_comparison(out), ExitStack() as stack:
        spread: Spread = local.run_locally
        capacity = local.capacity
        if request.ray is not None:
            from torchdrop.study.runner.cluster import Cluster

            cluster = stack.enter_context(Cluster(request.ray))
            spread, capacity = cluster.run, cluster.capacity
        with _trying_out(request.threads):
            work = prepare(request, reporter)
        at_once = min(request.jobs or capacity(request.threads), max(1, len(work.jobs)))
        _announce(work, at_once, capacity(request.threads), reporter)
        work.plan.save(out)
        with closing(spread(work.jobs, at_once)) as events:
            plan = _follow(events, work, out, reporter)
        comparison = collect(plan, out)
        page = outputs.publish(comparison, out)
        model = best.copy_best(best.median_run(comparison, plan, out), out)
    return Finished(comparison, page, model)


@contextmanager
def _trying_out(threads: int) -> Iterator[None]:
    """Time the model with a worker's threads, and then leave its memory to the workers."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
    gc.collect()
    torch.cuda.empty_cache()


def _announce(work: Work, at_once: int, capacity: int, reporter: Reporter) -> None:
    plan, left = work.plan, len(work.jobs)
    reporter.fact("Methods", "  ".join(plan.arms))
    if plan.same:
        reporter.fact(
            "", "The model has no noise of its own, so none and default share their runs."
        )
    total, folds = len(plan.all_slots()), f" of {plan.folds} folds" if plan.folds else ""
    done = f", {total - left:,} done before" if left < total else ""
    reporter.fact("Runs", f"{total:,}, for {len(plan.seeds)} seed(s){folds}{done}")
    if left:
        seconds = max(sum(work.seconds) / min(at_once, capacity), *work.seconds)
        reporter.fact(
            "Estimate", f"about {_span(seconds + _SECONDS_TO_START)}, {at_once} at a time"
        )


def _span(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def _follow(events: Iterator[Event], work: Work, out: Path, reporter: Reporter) -> Plan:
    """Record how each run ends. Progress counts in hundredths, by estimated time."""
    plan, shown = work.plan, 0
    weights = {job.slot: seconds for job, seconds in zip(work.jobs, work.seconds, strict=True)}
    done = dict.fromkeys(weights, 0.0)
    if weights:
        reporter.progress(0, 100)
    for job, news in events:
        done[job.slot] = weights[job.slot] * (1.0 if isinstance(news, Ending) else news)
        if isinstance(news, Ending):
            job.slot.record(out, news.error, news.final)
            if news.error:
                reporter.note(f"{job.slot} failed, and the others go on. {news.error}")
            said = (f"{job.slot.method}: {warning}" for warning in news.warnings)
            for note in [note for note in said if note not in plan.notes]:
                reporter.note(note)
                plan = replace(plan, notes=[*plan.notes, note])
                plan.save(out)
        while shown < int(100 * sum(done.values()) / sum(weights.values()) + 1e-6):
            reporter.progress(shown := shown + 1, 100)
    return plan
