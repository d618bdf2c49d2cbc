"""Log loss and calibration error, which measure how good a model's probabilities are."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_BINS = 15


def judge_rows(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each answer's log loss, its confidence, and whether it is right, as three columns.

    Labels with the logits' shape are a yes or no for each class, and each counts as an answer.
    """
    logits = logits.float()
    if labels.shape == logits.shape:
        logits, labels = torch.stack([torch.zeros_like(logits), logits], -1), labels.long()
    known = labels != -100
    log_p, labels = logits[known].log_softmax(-1), labels[known]
    top, answer = log_p.max(-1)
    loss = -log_p.gather(1, labels[:, None])[:, 0]
    return torch.stack([loss, top.exp(), (answer == labels).float()], 1).cpu()


def calibration(judged: Tensor) -> dict[str, float | None]:
    """Return the log loss in nats and the expected calibration error, from ``judge_rows``."""
    loss, confidence, right = judged.double().numpy().T
    excess, _ = np.histogram(confidence, _BINS, (0, 1), weights=confidence - right)
    return {
        "log_loss": float(loss.mean()),
        "calibration_error": float(np.abs(excess).sum() / len(loss)),
    }
