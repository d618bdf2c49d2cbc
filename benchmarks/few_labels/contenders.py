"""Runs each contender in a process of its own, and reads its score."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.few_labels.process import watch
from benchmarks.few_labels.sets import Files, Set

_TORCHDROP = (sys.executable, "-m", "torchdrop")
_PILOT_STEPS = 20


@dataclass(frozen=True)
class Job:
    set: Set
    files: Files
    budget: int
    """In seconds."""
    folder: Path
    """An empty folder for what the contender writes."""

    @property
    def out(self) -> Path:
        return self.folder / "out"

    @property
    def flags(self) -> list[str]:
        return ["--model", self.set.model, "--metric", self.set.metric, *self.set.flags]


def _fit(job: Job, *flags: object) -> dict[str, Any]:
    data = [job.files.train, "--test", job.files.scored, *job.flags, *flags]
    command = [*_TORCHDROP, "fit", *data, "--budget", f"{job.budget}s", "--out", job.out]
    measured, result = watch(command, job.out), _result(job.out)
    return {
        "score": result["fit"]["score"],
        "calibration_error": result["fit"]["calibration_error"],
        "chosen": result["method"],
        "held_out": {step["name"]: step["score"] for step in result["ladder"][:-1]},
        **measured,
    }


def _fit_unlabelled(job: Job, *flags: str) -> dict[str, Any]:
    return _fit(job, "--unlabelled", job.files.unlabelled, *flags)


def _train(job: Job) -> dict[str, Any]:
    """A default ``train`` that lasts the budget. A run beforehand gives its speed."""

    def run(steps: int, out: Path, *flags: object) -> dict[str, Any]:
        data = ["--train", job.files.train, *job.flags, *flags, "--method", "default"]
        length = ["--max-steps", steps, "--eval-every", steps]
        return watch([*_TORCHDROP, "train", *data, *length, "--out", out], out)

    pilot = job.folder / "pilot"
    whole, training = run(_PILOT_STEPS, pilot)["seconds"], _result(pilot)["train_seconds"]
    steps = max(1, round((job.budget - (whole - training)) * _PILOT_STEPS / training))
    measured = run(steps, job.out, "--test", job.files.scored)
    score = _result(job.out)["test_metrics"][job.set.metric]
    return {"score": score, "chosen": f"{steps} steps", **measured}


def _peer(name: str, job: Job) -> dict[str, Any]:
    arguments = [name, job.set.model, job.files.train, job.files.scored, job.budget, job.out]
    measured = watch([sys.executable, "-m", "benchmarks.few_labels.peers", *arguments], job.out)
    return {**_result(job.out), **measured}


def _result(out: Path) -> dict[str, Any]:
    return json.loads((out / "result.json").read_bytes())


PEERS = ("frozen", "tfidf", "setfit", "trainer")
CONTENDERS: dict[str, Callable[[Job], dict[str, Any]]] = {
    "fit": _fit,
    "fit-unlabelled": _fit_unlabelled,
    "fit-unlabelled-no-noise": lambda job: _fit_unlabelled(job, "--method", "consistency:p=0"),
    "train": _train,
    **{name: partial(_peer, name) for name in PEERS},
}
