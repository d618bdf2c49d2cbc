import json
import pickle
from collections import deque

import pytest

from torchdrop.cli import main
from torchdrop.study.comparison import outputs
from torchdrop.study.comparison.plan import RunId
from torchdrop.study.runner.local import LocalRunner
from torchdrop.study.runner.pool import Worker
from torchdrop.study.runner.worker import perform


class InThisProcess(Worker):
    """Does a job as soon as it is sent. It is both ends of the connection."""

    def __init__(self, runs):
        self.runs, self.events = runs, deque()

    def send(self, assignment):
        settings = pickle.loads(assignment.pickled_job).settings
        fold = settings.held_fold[0] if settings.fold else None
        self.runs.append(RunId(settings.method, settings.seed, fold))
        perform(assignment, self)

    def receive(self):
        return self.events.popleft()

    def kill(self):
        self.events.clear()

    def poll(self):
        return False

    def send_bytes(self, event):
        self.events.append(pickle.loads(event))


@pytest.fixture
def performed(monkeypatch):
    """The runs that were done. They stay in this process, as a worker takes seconds to start."""
    import torch

    def with_events(runner, timeout):
        return [worker for worker in runner._workers if worker.events]

    runs, threads = [], torch.get_num_threads()
    monkeypatch.setattr(LocalRunner, "_start_worker", lambda runner: InThisProcess(runs))
    monkeypatch.setattr(LocalRunner, "_wait_for_workers", with_events)
    yield runs
    torch.set_num_threads(threads)


@pytest.fixture
def compare(setups, tmp_path, performed, monkeypatch):
    """Runs the command on the tiny BERT, and gives its comparison.json. It draws no plots."""
    monkeypatch.setattr(outputs, "write_report", lambda comparison, out: out / "report.html")

    def compare(*flags, family="bert", status=0):
        out, setup = tmp_path / "out", setups[family]
        shared = ["--model", setup.model, "--train", setup.train, "--max-steps", 4, "--lr", 3e-3]
        arguments = ["compare", *shared, "--precision", "fp32", "--out", out, *flags]
        assert main(list(map(str, arguments))) == status
        return None if status else json.loads((out / "comparison.json").read_text())

    return compare
