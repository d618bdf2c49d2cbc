"""Chooses the unlabelled rows that are most worth labelling: uncertain, and unlike each other."""

from __future__ import annotations

import heapq
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchdrop.tasks.predictor import RowPrediction

_CANDIDATES_A_ROW = 10


def choose_rows(found: Iterable[tuple[int, RowPrediction]], count: int) -> dict[int, RowPrediction]:
    """Cluster the most uncertain rows, and return the most central of each cluster, by its key.

    The most uncertain comes first. This is Zhdanov's diverse mini-batch active learning (2019).
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    generator = np.random.default_rng(0)  # for ties, as among numbers, which have no confidence
    ranked = ((_uncertainty(row), generator.random(), key, row) for key, row in found)
    best = heapq.nlargest(_CANDIDATES_A_ROW * count, ranked)
    chosen = set(range(len(best)))
    if len(best) > count:
        vectors = np.stack([row.logits if row.vector is None else row.vector for *_, row in best])
        vectors = vectors - vectors.mean(0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
        weights = [uncertainty + 1e-6 for uncertainty, *_ in best]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # rows may have one embedding
            distances = KMeans(count, random_state=0).fit_transform(vectors, sample_weight=weights)
        chosen = set()
        for to_centre in distances.T:
            to_centre[list(chosen)] = np.inf
            chosen.add(int(to_centre.argmin()))
    return {best[place][2]: best[place][3] for place in sorted(chosen)}


def _uncertainty(row: RowPrediction) -> float:
    if isinstance(row.prediction, str):  # the margin between the two likeliest classes
        second, first = np.sort(row.probabilities)[-2:]
        return float(1 - (first - second))
    return 1 - (row.confidence or 0)
