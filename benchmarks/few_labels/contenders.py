"""Runs each contender in a process of its own, and reads its score."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.few_labels.process import RunFailedError, watch
from benchmarks.few_labels.sets import Files, Set, read_csv, with_near_copies, write_csv
from benchmarks.few_labels.suites import PEERS

_TORCHDROP = (sys.executable, "-m", "torchdrop")


@dataclass(frozen=True)
class Job:
    set: Set
    files: Files
    budget: int
    """In seconds."""
    folder: Path
    """An empty folder for what the contender writes."""
    encoder: tuple[str, str] | None = None
    """The model that ``fit`` chose on these rows, and its prefix. The peers get the same."""
    released: Path | None = None
    """The ``src`` folder of an earlier release."""

    @property
    def out(self) -> Path:
        return self.folder / "out"


def _fit(job: Job, *flags: object, source: Path | None = None) -> dict[str, Any]:
    data = [job.files.train, "--test", job.files.scored, "--metric", job.set.metric]
    more = [*job.set.flags, *flags, "--budget", f"{job.budget}s", "--out", job.out]
    measured = watch([*_TORCHDROP, "fit", *data, *more], job.out, source)
    result = _result(job.out)
    fit, settings = result["fit"], result["settings"]
    return {
        "score": result["test_metrics"] and fit["score"],
        "stated": fit.get("held_out_score"),
        "stated_interval": fit.get("held_out_interval"),
        "stated_step": fit.get("held_out_step"),
        "stated_rows": fit["held_out_rows"],
        "calibration_error": fit["calibration_error"],
        "encoder": [settings["model"], settings["prefix"] or ""],
        "chosen": result["ladder"][-1]["detail"],
        "held_out": {step["name"]: step["score"] for step in result["ladder"][:-1]},
        **measured,
    }


def _released(job: Job) -> dict[str, Any]:
    if job.released is None:
        raise RunFailedError("pass --released with the src folder of an earlier release")
    return _fit(job, source=job.released.resolve())


def _fit_copies(job: Job) -> dict[str, Any]:
    write_csv(job.files.train, with_near_copies(read_csv(job.files.train), 0))
    return _fit(job)


def _fit_unlabelled(job: Job, *flags: str) -> dict[str, Any]:
    return _fit(job, "--unlabelled", job.files.unlabelled, *flags)


def _peer(name: str, job: Job) -> dict[str, Any]:
    if job.encoder is None:
        raise RunFailedError("run fit first, since the peers get the encoder that it chooses")
    data = [job.files.train, job.files.scored, job.set.metric]
    arguments = [name, *job.encoder, *data, job.budget, job.out]
    measured = watch([sys.executable, "-m", "benchmarks.few_labels.peers", *arguments], job.out)
    return {**_result(job.out), **measured}


def _result(out: Path) -> dict[str, Any]:
    return json.loads((out / "result.json").read_bytes())


CONTENDERS: dict[str, Callable[[Job], dict[str, Any]]] = {
    "fit": _fit,
    "released": _released,
    "fit-copies": _fit_copies,
    "fit-unlabelled": _fit_unlabelled,
    "fit-unlabelled-no-noise": lambda job: _fit_unlabelled(job, "--method", "consistency:p=0"),
    **{name: partial(_peer, name) for name in PEERS},
}
