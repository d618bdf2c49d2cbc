"""Small jobs, in a module that workers can import, and checks that hold for every runner."""

import os
import sys
import time
import warnings
from functools import partial

from torchdrop.errors import NothingDropsError, TorchdropWarning
from torchdrop.study.runner.events import Ended, Progressed


def process_id(reporter):
    return os.getpid()


def gpu_variables(reporter):
    return {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}


def three_steps(reporter):
    for step in 1, 2, 3:
        reporter.progress(step, 3)
        reporter.note("Cut 2 texts.")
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
        sys.exit(9)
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
    assert events[0] == Progressed(job_id, 1, 3) and Progressed(job_id, 3, 3) in events
    assert events[-1] == Ended(
        job_id, result={"rows": 7}, warnings=("Cut 2 texts.", "Check the data.")
    )
    assert runner.wait() == []


def check_keeping_workers(runner):
    assert outcome(runner, process_id).result == outcome(runner, process_id).result


def check_timing_out(runner):
    """It leaves the runner with a job that never ends."""
    job_id = runner.submit(stuck)
    assert runner.wait() == [Progressed(job_id, 1, 2)]  # while the job is under way
    assert runner.wait(timeout=0.05) == [] and runner.unfinished == 1


def check_retrying(runner, marker):
    """On a cluster, a job whose worker is lost gets one more try."""
    assert outcome(runner, partial(fatal_once, marker)).result == "second try"
    assert "Ray could not finish it" in outcome(runner, fatal).error
