"""Spreads runs over a Ray cluster, whose machines share the data and the comparison's folder."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any, Self

from torchdrop.errors import TorchdropError
from torchdrop.study.runner.jobs import Ending, Event, Job, perform


class Cluster:
    """Connected for the length of a ``with``. The address ``local`` starts a Ray of its own."""

    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise TorchdropError("--ray needs Ray: pip install 'torchdrop[ray]'.") from None
        self._ray: Any = ray
        self._address = address

    def __enter__(self) -> Self:
        own = {"include_dashboard": False} if self._address == "local" else {}
        try:
            self._ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False, **own)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise TorchdropError(
                f"Ray at {self._address!r} cannot be used. --ray takes the HOST:PORT that "
                f"`ray start --head` prints, auto, or local. The cause: {error}"
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._ray.shutdown()

    def capacity(self, threads: int) -> int:
        """How many runs fit at once: one for each GPU, if there are any."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        if 0 < (most := max(node.get("CPU", 0) for node in nodes)) < threads:
            raise TorchdropError(f"No Ray node has more than {most:g} CPUs. Lower --threads.")
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        return gpus or max(1, sum(int(node.get("CPU", 0)) // threads for node in nodes))

    def run(self, jobs: Sequence[Job], at_once: int) -> Generator[Event, None, None]:
        ray, waiting = self._ray, deque(jobs)
        gpus = int(ray.cluster_resources().get("GPU", 0) > 0)
        # A run whose machine is lost goes on from its checkpoint elsewhere, once.
        task = ray.remote(num_gpus=gpus, max_retries=1)(perform)
        running: dict[Any, Job] = {}
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.popleft()
                running[task.options(num_cpus=job.threads).remote(job)] = job
            (ended,), _ = ray.wait(list(running))
            try:
                ending = ray.get(ended)
            except ray.exceptions.RayError as error:
                ending = Ending(f"Ray could not finish it: {' '.join(str(error).split())[-500:]}")
            yield running.pop(ended), ending
