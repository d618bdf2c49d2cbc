"""The training settings that suit a model."""

from __future__ import annotations

from dataclasses import dataclass

MOST_UNLABELLED = 4000
"""A probe takes an even sample of more unlabelled rows, as each must pass through the model."""


@dataclass(frozen=True)
class TrainingDefaults:
    """Values for the training flags that the user leaves out."""

    lr: float
    epochs: int
    batch_size: int
    weight_decay: float
    batch_tokens: int | None = None
    optimizer: str = "adamw"
    beta2: float = 0.999
    schedule: str = "linear"
    warmup: float = 0.1
    label_smoothing: float = 0.0
    augment: tuple[str, ...] = ()
    probe_temperature: float = 1.0
    """For ``fit``. ``train`` leaves a probe as it is, since it does not calibrate afterwards."""
    fewest_updates: int = 0
    """For ``fit``. On few rows, ``epochs`` leave a model that starts from nothing undertrained."""
