"""Usage: python -m benchmarks.few_labels.peers NAME MODEL TRAIN SCORED SECONDS OUT"""

from __future__ import annotations

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.few_labels.peers import Problem
from benchmarks.few_labels.sets import read_csv


def main(name: str, model: str, train: str, scored: str, seconds: str, out: str) -> None:
    deadline = time.time() + float(seconds)
    texts, names = zip(*read_csv(Path(train)), strict=True)
    questions, truth = zip(*read_csv(Path(scored)), strict=True)
    classes, labels = np.unique(names, return_inverse=True)
    peer = importlib.import_module(f"benchmarks.few_labels.peers.{name}")
    answer = peer.solve(Problem(model, list(texts), labels, list(questions), deadline))

    right, error = classes[answer.predicted] == np.array(truth), None
    if answer.confidence is not None:  # the 15 bins that torchdrop uses
        excess, _ = np.histogram(answer.confidence, 15, (0, 1), weights=answer.confidence - right)
        error = round(float(np.abs(excess).sum() / len(right)), 4)
    result = {"score": round(right.mean(), 4), "calibration_error": error, "chosen": answer.chosen}
    Path(out).mkdir(parents=True, exist_ok=True)
    Path(out, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
