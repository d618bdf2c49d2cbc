"""The worker's side of a runner: it receives jobs, does them, and sends their events back."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import sys
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.study.runner.events import Ended, Evaluated, Progressed
from torchdrop.training.reporter import Reporter, StopRun

_SECONDS_BETWEEN_PROGRESS = 1


@dataclass(frozen=True)
class Assignment:
    """The message that gives a worker a job."""

    job_id: int
    pickled_job: bytes
    threads: int
    directory: Path
    """The caller's working directory, from which relative paths start."""
    shared_folder: Path


@dataclass(frozen=True)
class Cancellation:
    """The message that asks a worker to stop a job."""

    job_id: int


class Connection(Protocol):
    """A worker's link to its runner. The methods are those of a ``multiprocessing`` pipe."""

    def recv(self) -> Any: ...
    def poll(self) -> bool: ...
    def send_bytes(self, pickled_event: bytes, /) -> None: ...


def serve(connection: Connection) -> None:
    """Do jobs, one after another, until the process is ended."""
    while True:
        message = connection.recv()
        if isinstance(message, Assignment):  # a cancellation may come after its job has ended
            perform(message, connection)
            _release_memory()


def _release_memory() -> None:
    gc.collect()  # a Trainer is part of a cycle, and holds its model and optimiser
    # glibc keeps freed pages, about 0.4 GB after a small run. Other C libraries lack this call.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def perform(assignment: Assignment, connection: Connection) -> None:
    """Do one job and send its events. Errors are sent too, since other jobs can go on."""
    job_id = assignment.job_id
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchdropWarning)
        try:
            _set_up(assignment)
            job = pickle.loads(assignment.pickled_job)
            ended = Ended(job_id, result=job(_EventSender(job_id, connection)))
        except StopRun:
            ended = Ended(job_id, cancelled=True)
        except TorchdropError as error:
            ended = Ended(job_id, error=str(error), error_type=type(error))
        except Exception as error:
            ended = Ended(job_id, error=_describe(error))
    messages = (str(w.message) for w in caught if issubclass(w.category, TorchdropWarning))
    try:
        pickled = pickle.dumps(replace(ended, warnings=tuple(dict.fromkeys(messages))))
    except Exception as error:
        cause = ended.error or f"Its result cannot be pickled. {_describe(error)}"
        pickled = pickle.dumps(Ended(job_id, error=cause))
    connection.send_bytes(pickled)


def _set_up(assignment: Assignment) -> None:
    import torch  # not before the worker has been given its GPU

    for folder in assignment.directory / assignment.shared_folder, assignment.directory:
        if not folder.is_dir():
            raise TorchdropError(
                f"A worker cannot see {folder}. The data and --out must be on a disk that all "
                "machines share, at the same path."
            )
    os.chdir(assignment.directory)
    torch.set_num_threads(assignment.threads)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


class _EventSender(Reporter):
    """Sends a job's reports to the runner, and raises ``StopRun`` once the job is cancelled."""

    def __init__(self, job_id: int, connection: Connection) -> None:
        self._job_id, self._connection = job_id, connection
        self._next_progress = 0.0

    def progress(self, step: int, steps: int) -> None:
        if time.monotonic() >= self._next_progress or step == steps:
            self._next_progress = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
            self._connection.send_bytes(pickle.dumps(Progressed(self._job_id, step, steps)))
        self._stop_if_cancelled()

    def evaluated(self, step: int, steps: int, scores: dict[str, float | None]) -> None:
        self._connection.send_bytes(pickle.dumps(Evaluated(self._job_id, step, steps, scores)))
        self._stop_if_cancelled()

    def _stop_if_cancelled(self) -> None:
        while self._connection.poll():
            if self._connection.recv() == Cancellation(self._job_id):
                raise StopRun
