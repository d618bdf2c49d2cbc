"""How well novelty tells rows about something else from usual ones, beside confidence."""

from __future__ import annotations

import random
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import torchdrop as td
from benchmarks.few_labels.results import markdown
from benchmarks.few_labels.sets import draw, read_csv
from benchmarks.in_use.shared import Run, over_rows, read_set, with_interval

_ROWS_A_CLASS, _RECOMMENDED = 10, 0.95
CASES = [{"name": "HINT3", "seed": 0}, *({"name": "Banking77", "seed": seed} for seed in range(3))]


def measure(data: Path, work: Path, name: str, seed: int) -> Run:
    train, test = read_set(name, data)
    if name == "HINT3":
        test += [(row[0], "") for row in read_csv(data / "hint3_curekart" / "out_of_scope.csv")]
    else:
        classes = sorted({label for _, label in train})
        left_out = random.Random(seed).sample(classes, len(classes) // 3)
        train = [row for row in draw(train, test, _ROWS_A_CLASS, seed)[0] if row[1] not in left_out]
    model, texts = td.Classifier("90s").fit(*zip(*train, strict=True)), [text for text, _ in test]
    is_other = ~np.isin([label for _, label in test], model.classes_)
    novelty, doubt = model.novelty(texts), -model.predict_proba(texts).max(1)

    def auroc(scores: np.ndarray, rows: np.ndarray | slice = slice(None)) -> float:
        return 100 * roc_auc_score(is_other[rows], scores[rows])

    answered = novelty <= _RECOMMENDED
    sure = doubt <= np.quantile(doubt[~is_other], answered[~is_other].mean())
    shares = answered[~is_other], answered[is_other], sure[is_other]
    return {
        "model": model.report_["ladder"][-1]["detail"],
        "auroc": [round(auroc(novelty), 2), round(auroc(doubt), 2)],
        "lead": over_rows(lambda rows: auroc(novelty, rows) - auroc(doubt, rows), len(test)),
        "answered": [round(100 * share.mean(), 2) for share in shares],
    }


def table(runs: list[Run]) -> str:
    rows = [
        [
            run["name"],
            str(run["seed"] + 1),
            *(f"{value:.1f}" for value in run["auroc"]),
            with_interval(run["lead"]),
            *(f"{value:.0f}%" for value in run["answered"]),
        ]
        for run in runs
    ]
    answered = ["Usual rows answered", "Others answered", "The same by confidence"]
    return markdown(["Set", "Draw", "AUROC of novelty", "Of confidence", "Lead", *answered], rows)
