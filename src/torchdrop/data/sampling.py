"""Draws seeded, stratified subsets.

scikit-learn's splitters refuse a class with one row, and a subset smaller than the class count.
"""

from __future__ import annotations

import random
from collections import Counter, defaultdict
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


def hold_out(strata: Sequence[Any], groups: Sequence[int], share: float, seed: int) -> list[bool]:
    """Return whether each row is in the held-out ``share``, which takes whole groups.

    A group is named by its first row, and one group of every class stays out of the share.
    """
    sizes = Counter(groups)
    firsts, held = list(sizes), set()
    of_groups = [strata[row] for row in firsts]
    missing = max(1, round(len(groups) * share))
    spare = [firsts[i] for i in stratified_order(of_groups, seed)[len(_strata(of_groups)) :]]
    for group in reversed(spare):
        if sizes[group] < 2 * missing:  # it brings the size nearer to the share
            held.add(group)
            missing -= sizes[group]
    held = held or set(sorted(spare, key=sizes.__getitem__)[:1])
    return [group in held for group in groups]


def assign_folds(strata: Sequence[Any], groups: Sequence[int], count: int, seed: int) -> list[int]:
    """Return each row's fold, from 0. The rows of a group share one.

    Each class is spread as evenly, and the folds are as equal, as the groups allow. Without groups
    of several rows, this deals out the rows of one class after another.
    """
    rng = random.Random(seed)
    members: dict[int, list[int]] = defaultdict(list)
    for stratum, rows in enumerate(_strata(strata)):
        for row in rng.sample(rows, len(rows)):
            members[groups[row]].append(stratum)
    folds: dict[int, int] = {}
    sizes, spread = [0] * count, Counter[tuple[int, int]]()
    # The largest groups go first, so that the small ones can even things out.
    for group, classes in sorted(members.items(), key=lambda item: -len(item[1])):
        loads = [(sum(spread[i, one] for one in classes), sizes[i]) for i in range(count)]
        folds[group] = best = loads.index(min(loads))
        sizes[best] += len(classes)
        spread.update((best, one) for one in classes)
    return [folds[group] for group in groups]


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
