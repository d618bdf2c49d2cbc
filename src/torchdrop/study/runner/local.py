"""Spreads runs over this machine. Each worker is a process, so a crash costs one run."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import joblib
import psutil

from torchdrop.study.runner.jobs import Ending, Event, Job, perform

_SECONDS_TO_STOP = 3


def capacity(threads: int) -> int:
    """How many runs fit at once: one for each GPU, or as many as the cores and the memory allow.

    This process has taken a training step by now, so a worker will be about as large.
    """
    from torchdrop.training.hardware import choose_device

    if choose_device() != "cpu":
        return max(1, len(gpus()))
    by_memory = psutil.virtual_memory().available // (2 * _peak_memory())
    return max(1, min(joblib.cpu_count() // threads, by_memory))


def _peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def gpus() -> list[str]:
    """The CUDA devices that this process may use, as ``CUDA_VISIBLE_DEVICES`` names them."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(i) for i in range(count)]


def _serve(pipe: Any, gpu: str | None) -> None:
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # which gives back its semaphores
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError):
        while True:
            pipe.send(perform(pipe.recv(), pipe.send))


def _end_with_parent() -> None:
    """Or a killed comparison's workers would train on, and hold their folders against a resume."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _Worker:
    def __init__(self, gpu: str | None, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.gpu, (self.pipe, theirs) = gpu, context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, gpu))
        self.process.start()
        theirs.close()
        self.give(job)

    def give(self, job: Job) -> None:
        self.job = job
        with suppress(OSError):  # if it has died, `hear` says so
            self.pipe.send(job)

    def hear(self) -> float | Ending:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.stop()
            return Ending(
                f"Its process died, with status {self.process.exitcode}. If memory ran out, "
                "lower --jobs."
            )

    def stop(self) -> None:
        self.process.terminate()
        self.process.join(_SECONDS_TO_STOP)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_locally(jobs: Sequence[Job], at_once: int) -> Generator[Event, None, None]:
    waiting = deque(jobs)
    devices: Sequence[str | None] = gpus() or (None,)
    workers: list[_Worker] = []
    try:
        for i in range(min(at_once, len(waiting))):
            workers.append(_Worker(devices[i % len(devices)], waiting.popleft()))
        while workers:
            ready = wait([worker.pipe for worker in workers])
            for worker in [worker for worker in workers if worker.pipe in ready]:
                news = worker.hear()
                yield worker.job, news
                if not isinstance(news, Ending):
                    continue
                if waiting and news.error is None:
                    worker.give(waiting.popleft())
                    continue
                worker.stop()  # a failure may have left its device unusable
                workers.remove(worker)
                if waiting:
                    workers.append(_Worker(worker.gpu, waiting.popleft()))
    finally:
        for worker in workers:
            worker.stop()
