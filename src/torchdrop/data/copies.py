"""Finds the rows that are copies or near copies of each other, which no split may part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torchdrop.data.examples import Examples

_CLOSE = 0.2
"""The distance of a very near copy, where 1 is that of the farthest near copy."""
_FEWEST_IN_TEMPLATE, _MOST_IN_GROUP = 8, 50


def copy_groups(examples: Examples) -> list[int]:
    """Return, for each row, the position of the first row of its group of copies and near copies.

    Rows of different classes must be very near, since "turn it on" is no copy of "turn it off".
    A large family of near rows is a template and not a group: new rows will follow it too.
    """
    from torchdrop.data import likeness  # it imports NumPy

    if examples.hashes is None:
        keys: Sequence[Any] = [likeness.plain_key(cells) for cells in examples.inputs]
    else:
        keys = examples.contents()
    first: dict[Any, int] = {}
    originals = [first.setdefault(key, row) for row, key in enumerate(keys)]
    rows = list(first.values())
    if len(rows) < 2:
        return originals
    if examples.hashes is None:
        pairs = likeness.near_texts([examples.inputs[row] for row in rows])
    else:
        pairs = likeness.near_images([examples.hashes[row].thumbnail for row in rows])
    classes = _classes([examples.targets[row] for row in rows])
    pairs = [
        (a, b, distance)
        for a, b, distance in pairs
        if distance <= _CLOSE or None in (classes[a], classes[b]) or classes[a] == classes[b]
    ]
    leaders = dict(zip(rows, _group(len(rows), pairs), strict=True))
    return [rows[leaders[row]] for row in originals]


def _classes(targets: list[Any]) -> list[Any]:
    """Return each row's class or set of tags. It is None for numbers and for translations."""
    classes = [frozenset(one) if isinstance(one, tuple | list) else one for one in targets]
    are_free = isinstance(classes[0], float) or len(set(classes)) > len(classes) / 2
    return [None] * len(classes) if are_free else classes


def _group(count: int, pairs: list[tuple[int, int, float]]) -> list[int]:
    """Link the pairs. Where a group grows too large, link only its closer pairs, or else none."""
    largest = min(max(count // 10, _FEWEST_IN_TEMPLATE), _MOST_IN_GROUP)
    groups = list(range(count))
    for reach in (_CLOSE / 4, _CLOSE, 0.5, 1):
        linked = _link(count, ((a, b) for a, b, distance in pairs if distance <= reach))
        sizes = Counter(linked)
        groups = [
            new if sizes[new] <= largest else old for old, new in zip(groups, linked, strict=True)
        ]
    return groups


def _link(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return the first row that each row is linked to through the pairs."""
    parents = list(range(count))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = row = parents[parents[row]]
        return row

    for pair in pairs:
        low, high = sorted(map(root, pair))
        parents[high] = low
    return [root(row) for row in range(count)]
