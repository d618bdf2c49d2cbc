"""A runner whose workers are processes on this machine."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import cast

import joblib
import psutil

from torchdrop.study.runner.events import Event
from torchdrop.study.runner.pool import Runner, Worker, WorkerDiedError
from torchdrop.study.runner.worker import Assignment, perform, release_memory

_SECONDS_TO_STOP = 3
_CGROUP = Path("/sys/fs/cgroup")


class LocalRunner(Runner):
    """Spreads its workers evenly over this machine's GPUs, if it has any."""

    def capacity(self) -> int:
        """Return one for each GPU, or else as many as the cores and the memory allow.

        A worker is taken to need twice this process's peak memory, so ask after a training step.
        """
        from torchdrop.training.hardware import choose_device

        if choose_device() != "cpu":
            return max(1, len(_visible_gpus()))
        by_memory = _free_memory() // (2 * _peak_memory())
        return max(1, min(joblib.cpu_count() // self.threads, by_memory))

    def _start_worker(self) -> Worker:
        in_use = Counter(worker.gpu for worker in self._processes())
        return _Process(min(_visible_gpus(), key=in_use.__getitem__, default=None))

    def _wait_for_workers(self, timeout: float | None) -> list[Worker]:
        readable = wait([worker.pipe for worker in self._processes()], timeout)
        return [worker for worker in self._processes() if worker.pipe in readable]

    def _processes(self) -> list[_Process]:
        return cast("list[_Process]", self._workers)


class _Process(Worker):
    def __init__(self, gpu: str | None) -> None:
        context = multiprocessing.get_context("spawn")
        self.gpu = gpu
        self.pipe, workers_end = context.Pipe()
        self._process = context.Process(target=_worker_main, args=(workers_end, gpu))
        # Or the worker would import the caller's script, and so run it again.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            with _ctrl_c_held_back():
                self._process.start()
        finally:
            sys.modules["__main__"] = main
        workers_end.close()

    def send(self, assignment: Assignment) -> None:
        with suppress(OSError):
            self.pipe.send(assignment)

    def receive(self) -> Event:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.kill()
            raise WorkerDiedError(
                f"Its process died, with status {self._process.exitcode}. If memory ran out, "
                "lower --jobs."
            ) from None

    def kill(self) -> None:
        self._process.terminate()
        self._process.join(_SECONDS_TO_STOP)
        self._process.kill()
        self._process.join()
        self.pipe.close()


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A new process inherits this, so Ctrl-C cannot reach it while it is still importing."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # which lets Ctrl-C through again when it first starts
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _worker_main(pipe: Connection, gpu: str | None) -> None:
    # Or the processes of --workers would be spawned too, and import torch again in each epoch.
    multiprocessing.set_start_method(None, force=True)
    if gpu is not None:
        os.environ.update(CUDA_VISIBLE_DEVICES=gpu, HIP_VISIBLE_DEVICES=gpu)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a clean exit releases semaphores
    sys.unraisablehook = _unless_exiting
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent has closed the pipe
        while True:
            perform(pipe.recv(), pipe.send_bytes)
            release_memory()


def _unless_exiting(unraisable: sys.UnraisableHookArgs) -> None:
    """SIGTERM may land in a finaliser, whose ``SystemExit`` Python would print and ignore."""
    if unraisable.exc_type is not SystemExit:
        sys.__unraisablehook__(unraisable)


def _exit_with_parent() -> None:
    """Keep a killed parent's workers from training on, with their folders locked."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _free_memory() -> int:
    """Return the bytes left on the machine, or under a container's limit, which psutil ignores."""
    free = psutil.virtual_memory().available
    for limit, used in ("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"):
        with suppress(OSError, ValueError, KeyError):  # the other cgroup version, or no limit
            lines = (_CGROUP / limit).with_name("memory.stat").read_text().splitlines()
            in_use = int(dict(map(str.split, lines))[used])
            free = min(free, int((_CGROUP / limit).read_text()) - in_use)
    return free


def _peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _visible_gpus() -> list[str]:
    """Return this process's GPUs, as ``CUDA_VISIBLE_DEVICES`` or ROCm's variable names them.

    ``ROCR_VISIBLE_DEVICES`` stays as it is, since both count within the GPUs that it leaves.
    """
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.version.hip:
        named = os.environ.get("HIP_VISIBLE_DEVICES", named)
    return named.split(",")[:count] if named else [str(i) for i in range(count)]
