"""Trains recipes on folds: in this process, or in workers that each keep the model loaded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.linear_probe.solver import NO_FOLD
from torchdrop.plugins import load_plugins
from torchdrop.settings import TrainingSettings
from torchdrop.study.budget import Clock, Deadline
from torchdrop.study.fitting.problem import Problem
from torchdrop.study.runner.cluster import RayRunner
from torchdrop.study.runner.events import Ended
from torchdrop.study.runner.pool import Runner
from torchdrop.tasks.model import Outputs
from torchdrop.training.evaluation import predict
from torchdrop.training.hardware import choose_device, usable_threads
from torchdrop.training.reporter import Reporter
from torchdrop.training.session import train_in_memory
from torchdrop.training.setup import set_up_on
from torchdrop.training.workbench import Probe, Workbench

_loaded: dict[TrainingSettings, Workbench] = {}


@dataclass(frozen=True)
class JobResult:
    """What one training made. ``outputs`` is None if no rows were held out, or time ran out."""

    outputs: Outputs | None
    weights: dict[str, Tensor]
    updates: int
    update_seconds: float
    seconds: float


@dataclass(frozen=True)
class Job:
    """One training, on all rows but ``held_out``, which it then answers.

    Attributes:
        fold: The fold of those rows, whose head the probe holds.
        scoring_seconds: The time to leave for answering them.
        keeps_weights: Whether to return the weights that training has changed.
        grace: The seconds by which it may miss its deadline, before it is given up.
    """

    settings: TrainingSettings
    probe: Probe | None
    fold: int = NO_FOLD
    held_out: Sequence[int] = ()
    scoring_seconds: float = 0.0
    keeps_weights: bool = False
    grace: float = math.inf

    def run(self, bench: Workbench, deadline: Deadline) -> JobResult:
        started, held = deadline.now(), set(self.held_out)
        rows = [row for row in range(len(bench.corpus.splits["train"])) if row not in held]
        bench.reset()
        setup = set_up_on(bench, self.settings, self.probe, rows, self.fold)
        limit = Deadline(deadline.now(), deadline.left - self.scoring_seconds, deadline.now)
        updates = train_in_memory(setup, Reporter(), limit.share_used)
        update_seconds, outputs = (deadline.now() - limit.started) / max(1, updates), None
        if held:
            split = bench.splits["train"].select(self.held_out)
            outputs = predict(setup, split, lambda: deadline.left < -self.grace)
        changed = bench.trained_tensors().items() if self.keeps_weights else ()
        weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in changed}
        return JobResult(outputs, weights, updates, update_seconds, deadline.now() - started)


@dataclass(frozen=True)
class _SentJob:
    """A job with what a worker needs to load its model, which the worker then keeps."""

    job: Job
    settings: TrainingSettings
    corpus: Corpus
    seconds: float

    def __call__(self, reporter: Reporter) -> JobResult:
        deadline = Clock(None).deadline(self.seconds)
        if self.settings not in _loaded:
            _loaded.clear()
            load_plugins(self.settings.plugin)
            _loaded[self.settings] = Workbench(self.settings, self.corpus)
        return self.job.run(_loaded[self.settings], deadline)


class Workers:
    """Does a fit's jobs. With one at a time, and no cluster, it starts no process.

    Args:
        runner: Has the workers. It is not used while one job runs at a time on this machine.
        jobs: How many run at a time. By default one for each GPU, or as many as a cluster holds.
    """

    def __init__(self, problem: Problem, runner: Runner, jobs: int | None) -> None:
        self._problem, self._runner, self._jobs = problem, runner, jobs
        self._is_remote = isinstance(runner, RayRunner)

    @cached_property
    def count(self) -> int:
        """How many jobs run at a time. Ask once a model is loaded, since its memory counts."""
        has_devices = self._is_remote or choose_device() != "cpu"
        return self._jobs or (self._runner.capacity() if has_devices else 1)

    def slowdown(self, jobs: int) -> int:
        """Return roughly how much slower each of so many jobs is than one in this process."""
        if choose_device() != "cpu":
            return 1
        return torch.get_num_threads() if self._is_remote else min(jobs, self.count)

    def turns(self, jobs: int) -> int:
        """Return roughly how long so many jobs take in all, where one in this process takes 1."""
        return math.ceil(jobs / self.count) * self.slowdown(jobs)

    def run(
        self, bench: Workbench, jobs: list[Job], seconds: float
    ) -> Iterator[tuple[Job, JobResult]]:
        """Do up to ``count`` jobs at once, each within ``seconds``, and yield each that ends.

        Raises:
            TorchdropError: If a job fails, as when it diverges.
        """
        deadline, threads = self._problem.clock.deadline(seconds), usable_threads()
        if len(jobs) == 1 and not self._is_remote:
            torch.set_num_threads(threads)
            try:
                yield jobs[0], jobs[0].run(bench, deadline)
            except torch.OutOfMemoryError:
                raise TorchdropError("The device ran out of memory. Lower --batch-size.") from None
            return
        runner, corpus = self._runner, replace(bench.corpus, splits={"train": self._problem.train})
        runner.max_workers = self.count
        runner.threads = 1 if self._is_remote else max(1, threads // len(jobs))
        sent = {runner.submit(_SentJob(job, bench.settings, corpus, seconds)): job for job in jobs}
        while sent and deadline.left > -jobs[0].grace:
            for event in runner.wait(timeout=1):
                # A job that was given up earlier may end now.
                if isinstance(event, Ended) and (job := sent.pop(event.job_id, None)):
                    for warning in event.warnings:
                        self._problem.note(warning)
                    if event.error is not None:
                        raise TorchdropError(event.error)
                    yield job, event.result
