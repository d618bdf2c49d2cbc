"""Measures how good a model's probabilities are, and finds the temperature that mends them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

_BINS = 15
_LARGEST_TEMPERATURE = 20
_MOST_LOGITS = 2**20


def per_row_metrics(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each answer's log loss, its confidence, and whether it is right, as three columns.

    Labels with the logits' shape are a yes or no for each class, and each counts as an answer.
    """
    log_p, labels = _known_answers(logits, labels)
    top, answer = log_p.max(-1)
    loss = -log_p.gather(1, labels[:, None])[:, 0]
    return torch.stack([loss, top.exp(), (answer == labels).float()], 1).cpu()


def per_row_loss(outputs: Any, labels: Any) -> Any:
    """Return each row's mean log loss, or its squared error if the labels are numbers.

    A row of tokens counts by its number of labels, so the mean over rows is that over all labels.
    """
    outputs, labels = torch.as_tensor(outputs), torch.as_tensor(labels)
    if labels.ndim == 1 and labels.is_floating_point():
        return (outputs.flatten() - labels).square().numpy()
    losses = torch.zeros(labels.shape)
    losses[labels != -100] = per_row_metrics(outputs, labels)[:, 0]
    return (losses.view(len(labels), -1).sum(1) * len(labels) / (labels != -100).sum()).numpy()


def calibration(judged: Tensor) -> dict[str, float | None]:
    """Return the log loss in nats and the expected calibration error, from ``per_row_metrics``."""
    loss, confidence, right = judged.double().numpy().T
    excess, _ = np.histogram(confidence, _BINS, (0, 1), weights=confidence - right)
    return {
        "log_loss": float(loss.mean()),
        "calibration_error": float(np.abs(excess).sum() / len(loss)),
    }


def fit_temperature(logits: Any, labels: Any, weights: Any = None) -> float:
    """Return the temperature, from 0.05 to 20, that gives held-out logits the least log loss.

    It takes arrays or tensors, shaped as for ``per_row_metrics``, and ignores labels of -100.
    With no label at all it returns 1. As in Platt scaling, each label is trusted a little less than
    fully, so that a few rows that are all right do not drive the temperature to 0. ``weights``, in
    the shape of ``labels``, says how much each counts.
    """
    labels = torch.as_tensor(labels)
    weights = torch.ones(labels.shape) if weights is None else torch.as_tensor(weights)
    shares = weights[labels != -100].double()
    log_p, labels = _known_answers(torch.as_tensor(logits), labels)
    if not len(labels):
        return 1.0
    step = 1 + log_p.numel() // _MOST_LOGITS  # one number needs no more than a sample
    log_p, labels, shares = log_p[::step], labels[::step], shares[::step] / shares[::step].sum()
    log_p, distrust = log_p.double(), 1 / (len(labels) + 2)
    right = log_p.gather(1, labels[:, None])[:, 0]
    # The distrust goes to the strongest rival, since a wrong answer is seldom a far-fetched one.
    rival = log_p.scatter(1, labels[:, None], -math.inf).amax(1)
    target = ((1 - distrust) * right + distrust * rival) @ shares

    def loss(log_temperature: float) -> float:
        scale = math.exp(-log_temperature)
        log_loss = float((scale * log_p).logsumexp(1) @ shares - scale * target)
        # The small second term keeps the temperature at 1 where the logits say nothing.
        return log_loss + 1e-6 * log_temperature**2

    limit = math.log(_LARGEST_TEMPERATURE)
    return math.exp(minimize_scalar(loss, bounds=(-limit, limit), method="bounded").x)


def _known_answers(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log probabilities and the label of each answer whose label is not -100."""
    logits = logits.float()
    if labels.shape == logits.shape:
        logits = torch.stack([torch.zeros_like(logits), logits], -1)
    known = labels != -100
    return logits[known].log_softmax(-1), labels[known].long()
