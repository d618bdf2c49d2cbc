"""Hands a fit's jobs to the runner, and shows the budget's progress while it waits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.study.fitting.store import FitFolder
from torchdrop.study.runner.events import Ended, Evaluated
from torchdrop.study.runner.pool import Job, Runner
from torchdrop.training.reporter import Reporter

_SECONDS_BETWEEN_SAVES = 5


class Dispatcher:
    """Calls a function when each job ends.

    Attributes:
        notes: The jobs' warnings, once each.
    """

    def __init__(
        self, runner: Runner, folder: FitFolder, budget: float, reporter: Reporter
    ) -> None:
        self.runner, self.budget, self.notes = runner, budget, list[str]()
        self._folder, self._reporter = folder, reporter
        self._on_end: dict[int, Callable[[Ended], None]] = {}
        self._on_score: dict[int, Callable[[Evaluated], None]] = {}
        self._saved_at, self._shown = folder.spent, -1

    @property
    def left(self) -> float:
        """The seconds that are left of the budget."""
        return self.budget - self._folder.spent

    @property
    def has_free_worker(self) -> bool:
        return len(self._on_end) < self.runner.max_workers

    @property
    def is_idle(self) -> bool:
        return not self._on_end

    def use_one_worker(self) -> None:
        """From now on, give each job the threads of all workers."""
        self.runner.threads *= self.runner.max_workers
        self.runner.max_workers = 1

    def submit(
        self,
        job: Job,
        on_end: Callable[[Ended], None],
        on_score: Callable[[Evaluated], None] | None = None,
    ) -> int:
        job_id = self.runner.submit(job)
        self._on_end[job_id] = on_end
        if on_score is not None:
            self._on_score[job_id] = on_score
        return job_id

    def wait(self) -> None:
        """Handle the next events, waiting a second at most."""
        for event in self.runner.wait(timeout=1):
            if isinstance(event, Evaluated) and event.job_id in self._on_score:
                self._on_score[event.job_id](event)
            elif isinstance(event, Ended):
                self._on_score.pop(event.job_id, None)
                self._on_end.pop(event.job_id)(event)
        self._tick()

    def run(self, jobs: list[Job], overtime: float | None = None) -> list[Ended]:
        """Do some jobs, and return how each ended.

        Args:
            overtime: They are cancelled this many seconds after the budget's end. None never does.
        """
        ended: dict[int, Ended] = {}
        ids = [self.submit(job, lambda end: ended.__setitem__(end.job_id, end)) for job in jobs]
        while len(ended) < len(ids):
            self.wait()
            if overtime is not None and self.left < -overtime:
                for job_id in set(ids) - ended.keys():
                    self.runner.cancel(job_id, grace=1)
        return [ended[job_id] for job_id in ids]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self._reporter.note(text)

    def _tick(self) -> None:
        spent = self._folder.spent
        if spent - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._folder.save()
            self._saved_at = spent
        if (second := int(min(spent, self.budget))) > self._shown:
            self._shown = second
            self._reporter.progress(second, int(self.budget))


def result_of(ended: Ended) -> Any:
    """Return a job's result, or raise its error."""
    if ended.error is not None:
        raise TorchdropError(ended.error)
    return ended.result
