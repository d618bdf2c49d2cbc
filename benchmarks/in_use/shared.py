"""What the studies share: their sets, their encoders and their intervals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.few_labels.sets import Splits, read_csv, read_trec

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
_FOLDERS = {"Banking77": "banking77_fewshot", "HWU64": "hwu64", "HINT3": "hint3_curekart"}

Run = dict[str, Any]


def read_set(name: str, data: Path) -> Splits:
    if name == "TREC":
        return read_trec(data)
    return read_csv(data / _FOLDERS[name] / "train.csv"), read_csv(
        data / _FOLDERS[name] / "test.csv"
    )


def grouped(runs: Iterable[Run], *keys: str) -> dict[tuple[Any, ...], list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    return groups


def over_rows(gain: Callable[[Any], float], rows: int) -> list[float]:
    """Return a gain on all rows, and its 95% interval from resampling them."""
    generator = np.random.default_rng(0)
    drawn = [gain(generator.integers(rows, size=rows)) for _ in range(1000)]
    return [
        round(float(x), 2) for x in (gain(np.arange(rows)), *np.quantile(drawn, [0.025, 0.975]))
    ]


def with_interval(values: list[float]) -> str:
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*values)
