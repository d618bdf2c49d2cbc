"""The caller's side of a runner: a queue of jobs, and the workers that take them."""

from __future__ import annotations

import math
import pickle
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, Self

from torchdrop.study.runner.events import Ended, Event
from torchdrop.study.runner.worker import Assignment, Cancellation
from torchdrop.training.reporter import Reporter

Job = Callable[[Reporter], Any]


class WorkerDiedError(Exception):
    """A worker's process is gone. The message becomes the error of its job."""


class Worker(ABC):
    """A runner's handle on one worker process."""

    is_ready = True
    """False while the worker waits for a place on a cluster."""
    assignment: Assignment | None = None
    kill_at = math.inf
    """The time at which the worker is killed, if its cancelled job has not ended."""

    @abstractmethod
    def send(self, message: Assignment | Cancellation) -> None:
        """Send a message. If the worker has died, the next ``receive`` says so."""

    @abstractmethod
    def receive(self) -> Event | None:
        """Return the next event, or None if it only became ready. Raises ``WorkerDiedError``."""

    @abstractmethod
    def kill(self) -> None:
        """End the process."""


class Runner(ABC):
    """Does jobs in the order in which they are submitted, in workers that outlast them.

    Workers are started as they are needed. A crash costs the one job that the worker had. The
    runner has no thread of its own: queued jobs start during calls of ``submit`` and ``wait``.

    Attributes:
        max_workers: How many jobs run at a time. It starts at 1; see ``capacity``.
    """

    _retry_after_crash = False

    def __init__(self, shared_folder: Path, threads: int) -> None:
        self.max_workers = 1
        self.threads = threads
        self._shared_folder = shared_folder
        self._ids = count()
        self._queue: deque[Assignment] = deque()
        self._workers: list[Worker] = []
        self._events: list[Event] = []
        self._retried: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def capacity(self) -> int:
        """Return how many workers the hardware has room for."""

    @abstractmethod
    def _start_worker(self) -> Worker: ...

    @abstractmethod
    def _wait_for_workers(self, timeout: float | None) -> list[Worker]:
        """Return the workers on which ``receive`` will not block, as soon as there is one."""

    @property
    def unfinished(self) -> int:
        """The number of jobs whose ``Ended`` event ``wait`` has not returned yet."""
        running = sum(worker.assignment is not None for worker in self._workers)
        return len(self._queue) + running + sum(isinstance(e, Ended) for e in self._events)

    def submit(self, job: Job) -> int:
        """Queue a job, and return the id that its events will carry."""
        job_id, pickled = next(self._ids), pickle.dumps(job)
        self._queue.append(
            Assignment(job_id, pickled, self.threads, Path.cwd(), self._shared_folder)
        )
        self._assign_jobs()
        return job_id

    def cancel(self, job_id: int, grace: float = 30) -> None:
        """Stop a job at its next report of progress or scores, which keeps its worker.

        The job still gets an ``Ended`` event. If it finishes first, that has its result.

        Args:
            grace: The seconds after which the worker is killed, if the job has not stopped.
        """
        for assignment in [queued for queued in self._queue if queued.job_id == job_id]:
            self._queue.remove(assignment)
            self._events.append(Ended(job_id, cancelled=True))
        for worker in self._workers:
            if worker.assignment and worker.assignment.job_id == job_id:
                worker.send(Cancellation(job_id))
                worker.kill_at = min(worker.kill_at, time.monotonic() + grace)

    def wait(self, timeout: float | None = None) -> list[Event]:
        """Return new events as soon as there are any.

        The list is empty after ``timeout`` seconds without one, or if no job is unfinished.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self.unfinished and not self._events:
            self._assign_jobs()
            until = min([deadline, *(worker.kill_at for worker in self._workers)])
            seconds = None if until == math.inf else max(0.0, until - time.monotonic())
            senders = self._wait_for_workers(seconds)
            for worker in list(self._workers):
                if worker in senders:
                    self._receive_from(worker)
                elif worker.assignment and worker.kill_at <= time.monotonic():
                    self._remove(worker)
                    self._events.append(Ended(worker.assignment.job_id, cancelled=True))
            if time.monotonic() >= deadline:
                break
        self._assign_jobs()
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        """End every worker, and drop the jobs that are unfinished."""
        self._queue.clear()
        for worker in list(self._workers):
            self._remove(worker)

    def _assign_jobs(self) -> None:
        free = [worker for worker in self._workers if worker.assignment is None]
        while len(free) < len(self._queue) and len(self._workers) < self.max_workers:
            free.append(self._start_worker())
            self._workers.append(free[-1])
        for worker in free:
            if worker.is_ready and self._queue:
                worker.assignment = self._queue.popleft()
                worker.send(worker.assignment)

    def _receive_from(self, worker: Worker) -> None:
        try:
            event = worker.receive()
        except WorkerDiedError as error:
            self._handle_crash(worker, str(error))
            return
        if event is not None:
            self._events.append(event)
        if isinstance(event, Ended):
            worker.assignment, worker.kill_at = None, math.inf
            if event.error and event.error_type is None:
                self._remove(worker)  # an unforeseen error may have left its GPU unusable

    def _handle_crash(self, worker: Worker, error: str) -> None:
        self._remove(worker)
        lost = worker.assignment
        if not worker.is_ready and self._queue:
            lost = self._queue.popleft()  # or workers that cannot start would be tried for ever
        if lost is None:
            return
        if worker.kill_at < math.inf:
            self._events.append(Ended(lost.job_id, cancelled=True))
        elif self._retry_after_crash and lost.job_id not in self._retried:
            self._retried.add(lost.job_id)
            self._queue.appendleft(lost)
        else:
            self._events.append(Ended(lost.job_id, error=error))

    def _remove(self, worker: Worker) -> None:
        worker.kill()
        self._workers.remove(worker)
