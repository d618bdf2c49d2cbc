"""Runs jobs in worker processes, on this machine or on Ray. It knows nothing of any study.

>>> with open_runner(out) as runner:
...     runner.max_workers = runner.capacity()
...     runner.submit(TrainingJob(settings, out / "first", corpus.digest()))
...     while runner.unfinished:
...         for event in runner.wait(timeout=1):
...             print(event)

A job is any picklable function of a ``Reporter``, with a picklable result.
"""

from __future__ import annotations

from pathlib import Path

from torchdrop.study.runner.cluster import RayRunner
from torchdrop.study.runner.local import LocalRunner
from torchdrop.study.runner.pool import Runner


def open_runner(shared_folder: Path, threads: int = 1, ray: str | None = None) -> Runner:
    """Return a runner, to be used in a ``with`` block.

    Args:
        shared_folder: An existing folder that every worker must see, as jobs write below it.
        threads: The CPU threads of each worker.
        ray: A Ray cluster's address. Without it, the workers are processes on this machine.

    Raises:
        TorchdropError: If Ray is not installed, or cannot be reached.
    """
    if ray is None:
        return LocalRunner(shared_folder, threads)
    return RayRunner(ray, shared_folder, threads)
