"""Runs a command, and measures its time and memory."""

from __future__ import annotations

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.25


class RunFailedError(Exception):
    """A contender's command ended with an error."""


def watch(command: list[object], out: Path, source: Path | None = None) -> dict[str, float | None]:
    """Run a command that writes to the folder ``out``, with its output in a log beside that.

    Args:
        source: A folder to import from before any other.

    Returns:
        Its wall time and CPU time, the seconds until ``out/model`` first existed, and the peak of
        the summed resident memory of its processes. That sum counts shared pages more than once.
    """
    log, start, saved, peak = out.with_suffix(".log"), time.monotonic(), None, 0
    used = _cpu_seconds()
    with log.open("wb") as file:
        env = os.environ | ({"PYTHONPATH": str(source)} if source else {})
        words = list(map(str, command))
        process = psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT, env=env)
        status = None
        while status is None:
            peak = max(peak, _resident_bytes(process))
            with suppress(psutil.TimeoutExpired):
                status = process.wait(_POLL_SECONDS)
            if saved is None and (out / "model").exists():
                saved = round(time.monotonic() - start, 1)
    if status:
        last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        raise RunFailedError(f"{last} (exit status {status}, see {log})")
    return {
        "seconds": round(time.monotonic() - start, 1),
        "cpu_seconds": round(_cpu_seconds() - used, 1),
        "first_model_seconds": saved,
        "peak_gb": round(peak / 1e9, 2),
    }


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _resident_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total
