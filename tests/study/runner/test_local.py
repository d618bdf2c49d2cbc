import subprocess
import sys

import psutil
import pytest

from tests.study.runner import jobs
from tests.study.runner.jobs import finish, outcome
from torchdrop.errors import NothingDropsError
from torchdrop.study.runner import local, open_runner
from torchdrop.study.runner.events import Ended

pytestmark = pytest.mark.xdist_group("local runner")


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """One runner for all tests, since a worker takes seconds to start."""
    with open_runner(tmp_path_factory.mktemp("shared")) as runner:
        yield runner


def test_progress_notes_and_warnings_come_back_before_the_result(runner):
    jobs.check_events(runner)


def test_a_job_leaves_its_worker_for_the_next(runner):
    jobs.check_keeping_workers(runner)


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


def test_waiting_times_out_and_closing_kills_a_job_that_is_stuck(runner):
    worker = outcome(runner, jobs.process_id).result
    jobs.check_timing_out(runner)
    runner.close()
    assert not psutil.pid_exists(worker)


def pretend_gpus(monkeypatch, rocm, variables):
    monkeypatch.setattr("torch.version.hip", rocm)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for kind in "CUDA", "HIP", "ROCR":
        monkeypatch.delenv(f"{kind}_VISIBLE_DEVICES", raising=False)
    for kind, value in variables.items():
        monkeypatch.setenv(f"{kind}_VISIBLE_DEVICES", value)


@pytest.mark.parametrize(
    ("rocm", "variables", "gpus"),
    [
        (None, {}, ["0", "1"]),
        (None, {"CUDA": "2,4", "HIP": "3,5"}, ["2", "4"]),
        ("6.4", {"CUDA": "2,4"}, ["2", "4"]),
        ("6.4", {"CUDA": "2,4", "HIP": "3,5"}, ["3", "5"]),
        ("6.4", {"ROCR": "6,7"}, ["0", "1"]),
        ("6.4", {"ROCR": "5,6,7", "HIP": "0,2"}, ["0", "2"]),
    ],
)
def test_gpus_are_named_by_the_variable_that_chose_them(monkeypatch, rocm, variables, gpus):
    pretend_gpus(monkeypatch, rocm, variables)
    assert local._visible_gpus() == gpus


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({}, 16),
        ({"memory.max": "max", "memory.stat": "anon 100"}, 16),
        ({"memory.max": "700", "memory.stat": "anon 100\nfile 500"}, 3),
        ({"memory/memory.limit_in_bytes": "700", "memory/memory.stat": "total_rss 300"}, 2),
        ({"memory.max": "150", "memory.stat": "anon 100"}, 1),
    ],
)
def test_capacity_keeps_within_a_containers_memory(tmp_path, monkeypatch, files, workers):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(local, "_CGROUP", tmp_path)
    monkeypatch.setattr(local, "_peak_memory", lambda: 100)
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    assert open_runner(tmp_path).capacity() == workers


def test_jobs_run_side_by_side_on_a_gpu_each_and_closing_ends_them(tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, "6.4", {"HIP": "3,5"})
    before = set(psutil.Process().children())
    with open_runner(tmp_path) as runner:
        runner.max_workers = 2
        runner.submit(jobs.endless)
        second = runner.submit(jobs.gpu_variables)
        ends = []
        while not ends:
            ends = [event for event in runner.wait() if isinstance(event, Ended)]
        assert [ended.job_id for ended in ends] == [second] and runner.unfinished == 1
        assert ends[0].result == {"CUDA_VISIBLE_DEVICES": "5", "HIP_VISIBLE_DEVICES": "5"}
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
