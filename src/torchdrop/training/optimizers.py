"""The optimiser and its schedule, as the Trainer takes them."""

from __future__ import annotations

from typing import Any

import torch

from torchdrop.settings import TrainingSettings

_SCHEDULES = {"inverse-sqrt": "inverse_sqrt", "constant": "constant_with_warmup"}
_MOMENTUM = 0.9


def optimizer_arguments(settings: TrainingSettings, steps: int, beta2: float) -> dict[str, Any]:
    """Return fields of ``TrainingArguments``. A warm-up below 1 is a share of the run."""
    warmup = settings.warmup or 0
    warmup = int(warmup * steps if warmup < 1 else warmup)
    return {
        "learning_rate": settings.lr,
        "weight_decay": settings.weight_decay,
        "optim": "adamw_torch_fused",
        "adam_beta2": beta2,
        "lr_scheduler_type": _SCHEDULES.get(str(settings.schedule), settings.schedule),
        # The inverse square root decays on the scale of its warm-up.
        "warmup_steps": max(warmup, int(settings.schedule == "inverse-sqrt")),
        # SGD's steps grow with the gradient, so clipping would cut the papers' rates down.
        "max_grad_norm": 0.0 if settings.optimizer == "sgd" else 1.0,
    }


def other_optimizer(settings: TrainingSettings, beta2: float) -> tuple[Any, dict[str, Any]] | None:
    """Return the optimiser's class and arguments, or None for the Trainer's own AdamW."""
    if settings.optimizer == "sgd":
        return torch.optim.SGD, {"lr": settings.lr, "momentum": _MOMENTUM}
    if settings.optimizer == "adam":
        return torch.optim.Adam, {"lr": settings.lr, "betas": (0.9, beta2), "fused": True}
    return None
