import pickle

import pytest
import torch

from tests.in_process import InThisProcess
from torchdrop.study.fitting import plan, trials
from torchdrop.study.runner.local import LocalRunner
from torchdrop.study.runner.worker import perform


class Jobs(list):
    """The jobs that were done. ``before`` is called with each, and ``after`` when it has ended."""

    before = after = staticmethod(lambda job: None)

    def of(self, kind):
        return [job for job in self if isinstance(job, kind)]


@pytest.fixture
def jobs(monkeypatch):
    done = Jobs()

    class Worker(InThisProcess):
        def send(self, assignment):
            if hasattr(assignment, "pickled_job"):
                done.before(job := pickle.loads(assignment.pickled_job))
                done.append(job)
                perform(assignment, self)
                done.after(job)

    def with_events(runner, timeout):
        return [worker for worker in runner._workers if worker.events]

    monkeypatch.setattr(LocalRunner, "_start_worker", lambda runner: Worker(None))
    monkeypatch.setattr(LocalRunner, "_wait_for_workers", with_events)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.setattr(trials, "MOST_TRIALS", 4)
    monkeypatch.setattr(plan, "_MOST_HELD_OUT_ROWS", 48)  # two folds of twelve rows
    monkeypatch.setattr("torchdrop.study.fitting.finishing._MOST_MEMBERS", 2)
    monkeypatch.setattr("torchdrop.study.fitting.analysis._RESAMPLES", 10)
    yield done
    torch.set_num_threads(1)
