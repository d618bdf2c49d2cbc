"""The training settings that suit a model."""

from __future__ import annotations

from dataclasses import dataclass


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
    max_grad_norm: float = 1.0
    augment: tuple[str, ...] = ()
    probe_temperature: float = 1.0
    """For ``fit``. ``train`` leaves a probe as it is, since it does not calibrate afterwards."""
    fewest_updates: int = 0
    """For ``fit``. On few rows, ``epochs`` leave a model that has much to learn undertrained."""


def probe_defaults(width: int, layers: int = 0) -> TrainingDefaults:
    """Return the settings for fine-tuning from a probe.

    Args:
        width: The number of features.
        layers: A text encoder's depth. The rate that suits 6 narrow layers harms 12.
    """
    lr = 3e-5 if width > 512 else 4e-5 if layers > 6 else 1e-4
    return TrainingDefaults(lr=lr, epochs=3, batch_size=16, weight_decay=0.01)
