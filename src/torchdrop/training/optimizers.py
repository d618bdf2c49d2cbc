"""The optimiser, and the schedule of its learning rate."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import nn

from torchdrop.settings import TrainingSettings

_MOMENTUM = 0.9
_WITHOUT_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def make_optimizer(
    model: nn.Module, settings: TrainingSettings, beta2: float
) -> torch.optim.Optimizer:
    """Return an optimiser that decays no bias and no layer norm, as transformers' Trainer does."""
    norms = {p for m in model.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
    groups: list[dict[str, Any]] = [
        {"params": [], "weight_decay": decay} for decay in (settings.weight_decay or 0.0, 0.0)
    ]
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_spared = parameter in norms or _WITHOUT_DECAY.search(name)
            groups[1 if is_spared else 0]["params"].append(parameter)
    lr = settings.lr or 0.0
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr, momentum=_MOMENTUM)
    adam = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    return adam(groups, lr, betas=(0.9, beta2), fused=True)


def max_grad_norm(settings: TrainingSettings) -> float:
    return settings.max_grad_norm or math.inf


def learning_rate(settings: TrainingSettings, steps: int, step: float) -> float:
    """Return the rate after ``step`` of ``steps``. A warm-up below 1 is a share of the run."""
    peak, warmup = settings.lr or 0.0, settings.warmup or 0
    warmup = int(warmup * steps if warmup < 1 else warmup)
    if settings.schedule == "inverse-sqrt":  # it decays on the scale of its warm-up
        warmup = max(warmup, 1)
    if step < warmup:
        return peak * (step / warmup)
    decaying = max(1, steps - warmup)
    match settings.schedule:
        case "linear":
            return peak * ((steps - step) / decaying)
        case "cosine":
            return peak * ((1 + math.cos(math.pi * (step - warmup) / decaying)) / 2)
        case "inverse-sqrt":
            return peak * math.sqrt(warmup / step)
    return peak
