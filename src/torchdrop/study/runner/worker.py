"""The worker's side of a runner: it does a job, and sends its events back."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.study.runner.events import Ended, Progressed
from torchdrop.training.reporter import Reporter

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


def perform(assignment: Assignment, send: Callable[[bytes], None]) -> None:
    """Do one job and send its pickled events. Errors are sent too, since other jobs can go on."""
    job_id = assignment.job_id
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchdropWarning)
        try:
            _set_up(assignment)
            job = pickle.loads(assignment.pickled_job)
            ended = Ended(job_id, result=job(_EventSender(job_id, send)))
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
    send(pickled)


def release_memory() -> None:
    """Give back what the last job held, before the worker waits for the next."""
    gc.collect()  # reference cycles may hold a model and its optimiser
    # glibc keeps freed pages, about 0.4 GB after a small run. Other C libraries lack this call.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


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
    """Sends a job's progress at once. Its notes join its warnings, which are sent at its end."""

    def __init__(self, job_id: int, send: Callable[[bytes], None]) -> None:
        self._job_id, self._send = job_id, send
        self._next_progress = 0.0

    def note(self, text: str) -> None:
        warnings.warn(text, TorchdropWarning, stacklevel=2)

    def progress(self, step: int, steps: int) -> None:
        if time.monotonic() >= self._next_progress or step == steps:
            self._next_progress = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
            self._send(pickle.dumps(Progressed(self._job_id, step, steps)))
