"""A worker that does its jobs in the test's own process."""

import pickle
from collections import deque

from torchdrop.study.comparison.plan import RunId
from torchdrop.study.runner.pool import Worker
from torchdrop.study.runner.worker import perform


class InThisProcess(Worker):
    """Does a job as soon as it is sent."""

    def __init__(self, runs):
        self.runs, self.events = runs, deque()

    def send(self, assignment):
        settings = pickle.loads(assignment.pickled_job).settings
        fold = settings.held_fold[0] if settings.fold else None
        self.runs.append(RunId(settings.method, settings.seed, fold))
        perform(assignment, lambda event: self.events.append(pickle.loads(event)))

    def receive(self):
        return self.events.popleft()

    def kill(self):
        self.events.clear()
