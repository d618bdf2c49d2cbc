"""The caller's side of a runner: a queue of jobs, and the workers that take them."""

from __future__ import annotations

import pickle
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, Self

from torchdrop.study.runner.events import Ended, Event
from torchdrop.study.runner.worker import Assignment
from torchdrop.training.reporter import Reporter

Job = Callable[[Reporter], Any]


class WorkerDiedError(Exception):
    """A worker's process is gone. The message becomes the error of its job."""


class Worker(ABC):
    """A runner's handle on one worker process."""

    is_ready = True
    """False while the worker waits for a place on a cluster."""
    assignment: Assignment | None = None

    @abstractmethod
    def send(self, assignment: Assignment) -> None:
        """Send a job. If the worker has died, the next ``receive`` says so."""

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
        return len(self._queue) + sum(worker.assignment is not None for worker in self._workers)

    def submit(self, job: Job) -> int:
        """Queue a job, and return the id that its events will carry."""
        job_id, pickled = next(self._ids), pickle.dumps(job)
        self._queue.append(
            Assignment(job_id, pickled, self.threads, Path.cwd(), self._shared_folder)
        )
        self._assign_jobs()
        return job_id

    def wait(self, timeout: float | None = None) -> list[Event]:
        """Return new events as soon as there are any.

        The list is empty after ``timeout`` seconds without one, or if no job is unfinished.
        """
        started = time.monotonic()
        events: list[Event] = []
        self._assign_jobs()  # max_workers may have grown
        while self.unfinished and not events:
            left = None if timeout is None else max(0.0, started + timeout - time.monotonic())
            if not (senders := self._wait_for_workers(left)):
                break
            events = [event for event in map(self._receive_from, senders) if event is not None]
            self._assign_jobs()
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

    def _receive_from(self, worker: Worker) -> Event | None:
        try:
            event = worker.receive()
        except WorkerDiedError as error:
            return self._handle_crash(worker, str(error))
        if isinstance(event, Ended):
            worker.assignment = None
            if event.error and event.error_type is None:
                self._remove(worker)  # an unforeseen error may have left its GPU unusable
        return event

    def _handle_crash(self, worker: Worker, error: str) -> Ended | None:
        self._remove(worker)
        lost = worker.assignment
        if not worker.is_ready and self._queue:
            lost = self._queue.popleft()  # or workers that cannot start would be tried for ever
        if lost and self._retry_after_crash and lost.job_id not in self._retried:
            self._retried.add(lost.job_id)
            self._queue.appendleft(lost)
            return None
        return None if lost is None else Ended(lost.job_id, error=error)

    def _remove(self, worker: Worker) -> None:
        worker.kill()
        self._workers.remove(worker)
