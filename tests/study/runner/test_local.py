import subprocess
import sys

import psutil
import pytest

from tests.study.runner import jobs
from tests.study.runner.jobs import finish, outcome
from torchdrop.errors import NothingDropsError
from torchdrop.study.runner import open_runner
from torchdrop.study.runner.events import Ended

pytestmark = pytest.mark.xdist_group("local runner")


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """One runner for all tests, since a worker takes seconds to start."""
    with open_runner(tmp_path_factory.mktemp("shared")) as runner:
        yield runner


def test_progress_scores_and_warnings_come_back_before_the_result(runner):
    jobs.check_events(runner)


def test_a_cancelled_job_leaves_its_worker_for_the_next(runner):
    jobs.check_cancelling(runner)


def test_only_an_unforeseen_error_replaces_the_worker(runner):
    worker = outcome(runner, jobs.process_id).result
    ended = outcome(runner, jobs.refused)
    assert (ended.error, ended.error_type) == ("Nothing drops.", NothingDropsError)
    assert outcome(runner, jobs.process_id).result == worker
    ended = outcome(runner, jobs.broken)
    assert (ended.error, ended.error_type) == ("ValueError: a bug", None)
    assert not psutil.pid_exists(worker)


def test_a_result_that_cannot_be_sent_is_an_error(runner):
    assert "result cannot be pickled" in outcome(runner, jobs.unpicklable).error


def test_a_worker_that_dies_costs_one_run(runner):
    for job in jobs.fatal, jobs.fatal, jobs.process_id:
        runner.submit(job)
    *endings, last = finish(runner)
    assert [ending.error[:32] for ending in endings] == ["Its process died, with status 9."] * 2
    assert psutil.pid_exists(last.result)


def test_waiting_times_out_and_a_job_that_does_not_stop_is_killed(runner):
    worker = outcome(runner, jobs.process_id).result
    jobs.check_killing(runner)
    assert not psutil.pid_exists(worker)


def test_jobs_run_side_by_side_and_closing_ends_them(tmp_path):
    before = set(psutil.Process().children())
    with open_runner(tmp_path) as runner:
        runner.max_workers = 2
        runner.submit(jobs.endless)
        second = runner.submit(jobs.process_id)
        ends = []
        while not ends:
            ends = [event for event in runner.wait() if isinstance(event, Ended)]
        assert [ended.job_id for ended in ends] == [second] and runner.unfinished == 1
        started = set(psutil.Process().children()) - before
        workers = [child for child in started if "spawn_main" in " ".join(child.cmdline())]
    assert [worker.is_running() for worker in workers] == [False, False]


def test_a_worker_that_cannot_see_the_shared_folder_says_so(tmp_path):
    with open_runner(tmp_path / "elsewhere") as runner:
        assert "cannot see" in outcome(runner, jobs.process_id).error


def test_the_runner_imports_no_study():
    code = (
        "import importlib, pkgutil, sys, torchdrop.study.runner as runner\n"
        "for module in pkgutil.iter_modules(runner.__path__, runner.__name__ + '.'):\n"
        "    importlib.import_module(module.name)\n"
        "loaded = [name for name, module in sys.modules.items() if hasattr(module, '__file__')]\n"
        "print({m.split('.')[2] for m in loaded if m.startswith('torchdrop.study.')})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'runner'}"
