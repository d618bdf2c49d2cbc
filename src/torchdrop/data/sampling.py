"""Draws seeded, stratified subsets.

scikit-learn's splitters refuse a class with one row, and a subset smaller than the class count.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any


def stratified_order(targets: Sequence[Any], seed: int) -> list[int]:
    """Order the rows so that any prefix has the classes' proportions, with one of each first."""
    rng = random.Random(seed)
    keyed = []
    for rows in _strata(targets):
        rng.shuffle(rows)
        offset = rng.random()
        keyed += [(rank > 0, (rank + offset) / len(rows), row) for rank, row in enumerate(rows)]
    return [row for *_, row in sorted(keyed)]


def subset(targets: Sequence[Any], size: int, seed: int) -> list[int]:
    """Return ``size`` rows, stratified by ``targets``, in their original order."""
    return sorted(stratified_order(targets, seed)[:size])


def hold_out(targets: Sequence[Any], seed: int, share: float = 0.2) -> tuple[list[int], list[int]]:
    """Return the rows to train on, and the held-out ``share``. Every class stays in the first."""
    order = stratified_order(targets, seed)
    cut = max(len(order) - max(1, round(len(order) * share)), len(_strata(targets)))
    return sorted(order[:cut]), sorted(order[cut:])


def fold(targets: Sequence[Any], index: int, folds: int, seed: int) -> tuple[list[int], list[int]]:
    """Return the rows to train on, and those of fold ``index`` among ``folds`` stratified folds."""
    rng = random.Random(seed)
    dealt = [row for rows in _strata(targets) for row in rng.sample(rows, len(rows))]
    held = set(dealt[index::folds])
    return [row for row in range(len(targets)) if row not in held], sorted(held)


def _strata(targets: Sequence[Any]) -> list[list[int]]:
    """Return the rows of each class, or of each tenth of the sorted numbers."""
    groups = defaultdict(list)
    if targets and isinstance(targets[0], float):
        count = max(1, min(10, len(targets) // 5))
        for rank, row in enumerate(sorted(range(len(targets)), key=targets.__getitem__)):
            groups[rank * count // len(targets)].append(row)
    else:
        for row, target in enumerate(targets):
            groups[target].append(row)
    return list(groups.values())
