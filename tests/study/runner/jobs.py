"""Small jobs, in a module that workers can import, and checks that hold for every runner."""

import os
import time
import warnings
from functools import partial

from torchdrop.errors import NothingDropsError, TorchdropWarning
from torchdrop.study.runner.events import Ended, Evaluated, Progressed


def process_id(reporter):
    return os.getpid()


def three_steps(reporter):
    for step in 1, 2, 3:
        reporter.progress(step, 3)
        reporter.evaluated(step, 3, {"accuracy": step / 4})
        warnings.warn("Check the data.", TorchdropWarning, stacklevel=1)
    return {"rows": 7}


def endless(reporter):
    while True:
        reporter.progress(1, 2)
        time.sleep(0.01)


def stuck(reporter):
    reporter.progress(1, 2)
    time.sleep(3600)


def refused(reporter):
    raise NothingDropsError("Nothing drops.")


def broken(reporter):
    raise ValueError("a bug")


def unpicklable(reporter):
    return lambda: None


def fatal(reporter):
    os._exit(9)


def fatal_once(marker, reporter):
    if not marker.exists():
        marker.touch()
        os._exit(9)
    return "second try"


def finish(runner):
    """Return all events up to the end of the last job."""
    events = []
    while runner.unfinished:
        events += (arrived := runner.wait(timeout=180))
        assert arrived
    return events


def outcome(runner, job):
    job_id = runner.submit(job)
    ended = finish(runner)[-1]
    assert ended.job_id == job_id
    return ended


def check_events(runner):
    job_id = runner.submit(three_steps)
    events = finish(runner)
    assert [event for event in events if isinstance(event, Evaluated)] == [
        Evaluated(job_id, step, 3, {"accuracy": step / 4}) for step in (1, 2, 3)
    ]
    assert events[0] == Progressed(job_id, 1, 3) and Progressed(job_id, 3, 3) in events
    assert events[-1] == Ended(job_id, result={"rows": 7}, warnings=("Check the data.",))
    assert runner.wait() == []


def check_cancelling(runner):
    worker = outcome(runner, process_id).result
    running, queued = runner.submit(endless), runner.submit(fatal)
    assert runner.wait()[0] == Progressed(running, 1, 2)  # while the job is under way
    runner.cancel(queued)
    runner.cancel(running)
    ends = [event for event in finish(runner) if isinstance(event, Ended)]
    assert ends == [Ended(queued, cancelled=True), Ended(running, cancelled=True)]
    runner.cancel(running)
    assert outcome(runner, process_id).result == worker


def check_killing(runner):
    job_id = runner.submit(stuck)
    assert runner.wait() == [Progressed(job_id, 1, 2)]
    assert runner.wait(timeout=0.05) == [] and runner.unfinished == 1
    runner.cancel(job_id, grace=0.05)
    assert runner.wait() == [Ended(job_id, cancelled=True)]


def check_retrying(runner, marker):
    """On a cluster, a job whose worker is lost gets one more try."""
    assert outcome(runner, partial(fatal_once, marker)).result == "second try"
    assert "Ray could not finish it" in outcome(runner, fatal).error
