"""A runner whose workers are Ray actors. The machines must share the data and the output folder."""

from __future__ import annotations

import logging
import os
import pickle
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

from torchdrop.errors import TorchdropError
from torchdrop.study.runner.events import Event
from torchdrop.study.runner.pool import Runner, Worker, WorkerDiedError
from torchdrop.study.runner.worker import Assignment, perform, release_memory


class RayRunner(Runner):
    """Connects to Ray until it is closed, unless this process is connected already.

    The address ``local`` starts a Ray of its own.
    """

    # A run whose machine is lost resumes from its checkpoint on another, once.
    _retry_after_crash = True

    def __init__(self, address: str, shared_folder: Path, threads: int) -> None:
        super().__init__(shared_folder, threads)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise TorchdropError("--ray needs Ray: pip install 'torchdrop[ray]'.") from None
        self._ray: Any = ray
        options = {"include_dashboard": False} if address == "local" else {}
        self._was_connected = ray.is_initialized()
        try:
            if not self._was_connected:
                self._ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise TorchdropError(
                f"Ray at {address!r} cannot be used. --ray takes the HOST:PORT that "
                f"`ray start --head` prints, auto, or local. The cause: {error}"
            ) from None
        gpus = int(ray.cluster_resources().get("GPU", 0) > 0)
        # One thread does the job, while the other waits for its next event.
        as_actor = self._ray.remote(num_cpus=threads, num_gpus=gpus, max_concurrency=2)
        self._actor_class = as_actor(_Actor)

    def capacity(self) -> int:
        """Return one for each of the cluster's GPUs, or else as many as its CPUs allow."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        if 0 < (most := max(node.get("CPU", 0) for node in nodes)) < self.threads:
            raise TorchdropError(f"No Ray node has more than {most:g} CPUs. Lower --threads.")
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        return gpus or max(1, sum(int(node.get("CPU", 0)) // self.threads for node in nodes))

    def close(self) -> None:
        try:
            super().close()
        finally:
            if not self._was_connected:
                self._ray.shutdown()

    def _start_worker(self) -> Worker:
        return _ActorHandle(self._ray, self._actor_class.remote())

    def _wait_for_workers(self, timeout: float | None) -> list[Worker]:
        workers = cast("list[_ActorHandle]", self._workers)
        awaited = [worker.next_event for worker in workers]
        self._ray.wait(awaited, timeout=timeout)
        arrived, _ = self._ray.wait(awaited, num_returns=len(awaited), timeout=0)
        return [worker for worker in workers if worker.next_event in arrived]


class _ActorHandle(Worker):
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor
        # A job must not wait on an actor for which the cluster may never have room.
        self.is_ready = False
        self.next_event = actor.ready.remote()

    def send(self, assignment: Assignment) -> None:
        self._actor.work.remote(assignment)

    def receive(self) -> Event | None:
        try:
            pickled = self._ray.get(self.next_event)
        except self._ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[-500:]
            raise WorkerDiedError(f"Ray could not finish it: {cause}") from None
        self.is_ready, self.next_event = True, self._actor.next_event.remote()
        return None if pickled is None else pickle.loads(pickled)

    def kill(self) -> None:
        self._ray.kill(self._actor)


class _Actor:
    """Does jobs on the cluster, and queues their events for the runner."""

    def __init__(self) -> None:
        self._events: SimpleQueue[bytes] = SimpleQueue()

    def ready(self) -> None:
        """Return once the cluster has found a place for this actor."""

    def work(self, assignment: Assignment) -> None:
        try:
            perform(assignment, self._events.put)
        except BaseException:
            os._exit(1)  # a job's sys.exit would end only this thread, and leave the runner waiting
        release_memory()

    def next_event(self) -> bytes:
        return self._events.get()
