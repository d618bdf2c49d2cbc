"""Whether the rows that ``review --unlabelled`` picks teach a model more than random rows do.

The model is that of ``fit --no-fine-tune``. Its features are computed once for all rounds.
"""

from __future__ import annotations

import random
from functools import cache
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.few_labels.results import difference, markdown
from benchmarks.few_labels.sets import draw, write_csv
from benchmarks.in_use.shared import MINILM, Run, grouped, read_set
from torchdrop.inference.next_rows import choose_rows
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.predictor import RowPrediction
from torchdrop.tasks.registry import load_corpus
from torchdrop.training.workbench import Workbench

_ROUNDS, _COUNT, _FIRST_ROWS_A_CLASS, _POOL = 5, 50, 2, 3000
CASES = [
    {"name": name, "seed": seed} for name in ("Banking77", "HWU64", "TREC") for seed in range(5)
]
_benches: dict[str, Workbench] = {}


def measure(data: Path, work: Path, name: str, seed: int) -> Run:
    pool, test = _rows(name, data)
    if name not in _benches:
        corpus = load_corpus(write_csv(work / "rows.csv", pool + test))
        _benches[name] = Workbench(
            TrainingSettings(model=MINILM, method="none", head="probe"), corpus
        )
    first = [pool.index(row) for row in draw(pool, [], _FIRST_ROWS_A_CLASS, seed)[0]]
    found = {}
    for who in "review", "random":
        known, generator, found[who] = list(first), random.Random(seed), []
        for _ in range(1 + _ROUNDS):
            answers = _answers(_benches[name], sorted(known))
            right = (
                a.prediction == row[1] for a, row in zip(answers[len(pool) :], test, strict=True)
            )
            found[who].append(round(100 * fmean(right), 2))
            rest = sorted(set(range(len(pool))) - set(known))
            if who == "review":
                known += choose_rows(((row, answers[row]) for row in rest), _COUNT)
            else:
                known += generator.sample(rest, _COUNT)
    return found


@cache
def _rows(name: str, data: Path) -> tuple[list, list]:
    whole, test = read_set(name, data)
    return random.Random(0).sample(draw(whole, test, len(whole))[0], _POOL), test


def _answers(bench: Workbench, known: list[int]) -> list[RowPrediction]:
    head, classes = bench.fit_probe(known).head, bench.corpus.classes
    vectors = bench.row_vectors(bench.embed(range(len(bench.corpus.splits["train"]))))
    chances = torch.softmax(vectors @ head.weights[-1].T + head.biases[-1], 1).numpy()
    return [
        RowPrediction(classes[own.argmax()], own.max(), probabilities=own, vector=vector)
        for own, vector in zip(chances, vectors.numpy(), strict=True)
    ]


def table(runs: list[Run]) -> str:
    def gains(some: list[Run], rounds: slice) -> str:
        return difference(
            [fmean(run["review"][rounds]) - fmean(run["random"][rounds]) for run in some]
        )

    rows = [
        [
            name,
            str(len(some)),
            *(
                f"{fmean(run[who][i] for run in some):.1f}"
                for who, i in (("random", 0), ("random", -1), ("review", -1))
            ),
            gains(some, slice(-1, None)),
            gains(some, slice(1, None)),
        ]
        for (name,), some in (grouped(runs, "name") | {("All",): runs}).items()
    ]
    titles = ["At the start", "Random rows", "`review`'s rows", "Lead", "Mean lead over the rounds"]
    return markdown(["Set", "Draws", *titles], rows)
