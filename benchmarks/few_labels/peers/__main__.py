"""Usage: python -m benchmarks.few_labels.peers NAME MODEL PREFIX TRAIN SCORED METRIC SECONDS OUT"""

from __future__ import annotations

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from benchmarks.few_labels.peers import Problem
from benchmarks.few_labels.sets import read_csv


def main(
    name: str, model: str, prefix: str, train: str, scored: str, metric: str, seconds: str, out: str
) -> None:
    deadline = time.time() + float(seconds)
    texts, names = zip(*read_csv(Path(train)), strict=True)
    questions, truth = zip(*read_csv(Path(scored)), strict=True)
    if metric == "accuracy":
        classes, labels = np.unique(names, return_inverse=True)
    else:  # several labels a row
        sets = MultiLabelBinarizer().fit(cell.split(";") for cell in names + truth)
        labels, truth = (sets.transform(c.split(";") for c in cells) for cells in (names, truth))
    texts, questions = ([prefix + text for text in some] for some in (texts, questions))
    peer = importlib.import_module(f"benchmarks.few_labels.peers.{name}")
    answer, error = peer.solve(Problem(model, texts, labels, questions, deadline)), None
    if metric == "accuracy":
        score = (right := classes[answer.predicted] == np.array(truth)).mean()
        if answer.confidence is not None:  # the 15 bins that torchdrop uses
            weights = answer.confidence - right
            excess, _ = np.histogram(answer.confidence, 15, (0, 1), weights=weights)
            error = round(float(np.abs(excess).sum() / len(right)), 4)
    else:
        score = f1_score(truth, answer.predicted, average="micro")
    result = {"score": round(score, 4), "calibration_error": error, "chosen": answer.chosen}
    Path(out).mkdir(parents=True, exist_ok=True)
    Path(out, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
