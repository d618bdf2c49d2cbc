"""Measures how unlike the training rows a new row is."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_NEIGHBOURS = 3
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Novelty:
    """The training rows as a frozen encoder sees them, and how far held-out rows lay from them.

    A row's distance has two parts: its mean cosine distance to the three nearest training rows, and
    how weakly the likeliest class responds to it. The encoder must be frozen, since fine-tuning
    draws its own rows together, and then every new row would look far.

    Attributes:
        vectors: The training rows' embeddings, of length 1.
        weight: With ``bias``, the frozen encoder's linear head, scaled to its part in the distance.
        held_out: The distance of each row that was held out.
    """

    vectors: Any
    weight: Any
    bias: Any
    held_out: Any

    @classmethod
    def measure(
        cls, vectors: Any, groups: Any, held: Any, head: tuple[Any, Any, Any] | None
    ) -> Novelty:
        """Learn what is usual from the training rows.

        Args:
            groups: A number for each row that its copies share. They are not its neighbours.
            held: The positions of the rows that were held out.
            head: Where rows have classes: the head's weight and bias, and the held-out logits.
        """
        units = _unit(vectors).astype(np.float16)
        distances = _to_nearest(vectors[held], units, groups[held], groups)
        novelty = cls(units, np.zeros((1, units.shape[1])), np.zeros(1), distances)
        if head is None:
            return novelty
        weight, bias, logits = head
        # Among two classes the response says little, and among fifty more than the neighbours do.
        scale = math.log(len(bias)) / 2 * distances.std() / max(logits.max(1).std(), 1e-6)
        held_out = distances - scale * logits.max(1)
        return replace(novelty, weight=scale * weight, bias=scale * bias, held_out=held_out)

    def of(self, vectors: Any) -> Any:
        """Return, for each row, the share of held-out rows that lie nearer to the training rows."""
        response = (vectors @ self.weight.T + self.bias).max(1)
        return self.share_nearer(_to_nearest(vectors, self.vectors) - response)

    def share_nearer(self, distances: Any) -> Any:
        return np.searchsorted(np.sort(self.held_out), distances) / len(self.held_out)


def _unit(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


def _to_nearest(vectors: Any, units: Any, groups: Any = None, their_groups: Any = None) -> Any:
    """Return each vector's mean cosine distance to its nearest ``units`` of other groups."""
    found, units, count = [], units.astype(np.float32), min(_NEIGHBOURS, len(units))
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        distances = 1 - _unit(vectors[rows]) @ units.T
        if groups is not None:
            distances[groups[rows, None] == their_groups] = 2
        found.append(np.partition(distances, count - 1)[:, :count].mean(1))
    return np.concatenate(found)
