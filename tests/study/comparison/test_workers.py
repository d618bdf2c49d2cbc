"""Real worker processes, a real kill, and a real Ray, against one plain comparison."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.own_plugins import SPEC, plugin_folder, write_plugins  # noqa: F401
from torchdrop.study.comparison.plan import RunId

pytestmark = pytest.mark.xdist_group("spreading")
TORCHDROP = [sys.executable, "-m", "torchdrop"]
FLAGS = ["--method", f"{SPEC}+unidrop+moredrop", "--seeds", "2", "--max-steps", "20"]
RUNNER_CHECKS = """
import ray, sys
from pathlib import Path
from tests.study.runner import jobs
from torchdrop.study.runner import open_runner

ray.init(sys.argv[1])  # a script's own connection is used, and stays open
with open_runner(Path.cwd(), ray=sys.argv[1]) as runner:
    jobs.check_events(runner)
    jobs.check_keeping_workers(runner)
    jobs.check_retrying(runner, Path(sys.argv[2]))
    jobs.check_timing_out(runner)
assert ray.is_initialized()
"""
LOCAL_CHECKS = """
from pathlib import Path
from tests.study.runner import jobs
from torchdrop.study.runner import open_runner

with open_runner(Path.cwd(), ray="local") as runner:
    assert runner.capacity() >= 1
    jobs.check_events(runner)
"""


def command(setup, out, *more):
    data = ["--model", setup.model, "--train", str(setup.train), "--lr", "3e-3"]
    return [*TORCHDROP, "compare", *data, *FLAGS, "--precision", "fp32", "--out", str(out), *more]


def outcome(out):
    arms = json.loads((out / "comparison.json").read_text())["arms"]
    weights = {f.relative_to(out): f.read_bytes() for f in out.rglob("model.safetensors")}
    assert len(weights) == 7
    return [(arm["scores"], arm["interval"], arm["log_loss"]) for arm in arms], weights


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_comparison_resumes_on_ray_and_ends_as_an_unbroken_one(
    setups,
    compare,
    tmp_path,
    ray,
    plugin_folder,  # noqa: F811
):
    """One arm has a user's methods, so every kind of worker must load the plugins too."""
    address, environment = ray
    plugins = write_plugins(plugin_folder)
    compare(*FLAGS, *plugins)
    out = tmp_path / "broken"
    first = RunId("default", 0).path(out) / "result.json"
    parent = psutil.Popen(command(setups["bert"], out, *plugins, "--jobs", "2"), env=environment)
    try:
        until(lambda: first.exists() or parent.poll() is not None)
        workers = parent.children()
    finally:
        parent.kill()
        parent.wait()
    until(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers), 30)
    written = first.stat().st_mtime_ns
    assert len(list(out.rglob("seed-?/result.json"))) < 5

    # The cluster has one CPU, so the second worker never starts, and no run may wait for it.
    on_ray = command(setups["bert"], out, *plugins, "--ray", address, "--jobs", "2")
    subprocess.run(on_ray, env=environment, check=True)
    assert first.stat().st_mtime_ns == written
    assert outcome(out) == outcome(tmp_path / "out")

    checks = [sys.executable, "-c", RUNNER_CHECKS, address, tmp_path / "crashed"]
    subprocess.run(checks, env=environment, check=True)


def test_ray_local_starts_a_ray_of_its_own_and_leaves_no_process(ray_environment):
    marked = ray_environment | {"STARTED_BY": secrets.token_hex()}
    subprocess.run([sys.executable, "-c", LOCAL_CHECKS], env=marked, check=True)

    def none_is_left():
        found = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
        return all(one.get("STARTED_BY") != marked["STARTED_BY"] for one in found)

    until(none_is_left, 30)


@pytest.fixture
def ray_environment(tmp_path_factory, plugin_folder):  # noqa: F811
    """An environment in which Ray stays on the loopback address."""
    pytest.importorskip("ray")
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray asks the clouds' metadata services where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet["RAY_worker_niceness"] = "0"  # or tests that run beside this one starve its workers
    environment = {**os.environ, **quiet, "HOME": str(home), "RAY_AUTH_TOKEN": secrets.token_hex()}
    paths = [plugin_folder, Path(__file__).parents[3], os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return environment


@pytest.fixture
def ray(ray_environment):
    """A head node on the loopback address, and the environment to reach it with."""
    environment = ray_environment
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    start += [f"--port={port}", "--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=0"]
    start += ["--include-dashboard=false", "--object-store-memory=100000000"]
    head = psutil.Popen(start, env=environment)
    yield f"127.0.0.1:{port}", environment
    for process in [*head.children(recursive=True), head]:
        if process.is_running():
            process.kill()
    head.wait()
