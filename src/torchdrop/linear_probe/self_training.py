"""Guesses the classes of unlabelled rows, for a linear head to be fitted on as well.

A head's probabilities are evened out over the classes, smoothed over each row's nearest
neighbours (Zhou et al., 2004), and sharpened.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

_NEIGHBOURS = 10
_SHARE_OF_NEIGHBOURS = 0.5
_SMOOTHING_ROUNDS = 10
_TEMPERATURE = 0.25
_SCALING_ROUNDS = 20
_ROWS_AT_ONCE = 512
_TINY = 1e-12


def nearest_rows(unlabelled: Tensor, labelled: Tensor) -> Tensor:
    """Return each unlabelled row's neighbours by cosine, as places among both, unlabelled first."""
    rows = nn.functional.normalize(torch.cat([unlabelled, labelled]), dim=1)
    found = []
    for own in torch.arange(len(unlabelled)).split(_ROWS_AT_ONCE):
        cosines = (rows[own] @ rows.T).scatter_(1, own[:, None], -torch.inf)
        found.append(cosines.topk(min(_NEIGHBOURS, len(rows) - 1)).indices)
    return torch.cat(found)


def guess_classes(logits: Tensor, neighbours: Tensor, known: Tensor) -> Tensor:
    """Return probabilities for the unlabelled rows.

    Args:
        logits: A calibrated head's answers to them.
        neighbours: What ``nearest_rows`` returned.
        known: The labelled rows' classes, one-hot. A row of zeros is held out, and has no say.
    """
    shares = known.sum(0) / known.sum().clamp(min=1)
    own = guesses = _toward_shares(logits.softmax(1), shares)
    for _ in range(_SMOOTHING_ROUNDS):
        around = nn.functional.embedding_bag(neighbours, torch.cat([guesses, known]), mode="sum")
        guesses = own.lerp(_normalised(around), _SHARE_OF_NEIGHBOURS)
    return _toward_shares((guesses.clamp(min=_TINY).log() / _TEMPERATURE).softmax(1), shares)


def _toward_shares(chances: Tensor, shares: Tensor) -> Tensor:
    """Go half-way, in logarithms, to probabilities whose mean is ``shares`` (by Sinkhorn).

    Without this, common guesses take over. All the way would be wrong where the unlabelled rows'
    classes are not as common as the labelled ones'.
    """
    matched = chances
    for _ in range(_SCALING_ROUNDS):
        matched = _normalised(matched * shares / matched.mean(0).clamp(min=_TINY))
    return _normalised((chances * matched).sqrt())


def _normalised(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True).clamp(min=_TINY)
