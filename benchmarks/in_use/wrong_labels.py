"""How well ``review`` finds labels that were made wrong, beside cleanlab on the same encoder."""

from __future__ import annotations

import random
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

import torchdrop as td
from benchmarks.few_labels.results import difference, markdown
from benchmarks.few_labels.sets import draw, read_csv, write_csv
from benchmarks.in_use.shared import MINILM, Run, grouped, read_set
from torchdrop.cli import main
from torchdrop.tasks.common.hub import local_folder

_ROWS_A_CLASS, _WRONG = 20, 0.08
CASES = [
    {"name": name, "seed": seed, "fine_tune": fine_tune}
    for fine_tune, seeds in ((False, range(4)), (True, range(1)))
    for seed in seeds
    for name in ("Banking77", "HWU64")
]


def measure(data: Path, work: Path, name: str, seed: int, fine_tune: bool) -> Run:
    rows, generator = draw(*read_set(name, data), _ROWS_A_CLASS, seed)[0], random.Random(seed)
    classes = sorted({label for _, label in rows})
    wrong = set(generator.sample(range(len(rows)), round(_WRONG * len(rows))))
    for row in sorted(wrong):
        rows[row] = rows[row][0], generator.choice([c for c in classes if c != rows[row][1]])
    file = write_csv(
        work / "rows.csv", [(i, *row) for i, row in enumerate(rows)], ("id", "text", "label")
    )
    td.study.fit(file, model=MINILM, fine_tune=fine_tune, budget="2m", out=work / "run")
    assert main(["review", str(work / "run"), "--out", str(work / "review.csv")]) == 0
    orders = {
        "review": [int(row[0]) for row in read_csv(work / "review.csv")],
        "cleanlab": _by_cleanlab([text for text, _ in rows], [classes.index(c) for _, c in rows]),
    }
    found = {}
    for who, order in orders.items():
        is_wrong = [row in wrong for row in order]
        precision = average_precision_score(is_wrong, -np.arange(len(order)))
        found[who] = [round(100 * x, 2) for x in (fmean(is_wrong[: len(wrong)]), precision)]
    return found


def _by_cleanlab(texts: list[str], labels: list[int]) -> list[int]:
    """Rank by its default label quality, under a logistic regression that five folds have tuned."""
    from cleanlab.rank import get_label_quality_scores
    from sentence_transformers import SentenceTransformer

    from benchmarks.few_labels.peers.frozen import tune_head

    features, classes = (
        SentenceTransformer(local_folder(MINILM, False)).encode(texts),
        np.array(labels),
    )
    head, _ = tune_head(features, classes)
    chances = cross_val_predict(head, features, classes, cv=5, method="predict_proba")
    return get_label_quality_scores(classes, chances).argsort().tolist()


def table(runs: list[Run]) -> str:
    rows = []
    for (name, fine_tune), some in grouped(runs, "name", "fine_tune").items():
        rows.append([name, "fine-tuned" if fine_tune else "frozen", str(len(some))])
        for i in range(2):
            rows[-1] += [
                f"{fmean(run[who][i] for run in some):.1f}" for who in ("review", "cleanlab")
            ]
            rows[-1].append(difference([run["review"][i] - run["cleanlab"][i] for run in some]))
    titles = ["Found by `review`", "cleanlab", "Lead", "Average precision", "cleanlab", "Lead"]
    return markdown(["Set", "Fit", "Draws", *titles], rows)
